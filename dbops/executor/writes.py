"""The one driver for INSERT, UPDATE and DELETE.

A write finds the rows to change and makes checked row images of them, on a Workbench. The changes land in the
transaction's write set, which commits. Only the place of the workbench differs from one plan to another:

    at the leaders   an UPDATE or DELETE that needs nothing but each row itself (updates.py)
    at the sites     an INSERT ... SELECT of many rows, which go straight to their fragments (copying.py)
    at the gateway   any write, on rows that are gathered; so also the others, after a collision (gathered_writes.py)
"""

from collections.abc import Sequence

from dbops.executor import copying, updates
from dbops.executor.gathered_writes import GatheredWrite
from dbops.executor.row_images import Outcome
from dbops.executor.write_plans import WritePlan
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Done, Restart, Rows, Steps
from dbops.model.schema import NOT_UNIQUE
from dbops.planner.analysis import Statement
from dbops.planner.preparing import analyse
from dbops.storage.batches import Batcher
from dbops.syntax.text import Bindings
from dbops.txn.write_set import WriteSet


def run(attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Done]:
    attempt.options = attempt.options.without_misses()
    write_set = attempt.written or WriteSet()
    try:
        outcome = yield from _change(attempt, statement, parameter_sets, many)
        # What follows from changed rows, such as a foreign key's check or a trigger, belongs here.
        if attempt.written:
            yield from write_set.add(outcome.edits)
        else:
            yield from write_set.commit(outcome.edits, outcome.at_leaders)
    except SqlError as error:
        if not (attempt.is_cancelled or attempt.written):
            yield from write_set.commit()  # An error shows what was read, so that must be validated first.
        if _may_be_from_draft(statement, str(error)):
            yield Restart("stale")  # It waits to see whether there will be such an index.
        raise
    if statement.result_names and not many:
        yield Columns(statement.result_names)
        batcher = Batcher(outcome.rows)
        while rows := batcher.take():
            yield Rows(rows)
    return Done(outcome.changed if statement.parsed.counts_rows else -1, outcome.last_key)


def _change(attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings], many: bool) -> Steps[Outcome]:
    """Chooses the place. A write set that is to be read, or a collision to be explained, needs the rows here."""
    may_leave = not (attempt.written or attempt.collisions)
    if may_leave and statement.derived(WritePlan).runs_at_data and len(parameter_sets) == 1:
        return (yield from updates.at_leaders(attempt, statement, parameter_sets[0]))
    if statement.reads and not many and (query := (yield from copying.choose(attempt, statement, parameter_sets[0]))):
        if not query.ends_here:
            return (yield from copying.at_sites(attempt, statement, parameter_sets[0], query))
        insert, parameter_sets = yield from copying.as_values(attempt, statement, parameter_sets[0], query)
        statement, many = analyse(attempt, insert), True
    return (yield from GatheredWrite(attempt, statement.derived(WritePlan), parameter_sets, many).run())


def _may_be_from_draft(statement: Statement, message: str) -> bool:
    """Whether a write may owe this error to an index that could yet come to nothing."""
    table = statement.target
    assert table
    return message.startswith(NOT_UNIQUE) and any(
        index.draft and index.is_unique and (index.opaque or message == table.clash(index)) for index in table.lookups
    )
