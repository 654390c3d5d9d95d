"""A column's cells into values of its type."""

import re
import shlex
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

from p2node._loading.numbers import MISSING, Number, parse_number
from p2node._loading.records import shown

SQLITE_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)


class Type(Enum):
    INTEGER = "integer"
    REAL = "real"
    TEXT = "text"
    BLOB = "blob"
    UNKNOWN = "unknown"  # Every cell so far was empty.
    MARKERS = "markers"  # Only such as NA so far: NULL if another file has numbers there, and otherwise text.
    ANY = "any"  # No declared type: each value is stored as it is.
    NUMERIC = "numeric"  # For a column such as a DATE, in which SQLite turns into a number whatever looks like one.

    @property
    def is_number(self) -> bool:
        return self in (Type.INTEGER, Type.REAL)

    @property
    def declaration(self) -> str:
        return self.name if self in (Type.INTEGER, Type.REAL, Type.TEXT, Type.BLOB) else ""


def type_for(declaration: str) -> Type:
    """By SQLite's rules of affinity."""
    for pattern, kind in (
        ("INT", Type.INTEGER),
        ("CHAR|CLOB|TEXT", Type.TEXT),
        ("BLOB|^(ANY)?$", Type.ANY),
        ("REAL|FLOA|DOUB", Type.REAL),
        ("^(NUM|DEC)", Type.INTEGER),  # Its affinity treats numbers the same.
    ):
        if re.search(pattern, declaration.upper()):
            return kind
    return Type.NUMERIC


class Misfit(str):
    """In place of a value: why the cell cannot be stored."""


class Column(NamedTuple):
    name: str
    type: Type
    is_forced: bool = False  # By --type.

    def type_flag(self, type_name: str) -> str:
        return "--type " + shlex.quote(f"{self.name}={type_name}")

    @property
    def advice_to_keep(self) -> str:
        return f"To keep it as it is, load into a new table with {self.type_flag('text')}."


class Notation(NamedTuple):
    """How a column writes its numbers."""

    mark: str | None = None  # The decimal mark, if that is known.
    is_grouped: bool = False  # Whether the other of point and comma separates thousands.

    def allows(self, sign: str) -> bool:
        return sign == self.mark or self.is_grouped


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
    if column.type is Type.NUMERIC and not SQLITE_NUMBER.fullmatch(cell):
        return cell
    if cell.strip() in MISSING:
        return None
    where = f"{shown(cell)} in column {column.name}"
    if (number := parse_number(cell, mark, is_forced=True)) is not None:
        flag = column.type_flag("integer" if isinstance(number, int) else "real")
        return Misfit(f"{where} would become {number}. To allow that, give {flag}. {column.advice_to_keep}")
    for other_mark in ".,":
        if parse_number(cell, other_mark, is_forced=True) is not None:
            return Misfit(f"{where} is a number only with --decimal '{other_mark}'. {column.advice_to_keep}")
    return Misfit(f"{where} is not a number. If it means NULL, give it as --null. {column.advice_to_keep}")


def from_number(column: Column, number: Number, cell: str) -> Number | Misfit:
    where = f"{shown(cell)} in column {column.name}"
    if column.type is Type.REAL:
        if float(number) != number and not column.is_forced:
            return Misfit(f"{where} has more digits than a REAL keeps. {column.advice_to_keep}")
        return float(number)
    if column.type is Type.INTEGER and column.is_forced and isinstance(number, float):
        is_whole = number.is_integer() and abs(number) < 2**53
        return int(number) if is_whole else Misfit(f"{where} is not an integer of 64 bits.")
    return number  # An INTEGER column keeps a fraction as it is.
