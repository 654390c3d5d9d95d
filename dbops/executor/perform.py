"""Perform: takes in the batches of a section's inputs, and runs each task in the background once it has them all.

In:  perform (a task), sumUp (the reports of a wave, here and below), batch, endExecution.
Out: produced, handIn (a task's report), summed, held, setbackAt, starving, supplied and madeProgress.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial

import apsw

from dbops.executor import tasks
from dbops.executor.executions import Execution, Executions
from dbops.executor.tasks import EVERY_SITE, Assignment, Batch, Feed, Report, Site, Task
from dbops.executor.waves import f_expand
from dbops.model.errors import SqlError, described
from dbops.model.packing import length
from dbops.storage.scans import Input, stoppable
from elements.registry import element
from elements.runtime.stages import Context
from elements.state.sqlite import temporary
from elements.values import Fact, Row


@element
class Perform:
    def __init__(self, context: Context) -> None:
        self._context, self._address, self._executions = context, context.address, context.shared(Executions)

    def __call__(self, event: Fact) -> Iterable[Fact] | None:
        _, txn, number, *fields = event.fields
        if event.name == "endExecution":
            if (execution := self._executions.end((*txn, number))) and execution.snapshot:
                self._context.release(execution.snapshot)
            return None
        take: Callable[..., Iterator[Fact]]
        take = self._take_batch if event.name == "batch" else self._take_task if event.name == "perform" else self._sum
        return take(txn, number, *fields)

    def _take_batch(
        self, txn: Row, number: int, slot: int, origin: int, site: int | Row, rows: bytes, _: str
    ) -> Iterator[Fact]:
        key = *txn, number
        if isinstance(site, tuple) or key in self._executions.ended:  # A stream's batches are for Execute.
            return
        if key not in self._executions:
            yield Fact("held", (self._address, txn, number, None, False))
        execution = self._executions[key]
        try:
            execution.spool(slot, site).add(rows, origin)
        except SqlError as error:  # The temporary files are full, which must fail the query and not the node.
            execution.failure = described(error)
        yield from self._start_ready(txn, number, execution)

    def _take_task(
        self, txn: Row, number: int, place: Row, parent: str, packed: bytes, work: Row, has_children: bool
    ) -> Iterator[Fact]:
        if (*txn, number) in self._executions.ended:
            yield Fact("setbackAt", (self._address, txn, number, "doubt"))
            return
        execution, task = self._executions[*txn, number], Task.read(f_expand(packed))
        assignment = Assignment([Site(*each) for each in work[0]], work[1])
        if execution.parent is None:
            execution.parent = parent
            yield Fact("held", (self._address, txn, number, parent, False))
        if task.merge and task.routing:
            task = task._replace(routing=(upward := task.routing._replace(addresses=[parent])))
            if parent != self._address and (has_children or len(assignment.sites) > 1):
                merging = Task(task.number, task.merge, [Feed(upward.slot, is_routed=False)], upward)
                execution.merges[place[0]] = merging, Site(0, None, assignment.sites[0].origin)
                task = task._replace(routing=upward._replace(addresses=[self._address]))
        yield from self._await(txn, number, task, assignment, lambda own: Fact("handIn", (self._address, place, own)))

    def _sum(self, txn: Row, number: int, ticket: int, reports: Row) -> Iterator[Fact]:
        below, execution = tasks.total([Report(*each) for each in reports]), self._executions.get((*txn, number))
        if (*txn, number) in self._executions.ended:
            return
        if not (execution and ticket in execution.merges):
            yield Fact("summed", (self._address, ticket, below))
            return

        def summed(merged: Report) -> Fact:
            both = tasks.total([below, merged])._replace(rows=below.rows, counts=merged.counts, nodes=below.nodes)
            return Fact("summed", (self._address, ticket, both))

        task, site = execution.merges.pop(ticket)
        expected = [(task.feeds[0].slot, EVERY_SITE, below.counts[0])]
        yield from self._await(txn, number, task, Assignment([site], expected), summed)

    def _await(
        self, txn: Row, number: int, task: Task, assignment: Assignment, done: Callable[[Report], Fact]
    ) -> Iterator[Fact]:
        execution = self._executions[*txn, number]
        execution.waiting.append((task, assignment, done))
        yield from self._start_ready(txn, number, execution)
        if execution.waiting:
            yield Fact("starving", (self._address, txn, number))

    def _start_ready(self, txn: Row, number: int, execution: Execution) -> Iterator[Fact]:
        for entry in [each for each in execution.waiting if execution.failure or execution.has_input(*each[:2])]:
            execution.waiting.remove(entry)
            yield from self._start(txn, number, *entry)
            if not execution.waiting:
                yield Fact("supplied", (self._address, txn, number))

    def _start(
        self, txn: Row, number: int, task: Task, assignment: Assignment, done: Callable[[Report], Fact]
    ) -> Iterator[Fact]:
        execution, address = self._executions[*txn, number], self._address
        is_ended = partial(self._executions.ended.__contains__, (*txn, number))
        reads_store, pinning = bool(task.scan and task.scan.shapes), self._executions.get((*txn, task.snapshot))
        snapshot = pinning.snapshot if pinning and reads_store else None

        if pinning and reads_store:
            sites = [site._replace(group=pinning.seen.get(site.group, site.group)) for site in assignment.sites]
            assignment = assignment._replace(sites=sites)

        def setback(why: str | Row) -> Fact:
            return Fact("setbackAt", (address, txn, number, why))

        def work(pinned: apsw.Connection | None) -> Iterator[Fact]:
            if reads_store and pinned is None:
                yield setback("snapshot")
                return
            try:
                connection = pinned if reads_store else None
                for output in _carry_out(execution, task, assignment, connection, is_ended, address):
                    if is_ended():
                        return
                    yield done(output) if isinstance(output, Report) else output.produced(address, txn, number)
                    if task.gateway and isinstance(output, Batch) and output.address != task.gateway:
                        yield Fact("madeProgress", (task.gateway, txn, "reading", length(output.rows)))
            except Exception as error:
                if not is_ended():
                    yield setback(described(error))

        if execution.failure:
            yield setback(execution.failure)
        elif not self._executions.settle_kept(execution, task) or (reads_store and not snapshot):
            yield setback("doubt")
        elif task.scan is None:
            yield from work(None)
        else:
            self._context.background(work, snapshot)


def _carry_out(
    execution: Execution,
    task: Task,
    assignment: Assignment,
    snapshot: apsw.Connection | None,
    is_ended: Callable[[], bool],
    address: str,
) -> Iterator[Batch | Report]:
    origins = {feed.slot: feed.origins for feed in task.feeds}

    def batches(wanted: Input, site: int) -> Iterable[bytes]:
        return execution.spool(wanted.slot, site).batches(origins[wanted.slot])

    if task.scan is None:
        yield Report(0, 0, 0, 0, ())
        return
    with closing(temporary()) as private, stoppable(connection := snapshot or private, is_ended):
        yield from tasks.perform(connection, task, assignment.sites, batches, address)
