"""How much each group is used."""

import math

from dbops.placement.catalog import Group

_WINDOW_S = 60.0


class Heat:
    """Requests per second at this node, averaged with weights that decay over about a minute."""

    def __init__(self) -> None:
        self._groups: dict[Group, tuple[float, float]] = {}

    def of(self, group: Group, now: float) -> float:
        rate, then = self._groups.get(group, (0.0, now))
        return rate * math.exp((then - now) / _WINDOW_S)

    def add(self, group: Group, now: float) -> None:
        self._groups[group] = self.of(group, now) + 1 / _WINDOW_S, now
