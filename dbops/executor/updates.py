"""An UPDATE or a DELETE that needs nothing but each row itself. It runs at the leaders, and no row travels."""

from contextlib import closing, suppress
from random import Random
from typing import NamedTuple

import apsw

from dbops.executor import reads
from dbops.executor.executions import held
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Outcome, Workbench
from dbops.model.brief import briefly, budget_for
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, WRITING, Attempt, Enlist, Fetch, Lock, Steps, Work
from dbops.model.packing import pack, unpack
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.storage.scans import Reader, Scan, Visit, pack_request, read_request, request_kind
from dbops.syntax.text import Bindings
from dbops.txn.edits import Edit, images_of
from dbops.txn.requests import HeldChanges, KeyedUpdate, RowImages, part_for
from elements.runtime.stages import Context

_Changed = tuple[int, RowImages | None]  # How many rows matched, and their changes if there are any.


def at_leaders(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Outcome]:
    reports: list[tuple[Group, int, bool]] = []
    (access,), values = statement.derived(accesses), values_of(attempt, statement, bindings)
    scans = reads.scans(attempt, access, [values], lambda batch: reports.append(unpack(batch)), EXCLUSIVE)
    if not scans:
        return Outcome(0)
    first, write = scans[0], RemoteWrite.of(attempt, statement, statement.sql)
    update = Update(attempt.next_execution(), write, bindings, pack_request(first.scan))
    locks = {read.group: [Lock(lock.key, WRITING) for lock in read.locks] for read in scans}
    if access.is_point and len(first.locks) == len(scans) == 1 and first.is_small:
        # One round: the leader locks, computes and logs. Unless that changes the row, it reports a collision.
        return Outcome(1, at_leaders=[part_for(first.group, locks[first.group], KeyedUpdate(pack(update)))])
    found = yield Fetch([read._replace(scan=update, is_small=False) for read in scans], is_last=False)
    yield Enlist(update.execution, [each.address for each in found.values()])
    changed = sorted(group for group, _, has_changes in reports if has_changes)
    parts = [part_for(group, locks[group], HeldChanges(update.execution)) for group in changed]
    return Outcome(sum(count for _, count, _ in reports), at_leaders=parts)


@request_kind("update")
class Update(NamedTuple):
    execution: int
    write: RemoteWrite
    bindings: Bindings
    scan: bytes  # Of the rows that it may change.

    def open(self, visit: Visit) -> Reader:
        """The leader holds the changes. It reports its group, how many rows matched, and whether any changed."""
        kept, group, address = held(visit, self.execution).changes, visit.group, visit.context.address
        seed = visit.context.random.getrandbits(32)

        def read(snapshot: apsw.Connection) -> list[bytes]:
            steps = self._steps(snapshot, group, address, RemoteWrite(*self.write).workbench(Random(seed)))
            with closing(steps):
                outcome = _finished(steps, may_work=True)
            assert outcome
            count, kept[group] = outcome
            return [pack((group, count, kept[group] is not None))]

        return read

    def at_once(self, context: Context, group: Group) -> RowImages | None:
        """The changes, within the step. None if there are none, or it fails, or it would take long."""
        bench = RemoteWrite(*self.write).workbench(context.random, context.shared)
        steps = self._steps(context.read(), group, context.address, bench)
        with closing(steps), suppress(SqlError), briefly(context.read(), budget_for(self.scan)):
            if outcome := _finished(steps, may_work=False):
                return outcome[1]
        return None

    def _steps(self, store: apsw.Connection, group: Group, address: str, bench: Workbench) -> Steps[_Changed]:
        def change() -> _Changed:
            count = bench.execute(RemoteWrite(*self.write).sql, [self.bindings], many=False).changed
            images = bench.checked_images()
            return count, images_of([Edit(bench.target.table, group, *images)]) if any(images) else None

        scan = read_request(self.scan)
        assert isinstance(scan, Scan)
        with bench.scratch:
            for batch in scan.batches(store, group, address):
                bench.load(batch)
            return (yield from bench.scratch.evaluate(change))


def _finished(steps: Steps[_Changed], *, may_work: bool) -> _Changed | None:
    """There is no gateway here to meet the one need that scratch can have."""
    try:
        need = next(steps)
        if may_work and isinstance(need, Work):
            steps.send(need.call())
    except StopIteration as stop:
        changed: _Changed = stop.value
        return changed
    return None
