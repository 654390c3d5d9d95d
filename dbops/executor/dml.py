"""Runs any statement that leaves the schema as it is."""

from collections.abc import Sequence

from dbops.executor import maintenance, pragmas, selects, writes
from dbops.model.errors import NOT_DML, SqlError
from dbops.model.needs import Attempt, Done, Steps
from dbops.planner.preparing import prepare
from dbops.syntax.statement import Kind, Parsed
from dbops.syntax.text import Bindings, Parameters, read


def run(attempt: Attempt, sql: Parsed | str, parameter_sets: Sequence[Bindings], many: bool = False) -> Steps[Done]:
    parsed = read(sql)
    if parsed.kind in (Kind.PRAGMA, Kind.MAINTENANCE):
        if many:
            raise SqlError(NOT_DML)
        Parameters((), {}).values(parameter_sets[0])
        return (yield from (pragmas.run if parsed.kind is Kind.PRAGMA else maintenance.run)(attempt, parsed))
    statement = yield from prepare(attempt, parsed)
    if statement.target:
        return (yield from writes.run(attempt, statement, parameter_sets, many))
    if many:
        raise SqlError(NOT_DML)
    return (yield from selects.run(attempt, statement, parameter_sets[0]))
