"""A try at a user's SQL within a step. It is held to a small budget, and past that the work goes to the background.

SQLite can be interrupted only between instructions, and one call of a function can take any time. So the values that it
may touch are bounded too, and the more tightly the faster a function's cost grows with them.
A function in Python cannot be bounded at all, so a try ends where it would call one.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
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

_CHECKS = 5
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


@contextmanager
def briefly(connection: apsw.Connection, budget: Budget) -> Iterator[None]:
    """Any error of SQLite's within this block may be due to the budget, except that of a constraint."""
    checks = iter(range(_CHECKS))  # SQLite counts on from a statement's earlier runs, so the first may come at once.
    connection.set_progress_handler(lambda: next(checks, None) is None, budget.instructions // _CHECKS)
    value_bytes = connection.limit(apsw.SQLITE_LIMIT_LENGTH, budget.value_bytes or TIGHTEST.value_bytes)
    pattern_bytes = connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, _PATTERN_BYTES)
    before = MUST_STOP.set(lambda: True)
    try:
        yield
    finally:
        MUST_STOP.reset(before)
        connection.set_progress_handler(None)
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, value_bytes)
        connection.limit(apsw.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, pattern_bytes)
