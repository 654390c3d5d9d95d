"""The changes of a write that runs at the leaders: what each of them makes, and what the gateway hears of that.

The patches of a fragment's rows stay with its leader until they are staged. Index entries belong to other fragments, so
they go to the gateway, which sorts them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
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

BATCHES_PER_REPORT = 8
_NO_ROWS = pack(())  # Begins a batch that has something else in it.


class Summary(NamedTuple):
    group: Group
    changed: int  # How many rows.
    slice_count: int
    images: bytes | None = None  # In place of slices and entries, if the rows are few.
    largest_key: int = 0  # Of new rows, if it is counted.
    has_collided: bool = False


class Entries:
    """The index entries that a write removes and adds, in any order."""

    def __init__(self) -> None:
        self.spool = Spool()

    def add(self, index: Index, entries: Sequence[Row], *, are_new: bool) -> None:
        rows = entries if are_new else list(map(itemgetter(slice(-1)), entries))
        whole = pack(rows)
        for batch in [whole] * bool(rows) if len(whole) <= 2 * slices.SLICE_BYTES else packed_batches(rows):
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

    def entry_batches(self) -> Iterator[bytes]:
        spool = self.entries.spool
        return (_NO_ROWS + pack((origin, batch)) for origin in spool.origins for batch in spool.batches([origin]))


def progress_batches(row_counts: Iterable[int]) -> Iterator[bytes]:
    """The gateway counts the rows of each batch as progress. These are all null, and a short write has none."""
    rest = iter(row_counts)
    while len(some := list(islice(rest, BATCHES_PER_REPORT))) == BATCHES_PER_REPORT:
        yield pack([None] * sum(some))


def last_batch(summary: Summary) -> bytes:
    return _NO_ROWS + pack((None, summary))


class Heard:
    """At the gateway."""

    def __init__(self) -> None:
        self.summaries: list[Summary] = []
        self.entries = Entries()

    def take(self, batch: bytes) -> None:
        if batch == _NO_ROWS or not batch.startswith(_NO_ROWS):
            return
        origin, content = unpack(batch[len(_NO_ROWS) :])
        if origin is None:
            self.summaries.append(Summary(*content))
        else:
            self.entries.spool.add(content, origin)

    def spooled(self, table: Table, execution: int) -> Spooled | None:
        counts = {each.group: each.slice_count for each in sorted(self.summaries) if each.slice_count}
        return Spooled(table, execution, counts, sum(each.changed for each in self.summaries)) if counts else None


def have_groups(catalog: Catalog, table: Table) -> bool:
    """Whether the table and its indexes all have leaders."""
    entries = [catalog.schema.by_id[index.entries] for index in table.global_indexes]
    return not any(map(catalog.is_imaginary, [table, *entries]))
