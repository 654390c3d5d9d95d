"""The changes of a write that runs at the leaders: what each of them makes, and what the gateway hears of that.

The patches of a fragment's rows stay with its leader until they are staged. Index entries belong to other fragments, so
they go to the gateway, which sorts them.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from dbops.model.catalog import Catalog, Group
from dbops.model.needs import Progress
from dbops.model.packing import concatenated, pack, unpack
from dbops.model.schema import Index, Table
from dbops.storage.changes import Row, pack_changes
from dbops.storage.layout import layout_of
from dbops.storage.patches import CLEAR, Patch
from dbops.storage.spool import Spool
from dbops.txn import slices, sorted_entries
from dbops.txn.write_set import Patches, Spooled

_BATCHES_PER_REPORT = 8


class Receipt(NamedTuple):
    group: Group
    changed: int  # How many rows.
    slice_count: int
    images: bytes | None = None  # In place of slices and entries, if the rows are few.
    largest_key: int = 0  # Of new rows, if it is counted.
    has_collided: bool = False
    last_rowid: int | None = None  # Of the new row with the last key.


class Reply(NamedTuple):
    """One of those that a leader streams to the gateway. The last has its Receipt."""

    rows: int = 0  # That it has gone through since the last.
    entries: tuple[int, bytes] | None = None  # A batch, after its origin in Entries.
    receipt: Receipt | None = None


class Entries:
    """The index entries that a write removes and adds, in any order."""

    def __init__(self) -> None:
        self.spool = Spool()

    def add(self, index: Index, entries: Sequence[Row], *, are_new: bool) -> None:
        rows = entries if are_new else list(map(itemgetter(slice(-1)), entries))
        for batch in slices.batches_of(pack(rows)):
            self.spool.add(batch, 2 * index.entries + are_new)

    def patches(self, catalog: Catalog, indexes: Sequence[Index]) -> list[Patches]:
        """They have whatever is added before they are staged."""
        return [
            make(catalog, index, self.spool.batches([2 * index.entries + are_new]))
            for index in indexes
            for are_new, make in enumerate([sorted_entries.removed, sorted_entries.added])
        ]


class Held:
    """At a leader. All its patches have one action, and the same columns."""

    def __init__(self, table: Table, action: int, places: Sequence[int] = (), entries: Entries | None = None) -> None:
        self.layout, self._action, self._places = layout_of(table), action, places
        self.entries = entries or Entries()
        self.slices = Spool()  # Each slice is an origin.
        self.slice_count = 0
        self._waiting: list[bytes] = []  # Batches that do not fill a slice yet.

    def patch(self, packed: bytes) -> None:
        for batch in slices.batches_of(packed):
            if not slices.fit_together([*self._waiting, batch]):
                self.flush()
            self._waiting.append(batch)

    def flush(self) -> None:
        if self._waiting or self._action == CLEAR:
            patch = Patch(self.layout, self._action, list(self._places), concatenated(self._waiting))
            self.slices.add(pack_changes([patch]), self.slice_count)
            self.slice_count, self._waiting = self.slice_count + 1, []

    def entry_replies(self) -> Iterator[bytes]:
        spool = self.entries.spool
        for origin in spool.origins:
            yield from (pack(Reply(entries=(origin, batch))) for batch in slices.filled(spool.batches([origin])))


def some_progress(row_counts: Iterator[int]) -> int | None:
    """Goes through the next few batches, and tells their rows. None at the end, so a short write reports nothing."""
    some = list(islice(row_counts, _BATCHES_PER_REPORT))
    return sum(some) if len(some) == _BATCHES_PER_REPORT else None


def progress_replies(row_counts: Iterator[int]) -> Iterator[bytes]:
    while (rows := some_progress(row_counts)) is not None:
        yield pack(Reply(rows))


def last_reply(receipt: Receipt) -> bytes:
    return pack(Reply(receipt=receipt))


class Heard:
    """At the gateway."""

    def __init__(self) -> None:
        self.receipts: list[Receipt] = []
        self.entries = Entries()

    def take(self, packed: bytes) -> Progress:
        rows, entries, receipt = unpack(packed) or Reply()
        if entries:
            self.entries.spool.add(entries[1], entries[0])
        if receipt:
            self.receipts.append(Receipt(*receipt))
        return Progress("reading", rows)

    def spooled(self, table: Table, execution: int) -> Spooled | None:
        counts = {each.group: each.slice_count for each in sorted(self.receipts) if each.slice_count}
        return Spooled(table, execution, counts, sum(each.changed for each in self.receipts)) if counts else None


def have_groups(catalog: Catalog, table: Table) -> bool:
    """Whether the table and its indexes all have leaders."""
    entries = [catalog.schema.by_id[index.entries] for index in table.global_indexes]
    return not any(map(catalog.is_imaginary, [table, *entries]))
