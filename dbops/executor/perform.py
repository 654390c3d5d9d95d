"""Perform: takes in parcels, and runs each task in the background once its input is complete.

In:  perform (a task), parcel, freeShare.
Out: parcelled, performed(@Gateway, Job, Stage, Report, Error), shareLost, lacking and supplied.
"""

from collections.abc import Iterator

import apsw

from dbops.executor.executions import Execution, ExecutionLost, Executions, carry_out, read_assignment
from dbops.executor.outflow import Cancelled
from dbops.executor.tasks import Assignment, Parcel, Task
from dbops.model.errors import SqlError, described
from dbops.model.packing import unpack
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row


@function
def f_deal(items: Row, hands: int) -> list[Row]:
    """The items in up to so many lists of about equal length."""
    return [items[hand::hands] for hand in range(min(hands, len(items)))]


@element
class Perform:
    def __init__(self, context: Context) -> None:
        self._context, self._address = context, context.address
        self._shares, self._cancelled = context.shared(Executions), context.shared(Cancelled)

    def __call__(self, event: Fact) -> Iterator[Fact]:
        _, job, *fields = event.fields
        if event.name == "freeShare":
            yield from self._free(job)
            yield Fact("supplied", (self._address, job))
        elif job in self._cancelled.attempts:
            yield from [Fact("shareLost", (fields[0], job))] if event.name == "perform" else ()
        elif event.name == "parcel":
            slot, site, origin, rows, _ = fields
            try:
                self._shares[job].spool(slot, site).add(rows, origin)
            except SqlError as error:  # The temporary files are full, which must fail the query and not the node.
                self._shares[job].failure = described(error)
            yield from self._start_ready(job)
        else:
            gateway, task, assignment = fields
            self._shares[job].waiting.append((gateway, Task.read(unpack(task)[1:]), read_assignment(assignment)))
            yield from self._start_ready(job)
            if self._shares[job].waiting:
                yield Fact("lacking", (self._address, job, gateway))

    def _free(self, job: Row) -> Iterator[Fact]:
        self._cancelled.add(job)
        if share := self._shares.pop(job, None):
            share.is_over = True
            if share.snapshot:
                self._context.release(share.snapshot)
            yield from [Fact("shareLost", (gateway, job)) for gateway, _, _ in share.waiting]

    def _start_ready(self, job: Row) -> Iterator[Fact]:
        share = self._shares[job]
        for entry in [each for each in share.waiting if share.failure or share.has_input(*each[1:])]:
            share.waiting.remove(entry)
            try:
                yield from self._start(job, share, *entry)
            except ExecutionLost:
                yield Fact("shareLost", (entry[0], job))
            if not share.waiting:
                yield Fact("supplied", (self._address, job))

    def _start(self, job: Row, share: Execution, gateway: str, task: Task, assignment: Assignment) -> Iterator[Fact]:
        if share.failure:
            yield Fact("performed", (gateway, job, task.number, None, share.failure))
            return
        self._shares.settle_kept(share, task)
        reads_store = bool(task.scan and task.scan.shapes)
        pinning = self._shares.get((*job[:-1], task.snapshot))
        if reads_store and not (pinning and pinning.snapshot):
            raise ExecutionLost

        def work(connection: apsw.Connection | None) -> Iterator[Fact]:
            if reads_store and connection is None:
                yield Fact("shareLost", (gateway, job))
                return
            try:
                for output in carry_out(share, task, assignment, connection if reads_store else None):
                    if job in self._cancelled.attempts:
                        yield Fact("shareLost", (gateway, job))
                        return
                    if isinstance(output, Parcel):
                        yield Fact("parcelled", (self._address, output.address, job, *output[1:]))
                    else:
                        yield Fact("performed", (gateway, job, task.number, output, None))
            except Exception as error:
                if share.is_over:  # It was interrupted.
                    yield Fact("shareLost", (gateway, job))
                else:
                    yield Fact("performed", (gateway, job, task.number, None, described(error)))

        if task.scan is None and task.insertion is None:
            yield from work(None)
        else:
            self._context.background(work, pinning.snapshot if pinning and reads_store else None)
