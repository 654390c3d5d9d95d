"""An UPDATE or a DELETE that needs nothing but each row itself. It runs at the leaders, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import chain, islice
from random import Random
from typing import NamedTuple

import apsw

from dbops.executor import reads
from dbops.executor.executions import held
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Images, Outcome, Workbench
from dbops.model.brief import briefly, budget_for
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, WRITING, Attempt, Dismiss, Enlist, Fetch, Lock, Steps, Work
from dbops.model.packing import pack, unpack
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.storage.scans import Reader, Scan, Visit, pack_request, read_request, request_kind
from dbops.syntax.text import Bindings
from dbops.txn import slices
from dbops.txn.edits import Edit, images_of
from dbops.txn.requests import KeyedUpdate, RowImages, part_for
from dbops.txn.write_set import Spooled
from elements.runtime.stages import Context

_SMALL_SHARE = 32  # Changes of at most a slice divided by this go to the gateway, and so need no staging.

_Changed = tuple[int, Iterable[Images]]  # How many rows matched, and their changes.


def at_leaders(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Outcome]:
    reports: list[tuple[Group, int, int, bytes | None]] = []
    (access,), values = statement.derived(accesses), values_of(attempt, statement, bindings)
    scans = reads.scans(attempt, access, [values], lambda batch: reports.append(unpack(batch)), EXCLUSIVE)
    if not scans:
        return Outcome(0)
    first, write = scans[0], RemoteWrite.of(attempt, statement, statement.sql)
    update = Update(attempt.next_execution(), write, bindings, pack_request(first.scan))
    if access.is_point and len(first.locks) == len(scans) == 1 and first.is_small:
        # One round: the leader locks, computes and logs. Unless that changes the row, it reports a collision.
        locks = [Lock(lock.key, WRITING) for lock in first.locks]
        return Outcome(1, at_leaders=[part_for(first.group, locks, KeyedUpdate(pack(update)))])
    found = yield Fetch([read._replace(scan=update, is_small=False) for read in scans], is_last=False)
    yield Enlist(update.execution, [each.address for each in found.values()])
    reports.sort()
    edits = [
        Edit(access.table, group, old_rows, new_rows)
        for group, _, _, changes in reports
        for _, old_rows, new_rows in (unpack(changes) if changes else ())
    ]
    outcome = Outcome(sum(report[1] for report in reports), edits=edits)
    if counts := {group: count for group, _, count, _ in reports if count}:
        return outcome._replace(at_leaders=[Spooled(access.table, update.execution, counts)])
    yield Dismiss(update.execution)
    return outcome


def may_run(attempt: Attempt, statement: Statement) -> bool:
    """For a statement that `runs_at_data`. One by whole keys can do so only as all of its transaction's first try."""
    (access,) = statement.derived(accesses)
    if access.is_point:
        return not (attempt.written or attempt.collisions)
    return not attempt.catalog.is_imaginary(access.table)


@request_kind("update")
class Update(NamedTuple):
    execution: int
    write: RemoteWrite
    bindings: Bindings
    scan: bytes  # Of the rows that it may change.

    def open(self, visit: Visit) -> Reader:
        """It reports its group, how many rows matched, and how many slices it holds, or else its few changes."""
        kept, group, seen = held(visit, self.execution).slices, visit.group, visit.seen
        address, seed = visit.context.address, visit.context.random.getrandbits(32)

        def read(snapshot: apsw.Connection) -> list[bytes]:
            matched, random, shared = 0, Random(seed), cache(lambda kind: kind())

            def edits() -> Iterator[tuple[int, Edit]]:
                nonlocal matched
                for batch in self._scan().batches(snapshot, seen, address):
                    bench = RemoteWrite(*self.write).workbench(random, shared)
                    with bench.scratch:
                        changed = _finished(self._steps(bench, [batch]), may_work=True)
                        assert changed
                        matched += changed[0]
                        yield from ((0, Edit(bench.target.table, group, *each)) for each in changed[1] if any(each))

            pieces = slices.cut((), edits())
            firsts = list(islice(pieces, 2))
            if len(firsts) == 1 and len(firsts[0].changes) <= slices.SLICE_BYTES // _SMALL_SHARE:
                return [pack((group, matched, 0, firsts[0].changes))]
            kept[group] = slices.spooled(chain(firsts, pieces))
            return [pack((group, matched, kept[group].count(None), None))]

        return read

    def at_once(self, context: Context, group: Group) -> RowImages | None:
        """The changes, within the step. None if there are none, or it fails, or it would take long."""
        bench = RemoteWrite(*self.write).workbench(context.random, context.shared)
        steps = self._steps(bench, self._scan().batches(context.read(), group, context.address))
        with bench.scratch, closing(steps), suppress(SqlError), briefly(context.read(), budget_for(self.scan)):
            changed = _finished(steps, may_work=False)
            if changed and (edits := [Edit(bench.target.table, group, *each) for each in changed[1] if any(each)]):
                return images_of(edits)
        return None

    def _scan(self) -> Scan:
        scan = read_request(self.scan)
        assert isinstance(scan, Scan)
        return scan

    def _steps(self, bench: Workbench, batches: Iterable[bytes]) -> Steps[_Changed]:
        def change() -> _Changed:
            count = bench.execute(RemoteWrite(*self.write).sql, [self.bindings], many=False).changed
            images = bench.checked_runs()
            return count, [images] if isinstance(images, Images) else images

        for batch in batches:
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
