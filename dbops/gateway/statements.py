"""The door for SQL: a parsed statement goes to the layer that runs its kind."""

from collections.abc import Sequence

from dbops.ddl import statements as ddl
from dbops.executor import dml, explain
from dbops.executor.scope import Scope
from dbops.model.errors import NOT_DML, SqlError, as_sql_errors
from dbops.model.needs import Attempt, Done, Steps
from dbops.planner.preparing import permit_of, prepare
from dbops.syntax import mirrors
from dbops.syntax.statement import CONTROL, Explanation, Kind, Parsed
from dbops.syntax.text import Bindings, read
from dbops.watches import shapes
from elements.state import sqlite


def run(
    attempt: Attempt, sql: Parsed | str, parameter_sets: Sequence[Bindings], many: bool, scope: Scope | None = None
) -> Steps[Done]:
    """With the `scope` of its transaction, unless it is one by itself."""
    parsed = read(sql)
    attempt.may_write = parsed.may_write
    if parsed.kind is Kind.EMPTY:
        return Done()
    if parsed.kind is Kind.DEFINITION:
        if many:
            raise SqlError(NOT_DML)
        return (yield from ddl.run(attempt, parsed, parameter_sets[0], scope))
    if scope:
        yield from scope.make_room(parsed)
    if parsed.explanation:
        return (yield from _explain(attempt, parsed.explanation, parameter_sets, many))
    if parsed.kind is Kind.SAVEPOINT and parsed.verb != "SAVEPOINT":
        raise SqlError(f"no such savepoint: {savepoint_in(parsed)}", "OperationalError")
    if parsed.kind in CONTROL:
        raise SqlError(f"{parsed.verb} needs a connection; here, each statement commits by itself", "NotSupportedError")
    if parsed.kind is Kind.UNSUPPORTED:
        raise SqlError(f"{parsed.verb} is not supported", "NotSupportedError")
    return (yield from dml.run(attempt, parsed, parameter_sets, many))


def savepoint_in(parsed: Parsed) -> str:
    with as_sql_errors(), mirrors.database([]) as connection:
        sqlite.prepare(connection, parsed.sql)
    return parsed.savepoint


def _explain(attempt: Attempt, explanation: Explanation, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Done]:
    mode, subject = explanation
    if mode == "COLUMNS" and not many:
        return (yield from explain.columns(attempt, subject))
    if subject.kind in (Kind.DEFINITION, Kind.MAINTENANCE, Kind.UNSUPPORTED, *CONTROL):
        raise SqlError(f"EXPLAIN {subject.verb} is not supported", "NotSupportedError")
    statement = yield from prepare(attempt, subject)
    if many:
        raise SqlError(NOT_DML)
    if attempt.client:
        permit_of(attempt.client, attempt.catalog.schema, attempt.shared).check_explain(statement)
    if mode == "WATCH":
        return (yield from shapes.explain(statement))
    return (yield from (explain.analyze if mode else explain.run)(attempt, statement, parameter_sets[0]))
