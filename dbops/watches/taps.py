"""At a fragment: its latest changes, kept while a stream reads them, and what one stream needs of those."""

import sqlite3
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from dbops.placement.catalog import OWN_ROWS, Group
from dbops.sql.keys import encode_columns
from dbops.storage import scans
from dbops.storage.batches import packed_batches
from dbops.storage.changes import put_rows
from dbops.storage.layout import read_layout, table_id_of
from dbops.storage.packing import pack, unpack

KIND = "changes"
_KEPT_BYTES = 8 * 2**20
_CHANGE_BYTES = 100  # What one takes in memory besides its data.

Place: TypeAlias = tuple[int, int]  # A tap's ID, and how many changes it had seen.


class Feed(NamedTuple):
    """One use of a table. Its scan gives the columns of a row's key, and then the others that the stream needs."""

    scan: scans.Scan
    collations: Sequence[str]  # Of the key.


class Wanted(NamedTuple):
    """Travels as a scan."""

    kind: str
    stream: bytes  # Its key.
    feeds: Sequence[Feed | None]  # None for a use that has no rows here.
    taps: Sequence[Place]  # Where the stream stands in this group, or in each member's own rows.
    tables: Sequence[int]  # The ids of those whose changes matter.


class Header(NamedTuple):
    """Starts a group's answer. After it come batches of [feed, [[key, row or null]]]."""

    place: Place
    is_reset: bool  # All its rows follow, and not just changes.
    has_changed: bool


class Tap:
    """Keeps the changes that one of its readers may still ask for, up to a limit."""

    def __init__(self, tap_id: int) -> None:
        self._id, self._count, self._size_bytes = tap_id, 0, 0
        self._changes: deque[bytes] = deque()
        self._readers: dict[Hashable, int] = {}  # How many changes each is known to have.

    def add(self, changes: bytes) -> None:
        self._changes.append(changes)
        self._count, self._size_bytes = self._count + 1, self._size_bytes + len(changes) + _CHANGE_BYTES
        while self._size_bytes > _KEPT_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._size_bytes -= len(self._changes.popleft()) + _CHANGE_BYTES

    def since(self, reader: Hashable, places: Iterable[Place]) -> tuple[Place, list[bytes] | None]:
        """Its place now, and the changes after the one given for it. None if it does not have them."""
        missing = self._count - dict(places).get(self._id, -len(self._changes) - 1)
        latest = list(islice(reversed(self._changes), missing))[::-1] if missing <= len(self._changes) else None
        self._readers[reader] = self._count - len(latest or ())
        for _ in range(len(self._changes) - (self._count - min(self._readers.values()))):
            self._drop_oldest()
        return (self._id, self._count), latest

    def leave(self, reader: Hashable) -> bool:
        """Returns whether it was the last."""
        self._readers.pop(reader, None)
        return not self._readers


def answer(
    connection: sqlite3.Connection,
    group: Group,
    wanted: Wanted,
    place: Place,
    changes: list[bytes] | None,
    address: str,
) -> Iterator[bytes]:
    """Each batch is [source, feed or null, rows or the header]."""
    feeds = {at: Feed(scans.Scan(*each[0]), each[1]) for at, each in enumerate(wanted.feeds) if each}
    edits = [edit for each in changes or () for edit in unpack(each) if read_layout(edit[0]).table_id in wanted.tables]
    source = address if group == OWN_ROWS else group
    yield pack((source, None, Header(place, changes is None, bool(edits))))
    for number, feed in feeds.items():
        with scans.guarded(connection):
            rows = (
                _keyed(connection, group, feed, address) if changes is None else _changed(edits, group, feed, address)
            )
            yield from (pack((source, number, batch)) for batch in packed_batches(rows))


def _keyed(connection: sqlite3.Connection, group: Group, feed: Feed, address: str) -> Iterator[tuple[bytes, Any]]:
    width = len(feed.collations)
    with closing(connection.cursor()) as cursor:
        rows = scans.rows_of(cursor, group, feed.scan, address)
        while some := list(islice(rows, 1000)):
            yield from zip(
                encode_columns(some, range(width), feed.collations), [row[width:] for row in some], strict=True
            )


def _changed(edits: Sequence[Any], group: Group, feed: Feed, address: str) -> Iterator[tuple[bytes, Any]]:
    """The last image of each row that passes the feed's filter, or did at some time."""
    own = [edit for edit in edits if read_layout(edit[0]).table_id == table_id_of(feed.scan.shapes[0])]
    if not own:
        return
    with closing(sqlite3.connect(":memory:")) as private:
        seen: dict[bytes, Any] = {}
        before: dict[bytes, tuple[bytes, Any]] = {}
        for layout, old_rows, new_rows in own:
            key = read_layout(layout).key
            for name, row in zip(encode_columns(old_rows, key, feed.collations), old_rows, strict=True):
                if name not in seen:
                    before[name] = layout, row
                seen[name] = None
            for name, row in zip(encode_columns(new_rows, key, feed.collations), new_rows, strict=True):
                seen[name] = layout, row
        for stage, images in ("before", before.values()), ("after", filter(None, seen.values())):
            by_layout: dict[bytes, list[Any]] = {}
            for layout, row in images:
                by_layout.setdefault(layout, []).append(row)
            for layout, rows in by_layout.items():
                put_rows(private, stage, layout, rows)
        old, new = (dict(_keyed(private, stage, feed, address)) for stage in ("before", "after"))
    # A member's own rows are read without a lock, so the stream may have seen any image in between.
    for name in seen if group == OWN_ROWS else old | new:
        if group == OWN_ROWS or pack(old.get(name)) != pack(new.get(name)):
            yield name, new.get(name)
