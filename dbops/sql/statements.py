"""The door for SQL text."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from dbops.sql import ddl, explain, selects, writes
from dbops.sql.analysis import Statement, analyse
from dbops.sql.errors import SqlError
from dbops.sql.needs import Attempt, Done, Refresh, Steps
from dbops.sql.text import Bindings, Parameters, check_text, first_word

_Result = TypeVar("_Result")

_DEFINITIONS = ("CREATE", "DROP", "ALTER")
_REFUSED = (
    *("BEGIN", "COMMIT", "END", "ROLLBACK", "SAVEPOINT", "RELEASE"),
    *("ATTACH", "DETACH", "VACUUM", "ANALYZE", "REINDEX"),
)
# The faults that a newer schema may mend.
_UNKNOWN_NAME = re.compile(
    r"no such (table|column|index)|cannot join using|table .* has (no column named|\d+ columns but)"
    r"|ON CONFLICT clause does not match|\S+ (ORDER|GROUP) BY term out of range"
)


def run(attempt: Attempt, sql: str, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Done]:
    word, rest = first_word(sql)
    if not word:
        return Done()
    if word in _DEFINITIONS:
        check_text(sql)
        if many:
            raise SqlError("executemany() can only execute DML statements.")
        Parameters((), {}).values(parameter_sets[0])
        return (yield from ddl.run(attempt, sql))
    is_explained = word == "EXPLAIN"
    if is_explained:
        sql = _explained(rest)
    elif word in _REFUSED:
        raise SqlError(f"{word} is not supported", "NotSupportedError")
    statement = yield from _prepare(attempt, sql)
    if statement.target and not is_explained:
        return (yield from writes.run(attempt, sql, parameter_sets, many))
    if many:
        raise SqlError("executemany() can only execute DML statements.")
    return (yield from (explain.run if is_explained else selects.run)(attempt, statement, parameter_sets[0]))


def with_refresh(attempt: Attempt, resolve: Callable[[], _Result]) -> Steps[_Result]:
    """This node's catalog may be behind, so a name is unknown only if the newest one lacks it too."""
    try:
        return resolve()
    except SqlError as error:
        if not _UNKNOWN_NAME.match(str(error)):
            raise
    yield Refresh()
    return resolve()


def _prepare(attempt: Attempt, sql: str) -> Steps[Statement]:
    statement = yield from with_refresh(attempt, lambda: analyse(attempt, sql))
    if statement.reads_schema or statement.reads_pragma:  # No fragment would tell it that its schema is old.
        yield Refresh()
        return analyse(attempt, sql)
    return statement


def _explained(sql: str) -> str:
    word, rest = first_word(sql)
    if word == "QUERY" and first_word(rest)[0] == "PLAN":
        sql = first_word(rest)[1]
        word = first_word(sql)[0]
    if word in _DEFINITIONS or word in _REFUSED:
        raise SqlError(f"EXPLAIN {word} is not supported", "NotSupportedError")
    return sql
