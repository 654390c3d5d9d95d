"""Chooses deviations while a run goes on, by priorities, as PCT does (Burckhardt and others, ASPLOS 2010).

A link keeps its order, so links stand where PCT has threads. Each gets a random priority, and those with a low one
wait. At a few change points, drawn evenly from the steps ahead, the link in use drops to a low priority, or a fault
strikes. So a bug that needs few deviations is likely to be met, however long each must last.
"""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from p2node._exploring.schedule import FAULTS, TIMER, Deviation, Kind, Point

MOST_DEVIATIONS = 24  # In one run.
_WEIGHTS: dict[Kind, float] = {
    "delay": 3,
    "congestion": 1.5,
    "late": 1,
    "break": 2,
    "crash": 2,
    "pause": 0.5,
    "partition": 1,
}
_LATEST_TIMER_S = 0.02  # A node that takes tuples also fires its timers. Longer than this is a pause.


class Faults(NamedTuple):
    kinds: tuple[Kind, ...] = FAULTS
    most: int = 8  # In one run.


class Moment(NamedTuple):
    """What a choice may depend on."""

    addresses: Sequence[str]
    latency_s: float
    timers_s: Sequence[float]  # How long until each node's next.
    left_s: float  # Until the horizon.


def log_uniform(random: Random, least: float, most: float) -> float:
    return math.exp(random.uniform(math.log(least), math.log(max(least, most))))


class Improviser:
    def __init__(self, random: Random, faults: Faults, kept: Sequence[Deviation], reach: int, names: Sequence[str]):
        """The change points are among the next `reach`. Points have these `names`, and the run already has `kept`."""
        self._random = random
        self._room = MOST_DEVIATIONS - len(kept)
        self._faults_left = faults.most - sum(each.kind in FAULTS for each in kept)
        # Each run favours other kinds, since some bugs need several of one and are hidden by another.
        allowed = [kind for kind in _WEIGHTS if kind not in FAULTS or kind in faults.kinds]
        self._weights = {kind: _WEIGHTS[kind] * (random.random() ** 2 + 0.001) for kind in allowed}
        # Heartbeats would otherwise get nearly all the change points.
        self._focus = random.choice(names) if names and random.random() < 0.25 else None
        reach = math.ceil(reach / len(names)) if self._focus else reach
        depth = random.choice((1, 1, 2, 2, 3) if kept else (1, 2, 2, 3, 3, 4, 6))
        self._changes = {random.randrange(reach) for _ in range(depth)}
        self._slow_share = random.choice((0.15, 0.3)) if random.random() < (0.1 if kept else 0.3) else 0
        self._ranked: set[tuple[str, str]] = set()
        self._steps = 0

    def kinds_at(self, point: Point) -> Iterator[Kind]:
        is_message = point.sender != point.receiver
        if is_message and len(self._ranked) < MOST_DEVIATIONS and point[:2] not in self._ranked:
            self._ranked.add(point[:2])
            if self._random.random() < self._slow_share and self._room > 0:
                self._room -= 1
                yield "delay"
        if self._focus in (None, point.name):
            self._steps += 1
            if self._steps - 1 in self._changes and self._room > 0:
                fits = {"delay": is_message, "break": is_message, "late": point.name == TIMER}
                kinds = [k for k in self._weights if fits.get(k, True) and (k not in FAULTS or self._faults_left > 0)]
                if kinds:
                    # Only a pause can hold up a timer or an input for long, so there it is as likely as a delay.
                    weights = self._weights if is_message else self._weights | {"pause": self._weights["delay"]}
                    [kind] = self._random.choices(kinds, [weights[each] for each in kinds])
                    self._room -= 1
                    self._faults_left -= kind in FAULTS
                    yield kind

    def deviation(self, kind: Kind, point: Point, moment: Moment) -> Deviation:
        random, seconds = self._random, self._length_s(kind, moment)
        if kind in ("delay", "late", "break"):
            return Deviation(kind, point, seconds)
        if kind == "pause" and point.sender == point.receiver:
            return Deviation(kind, point, seconds, (point.sender,))
        nodes = [random.choice((point.sender, point.receiver, point.sender, random.choice(moment.addresses)))]
        if kind == "congestion" and random.random() < 0.5:
            nodes += moment.addresses
        if kind == "partition":
            nodes += random.sample(moment.addresses, random.randrange(max(1, len(moment.addresses) // 2)))
        soon_s = random.uniform(0, 2 * moment.latency_s)
        after_s = random.choice((0.0, soon_s, soon_s, log_uniform(random, moment.latency_s, moment.left_s)))
        return Deviation(kind, point, seconds, tuple(sorted(set(nodes))), round(after_s, 6))

    def _length_s(self, kind: Kind, moment: Moment) -> float:
        """A moment, a few hops, until some timer has had its effect, or any length at all."""
        random, hop_s = self._random, moment.latency_s
        choice = random.random()
        if kind == "late":
            seconds = random.uniform(0, _LATEST_TIMER_S)
        elif choice < 0.25 and kind in ("break", "crash"):
            seconds = hop_s / 10
        elif choice < 0.45:
            seconds = random.uniform(0, 4 * hop_s)
        elif choice < 0.7 and moment.timers_s:
            seconds = random.choice(moment.timers_s) + random.uniform(0, 6 * hop_s)
        else:
            seconds = log_uniform(random, hop_s, 2 * moment.left_s)
        return max(round(seconds, 6), 1e-6)
