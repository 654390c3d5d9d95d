"""At a fragment: what one standing query needs of its rows, or of its tap's changes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.model.catalog import OWN_ROWS, Group
from dbops.model.keys import encode_columns
from dbops.model.packing import pack, unpack
from dbops.storage import scans
from dbops.storage.batches import packed_batches
from dbops.storage.changes import Row, put_rows
from dbops.storage.layout import ensure, read_layout, table_id_of
from dbops.watches.taps import Place
from elements.state.sqlite import rollback

KIND = "changes"
_MOST_LAYOUTS = 100

_Image: TypeAlias = tuple[bytes, Row]  # A layout, and a row in it.


class Feed(NamedTuple):
    """One use of a table. Its scan gives the columns of a row's key, and then the others that the query needs."""

    scan: scans.Scan
    collations: Sequence[str]  # Of the key.


class Wanted(NamedTuple):
    """Travels as a scan."""

    kind: str
    key: bytes  # Of the standing query.
    feeds: Sequence[Feed | None]  # None for a use that has no rows here.
    taps: Sequence[Place]  # Where it stands in this group, or in each member's own rows.
    tables: Sequence[int]  # The ids of those whose changes matter.
    is_exact: bool  # Or else its rows came from a snapshot, which may have been ahead of its place in the tap.


class Header(NamedTuple):
    """Starts a group's answer. After it come batches of [feed, [[key, row or null]]]."""

    place: Place
    is_reset: bool  # All its rows follow, and not just changes.
    has_changed: bool


class Sieve:
    """Runs a feed's scan on row images. Its tables are kept, empty, since making them costs more than using them."""

    def __init__(self) -> None:
        self._database = apsw.Connection(":memory:")
        self._layouts: set[bytes] = set()

    def passing(self, images: Iterable[_Image], feed: Feed, address: str) -> dict[bytes, Row]:
        """By key."""
        runs = [(layout, [row for _, row in run]) for layout, run in groupby(images, itemgetter(0))]
        if len(self._layouts) > _MOST_LAYOUTS:
            self._database, self._layouts = apsw.Connection(":memory:"), set()
        try:
            for layout, _ in runs:
                if layout not in self._layouts:
                    ensure(self._database, 0, layout)
                    self._layouts.add(layout)
            self._database.execute("BEGIN")
            for layout, rows in runs:
                put_rows(self._database, 0, layout, rows)
            return dict(_keyed(self._database, 0, feed, address)) if runs else {}
        finally:
            rollback(self._database)


def answer(
    connection: apsw.Connection,
    group: Group,
    wanted: Wanted,
    place: Place,
    changes: list[bytes] | None,
    address: str,
    sieve: Sieve,
) -> Iterator[bytes]:
    """Each batch is [source, feed or null, rows or the header]."""
    feeds = {at: Feed(scans.Scan(*each[0]), each[1]) for at, each in enumerate(wanted.feeds) if each}
    edits = [edit for each in changes or () for edit in unpack(each) if read_layout(edit[0]).table_id in wanted.tables]
    source = address if group == OWN_ROWS else group
    yield pack((source, None, Header(place, changes is None, bool(edits))))
    for number, feed in feeds.items():
        with scans.guarded(connection):
            rows = (
                _keyed(connection, group, feed, address)
                if changes is None
                else _changed(edits, feed, address, sieve, is_exact=wanted.is_exact)
            )
            yield from (pack((source, number, batch)) for batch in packed_batches(rows))


def _keyed(connection: apsw.Connection, group: Group, feed: Feed, address: str) -> Iterator[tuple[bytes, Any]]:
    width = len(feed.collations)
    with closing(connection.cursor()) as cursor:
        rows = scans.rows_of(cursor, group, feed.scan, address)
        while some := list(islice(rows, 1000)):
            yield from zip(
                encode_columns(some, range(width), feed.collations), [row[width:] for row in some], strict=True
            )


def _changed(
    edits: Sequence[Any], feed: Feed, address: str, sieve: Sieve, *, is_exact: bool
) -> Iterator[tuple[bytes, Row | None]]:
    """The last image of each row that passes the feed's filter, or did at first."""
    before: dict[bytes, _Image] = {}
    after: dict[bytes, _Image | None] = {}
    for layout, run in groupby(edits, itemgetter(0)):
        if read_layout(layout).table_id != table_id_of(feed.scan.shapes[0]):
            continue
        images = [(row, is_new) for _, *both in run for is_new, rows in enumerate(both) for row in rows]
        keys = encode_columns([row for row, _ in images], read_layout(layout).key, feed.collations)
        for key, (row, is_new) in zip(keys, images, strict=True):
            if not is_new and key not in after:
                before[key] = layout, row
            after[key] = (layout, row) if is_new else None
    new = sieve.passing(filter(None, after.values()), feed, address)
    if not is_exact:  # The standing query may have seen any image in between.
        return ((key, new.get(key)) for key in after)
    old = sieve.passing(before.values(), feed, address)
    return ((key, row) for key in old | new if (row := new.get(key)) != old.get(key) or pack(row) != pack(old[key]))
