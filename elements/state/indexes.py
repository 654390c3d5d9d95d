"""Secondary indexes on a table."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any, TypeAlias

from elements.values import Row, Value, order_key

ORDERED_FROM_ROWS = 48  # Below this, scanning is faster than keeping order.

Getter: TypeAlias = Callable[[Row], Value]
Buckets: TypeAlias = dict[Value, dict[Value, Row]]  # Indexed fields -> key -> row. No bucket is empty.

_SEARCHES = {"<": (bisect_left, 0), "<=": (bisect_right, 0), ">": (bisect_right, 1), ">=": (bisect_left, 1)}


def _no_fields(row: Row) -> Row:
    return ()


def fields_getter(positions: tuple[int, ...]) -> Getter:
    """One field stands for itself; any other number of them make a tuple."""
    return itemgetter(*positions) if positions else _no_fields


def add_to_buckets(buckets: Buckets, fields: Getter, rows: dict[Value, Row]) -> None:
    for key, row in rows.items():
        try:
            buckets[fields(row)][key] = row
        except KeyError:
            buckets[fields(row)] = {key: row}


class Ladder:
    """The few rows of a small table, on a rung for each value of one field. It is built at the first search."""

    __slots__ = "_position", "_rows", "_values", "rungs"

    def __init__(self, rows: Collection[Row], position: int) -> None:
        self._rows, self._position = rows, position
        self._values: Row | None = None
        self.rungs: tuple[Collection[Row], ...] = ()  # The table empties this at each change.

    def _build(self) -> None:
        rows, position = self._rows, self._position
        self._values, self.rungs = None, (rows,)  # Only numbers are sure to sort as they compare.
        if all(isinstance(row[position], (int, float)) and row[position] == row[position] for row in rows):
            rungs: dict[Value, list[Row]] = {}
            for row in rows:
                rungs.setdefault(row[position], []).append(row)
            self._values = tuple(sorted(rungs))
            self.rungs = ((), *[tuple(rungs[value]) for value in self._values], ())

    def nearest(self, operator: str, bound: Value) -> Collection[Row]:
        """At least the rows that come closest to the bound, of those whose field stands in this order to it."""
        if not self.rungs:
            self._build()
        if self._values is None:
            return self._rows
        search, step = _SEARCHES[operator]
        return self.rungs[search(self._values, bound) + step]


class OrderedIndex:
    """Orders rows by one field, within each value of some others."""

    def __init__(self, positions: tuple[int, ...], position: int) -> None:
        from sortedcontainers import SortedList

        self._prefix, self._position = fields_getter(positions), position
        self._entries = SortedList()
        self._by_key: dict[Value, tuple[Any, ...]] = {}
        self._added = 0

    def add(self, key: Value, row: Row) -> None:
        self._added += 1
        entry = self._by_key[key] = (order_key(self._prefix(row)), order_key(row[self._position]), self._added, row)
        self._entries.add(entry)

    def add_all(self, rows: dict[Value, Row]) -> None:
        for key, row in rows.items():
            self.add(key, row)

    def remove(self, key: Value) -> None:
        self._entries.remove(self._by_key.pop(key))

    def between(self, prefix: Value, low: Value, high: Value, wraps: bool) -> list[Row]:
        """The rows from `low` to `high` inclusive, in insertion order. A null bound is no bound."""
        group = order_key(prefix)
        first, last = (group,), (group, (math.inf,))
        start = first if low is None else (group, order_key(low))
        end = last if high is None else (group, order_key(high), math.inf)
        if not wraps or (low is not None and high is not None and order_key(low) < order_key(high)):
            entries = list(self._entries.irange(start, end))
        elif low == high or low is None or high is None:
            entries = list(self._entries.irange(first, last))
        else:
            entries = [*self._entries.irange(start, last), *self._entries.irange(first, end)]
        entries.sort(key=itemgetter(2))
        return [entry[3] for entry in entries]
