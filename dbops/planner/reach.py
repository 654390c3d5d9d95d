"""Which keys and fragments one use of a table can reach, by its conditions on constants."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product, takewhile
from math import prod
from typing import Any, NamedTuple

from dbops.model import keys, positions
from dbops.model.catalog import Catalog, Group
from dbops.model.needs import MAX_KEY_LOCKS
from dbops.model.schema import RANGE, Table
from dbops.planner.expressions import Constant, Expression, Nest, Variable, split, unwrapped
from dbops.planner.tree import Source
from dbops.storage.layout import HIDDEN

_MAX_COMBINATIONS = 10_000  # Of the IN lists on the columns of one key.
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Value(NamedTuple):
    number: int  # Of a parameter, or 0.
    literal: Any = None

    @classmethod
    def of(cls, constant: Constant) -> "Value":
        if constant.text[0] == "?":
            return cls(int(constant.text[1:]))
        if re.fullmatch(r"-?[0-9]{1,18}", constant.text):
            return cls(0, int(constant.text))
        return cls(0, keys.calculate(f"SELECT {constant.text}")[0][0])

    def given(self, values: Sequence[Any]) -> Any:
        return values[self.number - 1] if self.number else self.literal


class Place(NamedTuple):
    """What a statement needs of one group."""

    position: bytes | None  # Where it starts looking, if not at the start.
    prefixes: dict[bytes, Sequence[Any]] | None  # By lock key, the starts of primary keys. None: it may need any row.


class Reach:
    def __init__(self, source: Source, conditions: Sequence[Expression]) -> None:
        assert source.table
        self.table, self.source, self.conditions = source.table, source, conditions
        pins = sorted(filter(None, map(_pin, conditions)), key=lambda pin: -len(pin[1]))
        self.pinned = {source.places[variable]: constants for variable, constants in pins}
        self.bounds = [
            (source.places[variable], operator, Value.of(constant))
            for condition in conditions
            for variable, operator, constant in _bounds(condition)
        ]
        self._partition, self._key = self._choices(self.table.partition), self._choices(self.table.key or [HIDDEN])

    def _choices(self, places: Sequence[int]) -> list[list[Value]]:
        """For as many of these columns as are pinned, from the first."""
        choices = [list(map(Value.of, self.pinned[at])) for at in takewhile(self.pinned.__contains__, places)]
        return choices if len(choices) < 2 or prod(map(len, choices)) <= _MAX_COMBINATIONS else []

    @cached_property
    def is_keyed(self) -> bool:
        """It names starts of primary keys, each of which lies in one fragment."""
        return bool(self._key) and locates(self.table, len(self._key))

    @property
    def is_point(self) -> bool:
        return self.is_keyed and len(self._key) >= len(self.table.key)

    @property
    def key_length(self) -> int:
        return len(self._key)

    def prefixes(self, value_sets: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return _combinations(self._key, value_sets)

    def combinations(self, places: Sequence[int], value_sets: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """The values of as many of these columns as are pinned, from the first."""
        return _combinations(self._choices(places), value_sets)

    def narrows(self, places: Sequence[int]) -> float:
        """How many of these columns are pinned, from the first, and a half if the next one is bounded."""
        count = len(self._choices(places))
        return count + 0.5 * any(list(places[count:][:1]) == [at] for at, _, _ in self.bounds)

    def members(self, values: Sequence[Any]) -> set[str] | None:
        """Of a LOCAL table: the addresses that its conditions on `_node` allow. None if it may have rows anywhere."""
        named = [Value.of(constant).given(values) for constant in self.pinned.get(len(self.table.columns), ())]
        return set(named) if named and all(isinstance(each, str) for each in named) else None

    def places(self, catalog: Catalog, value_sets: Sequence[Sequence[Any]]) -> dict[Group, Place]:
        table = self.table
        if self.is_keyed:
            return places_of(catalog, table, self.prefixes(value_sets))
        if self._partition and len(self._partition) == len(table.partition):
            starts = [positions.position(table, values) for values in _combinations(self._partition, value_sets)]
            return {positions.group_at(catalog, table, start): Place(start, None) for start in starts}
        if table.placement != RANGE or not (self.bounds or self._partition):
            return dict.fromkeys(positions.groups_of(catalog, table), Place(None, None))
        found: dict[Group, Place] = {}
        for values in value_sets:
            for prefix in _combinations(self._partition, [values]):
                low, high = self._interval(prefix, values)
                for number, group in enumerate(catalog.fragments_between(table, low, high)):
                    found.setdefault(group, Place(None if number else low or None, None))
        return found

    def _interval(self, prefix: tuple[Any, ...], values: Sequence[Any]) -> tuple[bytes, bytes]:
        """The positions that start with these values, and meet the bounds on the next partition column."""
        low = positions.position(self.table, prefix)
        high = low + positions.BEYOND
        for at, operator, value in self.bounds:
            if self.table.partition[len(prefix)] == at:
                place = positions.position(self.table, (*prefix, value.given(values)))
                place += positions.BEYOND if operator in (">", "<=") else b""
                low, high = (max(low, place), high) if operator[0] == ">" else (low, min(high, place))
        return low, high


def locates(table: Table, length: int) -> bool:
    """Whether so many columns of the primary key tell where a row lies."""
    return set(table.partition) <= set(table.key[:length])


def places_of(catalog: Catalog, table: Table, prefixes: Sequence[Sequence[Any]]) -> dict[Group, Place]:
    """For starts of primary keys, or for hidden keys."""
    columns = [table.key.index(position) for position in table.partition] if table.key else [0]
    found: dict[Group, Place] = {}
    for prefix in prefixes:
        start = positions.position(table, [prefix[at] for at in columns])
        own = found.setdefault(positions.group_at(catalog, table, start), Place(start, {})).prefixes
        assert own is not None
        own[keys.lock_key(table, prefix)] = prefix
    return found


def lock_keys(table: Table, place: Place) -> list[bytes]:
    return list(place.prefixes) if is_few(place) and place.prefixes else [keys.lock_prefix(table)]


def is_few(place: Place) -> bool:
    return place.prefixes is not None and len(place.prefixes) <= MAX_KEY_LOCKS


def _combinations(choices: list[list[Value]], value_sets: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    found: list[tuple[Any, ...]] = []
    for values in value_sets:
        found += product(*[[value.given(values) for value in one] for one in choices])
    return found


def _pin(condition: Expression) -> tuple[Variable, list[Constant]] | None:
    """For `column = constant`, `column IN (constants)` and an OR of those: its affinity and collation decide."""
    if "OR" in condition:
        pins = [_pin(unwrapped(branch)) for branch in split(condition, "OR")]
        if pins[0] and all(pin and pin[0] is pins[0][0] for pin in pins):
            return pins[0][0], list(dict.fromkeys(constant for pin in pins if pin for constant in pin[1]))
        return None
    match condition:
        case (Variable() as variable, "=", Constant() as value) | (Constant() as value, "=", Variable() as variable):
            return variable, [value]
        case (Variable() as variable, "IN", Nest(inner)) if all(isinstance(each, Constant) for each in inner[::2]):
            constants = [each for each in inner if isinstance(each, Constant)]
            return (variable, constants) if set(inner[1::2]) <= {","} else None
    return None


def _bounds(condition: Expression) -> Iterator[tuple[Variable, str, Constant]]:
    match condition:
        case (Variable() as variable, "BETWEEN", Constant() as low, "AND", Constant() as high):
            yield from ((variable, ">=", low), (variable, "<=", high))
        case (Variable() as variable, str(operator), Constant() as value) if operator in _MIRRORED:
            yield variable, operator, value
        case (Constant() as value, str(operator), Variable() as variable) if operator in _MIRRORED:
            yield variable, _MIRRORED[operator], value
        case (Nest(left), str(operator), Nest(right)) if operator in _MIRRORED:  # Of rows, the first may be equal.
            one, other = split(left, ",")[0], split(right, ",")[0]
            yield from _bounds((*one, operator[0] + "=", *other)) if len(one) == len(other) == 1 else ()
