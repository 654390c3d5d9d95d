"""INSERT ... SELECT at the data. Each site makes its rows into stored rows, and each fragment's leader into patches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count
from operator import add, itemgetter, lt
from random import Random
from struct import Struct
from types import NoneType
from typing import Any, NamedTuple

import apsw

from dbops.executor.held_changes import Entries, Held
from dbops.executor.key_makers import KeyMaker
from dbops.executor.plain_rows import kept_types
from dbops.executor.remote_writes import RemoteWrite
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.packing import concatenated, length, pack, unpack
from dbops.model.schema import Index, Table, quote
from dbops.storage import patches
from dbops.storage.batches import Batcher, PackedRows
from dbops.storage.changes import Row, has_keys_of
from dbops.storage.layout import Overlaid
from dbops.storage.sorting import Sorter
from dbops.storage.spool import Spool
from dbops.syntax.rowids import is_counted, of_key
from dbops.syntax.statement import parse
from dbops.txn import slices
from dbops.txn.edits import key_places
from dbops.txn.index_entries import entries_of
from dbops.txn.write_set import Collision

KEYS_PER_SITE = 2**24
NO_KEY = "a row leaves out its key, which a site cannot generate"

_SEAL = Struct(">?qq")  # Whether the keys rise, and if so the first and the last.


class Insertion(NamedTuple):
    write: RemoteWrite  # Its SQL inserts one row of the query's.
    floor: int  # Of the hidden keys that were taken for it.
    seed: int
    # If the query has all the table's columns in their order: the places of those that may lack their affinity.
    unsettled: Sequence[int] | None


def stored_rows(insertion: Insertion, origin: int, rows: Iterable[Any], most_rows: int) -> Iterator[PackedRows]:
    """With their defaults, affinities, generated columns and keys, once they have passed the constraints."""
    write = RemoteWrite(*insertion.write)
    bench = write.workbench(Random(insertion.seed + origin))
    table, floor = bench.target.table, insertion.floor + origin * KEYS_PER_SITE
    tests = _type_tests(table, insertion.unsettled)
    with bench.scratch:
        for some, packed in Batcher(rows).with_rows(most_rows):
            if tests is not None and all(kept.issuperset(map(type, map(itemgetter(at), some))) for at, kept in tests):
                keyed = some if table.key else list(map(add, some, zip(count(floor + 1))))
                yield keyed, packed if table.key else pack(keyed)
            else:
                maker = bench.maker = KeyMaker(table, floor) if is_counted(table) else None
                bench.execute(write.sql, some, many=True)
                if maker and maker.count and table.key:
                    raise SqlError(NO_KEY)
                yield from bench.checked_batches()
                bench.scratch.connection.execute(f"DELETE FROM {quote(table.name)}")
            floor += len(some)


def _type_tests(table: Table, unsettled: Sequence[int] | None) -> list[tuple[int, set[type]]] | None:
    """Rows that have these types at these places can be stored as they are."""
    if unsettled is None or (types := kept_types(table)) is None:
        return None
    is_strict = "strict" in parse(table.sql).mentions
    return [(at, kept) for at, kept in enumerate(types) if is_strict or at in unsettled or NoneType not in kept]


class Parcel:
    """Pieces that are to travel as one batch.

    Stored rows for an Assembler end with a seal, which tells if their keys rise, so that they need not be read.
    """

    def __init__(self, target: Table | None) -> None:
        self._is_sealed = target is not None
        self._key_of = itemgetter(*key_places(target)) if target and is_counted(target) else None
        self._pieces: list[bytes] = []
        self._ends: list[int] | None = []  # The first and the last key, while they rise.
        self.size_bytes = 0

    def add(self, rows: Sequence[Row], packed: bytes) -> None:
        self._pieces.append(packed)
        self.size_bytes += len(packed)
        if self._key_of and self._ends is not None:
            keys = [*self._ends[1:], *map(self._key_of, rows)]
            self._ends = [(self._ends or keys)[0], keys[-1]] if all(map(lt, keys, keys[1:])) else None

    def take(self) -> bytes:
        batch, ends = concatenated(self._pieces), self._ends
        self._pieces, self._ends, self.size_bytes = [], [], 0
        return batch + _SEAL.pack(bool(ends), *ends or (0, 0)) if self._is_sealed else batch


class Assembler:
    """Makes patches of the stored rows that one fragment is to get, in the order of their keys."""

    def __init__(
        self,
        table: Table,
        indexes: Sequence[Index],
        entries: Entries,
        rivals: tuple[apsw.Connection, Group | Overlaid] | None = None,
    ) -> None:
        """`rivals`: where to look for rows that have those keys."""
        self._table, self._indexes, self._entries, self._rivals = table, indexes, entries, rivals
        self._key, self._width = key_places(table), len(table.columns) + (not table.key)
        self._begin()

    def _begin(self) -> None:
        self.held = Held(self._table, patches.INSERT, range(self._width), self._entries)
        self.count = 0
        self.largest_key: int | None = None  # If keys are counted.
        self.last_rowid: int | None = None

    def run(self, received: Spool) -> Iterator[int]:
        """Yields how many rows it has gone through since the last time. Raises Collision if a key is taken."""
        is_in_order = True
        for batch in received.batches():
            packed, (rises, first, last) = batch[: -_SEAL.size], _SEAL.unpack(batch[-_SEAL.size :])
            rows = unpack(packed) if self._indexes else ()
            for index in self._indexes:
                self._entries.add(index, entries_of(self._table, index, rows), are_new=True)
            if is_in_order := is_in_order and rises and (self.largest_key is None or first > self.largest_key):
                self._add(packed, [first], [last])
            yield length(packed)
        if not is_in_order:
            yield from self._sort(received)
        self.held.flush()

    def _sort(self, received: Spool) -> Iterator[int]:
        self._begin()
        collations = [self._table.columns[at].collation for at in self._table.key] or ["BINARY"]
        with closing(Sorter(self._width, self._key, collations)) as sorter:
            for batch in received.batches():
                sorter.add(batch[: -_SEAL.size])
                yield 0
            for rows, packed in Batcher(sorter.rows(one_for_each_key=True)).with_rows(slices.SLICE_ROWS):
                self._add(packed, [rows[0][at] for at in self._key], [rows[-1][at] for at in self._key])
                yield 0
        if self.count < sorter.count:
            raise Collision

    def _add(self, packed: bytes, first_key: Row, last_key: Row) -> None:
        if self._rivals and has_keys_of(*self._rivals, self.held.layout, packed, first_key, last_key):
            raise Collision
        self.held.patch(packed)
        self.count += length(packed)
        self.last_rowid = of_key(self._table, last_key)
        if is_counted(self._table):
            (self.largest_key,) = last_key
