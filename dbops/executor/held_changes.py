"""The changes of a write that runs at the leaders: what each of them makes, and what the gateway hears of that.

The patches of a fragment's rows stay with its leader until they are staged. Index entries belong to other fragments, so
they go to the gateway, which sorts them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dbops.model.catalog import Catalog, Group
from dbops.model.packing import concatenated, pack, unpack
from dbops.model.schema import Index, Table
from dbops.storage.batches import packed_batches
from dbops.storage.changes import Row, pack_changes
from dbops.storage.layout import layout_of
from dbops.storage.patches import CLEAR, Patch
from dbops.storage.spool import Spool
from dbops.txn import slices, sorted_entries
from dbops.txn.write_set import Patches, Spooled


class Report(NamedTuple):
    group: Group
    changed: int  # How many rows.
    slice_count: int
    images: bytes | None = None  # In place of slices and entries, if the rows are few.
    largest_key: int = 0  # Of new rows, if it is counted.
    has_collided: bool = False


class Held:
    """At a leader. All its patches have one action, and the same columns."""

    def __init__(self, table: Table, action: int, places: Sequence[int] = ()) -> None:
        self.layout, self._action, self._places = layout_of(table), action, places
        self.slices, self._entries = Spool(), Spool()  # Each slice is an origin.
        self.slice_count = 0
        self._waiting: list[bytes] = []  # Batches that do not fill a slice yet.

    def patch(self, rows: Sequence[Row], packed: bytes | None = None) -> None:
        """`packed` is the rows as a batch, if that is at hand."""
        for batch in slices.batches_of(rows, packed):
            if not slices.fit_together([*self._waiting, batch]):
                self.flush()
            self._waiting.append(batch)

    def flush(self) -> None:
        if self._waiting or self._action == CLEAR:
            patch = Patch(self.layout, self._action, list(self._places), concatenated(self._waiting))
            self.slices.add(pack_changes([patch]), self.slice_count)
            self.slice_count, self._waiting = self.slice_count + 1, []

    def enter(self, index: Index, entries: Sequence[Row], *, are_new: bool) -> None:
        rows = entries if are_new else [entry[:-1] for entry in entries]
        whole = pack(rows)
        for batch in [whole] * bool(rows) if len(whole) <= 2 * slices.SLICE_BYTES else packed_batches(rows):
            self._entries.add(pack((_origin(index, are_new), batch)))

    def answer(self, report: Report) -> Iterator[bytes]:
        yield from self._entries.batches() if report.slice_count else ()
        yield last_batch(report)


def last_batch(report: Report) -> bytes:
    return pack((None, report))


class Heard:
    """At the gateway."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self._entries = Spool()

    def take(self, batch: bytes) -> None:
        origin, content = unpack(batch)
        if origin is None:
            self.reports.append(Report(*content))
        else:
            self._entries.add(content, origin)

    def spooled(self, table: Table, execution: int) -> Spooled | None:
        counts = {each.group: each.slice_count for each in sorted(self.reports) if each.slice_count}
        return Spooled(table, execution, counts) if counts else None

    def entries(self, catalog: Catalog, indexes: Sequence[Index]) -> list[Patches]:
        return [
            make(catalog, index, self._entries.batches(origins))
            for index in indexes
            for are_new, make in enumerate([sorted_entries.removed, sorted_entries.added])
            if self._entries.count(origins := [_origin(index, bool(are_new))])
        ]


def _origin(index: Index, are_new: bool) -> int:
    return 2 * index.entries + are_new


def have_groups(catalog: Catalog, table: Table) -> bool:
    """Whether the table and its indexes all have leaders."""
    entries = [catalog.schema.by_id[index.entries] for index in table.global_indexes]
    return not any(map(catalog.is_imaginary, [table, *entries]))
