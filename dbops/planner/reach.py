"""Which keys and fragments one use of a table can reach, by its conditions on constants."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product, takewhile
from math import prod
from typing import Any, NamedTuple

from dbops.model import keys, positions
from dbops.model.catalog import Catalog, Group
from dbops.model.needs import MAX_KEY_LOCKS
from dbops.model.schema import RANGE, Table
from dbops.planner.comparisons import Subject, Unserved, Value, comparisons_in, is_arithmetic
from dbops.planner.expressions import Constant, Expression, as_variable
from dbops.planner.ranges import MAX_COMBINATIONS, Ranges
from dbops.planner.tree import Source
from dbops.storage.layout import HIDDEN


class Place(NamedTuple):
    """What a statement needs of one group."""

    position: bytes | None  # Where it starts looking, if not at the start.
    prefixes: dict[bytes, Sequence[Any]] | None  # By lock key, the starts of primary keys. None: it may need any row.


class Reach:
    def __init__(self, source: Source, conditions: Sequence[Expression]) -> None:
        assert source.table
        self.table, self.source, self.conditions = source.table, source, conditions
        self.comparisons = {condition: comparisons_in(condition) for condition in conditions}
        self.pinned: dict[int, list[Constant]] = {}  # By column, the fewest constants of which it must equal one.
        self._computed: dict[int, Sequence[Expression]] = {}  # The same with arithmetic, such as `? + 1`.
        self._pin()
        self._partition, self._key = self._choices(self.table.partition), self._choices(self.table.key or [HIDDEN])

    def _pin(self) -> None:
        """By equalities under a column's own affinity and collation."""
        for (subject, *_), operator, operands in (each for own in self.comparisons.values() for each in own):
            at = self.source.places.get(as_variable(subject.expression))  # type: ignore[arg-type]
            if operator == "=" and at is not None and [subject] == self.subjects([at]):
                constants = [each[0] for each in operands if len(each) == 1 and isinstance(each[0], Constant)]
                if len(constants) == len(operands) <= len(self.pinned.get(at, constants)):
                    self.pinned[at] = constants
                elif len(operands) <= len(self._computed.get(at, operands)) and is_arithmetic(operands):
                    self._computed[at] = operands

    def subjects(self, places: Sequence[int]) -> list[Subject]:
        variables = self.source.variables
        return [Subject((variables[at],), variables[at].collation) for at in places]

    def _choices(self, places: Sequence[int]) -> list[list[Value]]:
        """For as many of these columns as are pinned, from the first."""
        choices = [
            list(map(Value.of, self.pinned[at]) if at in self.pinned else map(Value.computed, self._computed[at]))
            for at in takewhile(lambda at: at in self.pinned or at in self._computed, places)
        ]
        return choices if len(choices) < 2 or prod(map(len, choices)) <= MAX_COMBINATIONS else []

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

    @property
    def only_key(self) -> list[Value] | None:
        """If it names no more than one."""
        return [choices[0] for choices in self._key] if all(len(choices) == 1 for choices in self._key) else None

    def prefixes(self, value_sets: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        return _combinations(self._key, value_sets)

    def combinations(self, places: Sequence[int], value_sets: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """The values of as many of these columns as are pinned, from the first."""
        return _combinations(self._choices(places), value_sets)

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
        if table.placement == RANGE and self._spans.narrows:
            with suppress(Unserved):
                return self._spanned(catalog, value_sets)
        return dict.fromkeys(positions.groups_of(catalog, table), Place(None, self._few_prefixes(value_sets)))

    def _few_prefixes(self, value_sets: Sequence[Sequence[Any]]) -> dict[bytes, Sequence[Any]] | None:
        """Starts of keys that may lie in any fragment still narrow the locks, and keep the reads short."""
        if self._key and self.table.key and 0 < prod(map(len, self._key)) * len(value_sets) <= MAX_KEY_LOCKS:
            return {keys.lock_key(self.table, prefix): prefix for prefix in self.prefixes(value_sets)}
        return None

    @cached_property
    def _spans(self) -> Ranges:
        return Ranges(self.subjects(self.table.partition), self.comparisons)

    def _spanned(self, catalog: Catalog, value_sets: Sequence[Sequence[Any]]) -> dict[Group, Place]:
        found: dict[Group, Place] = {}
        for values in value_sets:
            for interval in self._spans.intervals(values):
                low, high = b"".join(interval.low), b"".join(interval.high)
                for number, group in enumerate(catalog.fragments_between(self.table, low, high)):
                    found.setdefault(group, Place(None if number else low or None, None))
        return found


def locates(table: Table, length: int) -> bool:
    """Whether so many columns of the primary key tell where a row lies."""
    return set(table.partition) <= set(table.key[:length])


def places_of(catalog: Catalog, table: Table, prefixes: Sequence[Sequence[Any]]) -> dict[Group, Place]:
    """For starts of primary keys, or for hidden keys."""
    found: dict[Group, Place] = {}
    for (group, start, lock_key), prefix in zip(located(catalog, table, prefixes), prefixes, strict=True):
        own = found.setdefault(group, Place(start, {})).prefixes
        assert own is not None
        own[lock_key] = prefix
    return found


def located(catalog: Catalog, table: Table, prefixes: Sequence[Sequence[Any]]) -> Iterator[tuple[Group, bytes, bytes]]:
    """The group, the position and the lock key of each."""
    columns = [table.key.index(position) for position in table.partition] if table.key else [0]
    for prefix in prefixes:
        start = positions.position(table, [prefix[at] for at in columns])
        yield positions.group_at(catalog, table, start), start, keys.lock_key(table, prefix)


def lock_keys(table: Table, place: Place) -> list[bytes]:
    return list(place.prefixes) if is_few(place) and place.prefixes else [keys.lock_prefix(table)]


def is_few(place: Place) -> bool:
    return place.prefixes is not None and len(place.prefixes) <= MAX_KEY_LOCKS


def _combinations(choices: list[list[Value]], value_sets: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    found: list[tuple[Any, ...]] = []
    for values in value_sets:
        found += product(*[[value.given(values) for value in one] for one in choices])
    return found
