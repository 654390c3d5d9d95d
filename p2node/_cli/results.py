"""Writes a result as it arrives, as a table, CSV or JSON."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

from p2node._columns import Layout, pad, width_of
from p2node._terminal import printable

Batches: TypeAlias = Iterable[Sequence[Sequence[Any]]]
# The last argument is the terminal's width, or None for a pipe or a file.
Format: TypeAlias = Callable[[Sequence[str], Batches, int | None], Iterator[str]]


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else printable(value).replace("\n", "\\n").replace("\t", "\\t")
    return "NULL" if value is None else f"x'{value.hex()}'" if isinstance(value, bytes) else repr(value)


def as_table(names: Sequence[str], batches: Batches, terminal_width: int | None) -> Iterator[str]:
    """The first batch sets the widths. No value is cut: rows too wide for the terminal get a line for each column."""
    batches, titles = iter(batches), [_cell(name) for name in names]
    first = next(batches, ())
    layout = Layout(names, first, _cell)
    widths = layout.widths
    if terminal_width and first and len(names) > 1 and sum(widths) + 2 * (len(widths) - 1) > terminal_width:
        yield from _as_records(titles, chain([first], batches))
        return
    rules = ["-" * min(width, terminal_width or width) for width in widths]
    yield f"{layout.line(titles)}\n{layout.line(rules)}\n"
    for batch in chain([first], batches):
        yield "".join(f"{layout.line(row)}\n" for row in batch)


def _as_records(titles: Sequence[str], batches: Batches) -> Iterator[str]:
    width = max(map(width_of, titles))
    for number, row in enumerate(chain.from_iterable(batches), 1):
        lines = (f"{pad(title, width)}  {_cell(value)}\n" for title, value in zip(titles, row, strict=True))
        yield f"-- row {number}\n" + "".join(lines)


def as_csv(names: Sequence[str], batches: Batches, terminal_width: int | None) -> Iterator[str]:
    """NULL is an empty cell, and a blob is hexadecimal."""
    for batch in chain([[names]], batches):
        lines = []
        for row in batch:
            # The writer quotes only the line breaks that are in its own terminator, so that must hold both kinds.
            csv.writer(line := io.StringIO()).writerow([each.hex() if type(each) is bytes else each for each in row])
            lines.append(line.getvalue()[:-2] + "\n")
        yield printable("".join(lines)) if terminal_width else "".join(lines)


def _distinct(names: Sequence[str]) -> list[str]:
    """An object cannot hold a name twice, so later ones are numbered, as SQLite does in a subquery."""
    keys: list[str] = []
    for name in names:
        key, number = name, 0
        while key in keys or (number and key in names):
            key = f"{name}:{(number := number + 1)}"
        keys.append(key)
    return keys


def _json(value: Any) -> str:
    if isinstance(value, str):
        return json.encoder.encode_basestring(value) if value.isprintable() else json.dumps(value)
    if isinstance(value, bytes):
        return json.dumps({"bytes": value.hex()})
    if isinstance(value, float) and math.isinf(value):  # JSON has no such number, but parsers round this one to it.
        return "9e999" if value > 0 else "-9e999"
    return "null" if value is None else repr(value)


def json_objects(names: Sequence[str]) -> Callable[[Sequence[Any]], str]:
    """A function that writes a row as an object."""
    keys = [f"{_json(name)}: " for name in _distinct(names)]
    return lambda row: "{" + ", ".join(map(str.__add__, keys, map(_json, row))) + "}"


def as_json(names: Sequence[str], batches: Batches, terminal_width: int | None) -> Iterator[str]:
    """A result that fails midway lacks its closing bracket, so that no parser takes it for complete."""
    as_object, opening = json_objects(names), "["
    for batch in batches:
        yield opening + ",\n ".join(map(as_object, batch))
        opening = ",\n "
    yield "[]\n" if opening == "[" else "]\n"


FORMATS: dict[str, Format] = {"table": as_table, "csv": as_csv, "json": as_json}
