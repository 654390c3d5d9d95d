"""Runs any statement that leaves the schema as it is."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from dbops.executor import maintenance, pragmas, selects, writes
from dbops.executor.key_checks import foreign_key_check
from dbops.model.errors import NOT_DML, SqlError
from dbops.model.needs import Attempt, Columns, Done, Need, Steps, intercepted
from dbops.planner.preparing import prepare_shared
from dbops.syntax.statement import Kind, Parsed
from dbops.syntax.text import Bindings, Parameters, read


def run(attempt: Attempt, sql: Parsed | str, parameter_sets: Sequence[Bindings], many: bool = False) -> Steps[Done]:
    parsed = read(sql)
    if parsed.kind in (Kind.PRAGMA, Kind.MAINTENANCE):
        if many:
            raise SqlError(NOT_DML)
        Parameters((), {}).values(parameter_sets[0])
        return (yield from (pragmas.run if parsed.kind is Kind.PRAGMA else maintenance.run)(attempt, parsed))
    statement, parameter_sets = yield from prepare_shared(attempt, parsed, parameter_sets)
    if "pragma_foreign_key_check" in statement.mentions:
        attempt.orphans = yield from foreign_key_check(attempt, None)
    if statement.target:
        steps = writes.run(attempt, statement, parameter_sets, many)
    elif many:
        raise SqlError(NOT_DML)
    else:
        steps = selects.run(attempt, statement, parameter_sets[0])
    return (yield from _with_types(steps, statement.result_types) if attempt.options.declared_types else steps)


def _with_types(steps: Steps[Done], types: Sequence[str | None]) -> Steps[Done]:
    def meet(need: Need) -> Steps[Any]:
        if isinstance(need, Columns):
            columns: list[Any] = list(zip_longest(need.names, types))
            need = Columns(columns)
        return (yield need)

    return intercepted(steps, meet)
