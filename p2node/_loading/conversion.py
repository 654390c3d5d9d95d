"""A column's cells into values of its type."""

import re
import shlex
from collections.abc import Iterable, Sequence
from enum import Enum
from operator import itemgetter
from typing import Any, NamedTuple

from p2node._loading.numbers import MISSING, Number, parse_number, parse_plain
from p2node._loading.records import shown

_SQLITE_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)


class Type(Enum):
    INTEGER = "integer"
    REAL = "real"
    TEXT = "text"
    BLOB = "blob"
    UNKNOWN = "unknown"  # Every cell so far was empty.
    ANY = "any"  # JSON numbers and strings, each as it is.
    NUMERIC = "numeric"  # For a column such as a DATE, in which SQLite turns into a number whatever looks like one.

    @property
    def declaration(self) -> str:
        return self.name if self in (Type.INTEGER, Type.REAL, Type.TEXT, Type.BLOB) else ""


class Misfit(str):
    """In place of a value: why the cell cannot be stored."""


class Column(NamedTuple):
    name: str
    type: Type
    is_forced: bool = False  # By --type.

    def type_flag(self, type_name: str) -> str:
        return "--type " + shlex.quote(f"{self.name}={type_name}")


class Converter:
    """Gives a column's values, and whether its type holds them all."""

    def __init__(self, column: Column, mark: str | None, nulls: frozenset[str], memory_cells: int) -> None:
        self._column, self._mark, self._nulls, self._memory_cells = column, mark, nulls, memory_cells
        self._is_number = column.type in (Type.INTEGER, Type.REAL)
        self._empties: dict[str, Any] = dict.fromkeys(nulls | (MISSING if self._is_number else {""}))
        self._known = dict(self._empties)  # Most columns repeat their cells, and a look-up is the cheapest conversion.

    def from_texts(self, cells: Sequence[str]) -> tuple[Sequence[Any], bool]:
        if self._column.type is Type.TEXT:
            return (list(map(self._empties.get, cells, cells)) if self._nulls or not all(cells) else cells), True
        try:
            return _look_up(cells, self._known), True
        except KeyError:
            fits = self._learn(set(cells).difference(self._known))
        values = _look_up(cells, self._known)
        if not fits or len(self._known) > self._memory_cells:
            self._known = dict(self._empties)
        return values, fits

    def _learn(self, cells: set[str]) -> bool:
        is_real = self._column.type is Type.REAL
        plain = parse_plain(cells, self._mark) if self._is_number else None
        if plain and (is_real or isinstance(plain[0], int)):
            self._known.update(zip(cells, map(float, plain) if is_real else plain, strict=True))
            return True
        values = {cell: from_text(self._column, cell, self._mark) for cell in cells}
        self._known.update(values)
        return all_fit(self._column, values.values())


def _look_up(cells: Sequence[str], values: dict[str, Any]) -> Sequence[Any]:
    return itemgetter(*cells)(values) if len(cells) > 1 else [values[cell] for cell in cells]


def all_fit(column: Column, values: Iterable[Any]) -> bool:
    kinds = set(map(type, values))
    if column.type is Type.UNKNOWN:
        return kinds <= {type(None)}
    return Misfit not in kinds and not (column.type is Type.INTEGER and float in kinds)


def from_text(column: Column, cell: str, mark: str | None) -> Any:
    if column.type in (Type.UNKNOWN, Type.ANY):
        return cell if cell.strip() else None
    if (number := parse_number(cell, mark, column.is_forced)) is not None:
        return from_number(column, number, cell)
    if column.type is Type.NUMERIC and not _SQLITE_NUMBER.fullmatch(cell):
        return cell
    if cell.strip() in MISSING:
        return None
    where = f"{shown(cell)} in column {column.name}"
    if (number := parse_number(cell, mark, is_forced=True)) is not None:
        flag = column.type_flag("integer" if isinstance(number, int) else "real")
        return Misfit(f"{where} would become {number}. To allow that, give {flag}. {_as_text(column)}")
    for other_mark in ".,":
        if parse_number(cell, other_mark, is_forced=True) is not None:
            return Misfit(f"{where} is a number only with --decimal '{other_mark}'. {_as_text(column)}")
    return Misfit(f"{where} is not a number. If it means NULL, give it as --null. {_as_text(column)}")


def from_number(column: Column, number: Number, cell: str) -> Number | Misfit:
    where = f"{shown(cell)} in column {column.name}"
    if column.type is Type.REAL:
        if float(number) != number and not column.is_forced:
            return Misfit(f"{where} has more digits than a REAL keeps. {_as_text(column)}")
        return float(number)
    if column.type is Type.INTEGER and column.is_forced and isinstance(number, float):
        is_whole = number.is_integer() and abs(number) < 2**53
        return int(number) if is_whole else Misfit(f"{where} is not an integer of 64 bits.")
    return number  # An INTEGER column keeps a fraction as it is.


def _as_text(column: Column) -> str:
    return f"To keep it as it is, load into a new table with {column.type_flag('text')}."
