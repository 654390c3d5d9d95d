"""Decides whether an answer is right, when sums may differ in their last digits and ties may fall either way."""

import math
import re
import sqlite3
from collections.abc import Sequence
from typing import Any, TypeAlias

Rows: TypeAlias = Sequence[Sequence[Any]]

_TOLERANCE = 1e-9


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE)
    return bool(one == other)


def _are_close(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(_is_close, one, other))


class Expected:
    """SQLite's answer. The query's last ORDER BY, if it has one, must name columns of its result."""

    def __init__(self, oracle: sqlite3.Connection, sql: str) -> None:
        unlimited, _, limit = sql.partition("\nLIMIT ")
        cursor = oracle.execute(unlimited)
        names = [column[0] for column in cursor.description]
        order = re.search(r"ORDER BY (.*)$", unlimited)
        self._sorted_by = [names.index(term.split()[0]) for term in order[1].split(",")] if order else []
        self._rows = cursor.fetchall()  # Also those past the LIMIT, since one of them may tie with the last.
        self._count = len(self._rows[: int(limit)] if limit else self._rows)

    def _key(self, row: Sequence[Any]) -> list[Any]:
        return [row[place] for place in self._sorted_by]

    def matches(self, rows: Rows) -> bool:
        if len(rows) != self._count:
            return False
        unused = list(self._rows)
        for row, usual in zip(rows, self._rows, strict=False):
            place = next((place for place, other in enumerate(unused) if _are_close(row, other)), None)
            if place is None or not _are_close(self._key(row), self._key(usual)):
                return False
            del unused[place]
        return True
