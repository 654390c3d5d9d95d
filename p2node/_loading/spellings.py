"""Finds cells that differ but are the same number, such as the versions 3.1 and 3.10, in bounded memory."""

import marshal
import re
import sqlite3
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

from p2node._loading.names import column_names, matched
from p2node._loading.numbers import Number
from p2node._loading.records import InputError

MEMORY_CELLS = 200_000  # Of all columns together.
_COLUMN_CELLS = 20_000
_PARAMETERS = 900  # Of one statement.
# No two cells of one form are the same number. A float keeps 15 digits.
_WHOLE = "(?!-0\n)-?+(?:[1-9][0-9]*+|0)"
_SHORT = "(?=.{{1,15}}+\n)" + _WHOLE
_FORMS = _WHOLE, _SHORT + "[{mark}][0-9]{{{decimals}}}", _SHORT + "(?:[{mark}][0-9]++(?<!0))?+"
_Test: TypeAlias = Callable[[list[str], Sequence[Number]], bool]


class Spellings:
    """Of one column, as read with one decimal mark.

    Numbers that do not fit in memory are set aside. Only a column that mixes forms, as 3.10 and 4.5 do, needs them
    again, and pays for an index.
    """

    def __init__(self, ledger: "Ledger", key: int, mark: str, memory_cells: int) -> None:
        self._ledger, self._key, self._mark, self._memory_cells = ledger, key, mark, memory_cells
        self._cells: dict[Number, str] = {}
        self._has_all = True  # In memory.
        self._has_form: _Test | None = None  # All cells so far have it.
        self.first_clash: tuple[str, str] | None = None
        self.may_forget = False

    def clashes(self, cells: list[str], numbers: Sequence[Number]) -> str | None:
        """The earlier spelling of one of these numbers, if it is another."""
        if len(self._cells) > self._memory_cells:
            if not self.may_forget:
                self._set_aside()
            self._cells = {}
        if not self._has_all and not self.may_forget:
            if self._has_form and self._has_form(cells, numbers):
                self._ledger.set_aside(self._key, cells, numbers)
                return None
            self._has_form = None
            self._cells |= self._ledger.recall(self._key, numbers)
        earlier = list(map(self._cells.setdefault, numbers, cells))
        if earlier != cells:
            for before, cell in zip(earlier, cells, strict=True):
                # Rounding leaves -0.0 among measures.
                if before != cell and (before.lstrip("-") != cell.lstrip("-") or cell.lstrip("-") == "0"):
                    self.first_clash = self.first_clash or (before, cell)
                    return before
        return None

    def _set_aside(self) -> None:
        cells, numbers = list(self._cells.values()), list(self._cells)
        if self._has_all:
            decimals = len(cells[0].partition(self._mark)[2])
            patterns = [f"(?:{form}\n)*+".format(mark=self._mark, decimals=decimals) for form in _FORMS]
            tests: list[_Test] = [*(partial(_all_match, re.compile(each)) for each in patterns), _are_as_python_prints]
            self._has_all, self._has_form = False, next((test for test in tests if test(cells, numbers)), None)
        self._ledger.set_aside(self._key, cells, numbers)


def _all_match(pattern: re.Pattern[str], cells: list[str], _: Sequence[Number]) -> bool:
    return bool(pattern.fullmatch("\n".join([*cells, ""])))


def _are_as_python_prints(cells: list[str], numbers: Sequence[Number]) -> bool:
    return list(map(repr, map(float, numbers))) == cells


class Ledger:
    """The spellings of all the files that go into one table."""

    def __init__(self) -> None:
        self._columns: dict[str, dict[str, Spellings]] = {}

    def spellings(self, headings: Sequence[str]) -> list[dict[str, Spellings]]:
        """For each of a file's columns, by decimal mark."""
        names = matched(column_names(headings), list(self._columns)).values()
        share = min(MEMORY_CELLS // len(headings), _COLUMN_CELLS)
        for name in names:
            if name not in self._columns:
                keys = enumerate(".,", 2 * len(self._columns))
                self._columns[name] = {mark: Spellings(self, key, mark, share) for key, mark in keys}
        return [self._columns[name] for name in names]

    def set_aside(self, key: int, cells: list[str], numbers: Sequence[Number]) -> None:
        self._run("INSERT INTO heap VALUES (?, ?)", [(key, marshal.dumps((list(numbers), "\n".join(cells))))])

    def recall(self, key: int, numbers: Sequence[Number]) -> dict[Number, str]:
        """The first spellings of those of the numbers that were set aside."""
        while heap := self._select("SELECT rowid, cells FROM heap WHERE key = ? LIMIT 1", key):
            ((rowid, packed),) = heap
            aside, text = marshal.loads(packed)
            pairs = sorted(zip(aside, text.split("\n"), strict=False))
            self._run(f"INSERT OR IGNORE INTO spelled VALUES ({key}, ?, ?)", pairs)
            self._run("DELETE FROM heap WHERE rowid = ?", [(rowid,)])
        found: dict[Number, str] = {}
        for start in range(0, len(numbers), _PARAMETERS):
            part = numbers[start : start + _PARAMETERS]
            query = f"SELECT number, cell FROM spelled WHERE key = ? AND number IN ({','.join('?' * len(part))})"
            found.update(self._select(query, key, *part))
        return found

    def _select(self, sql: str, *parameters: Number) -> list[Any]:
        return self._db.execute(sql, parameters).fetchall()

    def _run(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        try:
            with self._db:
                self._db.executemany(sql, rows)
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot write a temporary file: {error}. Make room, or set TMPDIR.") from None

    @cached_property
    def _db(self) -> sqlite3.Connection:
        db = sqlite3.connect("", check_same_thread=False)  # Temporary. One thread reads the sample, another the rest.
        weakref.finalize(self, db.close).atexit = False  # That thread may outlive the program's end.
        db.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE heap (key INTEGER, cells BLOB);
            CREATE INDEX heap_by_key ON heap (key);
            CREATE TABLE spelled (key INTEGER, number, cell TEXT, PRIMARY KEY (key, number)) WITHOUT ROWID;
        """)
        return db
