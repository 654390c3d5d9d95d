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
from dbops.model.packing import length, pack
from dbops.storage import layout, patches
from dbops.storage.batches import execute_rows, marks
from dbops.storage.changes import Change, deleted_keys, own_shape, put_rows
from dbops.storage.layout import GONE, OVERLAY, Overlaid, StoredColumn, read_layout
from dbops.storage.patches import Patch
from elements.values import Row

_REUSED_OWNERS = 8
_REUSED_ROWS = 2000


@dataclass
class _Overlay:
    number: int
    rows: dict[int, int] = field(default_factory=dict)  # By table id, how many were put in.
    cleared: frozenset[int] = frozenset()

    @property
    def owner(self) -> str:
        return f"{OVERLAY} {self.number}"


class Overlays:
    def __init__(self) -> None:
        self._open: dict[tuple[Group, Row], _Overlay] = {}
        self._emptied: set[tuple[str, bytes]] = set()  # Owners and layouts. Any other table may be left from a crash.

    def seen_by(self, group: Group, txn: Row) -> Group | Overlaid:
        overlay = self._open.get((group, txn)) if self._open else None
        return Overlaid(group, overlay.owner, frozenset(overlay.rows), overlay.cleared) if overlay else group

    def put(self, store: apsw.Connection, group: Group, txn: Row, changes: Iterable[Change | Patch]) -> None:
        if (group, txn) not in self._open:
            taken = {each.number for each in self._open.values()}
            self._open[group, txn] = _Overlay(next(number for number in count() if number not in taken))
        overlay = self._open[group, txn]
        for change in changes:
            marked, table_id = _with_mark(change.layout), read_layout(change.layout).table_id
            clears = patches.clears(change)
            if clears or table_id not in overlay.rows:
                left = layout.find(store, overlay.owner, table_id)
                if left and (left.layout != marked or (overlay.owner, marked) not in self._emptied):
                    layout.drop(store, left)
                self._emptied.discard((overlay.owner, marked))
            name = layout.ensure(store, overlay.owner, marked)
            overlay.rows.setdefault(table_id, 0)
            if clears:
                overlay.cleared |= {table_id}
            elif isinstance(change, Change):
                _mark_gone(store, name, change.layout, deleted_keys(*change))
                put_rows(store, overlay.owner, change.layout, change.new_rows)
                overlay.rows[table_id] += len(change.old_rows) + len(change.new_rows)
            elif change.action == patches.DELETE:
                _mark_gone(store, name, change.layout, patches.keys_in(change))
                overlay.rows[table_id] += length(change.rows)
            else:
                if change.action == patches.UPDATE and table_id not in overlay.cleared:
                    _copy_stored(store, group, name, change)
                overlay.rows[table_id] += patches.apply(store, overlay.owner, change)[1]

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


def _mark_gone(store: apsw.Connection, name: str, packed: bytes, keys: Sequence[Sequence[Any]]) -> None:
    key = read_layout(packed).key_names
    execute_rows(
        store, f"REPLACE INTO {name} ({', '.join(key)}, gone) SELECT *, 1 FROM (VALUES {marks(len(key))})", keys
    )


def _copy_stored(store: apsw.Connection, group: Group, name: str, update: Patch) -> None:
    """The rows of an update that the overlay has yet to get, since the update has only some of their columns."""
    names = ", ".join(column.name for column in read_layout(update.layout).columns)
    rows = patches.at_keys(layout.source(store, group, own_shape(update.layout)), update.layout, 1)
    execute_rows(store, f"INSERT OR IGNORE INTO {name} ({names}) {rows}", patches.keys_in(update))


@lru_cache(maxsize=256)
def _with_mark(packed: bytes) -> bytes:
    plain = read_layout(packed)
    return pack(plain._replace(columns=(*plain.columns, StoredColumn(GONE, 0, 0, None))))
