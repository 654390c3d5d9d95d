"""Runs a query or a write."""

from collections.abc import Sequence

from dbops.executor import selects, writes
from dbops.model.errors import NOT_DML, SqlError
from dbops.model.needs import Attempt, Done, Restart, Steps
from dbops.model.schema import NOT_UNIQUE, Table
from dbops.planner.preparing import prepare
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings


def run(attempt: Attempt, sql: Parsed | str, parameter_sets: Sequence[Bindings], many: bool = False) -> Steps[Done]:
    statement = yield from prepare(attempt, sql)
    if not statement.target:
        if many:
            raise SqlError(NOT_DML)
        return (yield from selects.run(attempt, statement, parameter_sets[0]))
    try:
        return (yield from writes.run(attempt, statement, parameter_sets, many))
    except SqlError as error:
        if _may_be_from_draft(statement.target, str(error)):
            yield Restart("stale")  # It waits to see whether there will be such an index.
        raise


def _may_be_from_draft(table: Table, message: str) -> bool:
    """Whether a write may owe this error to an index that could yet come to nothing."""
    return message.startswith(NOT_UNIQUE) and any(
        index.draft and index.is_unique and (index.opaque or message == table.clash(index)) for index in table.lookups
    )
