"""On every replica: the slices of provisional changes that a group has logged and not yet settled.

They are rows of a stored table of the group, so a snapshot copies them. That copy is fuzzy, and an entry that settles a
slice carries no rows. It still comes out right, because a copy reads slices before all other rows, and later slices
first. So a slice that it misses had been settled, with all those before it, by the time it read what they changed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import apsw

from dbops.model.catalog import Group
from dbops.model.packing import pack, unpack
from dbops.storage import changes, layout, patches
from dbops.storage.layout import SLICES, Layout, StoredColumn
from elements.codec import encode
from elements.values import Row

# The transaction, the slice's number negated, its statements and its changes. It has a rowid, so that a search by key
# need not read the changes.
_LAYOUT = pack(Layout(SLICES, tuple([StoredColumn(at, 4, 0, None) for at in range(4)]), (0, 1), has_integer_key=True))


class Slice(NamedTuple):
    statements: Sequence[int]  # For each of its changes, the number of the statement that made it.
    changes: bytes


def save(store: apsw.Connection, group: Group, txn: Row, number: int, piece: Slice) -> None:
    changes.put_rows(store, group, _LAYOUT, [(encode(txn), -number, pack(piece.statements), piece.changes)])


def read(store: apsw.Connection, group: Group, txn: Row, number: int) -> Slice | None:
    if stored := layout.find(store, group, SLICES):
        query = f"SELECT c2, c3 FROM {stored.name} WHERE c0 = ? AND c1 = ?"
        found: list[Any] = store.execute(query, (encode(txn), -number)).fetchall()
        for statements, data in found:
            return Slice(unpack(statements), data)
    return None


def delete(store: apsw.Connection, group: Group, txn: Row, number: int) -> None:
    changes.put_rows(store, group, _LAYOUT, (), [(encode(txn), -number)])


def settle_all(store: apsw.Connection, group: Group) -> None:
    """For rows that have lost their log. A commit takes slices from the front and an abort from the end, so one that
    was partly applied can be told, and is completed.
    """
    if stored := layout.find(store, group, SLICES):
        begun = f"SELECT c0 FROM {stored.name} GROUP BY c0 HAVING max(c1) < 0"
        for (rowid,) in list(store.execute(f"SELECT rowid FROM {stored.name} WHERE c0 IN ({begun}) ORDER BY c1 DESC")):
            for change in patches.read(store.execute(f"SELECT c3 FROM {stored.name} WHERE rowid = ?", (rowid,)).get):
                patches.apply(store, group, change)
        layout.drop(store, stored)
