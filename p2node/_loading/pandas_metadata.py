"""What pandas keeps in the metadata of an Arrow schema, and not in the cells."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from p2node._loading.conversion import Column, Type
from p2node._loading.names import find_name
from p2node._loading.records import InputError, Options

UNNAMED_INDEX = "__index_level_0__"  # As pandas calls the column of any other index.


def range_index(schema: Any, options: Options) -> tuple[str, range] | None:
    """Its name and values. The default one is no data, unless the table has a column for it."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("kind") == "range" and not options.only_cells:
            is_default = (index["name"], index["start"], index["step"]) == (None, 0, 1)
            if not is_default or UNNAMED_INDEX in (*options.table_columns, *options.shared_columns):
                name = UNNAMED_INDEX if index["name"] in (None, *schema.names) else str(index["name"])
                return name, range(index["start"], index["stop"], index["step"])
    return None


def period_readers(schema: Any, options: Options) -> dict[str, Callable[[int], str]]:
    """By column. A file that another program has rewritten may have only the marks on its fields."""
    found = {
        column.get("field_name"): column["numpy_type"].removeprefix("period[").removesuffix("]")
        for column in (schema.pandas_metadata or {}).get("columns", ())
        if str(column.get("numpy_type")).startswith("period[")
    }
    for field in schema:
        if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
            found[field.name] = json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    counts = {find_name(name, schema.names) for name, kind in options.types.items() if kind == "integer"}
    return {name: partial(_period, name, frequency) for name, frequency in found.items() if name not in counts}


def _period(name: str, frequency: str, count: int) -> str:
    try:
        import pandas

        return str(pandas.Period(ordinal=count, freq=frequency))
    except (ImportError, ValueError) as error:
        raise InputError(
            f"column {name} has periods, which need a pandas that knows the frequency {frequency}: {error}. "
            f"Install one, or give {Column(name, Type.TEXT).type_flag('integer')} for counts from 1970."
        ) from None
