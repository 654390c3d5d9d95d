"""The one driver for INSERT, UPDATE and DELETE.

A write finds the rows to change and makes checked row images of them, on a Workbench. The changes land in the
transaction's write set, which commits. Only the place of the workbench differs from one plan to another:

    at the leaders   an UPDATE or DELETE that needs nothing but each row itself (updates.py)
    at the sites     an INSERT ... SELECT of many rows, which go straight to their fragments (copying.py)
    at the gateway   any write, on rows that are gathered; so also the others, after a collision (gathered_writes.py)

A write that fires triggers, or that foreign keys bear on, has a workbench for each table (linked_writes.py).
"""

from collections.abc import Sequence

from dbops.executor import copying, updates
from dbops.executor.gathered_writes import GatheredWrite
from dbops.executor.linked_writes import LinkedWrite, planned
from dbops.executor.row_images import Outcome
from dbops.executor.write_plans import WritePlan
from dbops.model.connection_state import counts
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Done, Restart, Rows, Steps
from dbops.model.schema import NOT_UNIQUE, Schema
from dbops.planner import plans
from dbops.planner.analysis import Statement
from dbops.planner.consequences import Rules
from dbops.planner.preparing import analyse
from dbops.storage.batches import Batcher
from dbops.syntax.text import Bindings
from dbops.txn.write_set import WriteSet


def run(
    attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings], many: bool, rules: Rules | None = None
) -> Steps[Done]:
    attempt.options = attempt.options.without_misses()
    write_set = attempt.written or WriteSet()
    try:
        outcome = yield from _change(attempt, statement, parameter_sets, many, rules)
        if attempt.written:
            yield from write_set.add(outcome.edits)
            write_set.debt = outcome.debt or write_set.debt
        else:
            yield from write_set.commit(outcome.edits, outcome.at_leaders)
    except SqlError as error:
        if not (attempt.is_cancelled or attempt.written):
            yield from write_set.commit()  # An error shows what was read, so that must be validated first.
        if _may_be_from_draft(attempt.catalog.schema, str(error)):
            yield Restart("stale")  # It waits to see whether there will be such an index.
        raise
    if outcome.failure:
        raise outcome.failure
    if statement.result_names and not many:
        yield Columns(statement.result_names)
        batcher = Batcher(outcome.rows)
        while rows := batcher.take():
            yield Rows(rows)
    changes = outcome.last_changed if many and outcome.last_changed is not None else outcome.changed
    state = counts(outcome.last_key, changes, outcome.changed if outcome.total is None else outcome.total)
    return Done(outcome.changed if statement.parsed.counts_rows else -1, outcome.last_key, state=() if rules else state)


def _change(
    attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings], many: bool, rules: Rules | None
) -> Steps[Outcome]:
    """Chooses the place. A write set that is to be read, or a collision to be explained, needs the rows here."""
    if linked := planned(attempt, statement, rules):
        if (
            linked.runs_row_by_row
            and statement.reads
            and not many
            and (yield from copying.choose(attempt, statement, parameter_sets[0]))
        ):
            ending_here = yield from plans.plan_for(
                attempt, statement, plans.values_of(attempt, statement, parameter_sets[0])
            )
            insert, parameter_sets = yield from copying.as_values(attempt, statement, parameter_sets[0], ending_here)
            linked, many = planned(attempt, analyse(attempt, insert), rules) or linked, True
        return (yield from LinkedWrite(attempt, linked, parameter_sets, many).run())
    may_leave = not (attempt.written or attempt.collisions)
    if may_leave and statement.derived(WritePlan).runs_at_data and len(parameter_sets) == 1:
        return (yield from updates.at_leaders(attempt, statement, parameter_sets[0]))
    if statement.reads and not many and (query := (yield from copying.choose(attempt, statement, parameter_sets[0]))):
        if not query.ends_here:
            return (yield from copying.at_sites(attempt, statement, parameter_sets[0], query))
        insert, parameter_sets = yield from copying.as_values(attempt, statement, parameter_sets[0], query)
        statement, many = analyse(attempt, insert), True
    return (yield from GatheredWrite(attempt, statement.derived(WritePlan), parameter_sets, many).run())


def _may_be_from_draft(schema: Schema, message: str) -> bool:
    """Whether a write may owe this error to an index that could yet come to nothing."""
    return message.startswith(NOT_UNIQUE) and any(
        index.draft and index.is_unique and (index.opaque or message == table.clash(index))
        for table in schema.tables
        for index in table.lookups
    )
