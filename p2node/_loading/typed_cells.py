"""Cells that have types of their own, which they keep wherever the column allows."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from p2node._exporting.json_text import INFINITY, blob_out
from p2node._loading.conversion import SQLITE_NUMBER, Column, Misfit, Type, from_number, from_text
from p2node._loading.format import Convert
from p2node._loading.numbers import INTEGERS, MISSING, parse_number
from p2node._loading.records import Chunk, Note, Options, shown

_NUMBERS = {"integer", "wide", "float"}
_PLAIN_KINDS = {float: "float", str: "text", list: "text", dict: "text", bytes: "blob", bool: "integer"}
_UNCHANGED = {Type.INTEGER: int, Type.REAL: float, Type.TEXT: str, Type.BLOB: bytes}
_MOST_ZEROS = 100
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Marker(str):
    """A workbook's text such as #N/A, which is NULL among numbers, as it is in delimited text."""


class TypedCells:
    """`declared` has, for each column, the Python types that the file's schema promises."""

    def __init__(self, options: Options, note: Note, declared: Iterable[Iterable[type]] = ()) -> None:
        self._nulls, self._mark, self._note = options.nulls, options.decimal or ".", note
        self._kinds = [{_PLAIN_KINDS.get(each, "integer") for each in types} for types in declared]
        self._noted: set[str] = set()

    def see(self, chunk: Chunk) -> None:
        while len(self._kinds) < len(chunk.columns):
            self._kinds.append(set())
        for kinds, cells in zip(self._kinds, chunk.columns, strict=False):
            kinds.update(_kind(cell) for cell in cells if not self._is_null(cell))

    def decide(self, wanted: Mapping[int, Column], chunks: Sequence[Chunk]) -> None:
        pass

    def type(self, place: int) -> Type:
        kinds = self._kinds[place]
        if "blob" in kinds:
            return Type.BLOB if len(kinds) == 1 else Type.ANY
        if not kinds & _NUMBERS:
            return Type.MARKERS if kinds == {"marker"} else Type.TEXT if kinds else Type.UNKNOWN
        if "text" in kinds or {"wide", "float"} <= kinds:
            return Type.ANY
        return Type.TEXT if "long" in kinds else Type.REAL if "float" in kinds else Type.INTEGER

    def explain(self, inferred: Mapping[int, Column], first: Chunk) -> None:
        for place, column in inferred.items():
            if column.type is Type.ANY:
                self._note(f"column {column.name} has values of several types, so it declares none.")
            elif "long" in self._kinds[place]:
                self._note(f"column {column.name} is text, because it has numbers that need more than 64 bits.")
            elif column.type is Type.TEXT and place < len(first.columns):
                self._explain_text(column, [cell for cell in first.columns[place] if cell])

    def _explain_text(self, column: Column, cells: list[Any]) -> None:
        if cells and all(isinstance(cell, str) and _is_figure(cell) for cell in cells):
            self._note(f"column {column.name} is text, because the file has figures such as {shown(cells[0])} as text.")
        elif len(cells) == 1 and isinstance(cells[0], list) and all(isinstance(each, dict) for each in cells[0]):
            self._note(f"column {column.name} holds a whole array. For a row for each object, load that array alone.")

    def converters(self, columns: Mapping[int, Column]) -> dict[int, Convert]:
        return {place: partial(self._convert, column, self._kinds[place]) for place, column in columns.items()}

    def finish(self, last: Chunk) -> None:
        pass

    def _is_null(self, cell: Any) -> bool:
        return cell is None or (isinstance(cell, str) and cell in self._nulls)

    def _convert(self, column: Column, seen: set[str], cells: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        types = set(map(type, cells)) - {type(None)}
        if types <= {_UNCHANGED.get(column.type)} and not self._nulls and _are_short(cells, types):
            return cells, True
        values = [None if self._is_null(cell) else self._value(column, seen, cell) for cell in cells]
        is_foreseen = all(_kind(cell) in seen for cell in cells if not self._is_null(cell))
        return values, is_foreseen and Misfit not in map(type, values)

    def _value(self, column: Column, seen: set[str], cell: Any) -> Any:
        if isinstance(cell, int | float | Decimal):
            return self._from_number(column, cell)
        if isinstance(cell, Marker):
            is_among_numbers = column.type in (Type.INTEGER, Type.REAL) or (
                column.type is Type.ANY and "text" not in seen and bool(seen & _NUMBERS)
            )
            cell = None if is_among_numbers else str(cell)
        elif isinstance(cell, list | dict):
            try:
                cell = _json(cell)
            except RecursionError:
                return Misfit(f"the value in column {column.name} is nested too deeply.")
        if cell is None or column.type not in (Type.INTEGER, Type.REAL, Type.NUMERIC):
            return cell
        if isinstance(cell, str) and (column.is_forced or SQLITE_NUMBER.fullmatch(cell)):  # SQLite would convert it.
            return from_text(column, cell, self._mark if column.is_forced else ".")
        if column.is_forced:
            return Misfit(f"the blob in column {column.name} is not a number.")
        if column.type is not Type.NUMERIC and column.name not in self._noted:
            self._noted.add(column.name)
            self._note(
                f"column {column.name} is for numbers, but keeps {shown(str(cell))} as it is. "
                f"To allow only numbers, give {column.type_flag(column.type.value)}."
            )
        return cell

    def _from_number(self, column: Column, cell: int | float | Decimal) -> Any:
        if column.type is Type.TEXT:
            return _json(cell)
        number = _exact(cell)
        if column.type in (Type.ANY, Type.BLOB, Type.UNKNOWN):
            return _json(cell) if number is None else number
        if number is None and column.is_forced and math.isfinite(nearest := float(Decimal(cell))):
            number = nearest
        if number is None:
            return Misfit(
                f"{shown(_json(cell))} in column {column.name} has more digits than the column keeps. "
                f"To round it, give {column.type_flag('real')}. To keep it as it is, load it into a TEXT column."
            )
        return from_number(column, number, str(cell))


def marked(text: str) -> str:
    return Marker(text) if text.strip() in MISSING else text


def _is_figure(text: str) -> bool:
    return any(parse_number(text.strip("$€£¥% "), mark) is not None for mark in ".,")


def _are_short(cells: Sequence[Any], types: set[type]) -> bool:
    return int not in types or max(map(abs, filter(None, cells)), default=0) <= 2**53


def _exact(cell: int | float | Decimal) -> int | float | None:
    """As one of SQLite's numbers, if that gives the same digits back."""
    if isinstance(cell, float):
        return cell
    if isinstance(cell, int) or cell.as_tuple().exponent == 0:
        return int(cell) if INTEGERS.start <= cell < INTEGERS.stop else None
    return float(cell) if Decimal(repr(float(cell))) == cell else None


def _kind(cell: Any) -> str:
    if kind := _PLAIN_KINDS.get(type(cell)):
        return kind
    if isinstance(cell, Marker):
        return "marker"
    if (number := _exact(cell)) is None:
        return "long"
    return "float" if isinstance(number, float) else "integer" if abs(number) <= 2**53 else "wide"


def _json(value: Any) -> str:
    """`json.dumps` has no way to write all the digits of a decimal."""
    with suppress(TypeError, ValueError):
        return _encode(value)
    if isinstance(value, dict):
        return "{" + ",".join([f"{_json(key)}:{_json(each)}" for key, each in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, bytes):
        return _json(blob_out(value))
    if isinstance(value, Decimal):
        return f"{value:f}" if abs(value.adjusted()) < _MOST_ZEROS else str(value)
    return "null" if math.isnan(value) else "-" * (value < 0) + INFINITY
