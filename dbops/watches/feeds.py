"""At a fragment: what one standing query needs of a table's rows, or of their changes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.model.catalog import Group
from dbops.model.keys import encode_columns
from dbops.model.packing import pack
from dbops.storage.changes import Row, put_rows
from dbops.storage.layout import ensure, read_layout, table_id_of
from dbops.storage.scans import Scan, rows_of
from elements.state.sqlite import rollback

_MOST_LAYOUTS = 100

_Image: TypeAlias = tuple[bytes, Row]  # A layout, and a row in it.
_Keyed: TypeAlias = Iterator[tuple[bytes, Any]]


class Feed(NamedTuple):
    """One use of a table. Its scan gives the columns of a row's key, and then the others that the query needs."""

    scan: Scan
    collations: Sequence[str]  # Of the key.

    def rows(self, connection: apsw.Connection, group: Group, address: str) -> _Keyed:
        width = len(self.collations)
        with closing(connection.cursor()) as cursor:
            rows = rows_of(cursor, group, self.scan, address)
            while some := list(islice(rows, 1000)):
                keys = encode_columns(some, range(width), self.collations)
                yield from zip(keys, [row[width:] for row in some], strict=True)

    def changed(self, edits: Sequence[Any], address: str, sieve: "Sieve", *, is_exact: bool) -> _Keyed:
        """The last image of each row that passes the filter, or None for one that did at first."""
        before: dict[bytes, _Image] = {}
        after: dict[bytes, _Image | None] = {}
        for layout, run in groupby(edits, itemgetter(0)):
            if read_layout(layout).table_id != table_id_of(self.scan.shapes[0]):
                continue
            images = [(row, is_new) for _, *both in run for is_new, rows in enumerate(both) for row in rows]
            keys = encode_columns([row for row, _ in images], read_layout(layout).key, self.collations)
            for key, (row, is_new) in zip(keys, images, strict=True):
                if not is_new and key not in after:
                    before[key] = layout, row
                after[key] = (layout, row) if is_new else None
        new = sieve.passing(filter(None, after.values()), self, address)
        if not is_exact:  # The standing query may have seen any image in between.
            return ((key, new.get(key)) for key in after)
        old = sieve.passing(before.values(), self, address)
        return ((key, row) for key in old | new if pack(row := new.get(key)) != pack(old.get(key)))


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
            return dict(feed.rows(self._database, 0, address)) if runs else {}
        finally:
            rollback(self._database)
