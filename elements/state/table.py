"""A soft-state table: keyed rows that may expire or be evicted."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from elements.program import Relation
from elements.state.indexes import Buckets, Getter, Ladder, OrderedIndex, add_to_buckets, fields_getter
from elements.values import Row, Value

BUSY_CHANGES = 200  # After so many, a table is worth the time that generating its code takes.

Hook: TypeAlias = tuple[Callable[[Sequence[Row], Any], None], Any]  # What takes the rows, and its second argument.
Listener: TypeAlias = Callable[[Row], None]
Entry: TypeAlias = tuple[Row, float]  # A row and when it expires.


@dataclass(slots=True)
class Ledger:
    """What the tables of one node report to its step."""

    journal: list[tuple[Table, Value, Entry | None]] = field(default_factory=list)  # What each key held before.
    changed: list[Table] = field(default_factory=list)
    stale_strata: int = 0  # A bit for each stratum of views that may have work to do.
    next_expiry: float = math.inf
    on_busy: Callable[[Table], None] | None = None


@dataclass(slots=True)
class Hooks:
    """How views follow a table. They run at the moment of each change, so no view needs the old state."""

    before_add: list[Hook] = field(default_factory=list)
    after_add: list[Hook] = field(default_factory=list)
    before_remove: list[Hook] = field(default_factory=list)
    after_remove: list[Hook] = field(default_factory=list)
    row_by_row: bool = False
    strata: int = 0  # A bit for each stratum that they give work to.


_NO_HOOKS = Hooks()


def call(hooks: list[Hook], rows: Sequence[Row]) -> None:
    for run, argument in hooks:
        run(rows, argument)


class Table:
    """`put`, `remove` and `change` do as `insert`, `delete` and `_change`, in generated code once it is busy."""

    __slots__ = (
        *("relation", "rows", "hooks", "announced", "before", "expired", "fresh", "notes_fresh"),
        *("on_insert", "on_delete", "on_expire", "on_refresh"),
        *("_ledger", "_hashed", "_ordered", "_ladders", "_serial", "_key", "_ages"),
        *("put", "remove", "change", "has_other_indexes", "_other_hashed", "_changes"),
    )
    put: Callable[[Row, float], object]
    remove: Callable[[Row], None]
    change: Callable[[Value, Row | None, Row | None], None]
    _other_hashed: list[tuple[tuple[int, ...], Getter, Buckets]]  # Those that no generated code keeps.
    _changes: int

    def __init__(self, relation: Relation, ledger: Ledger) -> None:
        self.relation = relation
        self.rows: dict[Value, Row] = {}  # By key, in insertion order.
        self.hooks: Hooks | None = None
        self.announced = False  # Whether anything waits for its net changes.
        self.on_insert: Listener | None = None  # What each kind of net change sets off.
        self.on_delete: Listener | None = None
        self.on_expire: Listener | None = None
        self.on_refresh: Listener | None = None
        self.before: dict[Value, Row | None] = {}  # For each key that this commit touched, what it held.
        self.expired: set[Value] = set()
        self.fresh: set[int] = set()  # The ids of the rows that the last commit inserted or refreshed.
        self.notes_fresh = False
        self._ledger = ledger
        self._hashed: list[tuple[tuple[int, ...], Getter, Buckets]] = []
        self._ordered: dict[tuple[tuple[int, ...], int], OrderedIndex] = {}
        self._ladders: dict[int, Ladder] = {}
        self._serial = 0
        self._key = None if relation.key is None else tuple if relation.key_is_row else fields_getter(relation.key)
        # The expiry of each row that was inserted directly, oldest first.
        self._ages: OrderedDict[Value, float] | None = None
        if relation.is_soft or relation.size < math.inf or relation.derived:
            self._ages = OrderedDict()
        self.generalize()

    def index(self, positions: tuple[int, ...]) -> Buckets:
        for indexed, _, buckets in self._hashed:
            if indexed == positions:
                return buckets
        fields, buckets = fields_getter(positions), {}
        add_to_buckets(buckets, fields, self.rows)
        self._hashed.append((positions, fields, buckets))
        self._other_hashed.append(self._hashed[-1])
        self.has_other_indexes = True
        return buckets

    def ordered(self, positions: tuple[int, ...], position: int) -> OrderedIndex:
        if (positions, position) not in self._ordered:
            index = OrderedIndex(positions, position)
            index.add_all(self.rows)
            self._ordered[positions, position] = index
            self.has_other_indexes = True
        return self._ordered[positions, position]

    def ladder(self, position: int) -> Ladder:
        if position not in self._ladders:
            self._ladders[position] = Ladder(self.rows.values(), position)
            self.has_other_indexes = True
        return self._ladders[position]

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
            if old != row:
                self._ledger.journal.append((self, key, None if old is None else (old, math.inf)))
                self.change(key, old, row)
            return key
        self._ledger.journal.append((self, key, None if old is None else self.entry(key)))
        if old is not None and key not in self._ages:
            self._displace(key, old)
        if old != row:
            self.change(key, old, row)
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
        self.change(key, self.rows[key], None)

    def _note(self, key: Value, old: Row | None) -> None:
        if not self.before:
            self._ledger.changed.append(self)
        self.before.setdefault(key, old)

    def _change(self, key: Value, old: Row | None, new: Row | None) -> None:
        """Take the old row out and put the new one in."""
        if self.announced:
            self._note(key, old)
        hooks = self.hooks or _NO_HOOKS
        self._ledger.stale_strata |= hooks.strata
        if old is not None:
            for run, argument in hooks.before_remove:
                run((old,), argument)
            del self.rows[key]
            if self.has_other_indexes:
                self.unindex(key, old)
            for run, argument in hooks.after_remove:
                run((old,), argument)
        if new is not None:
            for run, argument in hooks.before_add:
                run((new,), argument)
            self.rows[key] = new
            if self.has_other_indexes:
                self.add_to_indexes(key, new)
            for run, argument in hooks.after_add:
                run((new,), argument)
        self._changes += 1
        if self._changes == BUSY_CHANGES and self._ledger.on_busy:
            self._ledger.on_busy(self)

    def _empty_ladders(self) -> None:
        for ladder in self._ladders.values():
            ladder.rungs = ()

    def unindex(self, key: Value, row: Row) -> None:
        if self._ladders:
            self._empty_ladders()
        for _, fields, buckets in self._other_hashed:
            bucket = buckets[indexed := fields(row)]
            del bucket[key]
            if not bucket:
                del buckets[indexed]
        if self._ordered:
            for index in self._ordered.values():
                index.remove(key)

    def add_to_indexes(self, key: Value, row: Row) -> None:
        if self._ladders:
            self._empty_ladders()
        for _, fields, buckets in self._other_hashed:
            if (indexed := fields(row)) in buckets:
                buckets[indexed][key] = row
            else:
                buckets[indexed] = {key: row}
        if self._ordered:
            for index in self._ordered.values():
                index.add(key, row)

    @property
    def is_plain(self) -> bool:
        """Keyed, and without lifetime, size or derived rows."""
        return self._key is not None and self._ages is None

    @property
    def hash_indexes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(positions for positions, _, _ in self._hashed)

    def specialize(self, generated: Any) -> None:
        """Use code that keeps today's hash indexes itself: `put` and `remove` for a plain table, or else `change`."""
        if self.is_plain:
            self.put, self.remove = generated
            self.change = self._change_afresh
        else:
            self.change = generated
        self._other_hashed = []
        self.has_other_indexes = bool(self._ordered or self._ladders)

    def _change_afresh(self, key: Value, old: Row | None, new: Row | None) -> None:
        """For a caller of `insert` or `delete`. Only the general code can serve it."""
        self.generalize()
        self._change(key, old, new)

    def generalize(self) -> None:
        """Drop generated code, as is needed when `hooks` or `announced` change."""
        self.put, self.remove, self.change = self.insert, self.delete, self._change
        self._other_hashed, self._changes = [*self._hashed], 0
        self.has_other_indexes = bool(self._hashed or self._ordered or self._ladders)
