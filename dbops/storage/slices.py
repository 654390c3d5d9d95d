"""Cuts a slice of rows off one end of a fragment, for its neighbour to take."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, islice, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import apsw

from dbops.model.catalog import Catalog, Group
from dbops.model.packing import pack
from dbops.model.positions import positions
from dbops.model.schema import HIDDEN_KEY, RANGE, Schema, Table, all_equal, quote
from dbops.storage.batches import packed_batches
from dbops.storage.changes import put_rows
from dbops.storage.layout import layout_of, shape_of, source
from dbops.storage.scans import Reader, Visit, request_kind

SLICE_ROWS = 10_000  # The most that one transaction moves, which bounds how long it holds its locks.
_ROWS_AT_ONCE = 500
_MAX_TIED_ROWS, _MAX_TIED_BYTES = 200_000, 16 * 2**20  # Rows with one position can only move together.


@request_kind("slice")
class Slice(NamedTuple):
    """Neither `rows` nor `at` means all of the fragment."""

    schema: tuple[Any, ...]  # With only the family's tables.
    is_upper: bool | None  # None: whichever side of `at` has fewer rows.
    rows: int | None
    at: bytes | None
    most_bytes: int  # Unless the first position alone has more.

    def open(self, visit: Visit) -> Reader:
        return partial(cut_slice, group=visit.group, wanted=self)


class Cut(NamedTuple):
    """Ends the batches, which are [table id, packed rows] before it."""

    is_upper: bool
    at: bytes | None  # The new border. None if the whole span goes, or with no rows and `is_blocked`, none of it.
    is_partial: bool  # There is more to move than fits in a slice.
    is_blocked: bool  # Rows with one position stand in the way.


class _Entry(NamedTuple):
    place: bytes
    table: Table
    values: Sequence[Any]  # Of its key, and then of its partition key.


class _Fragment:
    def __init__(self, connection: apsw.Connection, group: Group, tables: Sequence[Table]) -> None:
        self._connection, self._tables = connection, tables
        self._sources = {table.id: source(connection, group, shape_of(table)) for table in tables}
        self._lookups = {}
        for table in tables:
            matches = all_equal(_names(table, table.key))
            self._lookups[table.id] = f"SELECT * FROM ({self._sources[table.id]}) WHERE {matches}"

    def entries(self, order: str = "", limit: int = -1) -> Iterator[tuple[bytes, Table, Sequence[Any]]]:
        """A range table can give just its first few. A hash table has to give all, so they are plain tuples."""
        for table in self._tables:
            partition, key = _names(table, table.partition), _names(table, table.key)
            query = f"SELECT {', '.join(key + partition)} FROM ({self._sources[table.id]})"
            places = range(len(key), len(key) + len(table.partition))
            if order and table.placement == RANGE:
                query += f" ORDER BY {', '.join(f'{name} {order}' for name in partition)} LIMIT {limit:d}"
            with closing(self._connection.execute(query)) as cursor:
                while rows := list(islice(cursor, _ROWS_AT_ONCE)):
                    yield from zip(positions(table, rows, places), repeat(table), rows)

    def nearest(self, is_upper: bool, count: int) -> list[_Entry]:
        pick = heapq.nlargest if is_upper else heapq.nsmallest
        entries = self.entries("DESC" if is_upper else "ASC", count)
        return list(map(_Entry._make, pick(count, entries, key=itemgetter(0))))

    def row(self, entry: _Entry) -> Any:
        key = entry.values[: len(entry.table.key) or 1]
        return self._connection.execute(self._lookups[entry.table.id], key).fetchall()[0]


def _names(table: Table, places: Sequence[int]) -> list[str]:
    return [quote(table.columns[place].name) for place in places] or [HIDDEN_KEY]


def _between(one: bytes, other: bytes) -> bytes:
    """The shortest border between two positions, since the catalog has to hold it."""
    lower, upper = sorted((one, other))
    return next(upper[:end] for end in range(1, len(upper) + 1) if upper[:end] > lower)


def drop_strays(connection: apsw.Connection, group: int, catalog: Catalog) -> None:
    """Delete the rows that lie outside the fragment's span."""
    tables = [table for table in catalog.schema.tables if table.family == catalog.fragments[group].family]
    fragment = _Fragment(connection, group, tables)
    entries = map(_Entry._make, fragment.entries())
    for entry in [each for each in entries if catalog.fragment_at(each.table, each.place) != group]:
        put_rows(connection, group, layout_of(entry.table), (), [fragment.row(entry)])


def cut_slice(connection: apsw.Connection, group: Group, wanted: Slice) -> Iterator[bytes]:
    fragment = _Fragment(connection, group, Schema.from_plain(wanted.schema).tables)
    is_upper = wanted.is_upper
    if is_upper is None:
        is_upper = sum(1 if place >= (wanted.at or b"") else -1 for place, _, _ in fragment.entries()) < 0
    count = min(SLICE_ROWS, 2 * wanted.rows if wanted.rows else SLICE_ROWS) + 2
    entries = fragment.nearest(is_upper, count)
    if len(entries) == count and entries[0].place == entries[-1].place:
        entries = fragment.nearest(is_upper, count := _MAX_TIED_ROWS)
    taken: dict[int, list[Any]] = {}
    cut = _take(fragment, entries, len(entries) == count, wanted._replace(is_upper=is_upper), taken)
    for table_id, rows in taken.items():
        for batch in packed_batches(rows):
            yield pack((table_id, batch))
    yield pack((None, cut))


def _take(
    fragment: _Fragment, entries: list[_Entry], is_truncated: bool, wanted: Slice, taken: dict[int, list[Any]]
) -> Cut:
    is_upper, count, size_bytes, last = bool(wanted.is_upper), 0, 0, None
    for place, tied in groupby(entries, key=itemgetter(0)):
        together, border = list(tied), None if last is None else _between(last, place)
        if wanted.at is not None and (place >= wanted.at) != is_upper:
            break
        if wanted.rows is not None and count + len(together) / 2 >= wanted.rows:  # Taking them would only overshoot.
            return Cut(is_upper, border, is_partial=False, is_blocked=2 * count < wanted.rows)
        rows, more_bytes = [], 0
        for entry in together:
            rows.append(fragment.row(entry))
            if (more_bytes := more_bytes + len(pack(rows[-1]))) > _MAX_TIED_BYTES:
                break
        may_go_on = is_truncated and place == entries[-1].place
        if may_go_on or more_bytes > _MAX_TIED_BYTES or (count and size_bytes + more_bytes > wanted.most_bytes):
            return Cut(is_upper, border, is_partial=bool(count), is_blocked=not count)
        for entry, row in zip(together, rows, strict=True):
            taken.setdefault(entry.table.id, []).append(row)
        count, size_bytes, last = count + len(rows), size_bytes + more_bytes, place
    return Cut(is_upper, wanted.at, is_partial=False, is_blocked=False)
