"""What a large write does to a global index, as patches in the index's order.

In any other order, each slice would touch pages all over the index, and write a page for each entry.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from dbops.model import positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import as_sql_errors
from dbops.model.packing import pack
from dbops.model.schema import Index, Table
from dbops.storage import patches
from dbops.storage.batches import Batcher, PackedRows
from dbops.storage.changes import Guess, Row, pack_changes, pack_guesses
from dbops.storage.layout import layout_of
from dbops.storage.sorting import Sorter
from dbops.txn import slices
from dbops.txn.index_entries import by_group, can_clash
from dbops.txn.write_set import Collision, Patches


def cleared(catalog: Catalog, index: Index) -> Patches:
    table = catalog.schema.by_id[index.entries]
    groups, changes = catalog.fragments_of(table), pack_changes([patches.Patch(layout_of(table), patches.CLEAR)])
    return Patches(table, groups, [(group, changes, None) for group in groups])


def removed(catalog: Catalog, index: Index, batches: Iterable[bytes]) -> Patches:
    """The batches have the keys of the entries. An index that is being built notes them among its removals."""
    table = catalog.schema.by_id[index.entries]
    found = (
        (group, changes, None)
        for rows, packed in _sorted(table, len(table.key), batches)
        for table_id, action in zip(index.table_ids, (patches.DELETE, patches.INSERT), strict=False)
        for group, changes in _patches(catalog, catalog.schema.by_id[table_id], action, rows, packed)
    )
    return Patches(table, catalog.fragments_of(table), found)


def added(catalog: Catalog, index: Index, batches: Iterable[bytes]) -> Patches:
    """It guesses that unique values are free."""
    table = catalog.schema.by_id[index.entries]

    def found() -> Iterator[tuple[Group, bytes, bytes | None]]:
        last = None
        for rows, packed in _sorted(table, len(table.columns), batches):
            guesses = dict[Group, bytes]()
            if claimed := [values for row in rows if can_clash(values := row[:-2])] if index.is_unique else []:
                if claimed[0] == last or len(set(claimed)) < len(claimed):
                    raise Collision
                last = claimed[-1]
                low, high = positions.position(table, claimed[0]), positions.position(table, last) + positions.BEYOND
                groups = catalog.fragments_between(table, low, high)
                guesses = dict.fromkeys(groups, pack_guesses([Guess(table.id, claimed)]))
            for group, changes in _patches(catalog, table, patches.INSERT, rows, packed):
                yield group, changes, guesses.pop(group, None)
            yield from ((group, pack_changes(()), rest) for group, rest in guesses.items())

    return Patches(table, catalog.fragments_of(table), found(), has_guesses=index.is_unique)


def inserting(table: Table, entries: bytes) -> bytes:
    """The changes that store this batch, which may be in any order."""
    places = list(range(len(table.columns)))
    return pack_changes([patches.Patch(layout_of(table), patches.INSERT, places, entries, is_run=True)])


def _sorted(table: Table, width: int, batches: Iterable[bytes]) -> Iterator[PackedRows]:
    with as_sql_errors(), closing(Sorter(width, table.key, ["BINARY"] * len(table.key))) as sorter:
        for batch in batches:
            sorter.add(batch)
        yield from Batcher(sorter.rows()).with_rows(slices.SLICE_ROWS)


def _patches(
    catalog: Catalog, table: Table, action: int, rows: Sequence[Row], packed: bytes
) -> Iterator[tuple[Group, bytes]]:
    """The rows are in order."""
    first, last = (catalog.fragment_at(table, positions.position(table, rows[at])) for at in (0, -1))
    for group, own in [(first, rows)] if first == last else by_group(catalog, table, rows).items():
        for batch in slices.batches_of(packed if len(own) == len(rows) else pack(own)):
            yield group, pack_changes([patches.Patch(layout_of(table), action, list(range(len(own[0]))), batch)])
