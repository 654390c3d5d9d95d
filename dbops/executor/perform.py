"""Perform: takes in the batches of a section's inputs, and runs each task in the background once it has them all.

In:  perform (a task), batch, endExecution.
Out: produced, performed(@Gateway, Txn, Section, Report, Error), held, executionLost, starving, supplied and
     madeProgress.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial

import apsw

from dbops.executor import tasks
from dbops.executor.executions import Execution, Executions
from dbops.executor.tasks import Assignment, Batch, Report, Site, Task
from dbops.model.errors import SqlError, described
from dbops.model.packing import length, unpack
from dbops.storage.scans import Input, stoppable
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.state.sqlite import temporary
from elements.values import Fact, Row


@function
def f_deal(items: Row, hands: int) -> list[Row]:
    """The items in up to so many lists of about equal length."""
    return [items[hand::hands] for hand in range(min(hands, len(items)))]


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
        return (
            self._take_task(txn, number, *fields) if event.name == "perform" else self._take_batch(txn, number, *fields)
        )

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

    def _take_task(self, txn: Row, number: int, gateway: str, task: bytes, assignment: Row) -> Iterator[Fact]:
        if (*txn, number) in self._executions.ended:
            yield Fact("executionLost", (gateway, txn, number, self._address))
            return
        execution, (address, sites, expected) = self._executions[*txn, number], assignment
        if execution.gateway is None:
            execution.gateway = gateway
            yield Fact("held", (self._address, txn, number, gateway, False))
        execution.waiting.append(
            (Task.read(unpack(task)), Assignment(address, [Site(*each) for each in sites], expected))
        )
        yield from self._start_ready(txn, number, execution)
        if execution.waiting:
            yield Fact("starving", (self._address, txn, number))

    def _start_ready(self, txn: Row, number: int, execution: Execution) -> Iterator[Fact]:
        for entry in [each for each in execution.waiting if execution.failure or execution.has_input(*each)]:
            execution.waiting.remove(entry)
            yield from self._start(txn, number, execution, *entry)
            if not execution.waiting:
                yield Fact("supplied", (self._address, txn, number))

    def _start(self, txn: Row, number: int, execution: Execution, task: Task, assignment: Assignment) -> Iterator[Fact]:
        lost = Fact("executionLost", (execution.gateway, txn, number, self._address))
        is_ended = partial(self._executions.ended.__contains__, (*txn, number))
        reads_store, pinning = bool(task.scan and task.scan.shapes), self._executions.get((*txn, task.snapshot))
        snapshot = pinning.snapshot if pinning and reads_store else None

        if pinning and reads_store:
            sites = [site._replace(group=pinning.seen.get(site.group, site.group)) for site in assignment.sites]
            assignment = assignment._replace(sites=sites)

        def performed(report: Report | None, error: Row | None) -> Fact:
            return lost if is_ended() else Fact("performed", (execution.gateway, txn, task.number, report, error))

        def work(pinned: apsw.Connection | None) -> Iterator[Fact]:
            if reads_store and pinned is None:
                yield Fact("snapshotLost", (execution.gateway, txn, self._address))
                return
            try:
                for output in _carry_out(execution, task, assignment, pinned if reads_store else None, is_ended):
                    if is_ended():
                        yield lost
                        return
                    yield (
                        performed(output, None)
                        if isinstance(output, Report)
                        else output.produced(self._address, txn, number)
                    )
                    if task.insertion and isinstance(output, Batch) and output.address != execution.gateway:
                        yield Fact("madeProgress", (execution.gateway, txn, "reading", length(output.rows)))
            except Exception as error:
                yield performed(None, described(error))

        if execution.failure:
            yield performed(None, execution.failure)
        elif not self._executions.settle_kept(execution, task) or (reads_store and not snapshot):
            yield lost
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
) -> Iterator[Batch | Report]:
    origins = {feed.slot: feed.origins for feed in task.feeds}

    def batches(wanted: Input, site: int) -> Iterable[bytes]:
        return execution.spool(wanted.slot, site).batches(origins[wanted.slot])

    if task.scan is None:
        yield Report(0, 0, 0, 0, ())
        return
    with closing(temporary()) as private, stoppable(connection := snapshot or private, is_ended):
        yield from tasks.perform(connection, task, assignment.sites, batches, assignment.address)
