"""All the entries of a new index, in order.

Entered in any other order, each would cost a page of the store. So SQLite sorts each fragment's rows where they lie,
and their entries travel as short packed runs. The gateway orders those and joins them into longer ones, without
looking inside. Only speed depends on the order: in a few corners, such as negative keys, SQLite's is not that of
the entries.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import apsw

from dbops.executor import reads
from dbops.executor.narrowing import projected
from dbops.model.catalog import Catalog, Group, read_schema
from dbops.model.needs import Attempt, Fetch, Progress, Steps, Work
from dbops.model.packing import concatenated, length, pack, unpack
from dbops.model.positions import position
from dbops.model.schema import HIDDEN_KEY, Column, Index, Table, alone, quote
from dbops.storage.batches import PIECE_ROWS, Batcher
from dbops.storage.changes import Row
from dbops.storage.layout import Overlaid, shape_of, source
from dbops.storage.scans import Reader, Visit, guarded, request_kind
from dbops.storage.spool import Spool
from dbops.txn import index_values, slices
from dbops.txn.index_entries import by_group, entries_of, table_for
from dbops.txn.sorted_entries import inserting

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
    """It is answered with batches of Runs."""

    schema: bytes  # With only the table, and only that index.
    borders: Sequence[bytes]  # Between the index's fragments. No run crosses one.

    def open(self, visit: Visit) -> Reader:
        return partial(self._batches, group=visit.seen)

    def _batches(self, connection: apsw.Connection, group: Group | Overlaid) -> Iterator[bytes]:
        """Text that is not UTF-8 cannot be fetched. Entries that it then gives twice are still stored once."""
        with guarded(connection):
            try:
                yield from slices.filled(self._sorted(connection, group, may_flatten=True))
            except UnicodeDecodeError:
                yield from slices.filled(self._sorted(connection, group, may_flatten=False))

    def _sorted(self, connection: apsw.Connection, group: Group | Overlaid, *, may_flatten: bool) -> Iterator[bytes]:
        (table,) = read_schema(self.schema).tables
        (index,) = table.lookups
        narrow, narrow_index, results = _narrowed(table, index, may_flatten)
        place_of = partial(position, table_for(table, index, index.entries))
        rows = f"FROM ({source(connection, group, shape_of(table))}) WHERE {table.condition(index) or 1}"
        with closing(connection.cursor()) as cursor:
            query = f"SELECT {', '.join(results)} {rows} ORDER BY {', '.join(_order(table, index, results))}"
            batcher = Batcher(cursor.execute(query))
            while some := batcher.take(PIECE_ROWS):
                made = sorted(entries_of(narrow, narrow_index, some), key=tuple)
                first, last = (bisect_right(self.borders, place_of(made[at])) for at in (0, -1)) if made else (0, 0)
                cuts = [bisect_left(made, border, key=place_of) for border in self.borders[first:last]]
                for start, end in pairwise(dict.fromkeys([0, *cuts, len(made)])):
                    yield pack([Run(_below(made[start]), _above(made[end - 1]), pack(made[start:end]))])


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
    narrow, results = projected(table, kept), [quote(table.columns[at].name) for at in kept]
    if is_flattened:
        ids = tuple(range(table.next_column_id, table.next_column_id + len(index.terms)))
        narrow = narrow._replace(columns=(*narrow.columns, *(Column(each, "", "BLOB") for each in ids)))
        results += table.terms(index)
        index = index._replace(columns=ids, name="", terms=(), condition=())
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
        self._spool = Spool()
        self._pieces: list[tuple[tuple[bytes, ...], int, int]] = []  # The low bound, origin and length of each.

    def fetch(self, attempt: Attempt, table: Table, index: Index, *, is_last: bool) -> Steps[None]:
        catalog = attempt.catalog
        self._target = catalog.schema.by_id[index.entries]
        self._borders = [catalog.fragments[group].start or b"" for group in catalog.fragments_of(self._target)[1:]]
        scan = SortedEntries(_alone(table, index), self._borders)
        wanted = reads.whole_table(table, catalog.fragments_of(table), scan, self._take)
        yield Fetch([read._replace(phase="sorting") for read in wanted], is_last)
        yield Work(self._pieces.sort)

    def _take(self, _: Group, batch: bytes) -> Progress:
        runs = list(map(Run._make, unpack(batch)))
        for run in runs:
            self._spool.add(pack(run), len(self._pieces))
            self._pieces.append((run.low, len(self._pieces), length(run.entries)))
        return Progress("sorting", sum(length(run.entries) for run in runs))

    def weights(self) -> list[tuple[tuple[bytes, ...], int]]:
        """Where each piece starts, and how many entries it has."""
        return [(low, count) for low, _, count in self._pieces]

    def lanes(self, most_rows: Callable[[], int]) -> list[Iterator[Run]]:
        """The runs of each fragment, in order."""

        def place_of(piece: tuple[Row, int, int]) -> bytes:
            return position(self._target, piece[0])

        cuts = [0, *(bisect_left(self._pieces, border, key=place_of) for border in self._borders), len(self._pieces)]
        orders = ([number for _, number, _ in self._pieces[slice(*cut)]] for cut in pairwise(cuts))
        return [_joined(map(Run._make, map(unpack, self._spool.batches(order))), most_rows) for order in orders]


def _alone(table: Table, index: Index) -> bytes:
    return alone(table._replace(sql="", indexes=(), lookups=(index,), grants=()))


def _joined(pieces: Iterable[Run], most_rows: Callable[[], int]) -> Iterator[Run]:
    held: list[Run] = []
    count = size_bytes = 0
    for piece in pieces:
        count, size_bytes = count + length(piece.entries), size_bytes + len(piece.entries)
        if held and (count > most_rows() or size_bytes > slices.SLICE_BYTES):
            yield _run_of(held)
            held, count, size_bytes = [], length(piece.entries), len(piece.entries)
        held.append(piece)
    if held:
        yield _run_of(held)


def _run_of(pieces: Sequence[Run]) -> Run:
    lows, highs, packed = zip(*pieces, strict=True)
    return Run(min(lows), max(highs), concatenated(packed))
