"""One column of a delimited file into values."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import repeat
from operator import itemgetter
from typing import Any

from p2node._loading.conversion import SQLITE_NUMBER, Column, Misfit, Notation, Type, all_fit, from_text
from p2node._loading.numbers import INFINITIES, MISSING, Number, parse_number, parse_plain
from p2node._loading.quoting import BLOB, QUOTED, UNGUARDED, is_guarded
from p2node._loading.records import Note, Options, shown
from p2node._loading.spellings import Spellings


@dataclass
class TextConverter:
    column: Column
    notation: Notation
    spellings: Spellings
    options: Options
    note: Note
    _: KW_ONLY
    is_declared: bool  # By a table or by --type, so that its type is no guess.
    is_exact: bool  # As `Delimited.is_exact`.
    has_only_numbers: bool  # So far.
    memory_cells: int

    def __post_init__(self) -> None:
        self._is_number = self.column.type.is_number
        self.spellings.may_forget = self.is_declared and self.column.type is not Type.ANY  # A clash is only noted.
        has_markers = self._is_number or (self.column.type is Type.ANY and self.has_only_numbers)
        nulls = self.options.nulls | {QUOTED + each for each in self.options.nulls}
        self._empties: dict[str, Any] = dict.fromkeys(nulls | (MISSING if has_markers else {""}))
        self._known = dict(self._empties)  # Most columns repeat their cells, and a look-up is the cheapest conversion.

    def convert(self, cells: Sequence[str]) -> tuple[Sequence[Any], bool]:
        """The values, and whether the column's type holds them all."""
        if self.column.type is Type.TEXT:
            text = "".join(cells) if self.is_exact else ""
            if not self.options.nulls and all(cells) and QUOTED + "'" not in text and "\\x" not in text:
                return (list(map(str.removeprefix, cells, repeat(QUOTED))) if QUOTED in text else cells), True
            if QUOTED not in text and "\\x" not in text:
                return list(map(self._empties.get, cells, cells)), True
        try:
            return _look_up(cells, self._known), True
        except KeyError:
            fits = self._learn(sorted(set(cells).difference(self._known)))
        values = _look_up(cells, self._known)
        if not fits or not self._is_number or len(self._known) > self.memory_cells:  # Other cells may be long.
            self._known = dict(self._empties)
        return values, fits

    def _learn(self, cells: list[str]) -> bool:
        if self._is_number and (numbers := self._all_numbers(cells)) and not self.spellings.clashes(cells, numbers):
            self._known.update(
                zip(cells, map(float, numbers) if self.column.type is Type.REAL else numbers, strict=True)
            )
            return True
        values = {cell: self._quoted(cell[1:]) if cell[:1] == QUOTED else self._bare(cell) for cell in cells}
        self._known.update(values)
        return all_fit(self.column, values.values())

    def _all_numbers(self, cells: list[str]) -> Sequence[Number] | None:
        """A shortcut for cells that leave nothing to judge."""
        plain = parse_plain(cells, self.notation.mark)
        if self.column.type is Type.INTEGER:
            return plain if plain and isinstance(plain[0], int) else None
        if plain or self.notation.mark != ".":
            return plain
        with suppress(ValueError):
            floats = list(map(float, cells))
            if list(map(repr, floats)) == cells and all(map(math.isfinite, floats)):
                return floats
        return None

    def _quoted(self, text: str) -> Any:
        if is_guarded(text, self._is_number, self.options.raw):
            if not self.options.raw:
                self.note(UNGUARDED)
            text = text[1:]
        if self.column.type not in (Type.INTEGER, Type.REAL, Type.NUMERIC):
            return text
        if not text and (self.column.is_forced or not self.is_declared):
            return None
        if self.column.is_forced or not self.is_declared or SQLITE_NUMBER.fullmatch(text):
            return self._number(text)
        if self._is_number:
            self.note(f"column {self.column.name} is for numbers, but has cells in quotes that are stored as text.")
        return text

    def _bare(self, cell: str) -> Any:
        kind = self.column.type
        may_be_blob = self.is_declared and not self.column.is_forced if kind is not Type.BLOB else True
        if self.is_exact and may_be_blob and BLOB.fullmatch(cell):
            if kind not in (Type.BLOB, Type.ANY):
                self.note(f"column {self.column.name} has cells like \\x00ff, which are stored as blobs. Quote text.")
            return bytes.fromhex(cell[2:])
        if kind is Type.BLOB and not self.is_declared:
            return Misfit(f"{shown(cell)} in column {self.column.name} is not a blob. {self.column.advice_to_keep}")
        if kind is Type.ANY:
            return self._untyped(cell)
        if kind in (Type.TEXT, Type.BLOB):
            return cell
        if cell in INFINITIES and kind is not Type.UNKNOWN:
            return INFINITIES[cell]
        return self._number(cell)

    def _untyped(self, cell: str) -> Any:
        """Among other things than numbers, a cell is a number only if that would be written in the same way."""
        number = INFINITIES.get(cell) or parse_number(cell, self.notation.mark)
        if number is None or not all(self.notation.allows(sign) for sign in ".," if sign in cell):
            return cell if cell.strip() else None
        is_safe = self.has_only_numbers and not self.spellings.clashes([cell.strip()], [number])
        return number if is_safe or (self.is_exact and repr(number) == cell) else cell

    def _number(self, cell: str) -> Any:
        value = from_text(self.column, cell, self.notation.mark)
        if not isinstance(value, int | float):
            return value
        where = f"{shown(cell)} in column {self.column.name}"
        if not all(self.notation.allows(sign) for sign in ".," if sign in cell):
            if self.column.type is Type.NUMERIC:
                return cell
            return Misfit(
                f"{where} is {value} only with --decimal '{self.notation.mark}'. {self.column.advice_to_keep}"
            )
        if not self.column.is_forced and (other := self.spellings.clashes([cell.strip()], [value])):
            if not self.is_declared:
                flag = self.column.type_flag("real")
                return Misfit(
                    f"{where} would equal {shown(other)}. To allow that, give {flag}. {self.column.advice_to_keep}"
                )
            assert self.spellings.first_clash
            pair = " and ".join(map(shown, self.spellings.first_clash))
            self.note(f"column {self.column.name} is for numbers, so {pair} are stored alike.")
        return value


def _look_up(cells: Sequence[str], values: dict[str, Any]) -> Sequence[Any]:
    return itemgetter(*cells)(values) if len(cells) > 1 else [values[cell] for cell in cells]
