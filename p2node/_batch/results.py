"""Where a run's output and rejects go. A file appears whole, or not at all."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import msgpack

from dbops.jobs.records import opened
from p2node._errors import ProgrammingError
from p2node._exporting.csv_text import as_csv
from p2node._new_file import is_stream, output_file, reporting

Record: TypeAlias = dict[Any, Any]
Destination: TypeAlias = str | os.PathLike[str] | list[Record]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BATCH_ROWS = 100


def as_reject(packed: bytes) -> Record:
    """Flat, so that the file can be mended and given to a job."""
    record, step, error, place = opened(packed)
    return {**opened(record), "_step": step, "_error": error, "_place": place}


def check(destination: Destination | None) -> None:
    """Before the run, rather than after."""
    if isinstance(destination, str | os.PathLike) and not is_stream(destination):
        if (suffix := Path(destination).suffix.lower()) in (".parquet", ".xlsx"):
            raise ProgrammingError(f"a job writes no {suffix} files. End the name in .csv, .tsv or .jsonl")
        with reporting(destination), tempfile.TemporaryFile(dir=Path(destination).parent):
            if Path(destination).is_dir():
                raise OSError(0, "it is a folder")


def store(destination: Destination, records: Iterable[Record], raw: bool, on_formula: Callable[[], None]) -> None:
    if isinstance(destination, list):
        destination += list(records)
        return
    if separator := _SEPARATORS.get(Path(destination).suffix.lower()):
        texts = _as_table(records, separator, raw, on_formula)
    else:
        texts = (f"{_json(record)}\n" for record in records)
    with reporting(destination), output_file(destination) as file:
        file.writelines(map(str.encode, texts))


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=bytes.hex)
    except (TypeError, ValueError):
        return _odd_json(value)


def _odd_json(value: Any) -> str:
    """With any keys, and infinities as SQLite writes them."""
    if isinstance(value, dict):
        pairs = [f"{_json(_name(key))}: {_json(each)}" for key, each in value.items()]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    return "9e999" if value == math.inf else "-9e999" if value == -math.inf else "null"


def _as_table(records: Iterable[Record], separator: str, raw: bool, on_formula: Callable[[], None]) -> Iterator[str]:
    """The header needs the fields of all records, so those wait in a temporary file."""
    with tempfile.TemporaryFile() as waiting:
        names: dict[Any, None] = {}
        for record in records:
            names |= dict.fromkeys(record)
            waiting.write(msgpack.packb(msgpack.packb(record)))
        waiting.seek(0)
        rows = ([_cell(record.get(name)) for name in names] for record in map(opened, msgpack.Unpacker(waiting)))
        batches = iter(lambda: list(islice(rows, _BATCH_ROWS)), [])
        if names:
            yield from as_csv(list(map(_name, names)), batches, separator=separator, raw=raw, on_formula=on_formula)


def _cell(value: Any) -> Any:
    return _json(value) if isinstance(value, list | tuple | dict) else value


def _name(key: Any) -> str:
    return key if isinstance(key, str) else key.hex() if isinstance(key, bytes) else _json(key)
