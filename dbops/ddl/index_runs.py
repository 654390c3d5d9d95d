"""All the entries of a new index, in order.

Entered in any other order, each would cost a page of the store. So SQLite sorts each fragment's rows where they lie,
and their entries travel as packed batches. The gateway orders those and joins them into runs, without looking inside.
Only speed depends on the order: in a few corners, such as negative keys, SQLite's is not that of the entries.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import apsw

from dbops.executor import reads
from dbops.model.catalog import Catalog, Group, read_schema
from dbops.model.needs import Attempt, Fetch, Steps, Work
from dbops.model.packing import concatenated, first_of, length, pack, unpack
from dbops.model.positions import position
from dbops.model.schema import HIDDEN_KEY, Column, Index, Table, alone, quote
from dbops.storage.batches import BATCH_BYTES, Batcher
from dbops.storage.changes import Row
from dbops.storage.layout import Overlaid, shape_of, source
from dbops.storage.scans import Reader, Visit, guarded, request_kind
from dbops.storage.spool import Spool
from dbops.txn import index_values
from dbops.txn.index_entries import by_group, entries_of
from dbops.txn.sorted_entries import inserting

_RUN_ROWS, _LEAST_ROWS = 4000, 250  # The second is of one fragment's batch.
_SHORTER = 4  # By so much while other statements use the node.
_BOUND_BYTES = 256


class Run(NamedTuple):
    low: tuple[bytes, ...]  # No entry's key is below this,
    high: tuple[bytes, ...]  # or above this.
    entries: bytes

    def groups(self, catalog: Catalog, target: Table) -> list[int]:
        return catalog.fragments_between(target, position(target, self.low), position(target, self.high) + b"\0")

    def changes(self, catalog: Catalog, target: Table, without: Collection[Row] = ()) -> list[tuple[Group, bytes]]:
        """`without` has the keys of entries to leave out. Unless it has any, a run in one fragment stays unread."""
        if len(groups := self.groups(catalog, target)) == 1 and not without:
            return [(groups[0], inserting(target, self.entries))]
        kept = [entry for entry in unpack(self.entries) if entry[:-1] not in without]
        return [(group, inserting(target, pack(own))) for group, own in by_group(catalog, target, kept).items()]


@request_kind("entries")
class SortedEntries(NamedTuple):
    """A batch has its greatest entry first, so that its first two tell its bounds."""

    schema: bytes  # With only the table, and only that index.
    batch_rows: int

    def open(self, visit: Visit) -> Reader:
        return partial(self._batches, group=visit.seen)

    def _batches(self, connection: apsw.Connection, group: Group | Overlaid) -> Iterator[bytes]:
        """Text that is not UTF-8 cannot be fetched. Entries that it then gives twice are still stored once."""
        with guarded(connection):
            try:
                yield from self._sorted(connection, group, may_flatten=True)
            except UnicodeDecodeError:
                yield from self._sorted(connection, group, may_flatten=False)

    def _sorted(self, connection: apsw.Connection, group: Group | Overlaid, *, may_flatten: bool) -> Iterator[bytes]:
        (table,) = read_schema(self.schema).tables
        (index,) = table.lookups
        narrow, narrow_index, results = _narrowed(table, index, may_flatten)
        rows = f"FROM ({source(connection, group, shape_of(table))}) WHERE {table.condition(index) or 1}"
        with closing(connection.cursor()) as cursor:
            query = f"SELECT {', '.join(results)} {rows} ORDER BY {', '.join(_order(table, index, results))}"
            batcher = Batcher(cursor.execute(query))
            while some := batcher.take(self.batch_rows):
                made = sorted(map(tuple, entries_of(narrow, narrow_index, some)))
                yield pack([made.pop(), *made])


def _as_run(batch: bytes) -> Run:
    ends = first_of(batch, 2)
    return Run(_below(ends[-1]), _above(ends[0]), batch)


def _below(entry: Row) -> tuple[bytes, ...]:
    return tuple([value[:_BOUND_BYTES] for value in entry[:-1]])


def _above(entry: Row) -> tuple[bytes, ...]:
    """No value starts with the highest byte."""
    cut = [(value, value[:_BOUND_BYTES].rstrip(b"\xff")) for value in entry[:-1]]
    return tuple([value if len(value) <= _BOUND_BYTES else start[:-1] + bytes([start[-1] + 1]) for value, start in cut])


def _narrowed(table: Table, index: Index, may_flatten: bool) -> tuple[Table, Index, list[str]]:
    """A table and an index with the same entries, but only the columns that those need, and the SQL of each column.

    A computed term becomes a column, unless it may read the clock, which a query would not refuse.
    """
    is_flattened = may_flatten and index.name and not index_values.reads_dates(index)
    kept = sorted({*table.key, *table.partition, *([] if is_flattened else table.places(index))})
    columns, results = [table.columns[at] for at in kept], [quote(table.columns[at].name) for at in kept]
    if is_flattened:
        ids = tuple(range(table.next_column_id, table.next_column_id + len(index.terms)))
        columns += [Column(each, "", "BLOB") for each in ids]
        results += table.terms(index)
        index = index._replace(columns=ids, name="", terms=(), condition=())
    key, partition = (tuple(map(kept.index, places)) for places in (table.key, table.partition))
    narrow = table._replace(columns=tuple(columns), key=key, partition=partition)
    return narrow, index, results + [HIDDEN_KEY] * (not table.key)


def _order(table: Table, index: Index, results: Sequence[str]) -> Iterator[str]:
    for term, collation in zip(table.terms(index), index.collations, strict=True):
        yield f"{results.index(term) + 1 if term in results else f'coalesce({term}, NULL)'} COLLATE {collation}"
    for column in [table.columns[at] for at in table.key]:
        if column.affinity in ("TEXT", "BLOB"):  # In a key, its length comes first.
            yield f"octet_length({quote(column.name)})"
        yield quote(column.name)
    if not table.key:
        yield HIDDEN_KEY


class Runs:
    """Held at the gateway, on disk."""

    def __init__(self) -> None:
        self._spool, self._batches = Spool(), list[tuple[tuple[bytes, ...], int, int]]()

    def fetch(self, attempt: Attempt, table: Table, index: Index, *, is_last: bool) -> Steps[None]:
        groups = attempt.catalog.fragments_of(table)
        scan = SortedEntries(_alone(table, index), max(_RUN_ROWS // max(len(groups), _SHORTER), _LEAST_ROWS))
        yield Fetch(reads.whole_table(table, groups, scan, self._take), is_last)
        yield Work(self._batches.sort)

    def _take(self, _: Group, batch: bytes) -> None:
        if batch:
            self._spool.add(batch, len(self._batches))
            self._batches.append((_as_run(batch).low, len(self._batches), length(batch)))

    def weights(self) -> list[tuple[tuple[bytes, ...], int]]:
        """Where each batch starts, and how many entries it has."""
        return [(low, count) for low, _, count in self._batches]

    def lanes(self, count: int, is_busy: Callable[[], bool] = lambda: False) -> list[Iterator[Run]]:
        """Each has an equal part of them, in order. While the node `is_busy`, runs are short, and so are steps."""
        order = [number for _, number, _ in self._batches]
        cuts = pairwise(len(order) * lane // count for lane in range(count + 1))
        return [_joined(map(_as_run, self._spool.batches(order[slice(*cut)])), is_busy) for cut in cuts]


def _alone(table: Table, index: Index) -> bytes:
    return alone(table._replace(sql="", indexes=(), lookups=(index,), grants=()))


def _joined(batches: Iterable[Run], is_busy: Callable[[], bool]) -> Iterator[Run]:
    held: list[Run] = []
    count = size_bytes = 0
    for batch in batches:
        most_rows = _RUN_ROWS // _SHORTER if is_busy() else _RUN_ROWS
        if held and (count + length(batch.entries) > most_rows or size_bytes > BATCH_BYTES):
            yield _run_of(held)
            held, count, size_bytes = [], 0, 0
        held.append(batch)
        count, size_bytes = count + length(batch.entries), size_bytes + len(batch.entries)
    if held:
        yield _run_of(held)


def _run_of(batches: Sequence[Run]) -> Run:
    lows, highs, packed = zip(*batches, strict=True)
    return Run(min(lows), max(highs), concatenated(packed))
