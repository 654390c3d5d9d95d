"""How two sets of rows differ, when they are too many for memory, and the patches that this comes to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import apsw

from dbops.executor.held_changes import Entries
from dbops.model import positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import as_sql_errors
from dbops.model.packing import listed, pack, pack_each, unpack
from dbops.model.schema import Index, Table
from dbops.storage.batches import BATCH_BYTES, execute_rows, packed_batches
from dbops.storage.changes import Row, guess_for, pack_changes, pack_guesses
from dbops.storage.layout import layout_of, read_layout
from dbops.storage.patches import DELETE, INSERT, UPDATE, Patch
from dbops.storage.spool import Spool
from dbops.txn import slices
from dbops.txn.edits import key_places
from dbops.txn.index_entries import entries_of
from dbops.txn.write_set import Patches
from elements.state.sqlite import temporary


class Differences(NamedTuple):
    old_rows: Spool
    new_rows: Spool


def differences(before: Iterable[bytes], after: Iterable[Row]) -> Differences:
    """`before` is in batches."""
    found, batches = Differences(Spool(), Spool()), iter(before)
    if not (first := list(islice(batches, 1))):
        for batch in packed_batches(after):
            found.new_rows.add(batch)
        return found
    with closing(temporary()) as file:
        file.execute("PRAGMA cache_size = -16000; CREATE TABLE rows (packed BLOB, side INTEGER)")
        for side, some in (-1, first), (-1, batches), (1, packed_batches(after)):
            for batch in some:
                rows = list(zip(pack_each(unpack(batch))))  # Packed, because 1 and 1.0 are equal to SQLite.
                execute_rows(file, f"INSERT INTO rows SELECT *, {side} FROM (VALUES (?))", rows)
        _sort_out(file, found)
    return found


def _sort_out(file: apsw.Connection, into: Differences) -> None:
    waiting, size_bytes = (list[bytes](), list[bytes]()), [0, 0]
    for packed, is_new in file.execute("SELECT packed, sum(side) > 0 FROM rows GROUP BY packed HAVING sum(side)"):
        waiting[is_new].append(packed)
        size_bytes[is_new] += len(packed)
        if size_bytes[is_new] > BATCH_BYTES:
            into[is_new].add(listed(waiting[is_new]))
            waiting[is_new].clear()
            size_bytes[is_new] = 0
    for spool, rest in zip(into, waiting, strict=True):
        if rest:
            spool.add(listed(rest))


def as_patches(
    catalog: Catalog,
    table: Table,
    found: Differences,
    indexes: Sequence[Index],
    unseen: Callable[[Group, Sequence[Row]], Sequence[Row]] | None,
    assigned: Sequence[int] = (),
) -> list[Patches]:
    """Of the table and of these global indexes. `unseen` picks the new rows whose keys are guessed to be free.

    `assigned`: each new row is an old one with other values in these columns.
    """
    layout, key, groups, entries = layout_of(table), key_places(table), positions.groups_of(catalog, table), Entries()

    def sliced(spool: Spool, action: int, places: Sequence[int]) -> Iterator[tuple[Group, bytes, bytes | None]]:
        for rows in map(unpack, spool.batches()):
            with as_sql_errors():
                for index in indexes:
                    entries.add(index, entries_of(table, index, rows), are_new=action != DELETE)
            for group, own in positions.rows_by_group(catalog, table, rows).items() if places else ():
                guessed = unseen(group, own) if unseen and action == INSERT else ()
                guesses = pack_guesses([guess_for(read_layout(layout), guessed)]) if guessed else None
                picked = (
                    own if action == INSERT else list(zip(*[map(itemgetter(at), own) for at in places], strict=True))
                )
                for batch in slices.batches_of(pack(picked)):
                    yield group, pack_changes([Patch(layout, action, places, batch)]), guesses
                    guesses = None

    if assigned:
        old = sliced(found.old_rows, DELETE, ()) if indexes else iter(())
        new = sliced(found.new_rows, UPDATE, [*key, *assigned])
    else:
        old = sliced(found.old_rows, DELETE, key)
        new = sliced(found.new_rows, INSERT, list(range(len(read_layout(layout).columns))))
    has_guesses = bool(unseen and found.new_rows.size_bytes and not assigned)
    return [Patches(table, groups, old), Patches(table, groups, new, has_guesses), *entries.patches(catalog, indexes)]
