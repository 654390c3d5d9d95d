"""A try at a user's SQL within a step. It is held to a small budget, and past that the work goes to the background.

SQLite can be interrupted only between instructions, and one call of a function can take any time. So the values that it
may touch are bounded too, and the more tightly the faster a function's cost grows with them.
A function in Python cannot be bounded at all, so a try ends where it would call one.
"""

import re
from functools import partial
from typing import NamedTuple

import apsw

from elements.state.sql_functions import MUST_STOP, SQL_FUNCTIONS


class Budget(NamedTuple):
    """A smaller one is a tighter one."""

    value_bytes: int
    instructions: int  # Of SQLite's virtual machine.


LINEAR = Budget(32_768, 40_000)
_SEARCHING = Budget(4096, 4000)
TIGHTEST = Budget(256, 4000)
_IN_PYTHON = Budget(0, 4000)

_PASSES = (False,) * 5  # What the checks of a budget say before the one that stops the statement.
_PATTERN_BYTES = 64
_MAY_BE_SLOW = re.compile(rb"like|glob|instr|replace|trim|unhex|_patch")
_CALLS = re.compile(rb'\b(\w++)["`\]]?\s*(?:\(|/\*|--)')
_SEARCHES = re.compile(rb"\b(?:like|glob|instr|replace(?!\s+into))\b")
_COMPARES_EACH_WITH_EACH = re.compile(rb'\b(?:[lr]?trim|unhex|jsonb?_patch)\b(?!\s*\(\s*(?:\w+|"\w+")\s*\))')


def budget_for(text: str | bytes) -> Budget:
    """By the functions that the SQL in this text may call."""
    folded = (text.encode() if isinstance(text, str) else text).lower()
    if b"regexp" in folded or (len(SQL_FUNCTIONS) > 1 and _calls_plugin(folded)):
        return _IN_PYTHON
    if not _MAY_BE_SLOW.search(folded):
        return LINEAR
    return TIGHTEST if _COMPARES_EACH_WITH_EACH.search(folded) else _SEARCHING if _SEARCHES.search(folded) else LINEAR


def _calls_plugin(folded: bytes) -> bool:
    return any(name.decode() in SQL_FUNCTIONS for name in _CALLS.findall(folded))


class briefly:
    """Any error of SQLite's within this block may be due to the budget, except that of a constraint."""

    def __init__(self, connection: apsw.Connection, budget: Budget) -> None:
        self._connection, self._budget = connection, budget

    def __enter__(self) -> None:
        connection, budget = self._connection, self._budget
        # SQLite counts on from a statement's earlier runs, so the first check may come at once.
        connection.set_progress_handler(partial(next, iter(_PASSES), True), budget.instructions // len(_PASSES))
        self._value_bytes = connection.limit(apsw.SQLITE_LIMIT_LENGTH, budget.value_bytes or TIGHTEST.value_bytes)
        self._pattern_bytes = connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, _PATTERN_BYTES)
        self._before = MUST_STOP.set(lambda: True)

    def __exit__(self, *_: object) -> None:
        connection = self._connection
        MUST_STOP.reset(self._before)
        connection.set_progress_handler(None)
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, self._value_bytes)
        connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, self._pattern_bytes)
