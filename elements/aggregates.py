"""Aggregate functions, and how a head's fields divide into group, aggregates and carried fields."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from elements.values import Row, Value, order_key


def known(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value is not None]


# Python's own order agrees with the total order wherever it is defined, and is much faster.
def least(values: Collection[Value]) -> Value:
    try:
        return min(values) if values else None
    except TypeError:
        return min(values, key=order_key)


def greatest(values: Collection[Value]) -> Value:
    try:
        return max(values) if values else None
    except TypeError:
        return max(values, key=order_key)


def ordered(values: Collection[Value]) -> Row:
    try:
        return tuple(sorted(values))
    except TypeError:
        return tuple(sorted(values, key=order_key))


def _total(values: Collection[Value]) -> Value:
    """Infinities of both signs give null, as in SQLite. NaN would equal nothing, so no rule could delete its row."""
    result = sum(values)
    return result if values and result == result else None


def _mean(values: Collection[Value]) -> Value:
    total = _total(values)
    return None if total is None else total / len(values)


# Each takes the values that are not null.
FOLDS: dict[str, Callable[[Sequence[Value]], Value]] = {
    "min": least,
    "max": greatest,
    "count": len,
    "countdistinct": lambda values: len(dict.fromkeys(values)),
    "sum": _total,
    "avg": _mean,
    "list": ordered,
    "set": lambda values: ordered(dict.fromkeys(values)),
}
KINDS = (*FOLDS, "choose")


@dataclass(frozen=True)
class Grouping:
    """A *match* is a head row that holds each aggregate's argument in the aggregate's place."""

    arity: int
    kinds: tuple[tuple[int, str], ...]  # The position and kind of each aggregate.
    carried: tuple[int, ...] = ()  # Taken from the match that wins a lone min or max.

    @cached_property
    def group(self) -> tuple[int, ...]:
        others = {position for position, _ in self.kinds} | set(self.carried)
        return tuple(position for position in range(self.arity) if position not in others)

    def key(self, match: Row) -> Row:
        return tuple([match[position] for position in self.group])

    def fold(self, matches: Sequence[Row], random: Random) -> list[Row]:
        """One result row for each group, in the order that the groups first appear."""
        groups: dict[Row, list[Row]] = {}
        for match in matches:
            groups.setdefault(self.key(match), []).append(match)
        return [self.fold_group(group[0], group, random) for group in groups.values()]

    def fold_group(self, template: Row, matches: Sequence[Row], random: Random) -> Row:
        result = list(template)
        for position, kind in self.kinds:
            values = [match[position] for match in matches if match[position] is not None]
            if kind == "choose":
                result[position] = random.choice(values) if values else None
            else:
                result[position] = FOLDS[kind](values)
            if self.carried and values:
                return next(m for m in matches if m[position] is result[position])
        return tuple(result)
