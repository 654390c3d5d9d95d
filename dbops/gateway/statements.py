"""The door for SQL: a parsed statement goes to the layer that runs its kind."""

from collections.abc import Sequence

from dbops.ddl import statements as ddl
from dbops.executor import dml, explain
from dbops.model.errors import NOT_DML, SqlError
from dbops.model.needs import Attempt, Done, Steps
from dbops.planner.preparing import permit_of, prepare
from dbops.syntax.statement import CONTROL, Explanation, Kind, Parsed
from dbops.syntax.text import Bindings, read
from dbops.watches import shapes


def run(attempt: Attempt, sql: Parsed | str, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Done]:
    parsed = read(sql)
    if parsed.kind is Kind.EMPTY or parsed.is_harmless_setting:
        return Done()
    if parsed.kind is Kind.DEFINITION:
        if many:
            raise SqlError(NOT_DML)
        return (yield from ddl.run(attempt, parsed, parameter_sets[0]))
    if parsed.explanation:
        return (yield from _explain(attempt, parsed.explanation, parameter_sets, many))
    if parsed.kind in CONTROL:
        raise SqlError(f"{parsed.verb} needs a connection; here, each statement commits by itself", "NotSupportedError")
    if parsed.kind is Kind.UNSUPPORTED:
        raise SqlError(f"{parsed.verb} is not supported", "NotSupportedError")
    return (yield from dml.run(attempt, parsed, parameter_sets, many))


def _explain(attempt: Attempt, explanation: Explanation, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Done]:
    mode, subject = explanation
    if subject.kind in (Kind.DEFINITION, Kind.UNSUPPORTED, *CONTROL):
        raise SqlError(f"EXPLAIN {subject.verb} is not supported", "NotSupportedError")
    statement = yield from prepare(attempt, subject)
    if many:
        raise SqlError(NOT_DML)
    if attempt.client:
        permit_of(attempt.client, attempt.catalog.schema, attempt.shared).check_explain(statement)
    if mode == "WATCH":
        return (yield from shapes.explain(statement))
    return (yield from (explain.analyze if mode else explain.run)(attempt, statement, parameter_sets[0]))
