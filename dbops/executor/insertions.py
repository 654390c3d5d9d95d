"""INSERT ... SELECT at the data. Each site makes its rows into stored rows, and each fragment's leader into patches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, count
from operator import add, itemgetter, lt
from random import Random
from typing import Any, NamedTuple

from dbops.executor.held_changes import Entries, Held
from dbops.executor.key_makers import KeyMaker
from dbops.executor.plain_rows import kept_types
from dbops.executor.remote_writes import RemoteWrite
from dbops.model.errors import SqlError
from dbops.model.packing import length, pack, unpack
from dbops.model.schema import Index, Table, quote
from dbops.storage import patches
from dbops.storage.batches import Batcher, PackedRows
from dbops.storage.changes import Row
from dbops.storage.sorting import Sorter
from dbops.storage.spool import Spool
from dbops.syntax.rowids import is_counted
from dbops.txn import slices
from dbops.txn.edits import key_places
from dbops.txn.index_entries import entries_of
from dbops.txn.write_set import Collision

KEYS_PER_SITE = 2**24
NO_KEY = "a row leaves out its key, which a site cannot generate"


class Insertion(NamedTuple):
    write: RemoteWrite  # Its SQL inserts one row of the query's.
    floor: int  # Of the hidden keys that were taken for it.
    seed: int
    gives_whole_rows: bool  # The query has all the table's columns, in their order.


def stored_rows(insertion: Insertion, origin: int, rows: Iterable[Any]) -> Iterator[PackedRows]:
    """With their defaults, affinities, generated columns and keys, once they have passed the constraints."""
    write = RemoteWrite(*insertion.write)
    bench = write.workbench(Random(insertion.seed + origin))
    table, floor = bench.target.table, insertion.floor + origin * KEYS_PER_SITE
    types = kept_types(table) if insertion.gives_whole_rows else None
    with bench.scratch:
        for some, packed in Batcher(rows).with_rows(slices.SLICE_ROWS):
            if types and _have_types(some, types):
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


def _have_types(rows: Sequence[Row], types: Sequence[set[type]]) -> bool:
    found = list(map(type, chain.from_iterable(rows)))
    columns = (found[at :: len(types)] for at in range(len(types)))
    return all(
        column[0] in kept if column.count(column[0]) == len(column) else kept.issuperset(column)
        for column, kept in zip(columns, types, strict=True)
    )


class Assembler:
    """Makes patches of the stored rows that one fragment is to get, in the order of their keys."""

    def __init__(
        self, table: Table, indexes: Sequence[Index], has_keys_of: Callable[[Sequence[Row]], bool], entries: Entries
    ) -> None:
        self._table, self._indexes, self._has_keys_of, self._entries = table, indexes, has_keys_of, entries
        self._key, self._width = key_places(table), len(table.columns) + (not table.key)
        self._begin()

    def _begin(self) -> None:
        self.held = Held(self._table, patches.INSERT, range(self._width), self._entries)
        self.count = 0
        self.largest_key: int | None = None  # If keys are counted.

    def run(self, received: Spool) -> Iterator[int]:
        """Yields how many rows it has gone through since the last time. Raises Collision if a key is taken."""
        collations = [self._table.columns[at].collation for at in self._table.key] or ["BINARY"]
        is_in_order = is_counted(self._table)
        for batch in received.batches():
            rows = unpack(batch) if is_in_order or self._indexes else ()
            for index in self._indexes:
                self._entries.add(index, entries_of(self._table, index, rows), are_new=True)
            if is_in_order := is_in_order and self._are_next(rows):
                self._add(rows, batch)
            yield length(batch)
        if not is_in_order:
            self._begin()
            with closing(Sorter(self._width, self._key, collations)) as sorter:
                for batch in received.batches():
                    sorter.add(unpack(batch))
                    yield 0
                for rows, packed in Batcher(sorter.rows(one_for_each_key=True)).with_rows(slices.SLICE_ROWS):
                    self._add(rows, packed)
                    yield 0
            if self.count < sorter.count:
                raise Collision
        self.held.flush()

    def _are_next(self, rows: Sequence[Row]) -> bool:
        keys = list(map(itemgetter(*self._key), rows))
        return (self.largest_key is None or keys[0] > self.largest_key) and all(map(lt, keys, keys[1:]))

    def _add(self, rows: Sequence[Row], packed: bytes) -> None:
        if self._has_keys_of(rows):
            raise Collision
        self.held.patch(rows, packed)
        self.count += len(rows)
        if is_counted(self._table):
            self.largest_key = rows[-1][self._key[0]]
