"""Rows as Arrow columns, and as Parquet.

An Arrow column has one type, while in SQLite the last row may bring another. So a type is chosen only once all rows
have been seen. Integers beside reals are doubles if that loses nothing, and any other mixture is a struct with a member
for each type, of which one is set.
"""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from types import NoneType
from typing import IO, Any

import msgpack

from p2node._errors import NotSupportedError
from p2node._exporting.rows import Batches, Row, distinct

_ARROW_TYPES = {int: "int64", float: "float64", str: "string", bytes: "binary"}
_MEMBERS = {int: "integer", float: "real", str: "text", bytes: "blob"}
_MIXED = b"p2node.mixed"  # In a field's metadata, with one of the next two.
_AS_DOUBLES, _AS_STRUCT = b"whole numbers are integers", b"one member is set"
_ROW_GROUP_BYTES = 2**22


def pyarrow_for(purpose: str) -> Any:
    try:
        return import_module("pyarrow")
    except ImportError:
        raise NotSupportedError(
            f"{purpose} needs the extra p2node[arrow]. Install it with: pip install pyarrow"
        ) from None


def arrow_table(names: Sequence[str], rows: Sequence[Row]) -> Any:
    import pyarrow

    arrays = []
    for values in zip(*rows, strict=True) if rows else [()] * len(names):
        column = _Column()
        column.see(values)
        if column.kinds <= _ARROW_TYPES.keys():
            arrays.append(_array(values, column.field("", tells_2_from_2_0=False)))
        else:  # A converter of `detect_types` has made dates or the like.
            arrays.append(pyarrow.array(values))
    return pyarrow.table(arrays, distinct(names))


def write_parquet(
    names: Sequence[str], batches: Batches, file: IO[bytes], spool: IO[bytes], progress: Callable[[int], None]
) -> list[str]:
    """The rows wait in `spool` until their types are known. Returns the names of the columns that became structs."""
    import pyarrow.parquet

    columns = [_Column() for _ in names]
    for batch in batches:
        transposed = list(zip(*batch, strict=True))
        for column, values in zip(columns, transposed, strict=True):
            column.see(values)
        msgpack.pack(transposed, spool)
    spool.seek(0)
    fields = [column.field(name, tells_2_from_2_0=True) for column, name in zip(columns, distinct(names), strict=True)]
    schema, written = pyarrow.schema(fields), 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _row_groups(spool, schema):
            writer.write_table(group)
            progress(written := written + len(group))
    return [field.name for field in fields if pyarrow.types.is_struct(field.type)]


def is_mixed(field: Any) -> bool:
    """Whether it was written from values of several types."""
    from pyarrow import types

    mark = (field.metadata or {}).get(_MIXED)  # A tool that changes a column's type may keep its metadata.
    return bool(types.is_struct(field.type) if mark == _AS_STRUCT else mark and types.is_float64(field.type))


def restored(field: Any, values: list[Any]) -> list[Any]:
    """What was written to a field that `is_mixed`."""
    if field.metadata[_MIXED] == _AS_DOUBLES:
        return [int(each) if each is not None and each.is_integer() and abs(each) <= 2**53 else each for each in values]
    return [each and next((member for member in each.values() if member is not None), None) for each in values]


class _Column:
    """What its values so far demand of its type."""

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self._has_wide_integers = self._has_whole_reals = False

    def see(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {NoneType}
        self.kinds |= kinds
        if int in kinds and not self._has_wide_integers:
            self._has_wide_integers = max(abs(each) for each in values if type(each) is int) > 2**53
        if float in kinds and not self._has_whole_reals:
            self._has_whole_reals = any(
                each.is_integer() for each in values if type(each) is float and abs(each) <= 2**53
            )

    def field(self, name: str, *, tells_2_from_2_0: bool) -> Any:
        import pyarrow

        kinds = [kind for kind in _ARROW_TYPES if kind in self.kinds]
        if len(kinds) < 2:
            return pyarrow.field(name, _ARROW_TYPES[kinds[0]] if kinds else "null")
        if kinds == [int, float] and not self._has_wide_integers and not (tells_2_from_2_0 and self._has_whole_reals):
            return pyarrow.field(name, "float64", metadata={_MIXED: _AS_DOUBLES})
        members = pyarrow.struct([(_MEMBERS[kind], _ARROW_TYPES[kind]) for kind in kinds])
        return pyarrow.field(name, members, metadata={_MIXED: _AS_STRUCT})


def _array(values: Sequence[Any], field: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_struct(field.type):
        values = [None if each is None else {_MEMBERS[type(each)]: each} for each in values]
    return pyarrow.array(values, field.type)


def _row_groups(spool: IO[bytes], schema: Any) -> Iterator[Any]:
    import pyarrow

    batches, size = [], 0
    for columns in msgpack.Unpacker(spool, max_buffer_size=0):
        batches.append(pyarrow.record_batch(list(map(_array, columns, schema)), schema=schema))
        if (size := size + batches[-1].nbytes + len(columns[0])) >= _ROW_GROUP_BYTES:  # NULLs take no bytes.
            yield pyarrow.Table.from_batches(batches)
            batches, size = [], 0
    if batches:
        yield pyarrow.Table.from_batches(batches)
