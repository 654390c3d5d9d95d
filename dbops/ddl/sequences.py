"""Setting where AUTOINCREMENT goes on. That is a change of the schema, which gives the table a new counter."""

from dbops.executor import inputs
from dbops.executor.counters import Ledger
from dbops.executor.scratch import Scratch, blueprint_for
from dbops.model.needs import Attempt, Columns, Define, Done, Rows, Steps
from dbops.model.schema import Schema, Table
from dbops.planner.preparing import analyse
from dbops.syntax.mirrors import SEQUENCES
from dbops.syntax.rowids import has_autoincrement
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings

_NO_ROW = -1
_LISTED = f"SELECT name, max(0, max(CAST(coalesce(seq, 0) AS INTEGER))) FROM {SEQUENCES} GROUP BY name"


def _with_sequence(schema: Schema, table: Table, value: int) -> Schema:
    return schema.with_table(table._replace(sequence=(table.sequence[0] + 1, value)))


def write(attempt: Attempt, parsed: Parsed, bindings: Bindings) -> Steps[Done]:
    """An INSERT, UPDATE or DELETE on sqlite_sequence. A row for no table with AUTOINCREMENT is dropped."""
    statement, schema = analyse(attempt, parsed), attempt.catalog.schema
    statement.parameters.values(bindings)
    with Scratch.borrow(attempt, blueprint_for(statement)) as scratch:
        yield from inputs.fill(attempt, statement, [bindings], scratch)
        execute = scratch.connection.execute
        before, rows, changed, after = yield from scratch.evaluate(
            lambda: (
                dict(execute(_LISTED)),
                execute(statement.sql, bindings).fetchall(),
                scratch.connection.changes(),
                dict(execute(_LISTED)),
            )
        )
    for table in filter(has_autoincrement, schema.published):
        if (value := after.get(table.name, _NO_ROW)) != before.get(table.name, _NO_ROW):
            schema = _with_sequence(schema, table, value)
    if schema is not attempt.catalog.schema:
        yield Define(schema)
    if statement.result_names:
        yield Columns(statement.result_names)
        yield Rows(rows)
    return Done(changed)


def inherit(attempt: Attempt, old: Schema) -> Steps[None]:
    """After an ALTER TABLE. A table that takes the name of one that its transaction dropped is that one, rebuilt."""
    schema, ledger = attempt.catalog.schema, Ledger.of(attempt)
    for table in schema.declared:
        if old.by_id.get(table.id, table).name != table.name and has_autoincrement(table):
            dropped = attempt.committed.schema.table(table.name)
            if dropped and dropped.id not in schema.by_id and has_autoincrement(dropped):
                if (last := (yield from ledger.take(dropped, 0, 0))) > ledger.floor(table):
                    yield Define(_with_sequence(schema, table, last))
                return
