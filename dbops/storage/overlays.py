"""At a leader: the rows that a transaction has changed and not yet committed, which its own scans lay over the stored.

An overlay is a stored table of its own, with the same indexes, in which a deleted row is marked as gone. It lasts only
as long as the transaction's locks, so no other replica needs it. Making a table is slow, so small ones are used again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any

import apsw

from dbops.model.catalog import Group
from dbops.model.packing import pack
from dbops.storage import layout
from dbops.storage.changes import deleted_keys, put_rows
from dbops.storage.layout import GONE, OVERLAY, Overlaid, StoredColumn, read_layout
from elements.values import Row

_REUSED_OWNERS = 8
_REUSED_ROWS = 2000


@dataclass
class _Overlay:
    number: int
    rows: dict[int, int] = field(default_factory=dict)  # By table id, how many were put in.

    @property
    def owner(self) -> str:
        return f"{OVERLAY} {self.number}"


class Overlays:
    def __init__(self) -> None:
        self._open: dict[tuple[Group, Row], _Overlay] = {}
        self._emptied: set[tuple[str, bytes]] = set()  # Owners and layouts. Any other table may be left from a crash.

    def seen_by(self, group: Group, txn: Row) -> Group | Overlaid:
        overlay = self._open.get((group, txn)) if self._open else None
        return Overlaid(group, overlay.owner, frozenset(overlay.rows)) if overlay else group

    def put(self, store: apsw.Connection, group: Group, txn: Row, changes: Iterable[Sequence[Any]]) -> None:
        if (group, txn) not in self._open:
            taken = {each.number for each in self._open.values()}
            self._open[group, txn] = _Overlay(next(number for number in count() if number not in taken))
        overlay = self._open[group, txn]
        for packed, old_rows, new_rows in changes:
            marked, table_id = _with_mark(packed), read_layout(packed).table_id
            if table_id not in overlay.rows:
                left = layout.find(store, overlay.owner, table_id)
                if left and (left.layout != marked or (overlay.owner, marked) not in self._emptied):
                    layout.drop(store, left)
                self._emptied.discard((overlay.owner, marked))
            overlay.rows[table_id] = overlay.rows.get(table_id, 0) + len(old_rows) + len(new_rows)
            name, key = layout.ensure(store, overlay.owner, marked), read_layout(packed).key_names
            if gone := deleted_keys(packed, old_rows, new_rows):
                store.executemany(f"REPLACE INTO {name} ({', '.join(key)}, gone) VALUES ({'?, ' * len(key)}1)", gone)
            put_rows(store, overlay.owner, packed, new_rows)

    def close(self, store: apsw.Connection, group: Group, txn: Row) -> None:
        overlay = self._open.pop((group, txn), None) or _Overlay(0)
        for table_id, rows in overlay.rows.items():
            if (stored := layout.find(store, overlay.owner, table_id)) is None:
                continue
            if overlay.number < _REUSED_OWNERS and rows <= _REUSED_ROWS:
                store.execute(f"DELETE FROM {stored.name}")
                self._emptied.add((overlay.owner, stored.layout))
            else:
                layout.drop(store, stored)

    def drop_unused(self, store: apsw.Connection) -> None:
        used = {(each.owner, table_id) for each in self._open.values() for table_id in each.rows}
        self._emptied.clear()
        for owner, stored in layout.overlays(store):
            if (owner, read_layout(stored.layout).table_id) not in used:
                layout.drop(store, stored)


@lru_cache(maxsize=256)
def _with_mark(packed: bytes) -> bytes:
    plain = read_layout(packed)
    return pack(plain._replace(columns=(*plain.columns, StoredColumn(GONE, 0, 0, None))))
