"""An UPDATE or a DELETE that needs nothing but each row itself. It runs at the leaders, and no row travels."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from random import Random
from typing import Any, NamedTuple

import apsw

from dbops.executor import reads
from dbops.executor.row_images import Workbench, target_of
from dbops.executor.scratch import Blueprint, Scratch
from dbops.model.brief import Budget, briefly, budget_for
from dbops.model.catalog import Catalog, Group, read_schema
from dbops.model.errors import SqlError
from dbops.model.needs import (
    EXCLUSIVE,
    MAX_CHANGE_BYTES,
    WRITING,
    Attempt,
    Commit,
    Dismiss,
    Done,
    Enlist,
    Fetch,
    Lock,
    Part,
    Steps,
)
from dbops.model.packing import pack, unpack
from dbops.model.schema import Table, alone
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.storage import scans
from dbops.storage.changes import COMPUTED, STAGED, Change, pack_changes
from dbops.syntax.schema_clock import refuse_now
from dbops.syntax.text import Bindings
from dbops.txn.edits import TooLarge

KIND = "update"


class Update(NamedTuple):
    kind: str
    job: int
    schema: bytes  # With only its table.
    sql: str
    bindings: Bindings
    reads_clock: bool
    now: float
    timeout_s: float
    scan: bytes  # Of the rows that it may change.


def _packed_table(statement: Statement) -> bytes:
    assert statement.target
    return alone(statement.target._replace(indexes=(), lookups=()))


def run(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    (access,) = statement.derived(accesses)
    counts: list[int] = []
    changed: list[Group] = []

    def take(batch: bytes) -> None:
        ((group, count, has_changes),) = unpack(batch)
        counts.append(count)
        changed.extend([group] * has_changes)

    job, scans = (
        attempt.next_job(),
        reads.scans(attempt, access, [values_of(attempt, statement, bindings)], take, EXCLUSIVE),
    )
    if not scans:
        return Done(0)
    about = (
        statement.derived(_packed_table),
        statement.sql,
        bindings,
        statement.reads_clock,
        attempt.now,
        attempt.timeout_s,
    )
    update = pack(Update(KIND, job, *about, scans[0].scan))
    locks = {read.group: [Lock(lock.key, WRITING) for lock in read.locks] for read in scans}
    if access.is_point and len(locks[scans[0].group]) == len(scans) == 1 and scans[0].is_small:
        # One round: the leader locks, computes and logs. Unless that changes the row, it reports a collision.
        yield Commit([Part(scans[0].group, locks[scans[0].group], COMPUTED, update)])
        return Done(1)
    found = yield Fetch([read._replace(scan=update, is_small=False) for read in scans], is_last=False)
    yield Enlist(job, [each.address for each in found.values()])
    yield Commit([Part(group, locks[group], STAGED, pack(job)) for group in sorted(changed)])
    yield Dismiss(job)
    return Done(sum(counts))


@lru_cache(maxsize=256)
def _blueprint(schema: bytes, reads_clock: bool, budget: Budget) -> tuple[Blueprint, Table]:
    (table,) = (known := read_schema(schema)).tables
    budget = min(budget, budget_for(table.sql))
    return Blueprint(known, exact=frozenset([table.id]), reads_clock=reads_clock, budget=budget), table


def _steps(
    connection: apsw.Connection, group: Group, update: Update, attempt: Attempt
) -> Steps[tuple[bytes | None, int]]:
    blueprint, table = _blueprint(update.schema, update.reads_clock, budget_for(update.sql))
    target = target_of(blueprint.schema, table.name)
    with Scratch.borrow(attempt, blueprint) as scratch:
        bench = Workbench(target, scratch)
        for batch in scans.scan(connection, group, update.scan, attempt.address):
            bench.load(batch)

        def change() -> tuple[bytes | None, int]:
            scratch.connection.execute(update.sql, update.bindings)
            count = scratch.connection.changes()
            images = bench.compare(None)
            refuse_now(table, images.new_rows)
            changes = pack_changes([Change(target.layout, *images)])
            if len(changes) > MAX_CHANGE_BYTES:
                raise TooLarge
            return changes if any(images) else None, count

        return (yield from scratch.evaluate(change))


def _attempt(update: Update, address: str, random: Random, shared: Any) -> Attempt:
    def clock() -> float:
        return update.now

    return Attempt((), _NO_CATALOG, address, update.now, clock, clock, update.timeout_s, random, shared)


_NO_CATALOG = Catalog()


def at_once(
    connection: apsw.Connection, group: Group, data: bytes, address: str, random: Random, shared: Any
) -> bytes | None:
    """The changes, within the step. None if there are none, or it fails, or it would take long."""
    update = Update(*unpack(data))
    steps = _steps(connection, group, update, _attempt(update, address, random, shared))
    try:
        with briefly(connection, budget_for(update.scan)):
            next(steps)
    except StopIteration as stop:
        changes: bytes | None = stop.value[0]
        return changes
    except SqlError:
        pass
    steps.close()
    return None


def in_background(
    connection: apsw.Connection, group: Group, update: Update, address: str, seed: int, kept: dict[Any, Any]
) -> Iterator[Sequence[Any]]:
    """Leaves the changes in `kept`, and yields the group, the number of rows that matched, and whether any changed."""
    steps = _steps(connection, group, update, _attempt(update, address, Random(seed), cache(lambda kind: kind())))
    try:
        work: Any = next(steps)
        steps.send(work.call())
    except StopIteration as stop:
        changes, count = stop.value
        kept[group] = None, changes
        yield group, count, changes is not None
