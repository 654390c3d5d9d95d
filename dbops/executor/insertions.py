"""INSERT ... SELECT at the data. Each site makes its rows into stored rows, and each fragment's leader into patches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count
from operator import add, itemgetter, lt
from random import Random
from typing import Any, NamedTuple

import apsw

from dbops.executor.held_changes import Held, Report
from dbops.executor.key_makers import KeyMaker
from dbops.executor.plain_rows import kept_types
from dbops.executor.remote_writes import RemoteWrite
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.packing import pack, unpack
from dbops.model.schema import Index, Table, quote
from dbops.storage import changes, patches
from dbops.storage.batches import Batcher, PackedRows
from dbops.storage.changes import Row
from dbops.storage.layout import Overlaid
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
            if types and all(kept.issuperset(map(type, map(itemgetter(at), some))) for at, kept in enumerate(types)):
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


class Assembler:
    """Makes patches of the stored rows that one fragment has received, in the order of their keys."""

    def __init__(
        self, table: Table, indexes: Sequence[Index], snapshot: apsw.Connection, seen: Group | Overlaid
    ) -> None:
        self._table, self._indexes, self._snapshot, self._seen = table, indexes, snapshot, seen
        self._key, self._width = key_places(table), len(table.columns) + (not table.key)
        self._begin()

    def _begin(self) -> None:
        self._held, self._count, self._largest_key = Held(self._table, patches.INSERT, range(self._width)), 0, None

    def run(self, group: Group, received: Spool) -> tuple[Held, Report]:
        """Raises Collision if a key is taken."""
        if not (is_counted(self._table) and self._add_while_rising(received)):
            self._begin()
            self._add_sorted(received)
        self._held.flush()
        return self._held, Report(group, self._count, self._held.slice_count, largest_key=self._largest_key or 0)

    def _add_while_rising(self, received: Spool) -> bool:
        for batch in received.batches():
            keys = list(map(itemgetter(*self._key), rows := unpack(batch)))
            if (self._largest_key is not None and keys[0] <= self._largest_key) or not all(map(lt, keys, keys[1:])):
                return False
            self._add(rows, batch)
        return True

    def _add_sorted(self, received: Spool) -> None:
        collations = [self._table.columns[at].collation for at in self._table.key] or ["BINARY"]
        with closing(Sorter(self._width, self._key, collations)) as sorter:
            for batch in received.batches():
                sorter.add(unpack(batch))
            for rows, packed in Batcher(sorter.rows(one_for_each_key=True)).with_rows(slices.SLICE_ROWS):
                self._add(rows, packed)
        if self._count < sorter.count:
            raise Collision

    def _add(self, rows: Sequence[Row], packed: bytes) -> None:
        if changes.has_keys_of(self._snapshot, self._seen, self._held.layout, rows):
            raise Collision
        self._held.patch(rows, packed)
        for index in self._indexes:
            self._held.enter(index, entries_of(self._table, index, rows), are_new=True)
        self._count += len(rows)
        if is_counted(self._table):
            self._largest_key = rows[-1][self._key[0]]
