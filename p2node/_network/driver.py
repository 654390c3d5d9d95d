"""Gives a node the time, and performs its effects: sync, pin, send, wake.

Whichever task has tuples runs their steps itself, then flushes. Nothing here waits, so steps never interleave.
"""

import math
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

import apsw
import trio

from elements.codec import Encoder
from elements.errors import CodecError, Halt, Refused
from elements.program import Relation
from elements.runtime.effects import Send
from elements.runtime.node import Node
from elements.runtime.stages import BackgroundJob, Snapshot
from elements.values import Row, Value, brief
from p2node._addresses import AddressError
from p2node._disk import Disk
from p2node._network import log
from p2node._network.gate import Gate
from p2node._network.jobs import Jobs
from p2node._network.links import Links
from p2node._network.member import Member
from p2node._network.outbox import Outbox
from p2node._network.poller import Poller
from p2node._wire import frame

if TYPE_CHECKING:
    from p2node._network.clients import Client

_TIMERS_PER_FLUSH = 64
_SYNCS_PER_FLUSH = 4
_CLOCK_SLACK_S = 0.01  # A smaller difference between the two clocks is noise from reading them in turn.
_STALL_S = 0.1  # Steps go on during a sync for only so long, since what they leave has to wait.
_SHARING_S = 2.0
_UNAWAITED_S = 0.01  # For so long, changes that nothing waits for may wait to share a later sync.


