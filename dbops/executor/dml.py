"""Runs a query or a write."""

from collections.abc import Sequence

from dbops.executor import selects, writes
from dbops.model.errors import NOT_DML, SqlError
from dbops.model.needs import Attempt, Done, Steps
from dbops.planner.preparing import prepare
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings


def run(attempt: Attempt, sql: Parsed | str, parameter_sets: Sequence[Bindings], many: bool = False) -> Steps[Done]:
    statement = yield from prepare(attempt, sql)
    if statement.target:
        return (yield from writes.run(attempt, statement, parameter_sets, many))
    if many:
        raise SqlError(NOT_DML)
    return (yield from selects.run(attempt, statement, parameter_sets[0]))
