"""The states that runs have reached, and a way back to each, from which to go on (as in Go-Explore)."""

from dataclasses import dataclass
from random import Random

from p2node._exploring.schedule import Schedule
from p2node._exploring.trial import Outcome

_MOST_STATES = 20_000  # Of one table. Later ones are neither kept nor counted.
_CONTESTANTS = 6


@dataclass(slots=True)
class Way:
    schedule: Schedule
    position: int
    visits: int = 1


class Corpus:
    def __init__(self) -> None:
        self._ways: dict[tuple[str, int], Way] = {}
        self._by_table: dict[str, list[Way]] = {}

    def __len__(self) -> int:
        return len(self._ways)

    def add(self, outcome: Outcome) -> None:
        positions = sorted(each.position for each in outcome.applied)
        for state, position in outcome.states.items():
            needed = sum(each < position for each in positions)
            way = self._ways.get(state)
            if way:
                way.visits += 1
                if needed >= len(way.schedule.deviations):
                    continue
            schedule = outcome.schedule.having(*outcome.schedule.deviations[:needed])
            if way:
                way.schedule, way.position = schedule, position
            elif len(ways := self._by_table.setdefault(state[0], [])) < _MOST_STATES:
                ways.append(self._ways.setdefault(state, Way(schedule, position)))

    def choose(self, random: Random) -> Way | None:
        """A rare state. The table is drawn first, so that one with endless states does not crowd out the others."""
        if not self._ways:
            return None
        tables = list(self._by_table.values())
        [ways] = random.choices(tables, [len(each).bit_length() ** 2 for each in tables])
        way = min(random.choices(ways, k=_CONTESTANTS), key=lambda each: each.visits)
        way.visits += 1
        return way
