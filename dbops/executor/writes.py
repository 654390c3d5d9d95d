"""The one driver for INSERT, UPDATE and DELETE.

A write finds the rows to change and makes checked row images of them on a Workbench, or patches if they are many. The
changes land in the transaction's write set, which commits. Only the place of the workbench differs between plans:

    at the leaders   an UPDATE or DELETE that needs nothing but each row itself (updates.py, keyed_updates.py)
    at the sites     an INSERT ... SELECT of many rows, which go straight to their fragments (copying.py)
    at the gateway   any write, on rows that are gathered; so also the others, after a collision (gathered_writes.py)

A write that fires triggers, or that foreign keys bear on, has a workbench for each table (linked_writes.py).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dbops.cluster.commits import hold_schema
from dbops.executor import copying, keyed_updates, updates, views
from dbops.executor.debts import debt_of
from dbops.executor.gathered_writes import GatheredWrite
from dbops.executor.held_changes import have_groups
from dbops.executor.linked_plans import planned
from dbops.executor.linked_writes import LinkedWrite
from dbops.executor.row_images import Outcome
from dbops.executor.write_plans import WritePlan
from dbops.model.connection_state import counts
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Commit, Done, Restart, Rows, Steps, Work, intercepted
from dbops.model.schema import NOT_UNIQUE, Schema
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.consequences import Policy
from dbops.planner.plans import is_searched
from dbops.planner.preparing import analyse
from dbops.syntax.foreign_keys import VIOLATION
from dbops.syntax.text import Bindings
from dbops.txn.write_set import WriteSet


def run(
    attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings], many: bool, policy: Policy | None = None
) -> Steps[Done]:
    attempt.options = attempt.options.without_misses()
    write_set = attempt.written or WriteSet()
    mark = write_set.mark()
    try:
        steps = _change(attempt, write_set, statement, parameter_sets, many, policy)
        outcome = yield from views.confirmed(attempt, statement, steps)
        if attempt.written:
            yield from _add(write_set, outcome)
        else:
            yield from write_set.add_all(outcome.more_edits)
            if attempt.ledger:
                yield from attempt.ledger.secure()
            yield from hold_schema(attempt)
            yield from write_set.commit(outcome.edits, outcome.at_leaders)
    except SqlError as error:
        if attempt.written and not attempt.is_cancelled:
            yield from write_set.roll_back(mark)
        elif not attempt.is_cancelled:
            yield Commit(())  # An error shows what was read, so that must be validated first.
        if _may_be_from_draft(attempt.catalog.schema, str(error)):
            yield Restart("stale")  # It waits to see whether there will be such an index.
        raise
    if outcome.failure:
        raise outcome.failure
    if statement.result_names and not many:
        yield Columns(statement.result_names)
        for rows in outcome.returned:
            yield Rows(rows)
    changes = outcome.last_changed if many and outcome.last_changed is not None else outcome.changed
    state = counts(outcome.last_key, changes, outcome.changed if outcome.total is None else outcome.total)
    return Done(
        outcome.changed if statement.parsed.counts_rows else -1, outcome.last_key, state=() if policy else state
    )


def _add(write_set: WriteSet, outcome: Outcome) -> Steps[None]:
    yield from write_set.add_all(outcome.more_edits)
    yield from write_set.add(outcome.edits, outcome.at_leaders)
    write_set.debt = outcome.debt or write_set.debt


def _change(
    attempt: Attempt,
    write_set: WriteSet,
    statement: Statement,
    parameter_sets: Sequence[Bindings],
    many: bool,
    policy: Policy | None,
) -> Steps[Outcome]:
    """Chooses the place."""
    linked = planned(attempt, statement, policy)
    is_alone = not (linked or attempt.written or attempt.collisions)
    is_few = 0 < len(parameter_sets) <= keyed_updates.MAX_ROWS
    if is_alone and is_few and statement.derived(keyed_updates.is_keyed_update):
        write_set.postpone(keyed_updates.postponed(attempt, statement, parameter_sets))
        return Outcome(len(parameter_sets), last_changed=1)
    runs_at_data = not linked and len(parameter_sets) == 1 and _runs_at_leaders(attempt, statement)
    if runs_at_data and not (yield from is_searched(attempt, statement, parameter_sets[0])):
        return (yield from updates.at_leaders(attempt, statement, parameter_sets[0]))
    may_copy = statement.reads and not many and (not linked or linked.runs_row_by_row)
    if may_copy and (
        query := (yield from copying.choose(attempt, statement, parameter_sets[0], is_linked=bool(linked)))
    ):
        if not query.ends_here:
            return (yield from copying.at_sites(attempt, statement, parameter_sets[0], query))
        sql, rows = yield from copying.query_rows(attempt, statement, parameter_sets[0], query)
        if not linked and copying.are_many(rows) and copying.needs_no_look(attempt, statement):
            return (yield from copying.from_gateway(attempt, statement, query, rows))
        chunks, are_several = copying.in_chunks(rows)
        insert = partial(_change, attempt, write_set, analyse(attempt, sql), many=True, policy=policy)
        return (yield from _by_chunks(attempt, write_set, insert, chunks) if are_several else insert(next(chunks, [])))
    if linked:
        return (yield from LinkedWrite(attempt, linked, parameter_sets, many).run())
    return (yield from GatheredWrite(attempt, statement.derived(WritePlan), parameter_sets, many).run())


def _runs_at_leaders(attempt: Attempt, statement: Statement) -> bool:
    """A few rows by their keys are quicker to fetch."""
    if not statement.derived(WritePlan).runs_at_data:
        return False
    (access,) = statement.derived(accesses)
    return not access.is_point and have_groups(attempt.catalog, access.table)


def _by_chunks(
    attempt: Attempt, write_set: WriteSet, insert: Callable[[list[Any]], Steps[Outcome]], chunks: Iterator[list[Any]]
) -> Steps[Outcome]:
    """Each chunk sees those before it, as if they were statements of one transaction."""
    outer, attempt.written = attempt.written, write_set
    changed, last_key = 0, None
    try:
        while rows := (yield Work(partial(next, chunks, None))):
            outcome = yield from insert(rows) if outer else intercepted(insert(rows), write_set.meet)
            yield from _add(write_set, outcome)
            changed, last_key = changed + outcome.changed, last_key if outcome.last_key is None else outcome.last_key
        if not outer and debt_of(attempt).violations:
            raise SqlError(VIOLATION, "IntegrityError")
    finally:
        attempt.written = outer
    return Outcome(changed, last_key)


def _may_be_from_draft(schema: Schema, message: str) -> bool:
    """Whether a write may owe this error to an index that could yet come to nothing."""
    return message.startswith(NOT_UNIQUE) and any(
        index.draft and index.is_unique and (index.is_opaque or message == table.clash(index))
        for table in schema.tables
        for index in table.lookups
    )
