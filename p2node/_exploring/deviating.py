"""A simulation that follows a schedule.

It does only what TCP could do. A delayed tuple holds up those behind it. A link that has lost a tuple loses all that
follow, until both ends have been told with sys::linkReset.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import product
from random import Random
from typing import Any, NamedTuple

from elements.program import Rule
from elements.runtime.node import Node
from elements.values import Fact, Row, Value, brief
from p2node._errors import ProgrammingError
from p2node._exploring.schedule import INPUT, TIMER, Deviation, Point, Schedule
from p2node._simulation.host import Host
from p2node._simulation.network import Network
from p2node._simulation.simulation import Simulation


class Applied(NamedTuple):
    """A deviation that took effect."""

    deviation: Deviation
    position: int  # How many points came before its own.
    time: float
    text: str


class _Network(Network):
    on_point: Callable[[str, str, str, Row], None]

    def prepare(self, seed: int, on_point: Callable[[str, str, str, Row], None]) -> None:
        self.on_point, self._seed = on_point, seed
        self.severed: Counter[frozenset[str]] = Counter()  # Apart from the scenario's own cuts, which outlast these.
        self.congested_until_s: dict[Value, float] = {}  # By receiver.
        self._streams: dict[tuple[str, str, str], Random] = {}

    def send(self, source: Host, destination: Value, name: str, row: Row, rule: Rule | None) -> None:
        shared = self._random
        if destination in self.hosts:
            self.on_point(source.address, destination, name, row)
            if (until_s := self.congested_until_s.get(destination, 0.0)) > self._clock.now:
                self.stall(source.address, destination, until_s)
            # Its own latencies, so that one tuple more or less elsewhere does not change them all.
            if (key := (source.address, destination, name)) not in self._streams:
                self._streams[key] = Random(f"{self._seed} {key}")
            self._random = self._streams[key]
        super().send(source, destination, name, row, rule)
        self._random = shared

    def _can_reach(self, source: Host, target: Host) -> bool:
        return super()._can_reach(source, target) and not self.severed[frozenset((source.address, target.address))]

    def stall(self, sender: str, receiver: str, until_s: float) -> bool:
        if link := self._connect(self.hosts[sender], receiver):
            link.last_arrival = max(link.last_arrival, until_s)
        return link is not None


class _Host(Host):
    _network: _Network
    late_until_s = 0.0

    def _wake(self, node: Node, due: float) -> None:
        if self.is_running and due == self._wake_at and node is self.node:
            if self._clock.now > self.late_until_s:
                self._network.on_point(self.address, self.address, TIMER, ())
            if self._clock.now < self.late_until_s:
                self._clock.at(self.late_until_s, self._wake, node, due)
                return
        super()._wake(node, due)

    def notice_reset(self, peer: str) -> None:
        if peer in self._resets:
            self.reset_later(peer, 0.0)


class DeviatingSimulation(Simulation):
    _network_type, _host_type = _Network, _Host
    _network: _Network

    def __init__(self, schedule: Schedule, *arguments: Any, **options: Any) -> None:
        """The other arguments are those that follow a Simulation's seed."""
        super().__init__(schedule.seed, *arguments, **options)
        self._network.prepare(schedule.seed, self._reach)
        self._schedule, self._horizon_s, self._healed_s = schedule, schedule.horizon_s, 0.0
        self._planned: dict[Point, list[Deviation]] = defaultdict(list)
        for deviation in schedule.deviations:
            self._planned[deviation.at].append(deviation)
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._position = 0
        self._applied: list[Applied] = []
        self._struck: dict[str, Deviation] = {}  # The nodes that are down or paused because of a deviation.

    @property
    def applied(self) -> list[Applied]:
        return self._applied

    def allow_faults(self, seconds: float) -> None:
        """Let faults and delays strike from now, and be over within `seconds`. Without a call, the search chooses."""
        if not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
            raise ProgrammingError(f"allow_faults needs a number of seconds from 0, not {seconds!r}")
        self._horizon_s = self.now + seconds

    def settle(self) -> None:
        """Give the nodes their calm, if the scenario has ended early."""
        if self._applied and (left_s := self._healed_s + self._schedule.calm_s - self.now) > 1e-6:
            self.run(left_s + 1e-9)  # Rounding must not leave the last fault standing.

    def _hand_over(self, node: Node, host: Host, name: str, row: Row) -> None:
        self._reach(host.address, host.address, INPUT, ())
        if host.is_running:
            super()._hand_over(node, host, name, row)
        else:  # It has just paused, and the tuple waits.
            host._act(node, super()._hand_over, (host, name, row))

    def _strike(self, verb: str, address: str) -> Host:
        if (struck := self._struck.get(address)) and (struck.kind == "pause" or verb not in ("pause", "resume")):
            del self._struck[address]  # The scenario has taken over, and a node that it crashes must stay down.
        return super()._strike(verb, address)

    def _reach(self, sender: str, receiver: str, name: str, row: Row) -> None:
        self._counts[sender, receiver, name] += 1
        if self.now < self._horizon_s:
            point = Point(sender, receiver, name, self._counts[sender, receiver, name])
            for deviation in self._deviations_at(point):
                comes_first = deviation.kind == "pause" and sender == receiver and not deviation.after_s
                if comes_first or deviation.kind in ("delay", "late", "break"):
                    self._begin(deviation, self._position, row)
                else:  # Not in the middle of a node's turn.
                    self._clock.at(self.now + deviation.after_s, self._begin, deviation, self._position, row)
            self._position += 1

    def _deviations_at(self, point: Point) -> Iterable[Deviation]:
        return self._planned.get(point, ())

    def _begin(self, deviation: Deviation, position: int, row: Row) -> None:
        end_s = min(self.now + deviation.seconds, self._horizon_s)
        if self.now < end_s and (text := self._apply(deviation, end_s, row)):
            self._healed_s = max(self._healed_s, end_s)
            self._applied.append(Applied(deviation, position, self.now, text))

    def _apply(self, deviation: Deviation, end_s: float, row: Row) -> str | None:
        """Return what happened, if anything could."""
        (sender, receiver, name, _), nodes, hosts = deviation.at, deviation.nodes, self._network.hosts
        until = f"until {end_s:.4f}"
        match deviation.kind:
            case "delay" if sender != receiver and self._network.stall(sender, receiver, end_s):
                self._fault(f"delay {sender} > {receiver} {until}", sender)
                return f"the link from {sender} to {receiver} stalls {until}, holding up {brief(Fact(name, row))}"
            case "congestion" if set(nodes) <= set(hosts):
                congested = self._network.congested_until_s
                congested |= {each: max(end_s, congested.get(each, 0.0)) for each in nodes}
                self._fault(f"congestion {','.join(nodes)} {until}")
                receivers = "any node" if len(nodes) == len(hosts) else ", ".join(nodes)
                return f"all that is sent to {receivers} waits {until}"
            case "late" if isinstance(host := hosts[sender], _Host) and name == TIMER:
                host.late_until_s = end_s
                self._fault(f"late timer {until}", sender)
                return f"a timer of {sender} is late, and waits {until}"
            case "break" if sender != receiver:
                self._sever(f"break {sender} {receiver}", [sender], [receiver], end_s)
                return f"the link between {sender} and {receiver} is broken {until}, losing {brief(Fact(name, row))}"
            case "partition" if (others := [each for each in hosts if each not in nodes]) and set(nodes) <= set(hosts):
                self._sever(f"partition {','.join(nodes)} {','.join(others)}", nodes, others, end_s)
                return f"a partition cuts {', '.join(nodes)} off from the others {until}"
            case "crash" | "pause" if len(nodes) == 1 and nodes[0] in hosts and hosts[nodes[0]].is_running:
                (self.crash if deviation.kind == "crash" else self.pause)(nodes[0])
                self._struck[nodes[0]] = deviation
                self._clock.at(end_s, self._revive, deviation)
                is_crash = deviation.kind == "crash"
                return f"{nodes[0]} crashes, and restarts at {end_s:.4f}" if is_crash else f"{nodes[0]} pauses {until}"
        return None

    def _sever(self, text: str, ones: Iterable[str], others: Iterable[str], end_s: float) -> None:
        self._fault(text)
        pairs = list(product(ones, others))
        self._network.severed.update(map(frozenset, pairs))
        for address in ones:
            self._network.cut(self._host(address))
        self._clock.at(end_s, self._mend, text, pairs)

    def _mend(self, text: str, pairs: list[tuple[str, str]]) -> None:
        self._fault(f"end of {text}")
        self._network.severed.subtract(map(frozenset, pairs))
        self._notice_resets(pairs)

    def _revive(self, deviation: Deviation) -> None:
        if self._struck.get(address := deviation.nodes[0]) is deviation:
            (self.restart if deviation.kind == "crash" else self.resume)(address)
            if deviation.kind == "crash":
                self._notice_resets(product([address], self._network.hosts))

    def _notice_resets(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Before a new connection can carry anything, and so that no timeout outlasts the horizon."""
        for pair in pairs:
            for address, peer in pair, pair[::-1]:
                if isinstance(host := self._host(address), _Host):
                    host.notice_reset(peer)
