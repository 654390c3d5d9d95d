"""Where a run's output and rejects go. A file appears whole, or not at all."""

import csv
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import msgpack

from dbops.jobs.records import opened
from p2node._errors import OperationalError

Record: TypeAlias = dict[Any, Any]
Destination: TypeAlias = str | os.PathLike[str] | list[Record]

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def as_reject(packed: bytes) -> Record:
    """Flat, so that the file can be mended and given to a job."""
    record, step, error, place = opened(packed)
    return {**opened(record), "_step": step, "_error": error, "_place": place}


def is_stream(path: str | os.PathLike[str]) -> bool:
    """The standard output, a device or a pipe."""
    return path == "-" or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def check(destination: Destination | None) -> None:
    """Before the run, rather than after."""
    if isinstance(destination, str | os.PathLike) and not is_stream(destination):
        with _reporting(destination), tempfile.TemporaryFile(dir=Path(destination).parent):
            if Path(destination).is_dir():
                raise OSError(0, "it is a folder")


def store(destination: Destination, records: Iterable[Record]) -> None:
    if isinstance(destination, list):
        destination += list(records)
        return
    with _reporting(destination), _whole(destination) as file:
        if separator := _SEPARATORS.get(Path(destination).suffix.lower()):
            _write_table(file, records, separator)
        else:
            file.writelines(f"{_json(record)}\n" for record in records)


@contextmanager
def _reporting(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OperationalError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _whole(name: str | os.PathLike[str]) -> Iterator[IO[str]]:
    if is_stream(name):
        with open(os.dup(1) if name == "-" else name, "w", encoding="utf-8", newline="") as file:
            yield file
        return
    path = Path(name).resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # The cluster is about to drop its copy.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=bytes.hex)
    except (TypeError, ValueError):
        return _odd_json(value)


def _odd_json(value: Any) -> str:
    """With any keys, and infinities as SQLite writes them."""
    if isinstance(value, dict):
        names = [key if isinstance(key := _cell(each), str) else _json(key) for each in value]
        pairs = [f"{_json(name)}: {_json(each)}" for name, each in zip(names, value.values(), strict=True)]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    return "9e999" if value == math.inf else "-9e999" if value == -math.inf else "null"


def _write_table(file: IO[str], records: Iterable[Record], separator: str) -> None:
    """The header needs the fields of all records, so those wait in a temporary file."""
    with tempfile.TemporaryFile() as waiting:
        names: dict[Any, None] = {}
        for record in records:
            names |= dict.fromkeys(record)
            waiting.write(msgpack.packb(msgpack.packb(record)))
        waiting.seek(0)
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerows([map(_cell, names)] if names else [])
        for record in map(opened, msgpack.Unpacker(waiting)):
            writer.writerow([_cell(record.get(name)) for name in names])


def _cell(value: Any) -> Any:
    return (
        value.hex() if isinstance(value, bytes) else _json(value) if isinstance(value, list | tuple | dict) else value
    )
