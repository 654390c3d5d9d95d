"""Runs a PRAGMA."""

from dbops.executor.key_checks import foreign_key_check
from dbops.model.errors import as_sql_errors
from dbops.model.needs import Attempt, Columns, Done, Rows, Steps
from dbops.planner.preparing import prepare, visible_schema
from dbops.storage.batches import Batcher
from dbops.syntax import pragmas
from dbops.syntax.statement import Parsed


def run(attempt: Attempt, parsed: Parsed) -> Steps[Done]:
    yield from prepare(attempt, parsed)
    pragma = parsed.pragma
    assert pragma
    if pragma.name == "foreign_key_check":
        attempt.orphans = yield from foreign_key_check(attempt, pragma.argument)
    with as_sql_errors():
        names, rows, state = pragmas.answer(attempt, visible_schema(attempt), pragma)
    if names:
        yield Columns(names)
        batcher = Batcher(iter(rows))
        while batch := batcher.take():
            yield Rows(batch)
    return Done(state=state)
