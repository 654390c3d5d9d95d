"""Records a simulation as frames, and makes a page that plays them. However long the run, the page stays small."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from p2node._pages import ring
from p2node._pages.rendering import busiest, policy, render
from p2node._simulation.host import Host
from p2node._simulation.network import Network
from p2node._simulation.simulation import Simulation

MOST_STEPS = 300
MOST_NODES = 1024
MOST_NODES_WITH_FINGERS = 32
MOST_LINKS = 120  # In one frame.
MOST_EVENTS = 500  # Of each kind, so that tuples dropped after a fault cannot crowd out a failed expression.
MOST_CHARACTERS = 200
_MOST_RELATIONS = 6  # In one frame.
_MOST_TOTALS = 10
_DOWN, _NOBODY = -1, -1
_NO_DIAGRAM = "The run has too many nodes or messages for a space-time diagram."
_KINDS = {"action": "actions", "line": "printed lines", "drop": "dropped tuples", "error": "errors"}


class _Event(NamedTuple):
    time: float
    kind: str  # One of _KINDS.
    node: str
    text: str


def _step_s(until_s: float) -> float:
    """A round number."""
    steps = (digit * 10.0**power for power in count(-3) for digit in (1, 2, 5))
    return next(step for step in steps if until_s / step <= MOST_STEPS)


class Replay:
    """A frame holds the messages since the one before, and the nodes whose state has changed."""

    def __init__(self, network: Network, until_s: float) -> None:
        """Once the nodes have started."""
        self._network, self._step_s = network, _step_s(until_s)
        hosts = [(host, host.node) for host in list(network.hosts.values())[:MOST_NODES] if host.node]
        self._with_fingers = {host.address for host, _ in hosts[:MOST_NODES_WITH_FINGERS]}
        self._has_ring = "ring::branch" in hosts[0][0].program.relations
        if self._has_ring:
            hosts.sort(key=lambda pair: int(pair[1].identity.node_id))
            self._layout = ring.lay_out([int(node.identity.node_id) for _, node in hosts])
        else:
            self._layout = ring.lay_out_evenly(len(hosts))
        self._hosts = [host for host, _ in hosts]
        self._places = {host.address: place for place, host in enumerate(self._hosts)}
        self._frames: list[dict[str, Any]] = []
        self._states: dict[int, list[int]] = {}
        self._arrivals: Counter[tuple[str, str]] = Counter()
        self._sent: Counter[str] = Counter()
        self._crowded_frames = 0
        self._events: list[_Event] = []
        self._event_counts: Counter[str] = Counter()
        network.arrivals = self._arrivals

    @property
    def next_time(self) -> float:
        """When the next frame is due."""
        return round(len(self._frames) * self._step_s, 3)

    def note(self, time: float, kind: str, node: str, text: str) -> None:
        self._event_counts[kind] += 1
        if self._event_counts[kind] <= MOST_EVENTS:
            shown = text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"
            self._events.append(_Event(time, kind, node, shown))

    def take_frame(self, time: float) -> None:
        states, places = {place: self._state(host) for place, host in enumerate(self._hosts)}, self._places
        sent = Counter({name: counts[0] for name, counts in self._network.counts.items()})
        news = sent - self._sent
        links = [(places[a], places[b], n) for (a, b), n in self._arrivals.most_common() if a in places and b in places]
        self._crowded_frames += len(links) > MOST_LINKS
        self._frames.append(
            {
                "time": time,
                "changes": {place: state for place, state in states.items() if state != self._states.get(place)},
                "links": links[:MOST_LINKS],
                "messages": news.total(),
                "relations": [(name[:MOST_CHARACTERS], n) for name, n in news.most_common(_MOST_RELATIONS)],
            }
        )
        self._states, self._sent = states, sent
        self._arrivals.clear()

    def _state(self, host: Host) -> list[int]:
        """[Side of the partition, Successor, Finger, ...], or just [_DOWN]."""
        if not host.node:
            return [_DOWN]
        groups = self._network.groups
        side = 0 if groups is None else groups.get(host.address, -1) + 2
        if not (pointers := ring.pointers_of(host.node)):
            return [side]
        fingers = pointers.fingers if host.address in self._with_fingers else []
        places = [self._places[finger] for finger in fingers if finger in self._places]
        return [side, self._places.get(pointers.successor or "", _NOBODY), *places]

    def page(self, run: Simulation, files: Sequence[str], seed: int, diagram: dict[str, Any] | None) -> str:
        """At the end of the run. Only a short one has a space-time diagram."""
        self.take_frame(run.now)
        for error in run.errors:
            self.note(error.time, "drop" if error.message.startswith("dropped") else "error", error.node, str(error))
        traffic = sorted(run.traffic.items(), key=lambda item: -item[1].bytes)
        return render(
            "replay",
            files=files,
            seed=seed,
            policy=policy("replay"),
            run=run,
            node_count=len(self._network.hosts),
            names=list(self._places),
            layout=self._layout,
            has_ring=self._has_ring,
            frames=self._frames,
            step_s=self._step_s,
            events=sorted(self._events, key=lambda event: event.time),
            traffic=traffic[:_MOST_TOTALS],
            more_traffic=len(traffic[_MOST_TOTALS:]),
            rules=busiest(run.counters()),
            diagram=diagram,
            left_out=self._left_out() + [_NO_DIAGRAM] * (diagram is None),
        )

    def _left_out(self) -> list[str]:
        nodes, notes = len(self._network.hosts), []
        if nodes > MOST_NODES:
            notes.append(f"Only the first {MOST_NODES:,} of {nodes:,} nodes are drawn.")
        if nodes > MOST_NODES_WITH_FINGERS and self._has_ring:
            notes.append(f"Fingers are drawn only for the first {MOST_NODES_WITH_FINGERS} of {nodes:,} nodes.")
        if self._crowded_frames:
            notes.append(f"In {self._crowded_frames} of the steps, only the {MOST_LINKS} busiest links are drawn.")
        for kind, total in self._event_counts.items():
            if total > MOST_EVENTS:
                notes.append(f"Only the first {MOST_EVENTS} of {total:,} {_KINDS[kind]} are listed.")
        return notes
