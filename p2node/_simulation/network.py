"""Simulated connections: ordered, delayed, and honest about loss, as TCP is.

A crash, a partition or a cut is silent. The ends of a connection that it breaks find out after a timeout.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from elements.codec import MAX_FRAME_BYTES, Encoder
from elements.errors import CodecError
from elements.program import Rule
from elements.runtime.effects import Failure
from elements.runtime.node import LINK_BUSY_S
from elements.values import Row, Value, brief
from p2node._simulation.clock import Clock
from p2node._simulation.recorder import Happening, Message, Recorder

if TYPE_CHECKING:
    from p2node._simulation.channel import SimulatedChannel
    from p2node._simulation.host import Host

TIMEOUT_S = 3.0
_LENGTH_BYTES = 4


class Traffic(NamedTuple):
    messages: int
    bytes: int


@dataclass(slots=True)
class Link:
    """One direction of a connection."""

    source: Host
    target: Host
    sender: str  # The source's address, which saves each arrival a visit to that host.
    last_arrival: float = 0.0
    free_at: float = 0.0
    is_broken: bool = False
    is_busy: bool = False


class Network:
    def __init__(self, clock: Clock, random: Random, recorder: Recorder) -> None:
        self.hosts: dict[str, Host] = {}
        self.clients: dict[str, SimulatedChannel] = {}
        self.loss = 0.0
        self.bandwidth: float | None = None
        self.least_s = self.spread_s = 0.0  # Of the latency.
        self.groups: dict[str, int] | None = None
        self.cuts: set[tuple[str, str]] = set()  # By sender and receiver.
        self.arrivals: Counter[tuple[str, str]] | None = None  # By sender and receiver, if somebody wants them.
        self.counts: dict[str, list[int]] = defaultdict(lambda: [0, 0])  # Messages and bytes, by relation.
        self._clock, self._random, self._recorder = clock, random, recorder
        self._size = Encoder().size

    def latency(self) -> float:
        return self.least_s + self.spread_s * self._random.random()

    def _can_reach(self, source: Host, target: Host) -> bool:
        if target.node is None or (source.address, target.address) in self.cuts:
            return False
        return self.groups is None or self.groups.get(source.address, -1) == self.groups.get(target.address, -1)

    def send(self, source: Host, destination: Value, name: str, row: Row, rule: Rule | None) -> None:
        # Values cross the network unchanged, so the tuple is only measured, and delivered as it is.
        try:
            size = self._size(name, row) + _LENGTH_BYTES
            if size > MAX_FRAME_BYTES:
                raise CodecError(f"it is over the limit of {MAX_FRAME_BYTES} bytes")
        except CodecError as error:
            self._drop(source, Message(source.address, destination, name, row, rule), str(error))
            return
        link, client = source.links.get(destination), None
        if link is None:
            client = self.clients.get(destination)
            if client and client.host is source:
                client.deliver(name, row)
                return
            link = self._connect(source, client.host.address if client else destination)
        if not client and (link or destination in self.hosts):
            count = self.counts[name]
            count[0] += 1
            count[1] += size
        if self.cuts and link and (source.address, link.target.address) in self.cuts:  # The way back is open.
            source.reset_later(link.target.address, TIMEOUT_S)
            link = None
        message = None
        if self._recorder.listeners and not client:
            if source.node:  # A tuple's derivation is told before its send.
                self._recorder.take(self._clock.now, source.address, source.node.effects)
            message = Message(source.address, destination, name, row, rule)
            self._recorder.tell(Happening(self._clock.now, "send", source.address, message=message))
        if link is None:
            message = message or Message(source.address, destination, name, row, rule)
            self._drop(source, message, f"{brief(destination)} cannot be reached")
        elif self.loss and self._random.random() < self.loss:
            self._recorder.tell(Happening(self._clock.now, "fault", "", f"break {link.sender} {link.target.address}"))
            self._break(source, link.target, self.latency())
            message = message or Message(source.address, destination, name, row, rule)
            self._drop(source, message, f"the connection to {brief(destination)} broke")
        else:
            departure = self._clock.now
            if self.bandwidth:
                departure = link.free_at = max(departure, link.free_at) + size / self.bandwidth
                if not link.is_busy:
                    self._watch_backlog(link)
            arrival = departure + self.least_s + self.spread_s * self._random.random()
            if arrival > link.last_arrival:
                link.last_arrival = arrival
            self._clock.at(link.last_arrival, self._arrive, link, name, row, rule, client, message)

    def _drop(self, source: Host, message: Message, reason: str) -> None:
        source.drop(message.rule, f"dropped {message.name}: {reason}")
        self._recorder.tell(Happening(self._clock.now, "drop", message.sender, reason, message))

    def lose(self, message: Message, reason: str) -> None:
        """Count a tuple that had left. Its sender cannot know, and may be down by now."""
        now = self._clock.now
        self._recorder.fail([Failure(now, message.sender, message.rule, f"dropped {message.name}: {reason}")])
        self._recorder.tell(Happening(now, "drop", message.sender, reason, message))

    def _watch_backlog(self, link: Link) -> None:
        link.is_busy = link.free_at > self._clock.now + LINK_BUSY_S
        if link.is_busy:
            self._clock.at(self._clock.now + LINK_BUSY_S, self._report_progress, link)

    def _report_progress(self, link: Link) -> None:
        if not link.is_broken:
            if link.source.is_running and link.target.is_running:
                link.source.link_busy(link.target.address)
                link.target.link_busy(link.source.address)
            self._watch_backlog(link)

    def _connect(self, source: Host, destination: Value) -> Link | None:
        if destination in source.links:
            return source.links[destination]
        target = self.hosts.get(destination)
        if target is None or not self._can_reach(source, target):
            if isinstance(destination, str):
                source.reset_later(destination, TIMEOUT_S)
            return None
        source.links[destination], target.links[source.address] = (
            Link(source, target, source.address),
            Link(target, source, target.address),
        )
        return source.links[destination]

    def _arrive(
        self,
        link: Link,
        name: str,
        row: Row,
        rule: Rule | None,
        client: SimulatedChannel | None,
        message: Message | None,
    ) -> None:
        if link.is_broken:
            message = message or Message(
                link.sender, client.address if client else link.target.address, name, row, rule
            )
            self.lose(message, f"it was in flight when the connection to {brief(link.target.address)} broke")
        elif client:
            client.deliver(name, row)
        else:
            link.target.received += 1
            if self.arrivals is not None:
                self.arrivals[link.sender, link.target.address] += 1
            link.target.receive(name, row, link.sender, rule, message)

    def _break(self, one: Host, other: Host, noticed_after_s: float) -> None:
        for host, peer in (one, other), (other, one):
            host.links.pop(peer.address).is_broken = True
            host.reset_later(peer.address, noticed_after_s)

    def cut(self, host: Host) -> None:
        """Break the host's connections that can no longer work."""
        for link in list(host.links.values()):
            peer = link.target
            if host.node and self._can_reach(host, peer):
                continue
            if host.node and self._can_reach(peer, host):
                link.is_broken, host.links[peer.address] = True, Link(host, peer, host.address)
                host.reset_later(peer.address, TIMEOUT_S)
                peer.reset_later(host.address, TIMEOUT_S)
            else:
                self._break(host, peer, TIMEOUT_S)