class Driver:
    def __init__(
        self,
        nursery: trio.Nursery,
        node: Node,
        disk: Disk,
        me: Callable[[], Member],
        gate: Gate,
        watches: Collection[str],
        problems: log.Problems,
    ) -> None:
        """A Halt cancels the nursery, and is left in `halt`."""
        self.node, self.address = node, node.identity.address
        self.me = me
        self.links = Links(nursery, me, gate, self._lose_link, self.hear_bulk)
        self.jobs = Jobs(nursery, disk.open_reader, self._take_job_output, self._fail_job)
        self.poller = Poller(self.flush, self._free_s)
        self.clients: dict[str, Outbox] = {}  # By reply address.
        self.sessions: set[Client] = set()  # Those that were admitted, and that the node waits for as it stops.
        self.is_draining = False
        self.encoder = Encoder()
        self.halt: Halt | None = None
        self.ready = trio.Event()
        self._nursery, self._watches, self._problems = nursery, watches, problems
        self._is_stopped = False
        self._shares_until = -math.inf
        self._sync_time = self._stall_time = math.inf
        if disk.syncer:
            self.poller.listen(disk.syncer.fileno(), partial(self._use_store, node.store.finish_sync))
        self._alarm, self._alarm_time = trio.CancelScope(), -math.inf
        self._epoch = time.time() - time.monotonic()  # Setting the system's clock must not move timers.
        for name in watches:
            node.watch(name)

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def step(self, method: Callable[..., None], *arguments: Value) -> None:
        """Call a method of the node that takes the time. The caller must flush before it waits."""
        if not self._is_stopped:
            try:
                now = self._epoch + time.monotonic()
                if abs(time.time() - now - self.node.clock_offset_s) > _CLOCK_SLACK_S:
                    self.node.correct_clock(now, time.time() - self.now())
                method(now, *arguments)
            except Halt as halt:
                self._stop_for(halt)

    def flush(self, *, is_awaited: bool = False) -> list[Outbox]:
        """End the turn, and perform the effects of its steps. Return the congested queues that this added to.

        `is_awaited` says that the caller needs the store synced.
        """
        node, effects, store = self.node, self.node.effects, self.node.store
        congested: list[Outbox] = []
        for syncs_left in range(_SYNCS_PER_FLUSH, -1, -1):
            if self._is_stopped:
                return []
            try:
                if sends := node.end_turn(self.now()):
                    congested += self._send(sends)
            except Halt as halt:
                self._stop_for(halt)
                return []
            while effects.releases:
                self.jobs.release(effects.releases.pop())
            if not (store.is_dirty or effects.jobs or store.synced_commits < store.commits):
                self._sync_time = math.inf
                break
            if not syncs_left:  # Rules that write after each sync must not shut out all else.
                self._sync_time = self.now()
                break
            if is_awaited or effects.jobs or effects.observations or node.is_stopping or not self.ready.is_set():
                if self.sync() and effects.jobs:
                    for job, error in self._start_jobs():
                        self.step(node.job_failed, job, error)
            elif not self._advance_sync():
                break
        if effects.failures or effects.observations:
            self._log()
        if (deadline := min(node.deadline, self._sync_time)) < self._alarm_time:
            self._set_alarm(deadline)
        if not self.ready.is_set() and node.ready:
            self.ready.set()
        if node.is_stopping and self.sync():
            self._stop_for(None)
        return congested

    def _advance_sync(self) -> bool:
        """Start or finish a sync if it is time to, and return whether one has ended."""
        store, now = self.node.store, self.now()
        if store.synced_commits < store.commits:
            self._sync_time = math.inf  # Its end brings another flush.
            return now >= self._stall_time and self._use_store(store.finish_sync)
        if not self.node.awaits_sync and now < self._sync_time:
            self._sync_time = min(self._sync_time, now + _UNAWAITED_S)
            return False
        self._sync_time, self._stall_time = math.inf, now + _STALL_S
        return self._use_store(store.start_sync) and store.synced_commits == store.commits

    def sync(self) -> bool:
        """Returns whether the node goes on."""
        return self._use_store(self.node.store.sync)

    def _use_store(self, method: Callable[[], None]) -> bool:
        try:
            if not self._is_stopped:
                method()
        except Halt as halt:
            self._stop_for(halt)
        return not self._is_stopped

    def rows(self, table: str) -> list[Row]:
        """Empty, if the rules have no such table."""
        return self.node.table(table) if table in self.node.program.relations else []

    def tell(self, name: str, *fields: Value) -> None:
        """Hand the rules an event from the driver itself."""
        self.step(self.node.receive, name, (self.address, *fields), None)
        self.flush()

    def forward(self, name: str, row: Row, client: str) -> None:
        """Send a tuple to a client of this node: after the sync, and in order with what the rules send."""
        if client in self.clients:
            self.node.effects.sends.append((client, name, row, None))
        else:
            self.step(self.node.report, None, f"dropped {name[:80]}: its client has gone")

    def share_loop(self) -> None:
        """Requests are coming on sockets that the poller cannot see, so for a while it must not wait by itself."""
        self._shares_until = time.monotonic() + _SHARING_S

    def reset_link(self, peer: str) -> None:
        self.step(self.node.link_reset, peer)
        self.flush()

    def hear_bulk(self, peer: str) -> None:
        self.step(self.node.link_busy, peer)
        self.flush()

    async def run_timers(self) -> None:
        while True:
            self._alarm = trio.CancelScope()
            self._set_alarm(min(self.node.deadline, self._sync_time))
            with self._alarm:
                await trio.sleep_forever()
            now = self.now()
            for _ in range(_TIMERS_PER_FLUSH):
                if self.node.deadline > now:
                    break
                self.step(self.node.wake)
            self.flush()

    def stop(self) -> None:
        """From now on, nothing runs, syncs or leaves."""
        self._is_stopped = True
        self.jobs.close()
        self.poller.close()

    def _stop_for(self, halt: Halt | None) -> None:
        self.halt, self._is_stopped = halt, True
        self._nursery.cancel_scope.cancel()

    def _free_s(self) -> float:
        now = time.monotonic()
        return 0.0 if self.jobs.are_under_way or now < self._shares_until else self._alarm_time - self._epoch - now

    def _set_alarm(self, deadline: float) -> None:
        self._alarm_time = deadline
        self._alarm.deadline = trio.current_time() + (deadline - self.now())

    def _start_jobs(self) -> list[tuple[BackgroundJob, Exception]]:
        """Returns those that cannot start, and why."""
        unstarted: list[tuple[BackgroundJob, Exception]] = []
        for job in self.node.effects.jobs:
            if isinstance(job, Snapshot):
                self.jobs.hold(job)
                continue
            try:
                self.jobs.start(job)
            except (Refused, apsw.Error) as error:
                unstarted.append((job, error))
        self.node.effects.jobs.clear()
        return unstarted

    def _send(self, sends: list[Send]) -> list[Outbox]:
        written: dict[Outbox, None] = {}
        for destination, name, row, rule in sends:
            try:
                written[self._write(destination, name, row)] = None
            except (AddressError, CodecError, Refused) as error:
                self.node.report(self.now(), rule, f"dropped {name}: {error}")
        congested = []
        for outbox in written:
            if not outbox.push():
                self.poller.leave()
                if outbox.is_congested:
                    congested.append(outbox)
        return congested

    def _write(self, destination: Value, name: str, row: Row) -> Outbox:
        if type(destination) is not str:
            raise AddressError(f"{brief(destination)} is not an address")
        peer, is_client, _ = destination.partition("/")
        if peer != self.address:
            data = frame(self.encoder, (name, row, destination) if is_client else (name, row))
            outbox = self.links.outbox(peer)
        elif destination in self.clients:
            data, outbox = frame(self.encoder, (name, row)), self.clients[destination]
        else:
            raise Refused("its client has gone")
        outbox.write(data)
        return outbox

    def _log(self) -> None:
        effects, declared = self.node.effects, self.node.program.watches
        for seen in effects.observations:
            kinds = declared.get(seen.name, ())
            is_derived_here = seen.kind == "event" and seen.source == self.address
            if seen.name in self._watches or seen.kind in kinds or (is_derived_here and "send" in kinds):
                log.say_observation(seen, self.address, self.node.program.shapes)
        for failure in effects.failures:
            self._problems.say(str(failure))
        effects.observations.clear()
        effects.failures.clear()

    def _lose_link(self, peer: str, outbox: Outbox) -> None:
        if outbox.has_dropped:
            self.step(self.node.report, None, f"dropped tuples for {peer}: {outbox.failure}")
        self.reset_link(peer)

    def _take_job_output(self, job: BackgroundJob, relation: Relation, row: Row) -> list[Outbox]:
        self.step(self.node.job_output, job, relation, row)
        return self.flush()

    def _fail_job(self, job: BackgroundJob, error: Exception) -> None:
        self.step(self.node.job_failed, job, error)
        self.flush()
