"""The states that runs have reached, and for each the simplest known way to it."""

from dataclasses import dataclass, field
from random import Random

from p2node._exploring.schedule import Schedule
from p2node._exploring.states import State
from p2node._exploring.trial import Outcome

_MOST_SHAPES = 10_000
_MOST_STATES = 200_000  # Past that, only a new shape adds one.
_CONTESTANTS = 4


@dataclass(slots=True)
class Way:
    schedule: Schedule
    position: int
    points: int  # In the whole run.
    uses: int = 1


@dataclass(slots=True)
class _Shape:
    ways: list[Way] = field(default_factory=list)
    runs: int = 0  # That have had it, or have set out from it.


class Corpus:
    def __init__(self) -> None:
        self._ways: dict[State, Way] = {}
        self._shapes: dict[object, _Shape] = {}

    def __len__(self) -> int:
        return len(self._ways)

    def add(self, outcome: Outcome) -> None:
        for state, position in outcome.states.items():
            needed = sum(each.position < position for each in outcome.applied)
            if (way := self._ways.get(state)) and needed >= len(way.schedule.deviations):
                continue
            schedule = outcome.schedule.having(*outcome.schedule.deviations[:needed])
            if way:
                way.schedule, way.position, way.points = schedule, position, outcome.points
            elif len(self._ways) < _MOST_STATES if state[:2] in self._shapes else len(self._shapes) < _MOST_SHAPES:
                self._ways[state] = Way(schedule, position, outcome.points)
                self._shapes.setdefault(state[:2], _Shape()).ways.append(self._ways[state])
        for key in {state[:2] for state in outcome.states} & self._shapes.keys():
            self._shapes[key].runs += 1

    def choose(self, random: Random) -> Way | None:
        """A rare shape, and then a short way to it that has been little used."""
        if not self._shapes:
            return None
        shapes = list(self._shapes.values())
        [shape] = random.choices(shapes, [1 / each.runs for each in shapes])
        contestants = random.choices(shape.ways, k=_CONTESTANTS)
        way = min(contestants, key=lambda each: each.uses * (1 + len(each.schedule.deviations)) ** 2)
        shape.runs += 1
        way.uses += 1
        return way
