"""The entries of a global index. Their form is a stored format.

An entry is the row's values, each as positions.ordered_value gives it, then the row's key and position, which set it
apart from equal ones, and last the packed key by which to find the row.
"""

from bisect import bisect_left
from collections.abc import Sequence
from operator import add, itemgetter
from typing import Any, NamedTuple

from dbops.model import keys, positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.packing import pack_each, unpack
from dbops.model.schema import RANGE, Column, Index, Table
from dbops.storage.changes import Row
from dbops.txn import index_values
from dbops.txn.edits import Edit, key_places

NULL = positions.ordered_value(None, "BINARY")


class Locator(NamedTuple):
    position: bytes
    key: Sequence[Any]


def table_for(table: Table, index: Index, table_id: int) -> Table:
    """That of its entries, or that of its removals, which has only their keys."""
    columns = [Column(at, f"c{at}", "BLOB") for at in range(len(index.collations) + 1 + (table_id == index.entries))]
    key = tuple(range(len(index.collations) + 1))
    name = index.name or ", ".join(table.columns[at].name for at in table.places(index))
    return Table(
        *(table_id, f"{table.name}({name})", "", tuple(columns), key, RANGE, key, table.replicas),
        max_nodes=table.max_nodes,
        family=index.entries,
        owner=table.id,
    )


def values_of(table: Table, index: Index, rows: Sequence[Row]) -> list[tuple[tuple[bytes, ...], Row]]:
    """Each of the rows that the index holds, after the values that it has there."""
    rows, values = index_values.held(table, index, rows)
    return list(zip(zip(*map(positions.ordered_values, values, index.collations), strict=True), rows, strict=True))


def can_clash(values: Sequence[bytes]) -> bool:
    return NULL not in values


def locators_of(table: Table, rows: Sequence[Row]) -> list[Locator]:
    places = key_places(table)
    return [
        Locator(place, [row[at] for at in places])
        for place, row in zip(positions.positions(table, rows), rows, strict=True)
    ]


def entries_of(table: Table, index: Index, rows: Sequence[Row]) -> list[Row]:
    rows, values = index_values.held(table, index, rows)
    if not rows:
        return []
    own_keys = keys.encode_rows(table, table.key, rows)
    is_hashed_by_key = table.placement != RANGE and table.partition == table.key
    places = positions.hashes(own_keys) if is_hashed_by_key else positions.positions(table, rows)
    if not table.key:  # A hidden key is unique only together with its position.
        own_keys = list(map(add, own_keys, places) if index.sorts_by_rowid else map(add, places, own_keys))
    key_values = zip(*[map(itemgetter(at), rows) for at in key_places(table)], strict=True)
    locators = pack_each(zip(places, key_values, strict=True))
    columns = [*map(positions.ordered_values, values, index.collations), own_keys, locators]
    entries: list[Row] = list(zip(*columns, strict=True))
    may_be_long = sum(len(b"".join(each)) for each in columns) > MAX_ROW_BYTES // 2
    if may_be_long and max(map(len, pack_each(entries))) > MAX_ROW_BYTES:
        limit = f"the limit of {MAX_ROW_BYTES >> 20} MiB, in which a zero byte counts twice"
        raise SqlError(f"an entry of an index on {table.name} is over {limit}", "DataError")
    return entries


def by_group(catalog: Catalog, target: Table, entries: Sequence[Row]) -> dict[Group, list[Row]]:
    """For many entries. Sorted, they are quicker to store, and only a few need their position worked out."""
    rest, found = sorted(entries, key=tuple), dict[Group, list[Row]]()

    def group_of(entry: Row) -> Group:
        return catalog.fragment_at(target, positions.position(target, entry))

    while rest:
        group = group_of(rest[0])
        end = bisect_left(rest, True, key=lambda entry: group_of(entry) != group)
        found[group], rest = rest[:end], rest[end:]
    return found


def locator_in(entry: Row) -> Locator:
    return Locator(*unpack(entry[-1]))


def edits_for(catalog: Catalog, table: Table, old_rows: Sequence[Row], new_rows: Sequence[Row]) -> list[Edit]:
    """What this change of a table's rows does to its global indexes. It guesses that unique values are free."""
    edits = []
    for index in table.global_indexes:
        target = catalog.schema.by_id[index.entries]
        before, after = (dict.fromkeys(entries_of(table, index, rows)) for rows in (old_rows, new_rows))
        freed = {entry[:-2] for entry in before}
        old = by_group(catalog, target, [entry for entry in before if entry not in after])
        new = by_group(catalog, target, [entry for entry in after if entry not in before])
        for group in old | new:
            edits.append(Edit(target, group, old.get(group, ()), new.get(group, ())))
        if index.removals:  # A build may have read these rows already, and must not enter them after all.
            removals = catalog.schema.by_id[index.removals]
            edits += [Edit(removals, group, (), [entry[:-1] for entry in gone]) for group, gone in old.items()]
        claimed = [entry[:-2] for entry in after if entry[:-2] not in freed] if index.is_unique else []
        absent: dict[Any, list[Row]] = {}
        for values in filter(can_clash, claimed):
            start = positions.position(target, values)
            for group in catalog.fragments_between(target, start, start + positions.BEYOND):
                absent.setdefault(group, []).append(values)
        edits += [Edit(target, group, (), (), values) for group, values in absent.items()]
    return edits
