"""What a node holds for the queries that it takes part in: snapshots, inputs, and tasks that wait for those."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbops.executor.tasks import EVERY_SITE, Assignment, Report, Site, Task
from dbops.model.catalog import Group
from dbops.storage.layout import Overlaid
from dbops.storage.scans import Visit, pack_request, request_kind
from dbops.storage.spool import Spool
from elements.registry import function
from elements.runtime.stages import Snapshot
from elements.values import Fact, Row

MAX_KEPT_BYTES = 8 * 2**20
_ALL_KEPT_BYTES = 32 * 2**20
_MAX_KEPT = 256
_MAX_ENDED = 4096


@dataclass
class Execution:
    snapshot: Snapshot | None = None
    spools: dict[tuple[int, int], Spool] = field(default_factory=dict)  # By slot and site.
    waiting: list[tuple[Task, Assignment, Callable[[Report], Fact]]] = field(default_factory=list)
    seen: dict[Group | None, Group | Overlaid] = field(default_factory=dict)  # What the snapshot is to show of each.
    slices: dict[Group | None, Spool] = field(default_factory=dict)  # Of changes that wait to be staged.
    failure: Any = None  # Why a batch could not be kept. Every task fails with it.
    parent: str | None = None  # The first node that asked for anything of it.
    merges: dict[int, tuple[Task, Site]] = field(default_factory=dict)  # To run last in the wave with this ticket.

    def spool(self, slot: int, site: int = EVERY_SITE) -> Spool:
        return self.spools.get((slot, site)) or self.spools.setdefault((slot, site), Spool())

    def has_input(self, task: Task, assignment: Assignment) -> bool:
        origins = {feed.slot: feed.origins for feed in task.feeds}
        return all(self.spool(slot, site).count(origins[slot]) >= count for slot, site, count in assignment.expected)


class Executions(dict[Row, Execution]):
    """By ID, which is a Txn with a number added."""

    def __init__(self) -> None:
        self.ended: dict[Row, None] = {}  # The latest. Background jobs look at this from their threads.
        self._kept: OrderedDict[bytes, Spool] = OrderedDict()  # Rows of REPLICATED tables.

    def __missing__(self, key: Row) -> Execution:
        return self.setdefault(key, Execution())

    def end(self, key: Row) -> Execution | None:
        self.ended[key] = None
        if len(self.ended) > _MAX_ENDED:
            del self.ended[next(iter(self.ended))]
        return self.pop(key, None)

    def settle_kept(self, execution: Execution, task: Task) -> bool:
        """Keeps or supplies the task's REPLICATED inputs. False if the gateway counts on one that has gone."""
        for feed in task.feeds:
            if feed.digest and feed.is_kept:
                if feed.digest not in self._kept:
                    return False
                execution.spools[feed.slot, EVERY_SITE] = self._kept[feed.digest]
                self._kept.move_to_end(feed.digest)
            elif feed.digest and execution.spool(feed.slot).size_bytes <= MAX_KEPT_BYTES:
                self._kept[feed.digest] = execution.spool(feed.slot)
        while len(self._kept) > _MAX_KEPT or sum(each.size_bytes for each in self._kept.values()) > _ALL_KEPT_BYTES:
            self._kept.popitem(last=False)
        return True


def held(visit: Visit, number: int, parent: str | None = None) -> Execution:
    """For a request that leaves something on this node. Its gateway must Enlist the node, and Dismiss the execution."""
    execution = visit.context.shared(Executions)[*visit.txn, number]
    execution.parent = parent or visit.gateway
    visit.notices.append(Fact("held", (visit.context.address, visit.txn, number, execution.parent, False)))
    return execution


@request_kind("pin")
class Pin(NamedTuple):
    """Hold a snapshot for the execution with this number."""

    execution: int
    parent: str | None = None  # In a wave, where the caller is the node itself.

    def open(self, visit: Visit) -> list[bytes]:
        context, execution = visit.context, held(visit, *self)
        if execution.snapshot:  # The groups that it was pinned for are still locked, so the later one serves all.
            context.release(execution.snapshot)
        execution.snapshot, execution.seen[visit.group] = context.pin(), visit.seen
        return []


@function
def f_pinScans(number: int, parent: str) -> list[Row]:
    """The Scans of a read that only pins."""
    return [(number, pack_request(Pin(number, parent)), False, None, None)]
