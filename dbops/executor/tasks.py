"""What one site does for one section: load its inputs, run the query, and sort the rows by where they go."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import repeat
from typing import Any, NamedTuple, Self

import apsw
from mmh3 import hash as hash32

from dbops.executor.insertions import Insertion, Parcel, stored_rows
from dbops.executor.remote_writes import RemoteWrite
from dbops.model import keys, positions
from dbops.model.catalog import read_schema
from dbops.model.packing import pack
from dbops.model.schema import Table
from dbops.planner.relations import ROUTE
from dbops.storage.batches import BATCH_BYTES, PIECE_ROWS, Batcher, PackedRows
from dbops.storage.scans import Input, Reader, Scan, Visit, guarded, loaded, request_kind, rows_of
from elements.values import Fact, Row

EVERY_SITE = -1  # In place of a site's index: rows for all the sites on a node.

_HELD_BYTES = 16 * BATCH_BYTES  # Sorted, and not yet sent.


class Routing(NamedTuple):
    slot: int
    how: str
    addresses: Sequence[str | None]  # Of each site. None where no row can matter.
    columns: Sequence[int] = ()  # Those that pick the site: by a hash, or as the partition key of the table.
    collations: Sequence[str] = ()
    schema: bytes = b""  # With only that table.
    starts: Sequence[bytes] = ()


class Feed(NamedTuple):
    slot: int
    is_routed: bool
    origins: Sequence[int] | None = None  # If given, others do not count: a member may have been asked twice.
    digest: bytes | None = None  # The site keeps the rows under this name.
    is_kept: bool = False  # It has them from an earlier statement.


@request_kind("task")
class Task(NamedTuple):
    number: int  # Of the section.
    scan: Scan | None  # Without one, the site only waits for its feeds.
    feeds: Sequence[Feed]
    routing: Routing | None = None
    snapshot: int = 0  # The number of the execution that pinned it.
    insertion: Insertion | None = None
    merge: Scan | None = None  # Its rows go up the tree of its wave, and this makes fewer of them wherever some meet.
    gateway: str | None = None  # To be told how many rows have gone to other nodes.

    @classmethod
    def read(cls, plain: Sequence[Any]) -> Self:
        task = cls(*plain)
        return task._replace(
            scan=task.scan and Scan(*task.scan),
            feeds=[Feed(*each) for each in task.feeds],
            routing=task.routing and Routing(*task.routing),
            insertion=task.insertion and Insertion(*task.insertion),
            merge=task.merge and Scan(*task.merge),
        )

    def open(self, visit: Visit) -> Reader:
        """In a survey, which brings its inputs along. Its rows go to other sites, and its answer is its Report."""
        task, node, sites = (
            self.read(self),
            visit.context.address,
            [Site(0, visit.seen, visit.context.random.getrandbits(32))],
        )
        visit.is_streamed = False

        def run(snapshot: apsw.Connection) -> Iterator[bytes | Fact]:
            for output in perform(snapshot, task, sites, lambda wanted, _: wanted.carried, node):
                if isinstance(output, Batch):
                    yield output.produced(node, visit.txn, task.snapshot)
                elif output.rows:
                    yield pack(output)

        return run


class Site(NamedTuple):
    index: int  # type: ignore[assignment]  # Among all the sites of its home.
    group: Any  # Or None. Where it runs, the group as its transaction sees it.
    origin: int  # Among those that run the section.


class Assignment(NamedTuple):
    """One node's work on a task."""

    sites: Sequence[Site]
    expected: Sequence[tuple[int, int, int]]  # A slot, a site's index, and how many batches were sent there.


class Batch(NamedTuple):
    address: str
    slot: int
    origin: int
    site: int
    rows: bytes

    def produced(self, node: str, txn: Row, execution: int) -> Fact:
        return Fact("produced", (node, self.address, txn, execution, *self[1:]))


class Report(NamedTuple):
    origin: int
    rows: int
    messages: int
    size_bytes: int
    counts: Sequence[int]  # Of the batches to each of the routing's sites.
    nodes: int = 1  # How many it speaks for.


def total(reports: Sequence[Report]) -> Report:
    rows, messages, size_bytes = (sum(column) for column in zip(*(each[1:4] for each in reports), strict=True))
    counts = [sum(column) for column in zip(*(each.counts for each in reports), strict=True)]
    return Report(0, rows, messages, size_bytes, counts, sum(each.nodes for each in reports))


