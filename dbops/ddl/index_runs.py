"""All the entries of a new index, in order.

Entered in any other order, each would cost a page of the store. So SQLite sorts each fragment's rows where they lie,
and the gateway merges what they send into runs. Only speed depends on the order: in a few corners, such as negative
keys, SQLite's is not that of the entries.
"""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import apsw

from dbops.executor import reads
from dbops.model.catalog import Group, read_schema
from dbops.model.needs import Attempt, Fetch, Steps
from dbops.model.packing import pack, unpack
from dbops.model.schema import HIDDEN_KEY, Column, Index, Table, alone, quote
from dbops.storage.batches import Batcher, packed_batches
from dbops.storage.changes import Row
from dbops.storage.layout import Overlaid, shape_of, source
from dbops.storage.scans import Reader, Visit, guarded, request_kind
from dbops.storage.spool import Spool
from dbops.txn import index_values
from dbops.txn.index_entries import entries_of

_BATCH_ROWS, _LEAST_ROWS = 4000, 250  # Of all fragments together, and of each.
_SHORT_BYTES = 256


@request_kind("entries")
class SortedEntries(NamedTuple):
    schema: bytes  # With only the table, and only that index.
    batch_rows: int

    def open(self, visit: Visit) -> Reader:
        return partial(self._batches, group=visit.seen)

    def _batches(self, connection: apsw.Connection, group: Group | Overlaid) -> Iterator[bytes]:
        (table,) = read_schema(self.schema).tables
        (index,) = table.lookups
        narrow, narrow_index, results = _narrowed(table, index)
        rows = f"FROM ({source(connection, group, shape_of(table))}) WHERE {table.condition(index) or 1}"
        size = " + ".join(f"ifnull(octet_length({each}), 0)" for each in results)
        with guarded(connection), closing(connection.cursor()) as cursor:
            are_short = not cursor.execute(f"SELECT 1 {rows} AND {size} > {_SHORT_BYTES} LIMIT 1").fetchall()
            cursor.execute(f"SELECT {', '.join(results)} {rows} ORDER BY {', '.join(_order(table, index, results))}")
            take = (lambda: list(islice(cursor, self.batch_rows))) if are_short else Batcher(cursor).take
            while some := take():
                made = entries_of(narrow, narrow_index, some)
                yield from [pack(made)] if are_short else packed_batches(made)


def _narrowed(table: Table, index: Index) -> tuple[Table, Index, list[str]]:
    """A table and an index with the same entries, but only the columns that those need, and the SQL of each column.

    A computed term becomes a column, unless it may read the clock, which a query would not refuse.
    """
    is_flattened = index.name and not index_values.reads_dates(index)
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


def sorted_runs(attempt: Attempt, table: Table, index: Index, *, is_last: bool) -> Steps[Iterator[list[Row]]]:
    """The runs are made as they are taken, which is work for outside the step."""
    groups, spool = attempt.catalog.fragments_of(table), Spool()
    bare = table._replace(sql="", indexes=(), lookups=(index,), grants=())
    scan = SortedEntries(alone(bare), max(_BATCH_ROWS // len(groups), _LEAST_ROWS))

    def take(group: Any, batch: bytes) -> None:
        if batch:
            spool.add(batch, group)

    yield Fetch(reads.whole_table(table, groups, scan, take), is_last)
    return _merged([map(unpack, spool.batches([origin])) for origin in spool.origins])


def _merged(streams: Sequence[Iterator[Sequence[Row]]]) -> Iterator[list[Row]]:
    """It reads on in the stream that is furthest behind. At most each one's latest batch can still be overtaken."""
    behind: list[tuple[Row, int, int]] = [((), number, 0) for number in range(len(streams))]
    held: list[Any] = []
    unsure = fresh = 0
    while behind:
        _, number, count = heapq.heappop(behind)
        if batch := next(streams[number], ()):
            heapq.heappush(behind, (batch[-1], number, len(batch)))
        held += batch
        unsure, fresh = unsure + len(batch) - count, fresh + 1
        if not behind or (fresh >= min(len(streams), _BATCH_ROWS // _LEAST_ROWS) and len(held) > unsure):
            held.sort()
            run, held, fresh = held[: len(held) - unsure], held[len(held) - unsure :], 0
            yield from [run] if run else []
