"""The groups of a maintained aggregate, updated one match at a time."""

import math
from collections.abc import Iterator
from fractions import Fraction

from elements.aggregates import Grouping, greatest, least, ordered
from elements.values import Row, Value


class _Column:
    """One aggregate of one group, over a bag of values."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._bag: dict[Value, int] = {}
        self._count = 0
        self._total: int | Fraction = 0  # Exact, so that taking a float out again leaves no residue.
        self._floats: dict[float, None] = {}
        self._best: Value = None  # None when it has to be searched for.

    def update(self, value: Value, change: int) -> None:
        if value is None:
            return
        self._count += change
        left = self._bag[value] = self._bag.get(value, 0) + change
        if self._kind in ("sum", "avg"):
            if not isinstance(value, float):
                self._total += value * change
            else:
                self._floats[value] = None
                self._total += Fraction(value) * change if math.isfinite(value) else 0
        if left <= 0:
            del self._bag[value]
            self._floats.pop(value, None)
            if value == self._best or value is self._best:
                self._best = None
        elif self._best is not None:
            self._best = (least if self._kind == "min" else greatest)((self._best, value))

    def result(self) -> Value:
        match self._kind:
            case "count":
                return self._count
            case "countdistinct":
                return len(self._bag)
            case "set":
                return ordered(self._bag)
            case "list":
                return ordered([value for value, count in self._bag.items() for _ in range(count)])
            case "min" | "max":
                if self._best is None:
                    self._best = (least if self._kind == "min" else greatest)(self._bag)
                return self._best
        return self._sum() if self._count else None

    def _sum(self) -> Value:
        if self._kind == "sum" and not self._floats:
            return int(self._total)
        if infinite := [value for value in (math.inf, -math.inf) if value in self._floats]:
            return infinite[0] if len(infinite) == 1 else None
        try:
            return float(self._total / (self._count if self._kind == "avg" else 1))
        except OverflowError:
            return math.inf if self._total > 0 else -math.inf


class _Group:
    def __init__(self, grouping: Grouping, template: Row) -> None:
        self.template = template
        self.size = 0
        self.columns = [(position, _Column(kind)) for position, kind in grouping.kinds]
        self.matches: dict[Value, dict[Row, int]] = {}  # By value, and only if fields are carried from the winner.
        self.row: Row | None = None

    def update(self, match: Row, change: int, carries: bool) -> None:
        self.size += change
        for position, column in self.columns:
            column.update(match[position], change)
        if carries:
            value = match[self.columns[0][0]]
            tied = self.matches.setdefault(value, {})
            tied[match] = tied.get(match, 0) + change
            if tied[match] <= 0:
                del tied[match]
                if not tied:
                    del self.matches[value]

    def result(self) -> Row:
        row = list(self.template)
        for position, column in self.columns:
            row[position] = column.result()
        winners = self.matches.get(row[self.columns[0][0]])
        return next(iter(winners)) if winners else tuple(row)


class Groups:
    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self._groups: dict[Row, _Group] = {}

    def update(self, changes: dict[Row, int]) -> Iterator[tuple[Row | None, Row, bool]]:
        """Apply changes to the matches. For each group that they touch, yield its old row, its new one, and
        whether it is now empty.
        """
        touched: dict[Row, _Group] = {}
        for match, change in changes.items():
            if change:
                key = self._grouping.key(match)
                if key not in self._groups:
                    self._groups[key] = _Group(self._grouping, match)
                group = touched[key] = self._groups[key]
                group.update(match, change, bool(self._grouping.carried))
        for key, group in touched.items():
            old, group.row = group.row, group.result()
            if group.size <= 0:
                del self._groups[key]
            yield old, group.row, group.size <= 0