def perform(
    connection: apsw.Connection,
    task: Task,
    sites: Sequence[Site],
    batches: Callable[[Input, int], Iterable[bytes]],
    address: str,
) -> Iterator[Batch | Report]:
    """`batches` gives an input's rows for a site's index."""
    assert task.scan and task.routing
    routed = {feed.slot for feed in task.feeds if feed.is_routed}
    own, common = ([each for each in task.scan.inputs if (each[0] in routed) == flag] for flag in (True, False))
    sorter = _Sorter(task.routing, task.insertion and RemoteWrite(*task.insertion.write).table)
    with guarded(connection), loaded(connection, common, lambda each: batches(each, EVERY_SITE)):
        for index, group, origin in sites:
            with loaded(connection, own, lambda each: batches(each, index)), closing(connection.cursor()) as cursor:  # noqa: B023
                rows = rows_of(cursor, 0 if group is None else group, task.scan, address)
                insertion, most_rows = task.insertion, sorter.piece_rows
                made = stored_rows(insertion, origin, rows, most_rows) if insertion else Batcher(rows).with_rows()
                yield from sorter.send(made, origin)
    yield sorter.report(sites[0].origin)


class _Sorter:
    def __init__(self, routing: Routing, target: Table | None) -> None:
        """`target`: the table that the rows are to be inserted into."""
        self._routing, self._parcels = routing, [Parcel(target) for _ in routing.addresses]
        self.piece_rows = PIECE_ROWS * (len(routing.addresses) // 8 + 1)
        self._rows = self._messages = self._size_bytes = 0
        self._counts = [0] * len(routing.addresses)

    def report(self, origin: int) -> Report:
        return Report(origin, self._rows, self._messages, self._size_bytes, self._counts)

    def _batch(self, index: int, origin: int, rows: bytes, *, is_routed: bool = True) -> Iterator[Batch]:
        if address := self._routing.addresses[index]:
            self._counts[index] += 1
            self._messages += 1
            self._size_bytes += len(rows)
            yield Batch(address, self._routing.slot, origin, index if is_routed else EVERY_SITE, rows)

    def send(self, batches: Iterable[PackedRows], origin: int) -> Iterator[Batch]:
        routing = self._routing
        for batch, packed in batches:
            self._rows += len(batch)
            if routing.how == ROUTE:
                yield from self._sort(batch, packed, origin)
            else:
                for index in range(len(routing.addresses)):
                    yield from self._batch(index, origin, packed, is_routed=False)
        yield from self._flush(range(len(self._parcels)), origin)

    def _sort(self, batch: Sequence[Any], packed: bytes, origin: int) -> Iterator[Batch]:
        for index, rows in _by_site(self._routing, batch).items():
            own, parcel = packed if rows is batch else pack(rows), self._parcels[index]
            if parcel.size_bytes + len(own) > BATCH_BYTES:
                yield from self._flush([index], origin)
            parcel.add(rows, own)
        if sum(parcel.size_bytes for parcel in self._parcels) > _HELD_BYTES:
            yield from self._flush(range(len(self._parcels)), origin)

    def _flush(self, indexes: Iterable[int], origin: int) -> Iterator[Batch]:
        for index in indexes:
            if self._parcels[index].size_bytes:
                yield from self._batch(index, origin, self._parcels[index].take())


def _by_site(routing: Routing, rows: Sequence[Any]) -> dict[int, Sequence[Any]]:
    sites = _sites_of(routing, rows) if len(routing.addresses) > 1 else [0]
    if sites.count(sites[0]) == len(sites):
        return {sites[0]: rows}
    found = defaultdict[int, Any](list)
    for index, row in zip(sites, rows, strict=True):
        found[index].append(row)
    return found


def _sites_of(routing: Routing, rows: Sequence[Sequence[Any]]) -> list[int]:
    if routing.schema:
        (table,) = read_schema(routing.schema).tables
        return list(map(bisect_right, repeat(routing.starts[1:]), positions.positions(table, rows, routing.columns)))
    encoded = keys.encode_columns(rows, routing.columns, routing.collations)
    return [hash32(key) % len(routing.addresses) for key in encoded]
