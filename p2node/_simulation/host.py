"""A simulated machine: a disk, and a node while it is up."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from random import Random
from typing import TYPE_CHECKING, Any

from elements.errors import Halt
from elements.program import Program, Relation, Rule
from elements.runtime.effects import Failure
from elements.runtime.node import Node
from elements.runtime.stages import BackgroundJob, Snapshot
from elements.runtime.workspace import Identity
from elements.state.store import Store
from elements.values import ID, ID_BITS, Row, brief
from p2node._simulation.counters import Totals
from p2node._simulation.recorder import Happening, Message
from p2node._simulation.snapshots import Snapshots, open_memory

if TYPE_CHECKING:
    from p2node._simulation.clock import Clock
    from p2node._simulation.network import Link, Network
    from p2node._simulation.properties import Tap
    from p2node._simulation.recorder import Recorder

_JOB_DELAY_S = 0.0001


class Host:
    _snapshots: Snapshots
    longest_turn_s = 0.00005  # For which a turn with batched tuples may go on taking input.
    longest_sync_s = 0.00005

    def __init__(
        self, identity: Identity, program: Program, random: Random, clock: Clock, network: Network, recorder: Recorder
    ) -> None:
        self.address, self.program = identity.address, program
        self.node: Node | None = None
        self.links: dict[str, Link] = {}
        self.received = 0  # Tuples from other nodes.
        self.earlier = Totals()  # What it counted before each crash.
        self._identity, self._random = identity, random
        self._clock, self._network, self._recorder = clock, network, recorder
        self._disk = cache(open_memory)
        self._wake_at = math.inf
        self._resets: dict[str, float] = {}
        self._is_loaded = self._is_lingering = self._is_syncing = False
        self._pace = Random(f"{identity.node_id} pace")  # Its own, so that it does not change what the rules draw.
        self._clock_offset_s = 0.0  # How far its system's clock is ahead of virtual time.
        self._epoch = 0.0  # The same for its node's monotonic time.
        self.cluster_id = ""
        self.tap: Tap | None = None  # Once any node's rules have properties.
        self._held: list[tuple[Any, ...]] | None = None  # While it is paused: the calls that wait.

    @property
    def now(self) -> float:
        """The time to give its node."""
        return self._clock.now + self._epoch

    def set_clock(self, offset_s: float) -> None:
        self._clock_offset_s = offset_s
        if self.node:
            self._act(self.node, self._correct_clock, ())

    def _correct_clock(self, node: Node) -> None:
        if (offset_s := self._clock_offset_s - self._epoch) != node.clock_offset_s:
            node.correct_clock(self.now, offset_s)

    def start(self) -> None:
        if not self.cluster_id:  # Unknown while its landmark has yet to be added.
            guide = self._network.hosts.get(self.landmark)
            self.cluster_id = f"{self._identity.node_id:040x}" if guide is self else guide.cluster_id if guide else ""
        recorder = self._recorder
        store = Store(self._disk, is_durable=True)
        self._snapshots = Snapshots(store)
        node = Node(
            self._identity,
            self._random,
            store,
            fused=recorder.fused,
            tracing=recorder.tracing,
            clock=recorder.timer,
            witness=recorder.lineage.witness(self.address, self.program) if recorder.lineage else None,
        )
        for name in recorder.watches:
            node.watch(name, with_sends=False)
        if self.tap:
            self.tap.start(node)
        self.node, self._wake_at, self._is_loaded = node, math.inf, False
        self._is_lingering = self._is_syncing = False
        # Its first step comes when time next runs, so that a watch made before then sees its facts.
        self.later(0.0, self._load)

    def _load(self, node: Node) -> None:
        self._is_loaded = True
        self._epoch = max(self._clock_offset_s, -self._clock.now)  # No real node starts before 1970.
        self._correct_clock(node)
        node.load(self.now, self.program)

    def table(self, name: str) -> list[Row]:
        return self.node.table(name) if self.node and self._is_loaded else []

    def crash(self) -> None:
        if self.node:
            self.earlier.add_node(self.node)
            if self.tap:
                self.tap.crash()
            if self._recorder.lineage:
                self._recorder.lineage.crashed(self.address)
            self.node.store.abandon()
            self._snapshots.close()
            self._lose_held()
            self.node = self._held = None
            self._resets.clear()
            self._network.cut(self)

    def _lose_held(self) -> None:
        for action, *arguments in self._held or ():
            if action == self.receive:
                name, row, source, rule, message = arguments
                message = message or Message(source, self.address, name, row, rule)
                self._network.lose(message, f"{brief(self.address)} crashed while it was paused")

    @property
    def landmark(self) -> str:
        return self._identity.landmark

    def wipe(self, landmark: str) -> None:
        """A node's ID is made with its store, so the next node here is somebody else."""
        self._disk, self.cluster_id = cache(open_memory), ""
        if self.tap:
            self.tap.wipe()
        self._identity = replace(self._identity, node_id=ID(self._random.getrandbits(ID_BITS)), landmark=landmark)

    def pause(self) -> None:
        if self.node:
            self._held = [*(self._held or ())]  # A new list, which a `resume` just before this does not release.

    def resume(self) -> None:
        if self._held is not None:
            self._clock.at(self._clock.now, self._catch_up, self._held)

    def _catch_up(self, held: list[tuple[Any, ...]]) -> None:
        if held is self._held:
            self._held = None
            for action, *arguments in held:
                action(*arguments)

    def later(self, delay_s: float, action: Callable[..., None], *arguments: Any) -> None:
        """Call `action(node, ...)` and perform the effects, unless the node has crashed by then."""
        if self.node:
            self._clock.at(self._clock.now + delay_s, self._act, self.node, action, arguments)

    def _act(self, node: Node, action: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if self._held is not None:
            self._held.append((self._act, node, action, arguments))
        elif node is self.node:
            try:
                action(node, *arguments)
                self._perform(node)
            except Halt as error:
                self._halt(error)

    def receive(self, name: str, row: Row, source: str, rule: Rule | None, message: Message | None) -> None:
        if self._held is not None:
            self._held.append((self.receive, name, row, source, rule, message))
        elif (node := self.node) is not None:
            if message:
                self._recorder.tell(Happening(self._clock.now, "receive", self.address, message=message))
            try:
                node.receive(self._clock.now + self._epoch, name, row, source)
                if node.effects.sends or not node.effects.is_bare:
                    self._perform(node)
            except Halt as error:
                self._halt(error)

    def _halt(self, error: Halt) -> None:
        self.crash()
        self._recorder.stopped.append(Failure(self._clock.now, self.address, None, str(error)))
        self._recorder.fail(self._recorder.stopped[-1:])

    def drop(self, rule: Rule | None, message: str) -> None:
        if self.node:
            self.node.report(self.now, rule, message)

    def reset_later(self, peer: str, delay_s: float) -> None:
        due = self._clock.now + delay_s
        if self.node and due < self._resets.get(peer, math.inf):
            self._resets[peer] = due
            self.later(delay_s, self._reset, peer, due)

    def hasten_reset(self, peer: str) -> None:
        """The peer is back, and refuses the old connection."""
        if peer in self._resets:
            self.reset_later(peer, self._network.latency())

    def _reset(self, node: Node, peer: str, due: float) -> None:
        if self._resets.get(peer) == due:
            del self._resets[peer]
            node.link_reset(self.now, peer)

    @property
    def is_running(self) -> bool:
        return self.node is not None and self._held is None

    def link_busy(self, peer: str) -> None:
        self.later(0.0, lambda node: node.link_busy(self.now, peer))

    def _wake(self, node: Node, due: float) -> None:
        if self._held is not None:
            self._held.append((self._wake, node, due))
        elif due == self._wake_at and node is self.node:
            self._wake_at, node.effects.is_bare = math.inf, False
            try:
                node.wake(max(self.now, due))
                self._perform(node)
            except Halt as error:
                self._halt(error)

    def _perform(self, node: Node) -> None:
        effects = node.effects
        if effects.is_bare:
            for destination, name, row, rule in effects.sends:
                self._network.send(self, destination, name, row, rule)
            effects.sends.clear()
            if effects.is_bare:  # Unless one was dropped.
                return
        if node.has_work or effects.is_holding or self._is_lingering:
            if effects.is_holding and not self._is_lingering and self._pace.random() < 0.5:
                self._is_lingering = True
                self.later(self._pace.random() * self.longest_turn_s, self._stop_lingering)
            if not self._is_lingering or node.is_stopping:
                self._end_turn(node)
        else:
            if effects.sends:
                for destination, name, row, rule in node.end_turn(self._clock.now + self._epoch):
                    self._network.send(self, destination, name, row, rule)
            if effects.observations or effects.failures or effects.derivations:
                self._recorder.take(self._clock.now, self.address, effects)
        effects.is_bare = not (node.has_work or effects.is_holding or self._is_lingering)
        deadline = node.deadline
        if deadline < self._wake_at:
            self._wake_at = deadline
            self._clock.at(max(deadline - self._epoch, self._clock.now), self._wake, node, deadline)

    def _stop_lingering(self, node: Node) -> None:
        self._is_lingering = False
        self._end_turn(node)

    def _end_turn(self, node: Node) -> None:
        effects = node.effects
        while True:
            sends = node.end_turn(self._clock.now + self._epoch)
            for destination, name, row, rule in sends:
                self._network.send(self, destination, name, row, rule)
            while effects.releases:
                self._snapshots.release(effects.releases.pop())
            if not (node.store.is_dirty or effects.jobs):
                break
            # A sync takes time where that can be told from a slower link: after a send, or before a step.
            if not (effects.jobs or node.is_stopping) and (self._is_syncing or sends or node.steps_after_sync):
                if not self._is_syncing:
                    self._is_syncing = True
                    self.later((1 - self._pace.random()) * self.longest_sync_s, self._finish_sync)
                return
            self._sync(node)
        if effects.observations or effects.failures or effects.derivations:
            self._recorder.take(self._clock.now, self.address, effects)
        if node.is_stopping and node is self.node:
            self.crash()

    def _finish_sync(self, node: Node) -> None:
        self._is_syncing = False
        self._sync(node)
        self._end_turn(node)

    def _sync(self, node: Node) -> None:
        effects = node.effects
        while effects.releases:
            self._snapshots.release(effects.releases.pop())
        node.store.sync()
        if self.tap:
            self.tap.note_sync()
        for job in effects.jobs:
            if isinstance(job, Snapshot):
                self._snapshots.hold(job)
            elif not job.is_dropped:
                self._run_job(job)
        effects.jobs.clear()
        if effects.observations or effects.failures or effects.derivations:
            self._recorder.take(self._clock.now, self.address, effects)

    def _run_job(self, job: BackgroundJob) -> None:
        """It runs at once. Only the results are delayed."""
        try:
            with self._snapshots.lend(job.snapshot) as connection:
                for relation, row in job.run(connection):
                    self.later(_JOB_DELAY_S, self._job_output, job, relation, row)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # An open cursor there would block the store's next DROP.
            self.later(_JOB_DELAY_S, self._job_failed, job, error)

    def _job_output(self, node: Node, job: BackgroundJob, relation: Relation, row: Row) -> None:
        if not job.is_dropped:
            node.job_output(self.now, job, relation, row)

    def _job_failed(self, node: Node, job: BackgroundJob, error: Exception) -> None:
        if not job.is_dropped:
            node.job_failed(self.now, job, error)
