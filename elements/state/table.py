"""A soft-state table: keyed rows that may expire or be evicted."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from elements.program import Relation
from elements.state.indexes import Buckets, HashIndex, OrderedIndex, fields_getter
from elements.values import Row, Value

Hook: TypeAlias = Callable[[Sequence[Row]], None]
Entry: TypeAlias = tuple[Row, float]  # A row and when it expires.


@dataclass(slots=True)
class Ledger:
    """What the tables of one node report to its step."""

    journal: list[tuple[Table, Value, Entry | None]] = field(default_factory=list)  # What each key held before.
    changed: list[Table] = field(default_factory=list)
    views_are_stale: bool = False
    next_expiry: float = math.inf


@dataclass(slots=True)
class Hooks:
    """How views follow a table. They run at the moment of each change, so no view needs the old state."""

    before_add: list[Hook] = field(default_factory=list)
    after_add: list[Hook] = field(default_factory=list)
    before_remove: list[Hook] = field(default_factory=list)
    after_remove: list[Hook] = field(default_factory=list)
    row_by_row: bool = False


class Table:
    __slots__ = (
        *("relation", "rows", "hooks", "announced", "before", "expired", "fresh", "listeners"),
        *("_ledger", "_indexes", "_serial", "_key", "_ages"),
    )

    def __init__(self, relation: Relation, ledger: Ledger) -> None:
        self.relation = relation
        self.rows: dict[Value, Row] = {}  # By key, in insertion order.
        self.hooks: Hooks | None = None
        self.announced = False  # Whether anything waits for its net changes.
        self.listeners: dict[str, Callable[[Row], None]] = {}  # What each kind of net change sets off.
        self.before: dict[Value, Row | None] = {}  # For each key that this commit touched, what it held.
        self.expired: set[Value] = set()
        self.fresh: set[int] = set()  # The ids of the rows that the last commit inserted or refreshed.
        self._ledger = ledger
        self._indexes: dict[object, HashIndex | OrderedIndex] = {}
        self._serial = 0
        self._key = None if relation.key is None else tuple if relation.key_is_row else fields_getter(relation.key)
        # The expiry of each row that was inserted directly, oldest first.
        self._ages: OrderedDict[Value, float] | None = None
        if relation.is_soft or relation.size < math.inf or relation.derived:
            self._ages = OrderedDict()

    def index(self, positions: tuple[int, ...]) -> Buckets:
        index = self._indexes.get(positions) or self._build(positions, HashIndex(positions))
        assert isinstance(index, HashIndex)
        return index.buckets

    def ordered(self, positions: tuple[int, ...], position: int) -> OrderedIndex:
        name = positions, position
        index = self._indexes.get(name) or self._build(name, OrderedIndex(positions, position))
        assert isinstance(index, OrderedIndex)
        return index

    def _build(self, name: object, index: HashIndex | OrderedIndex) -> HashIndex | OrderedIndex:
        index.add_all(self.rows)
        self._indexes[name] = index
        return index

    def holds(self, row: Row) -> bool:
        return bool(self._keys_of(row))

    def entry(self, key: Value) -> Entry | None:
        """The row that was inserted directly under this key."""
        if self._ages is None:
            return (self.rows[key], math.inf) if key in self.rows else None
        return (self.rows[key], self._ages[key]) if key in self._ages else None

    def entries(self) -> Iterator[tuple[Value, Entry]]:
        for key in self.rows:
            if entry := self.entry(key):
                yield key, entry

    def insert(self, row: Row, now: float) -> Value:
        """Insert, replace or refresh a row, and return its key."""
        if self._key:
            key = self._key(row)
        else:
            self._serial += 1
            key, row = self._serial, (*row,)  # A copy, since equal rows are told apart by identity.
        old = self.rows.get(key)
        if self._ages is None:
            if old is None:
                self._ledger.journal.append((self, key, None))
            elif old == row:
                return key
            else:
                self._ledger.journal.append((self, key, (old, math.inf)))
                self._remove(key, old)
            self._add(key, row)
            return key
        self._ledger.journal.append((self, key, None if old is None else self.entry(key)))
        if old is not None and key not in self._ages:
            self._displace(key, old)
        if old != row:
            if old is not None:
                self._remove(key, old)
            self._add(key, row)
        elif self.announced and self.relation.is_soft:
            self._note(key, old)
        self._renew(self._ages, key, now + self.relation.lifetime_s)
        return key

    def _renew(self, ages: OrderedDict[Value, float], key: Value, expiry: float) -> None:
        ages[key] = expiry
        ages.move_to_end(key)
        if expiry < self._ledger.next_expiry:
            self._ledger.next_expiry = expiry
        if len(ages) > self.relation.size or (len(self.rows) > self.relation.size and len(ages) > 1):
            self._delete_key(next(iter(ages)))

    def restore(self, entries: Sequence[Entry]) -> list[Value]:
        """Insert rows that keep their expiry, as far as today's lifetime allows, and return their keys."""
        if not self.relation.is_soft:
            return [self.insert(row, 0.0) for row, _ in entries]
        keys = [self.insert(row, expiry - self.relation.lifetime_s) for row, expiry in entries]
        if ages := self._ages:
            for key in sorted(ages, key=ages.__getitem__):
                ages.move_to_end(key)
        return keys

    def delete(self, row: Row) -> None:
        if self._key and self._ages is None:  # The common case, kept short.
            if (old := self.rows.get(key := self._key(row))) == row:
                self._ledger.journal.append((self, key, (old, math.inf)))
                self._remove(key, old)
            return
        for key in self._keys_of(row):
            if self._ages is None or key in self._ages:  # A derived row would only come back.
                self._delete_key(key)

    def expire(self, now: float) -> float:
        """Delete the rows whose lifetime is over, and return when the next one's is."""
        while self._ages:
            key, expiry = next(iter(self._ages.items()))
            if expiry > now:
                return expiry
            if self.announced:
                self.expired.add(key)
            self._delete_key(key)
        return math.inf

    def _keys_of(self, row: Row) -> list[Value]:
        if self._key:
            key = self._key(row)
            return [key] if self.rows.get(key) == row else []
        if self.relation.arity is None:
            return [key for key, other in self.rows.items() if other == row]
        return list(self.index(tuple(range(len(row)))).get(row if len(row) > 1 else row[0], ()))

    def _displace(self, key: Value, row: Row) -> None:
        """A direct row is about to take the key of a derived one."""

    def _delete_key(self, key: Value) -> None:
        self._ledger.journal.append((self, key, self.entry(key)))
        if self._ages is not None:
            del self._ages[key]
        self._remove(key, self.rows[key])

    def _note(self, key: Value, old: Row | None) -> None:
        if not self.before:
            self._ledger.changed.append(self)
        self.before.setdefault(key, old)

    def _run(self, hooks: list[Hook], rows: Sequence[Row]) -> None:
        self._ledger.views_are_stale = True
        for hook in hooks:
            hook(rows)

    def _add(self, key: Value, row: Row) -> None:
        if self.hooks and self.hooks.before_add:
            self._run(self.hooks.before_add, (row,))
        self.rows[key] = row
        for index in self._indexes.values():
            index.add(key, row)
        if self.announced:  # As _note, which is too hot to call.
            if not self.before:
                self._ledger.changed.append(self)
            self.before.setdefault(key, None)
        if self.hooks:
            self._run(self.hooks.after_add, (row,))

    def _remove(self, key: Value, row: Row) -> None:
        if self.hooks:
            self._run(self.hooks.before_remove, (row,))
        del self.rows[key]
        for index in self._indexes.values():
            index.remove(key, row)
        if self.announced:
            self._note(key, row)
        if self.hooks and self.hooks.after_remove:
            self._run(self.hooks.after_remove, (row,))
