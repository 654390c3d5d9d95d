"""Writes a result as it arrives, as a table, CSV or JSON."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any, TypeAlias

from p2node._columns import Layout, pad, width_of
from p2node._terminal import printable

Batches: TypeAlias = Iterable[Sequence[Sequence[Any]]]
# The last argument is the terminal's width, or None for a pipe or a file.
Format: TypeAlias = Callable[[Sequence[str], Batches, int | None], Iterator[str]]

_JSON_WORDS = {"None": "null", "inf": "9e999", "-inf": "-9e999"}  # JSON has no infinity, but parsers round these to it.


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
        if bytes in map(type, chain.from_iterable(batch)):
            batch = [[each.hex() if type(each) is bytes else each for each in row] for row in batch]
        # The writer quotes only the line breaks that are in its own terminator, so that must hold both kinds.
        lines: list[str] = []
        csv.writer(SimpleNamespace(write=lines.append)).writerows(batch)
        text = "\n".join([*map(str.removesuffix, lines, repeat("\r\n")), ""])
        yield printable(text) if terminal_width else text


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
    return _JSON_WORDS.get(text := repr(value), text)


def _json_column(values: Sequence[Any]) -> Iterable[str]:
    """As `_json` of each, with shortcuts for a column of one type."""
    kinds = set(map(type, values))
    if kinds <= {int, float, type(None)}:
        texts = list(map(repr, values))
        return map(_JSON_WORDS.get, texts, texts)
    return map(json.encoder.encode_basestring if kinds == {str} and "".join(values).isprintable() else _json, values)


def json_objects(names: Sequence[str]) -> Callable[[Sequence[Any]], str]:
    """A function that writes a row as an object."""
    form = _object_form(names)
    return lambda row: form % tuple(map(_json, row))


def _object_form(names: Sequence[str]) -> str:
    return "{" + ", ".join(_json(name).replace("%", "%%") + ": %s" for name in _distinct(names)) + "}"


def as_json(names: Sequence[str], batches: Batches, terminal_width: int | None) -> Iterator[str]:
    """A result that fails midway lacks its closing bracket, so that no parser takes it for complete."""
    form, opening = _object_form(names), "["
    for batch in batches:
        columns = map(_json_column, zip(*batch, strict=True))
        yield opening + ",\n ".join(map(form.__mod__, zip(*columns, strict=True)))
        opening = ",\n "
    yield "[]\n" if opening == "[" else "]\n"


FORMATS: dict[str, Format] = {"table": as_table, "csv": as_csv, "json": as_json}
