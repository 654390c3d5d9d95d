"""What a node holds for the queries that it takes part in: snapshots, inputs, and tasks that wait for those."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import apsw

from dbops.executor import tasks
from dbops.executor.insertions import assemble
from dbops.executor.tasks import EVERY_SITE, Assignment, Parcel, Report, Site, Task
from dbops.model.catalog import Group
from dbops.storage.scans import Input, Visit, request_kind, stoppable
from dbops.storage.spool import Spool
from dbops.txn.requests import RowImages
from elements.runtime.stages import Snapshot
from elements.state.sqlite import temporary
from elements.values import Fact, Row

MAX_KEPT_BYTES = 8 * 2**20
_ALL_KEPT_BYTES = 32 * 2**20
_MAX_KEPT = 256


class ExecutionLost(Exception):
    """The gateway counts on something that this node no longer has."""


@dataclass
class Execution:
    snapshot: Snapshot | None = None
    spools: dict[tuple[int, int], Spool] = field(default_factory=dict)  # By slot and site.
    waiting: list[tuple[str, Task, Assignment]] = field(default_factory=list)  # Each with its gateway.
    changes: dict[Group | None, RowImages | None] = field(default_factory=dict)  # To be committed.
    failure: Any = None  # Why a parcel could not be kept. Every task fails with it.
    is_over: bool = False

    def spool(self, slot: int, site: int = EVERY_SITE) -> Spool:
        return self.spools.get((slot, site)) or self.spools.setdefault((slot, site), Spool())

    def has_input(self, task: Task, assignment: Assignment) -> bool:
        origins = {feed.slot: feed.origins for feed in task.feeds}
        return all(self.spool(slot, site).count(origins[slot]) >= count for slot, site, count in assignment.expected)


class Executions(dict[Row, Execution]):
    """By ID, which is a Txn with a number added."""

    def __init__(self) -> None:
        self._kept: OrderedDict[bytes, Spool] = OrderedDict()  # Rows of REPLICATED tables.

    def __missing__(self, key: Row) -> Execution:
        return self.setdefault(key, Execution())

    def settle_kept(self, execution: Execution, task: Task) -> None:
        for feed in task.feeds:
            if feed.digest and feed.is_kept:
                if feed.digest not in self._kept:
                    raise ExecutionLost
                execution.spools[feed.slot, EVERY_SITE] = self._kept[feed.digest]
                self._kept.move_to_end(feed.digest)
            elif feed.digest and execution.spool(feed.slot).size_bytes <= MAX_KEPT_BYTES:
                self._kept[feed.digest] = execution.spool(feed.slot)
        while len(self._kept) > _MAX_KEPT or sum(each.size_bytes for each in self._kept.values()) > _ALL_KEPT_BYTES:
            self._kept.popitem(last=False)


def held(visit: Visit, number: int) -> Execution:
    """For a request that leaves something on this node. Its gateway must Enlist the node, and Dismiss the execution."""
    key = *visit.txn, number
    visit.notices.append(Fact("pinned", (visit.context.address, key)))
    return visit.context.shared(Executions)[key]


@request_kind("pin")
class Pin(NamedTuple):
    """Hold a snapshot for the execution with this number."""

    execution: int

    def open(self, visit: Visit) -> list[bytes]:
        context, execution = visit.context, held(visit, self.execution)
        if execution.snapshot:  # The groups that it was pinned for are still locked, so the later one serves all.
            context.release(execution.snapshot)
        execution.snapshot = context.pin()
        return []


def carry_out(
    execution: Execution, task: Task, assignment: Assignment, connection: apsw.Connection | None
) -> Iterator[Parcel | Report]:
    """Outside the step. `connection` is the snapshot, if the task reads the store."""
    origins = {feed.slot: feed.origins for feed in task.feeds}

    def batches(wanted: Input, site: int) -> Iterable[bytes]:
        return execution.spool(wanted.slot, site).batches(origins[wanted.slot])

    if task.scan is None:
        if task.insertion:
            (feed,) = task.feeds
            for index, group, _ in assignment.sites:
                execution.changes[group] = assemble(
                    task.insertion, execution.spool(feed.slot, index).batches(feed.origins)
                )
        yield Report(0, 0, 0, 0, ())
        return
    with closing(temporary()) as private:
        connection = connection or private
        with stoppable(connection, lambda: execution.is_over):
            yield from tasks.perform(connection, task, assignment.sites, batches, assignment.address)


def read_assignment(plain: Any) -> Assignment:
    address, sites, expected = plain
    return Assignment(address, [Site(*site) for site in sites], expected)
