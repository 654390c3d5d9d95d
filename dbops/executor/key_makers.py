"""Makes SQLite generate a table's keys from a chosen number on, in scratch, and tells which it generated.

SQLite gives a new row the largest rowid plus one. So just before it does, a trigger puts a placeholder at the number
before the wanted one, and another takes that out again. The placeholder goes in through a second name for the same
b-tree, which has neither constraints nor indexes. A table with AUTOINCREMENT needs only its row in sqlite_sequence.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import apsw

from dbops.executor.counts import counts_of
from dbops.model.schema import Table, quote
from dbops.syntax import mirrors
from dbops.syntax.definitions import with_autoincrement
from dbops.syntax.rowids import has_autoincrement, last_in_sequence, rowid_column


def setup_for(table: Table, names_node: bool = False, address: str = "", *, is_exposed: bool = False) -> list[str]:
    """For a blueprint in which the table is exact, ahead of any user's triggers.

    `is_exposed`: a key to itself, or what follows from a REPLACE, would meet the placeholder. The table then gets an
    AUTOINCREMENT instead, whose one drawback is that an ignored row leaves a gap among those of its statement.

    SQLite fires temporary triggers first, and then the newest. So no user's trigger runs between these two. A key that
    is left out reads as -1.
    """
    name, rowid, state = quote(table.name), rowid_column(table), f"_p2_placed_{table.id}"
    twin, is_placed = f"_p2_twin_{table.id}", f"EXISTS (SELECT 1 FROM {state})"
    before = f"CREATE TRIGGER _p2_before_{table.id} BEFORE INSERT ON {name} WHEN new.{rowid} = -1"
    if has_autoincrement(table) or (is_exposed and table.key):
        counting = mirrors.exact(table._replace(sql=with_autoincrement(table)), names_node, address)
        return [f"DROP TABLE {name}", *counting, f"{before} BEGIN SELECT _p2_keys({table.id}, 'generating'); END"]
    return [
        f"CREATE TABLE {state} (key)",
        "PRAGMA writable_schema = ON",
        f"INSERT INTO sqlite_master SELECT type, '{twin}', '{twin}', rootpage, 'CREATE TABLE {twin} (unused)' "
        f"FROM sqlite_master WHERE type = 'table' AND name = CAST(x'{table.name.encode().hex()}' AS TEXT)",
        "PRAGMA writable_schema = RESET",
        f"{before} OR {is_placed} BEGIN SELECT _p2_keys({table.id}, iif(new.{rowid} = -1, 'generating', 'given')); END",
        f"CREATE TEMP TRIGGER _p2_after_{table.id} AFTER INSERT ON {name} WHEN {is_placed} "
        f"BEGIN SELECT _p2_keys({table.id}, 'inserted'); END",
    ]


class KeyMaker:
    """For one table and one statement."""

    def __init__(self, table: Table, floor: int, *, is_read: bool = False, is_exposed: bool = False) -> None:
        """`is_read`: the statement or a trigger may read the table, or delete from it, between two of its new rows."""
        self.table, self.floor, self._is_read = table, floor, is_read
        self.limit: int | None = None  # The keys up to this one are the statement's own.
        self.first: int | None = None  # Of the keys that the latest run generated.
        self.top = 0  # The largest key that it met or made.
        self.count = 0  # Of the rows that left their key out, be they ignored or not.
        self.is_spoilt = False  # The run may have seen a placeholder. The next one will not.
        self._is_sequence = has_autoincrement(table) or (is_exposed and bool(table.key))
        self._needs_key: dict[int, bool] = {}  # By `count`, for rows that an earlier run has found to be ignored.
        self._is_placed = self._is_visible = self._is_above = False

    @property
    def is_settled(self) -> bool:
        """Whether the latest run generated only keys that are its own."""
        return self.first is None or (self.limit is not None and self.top <= self.limit)

    def is_tentative(self, key: Any) -> bool:
        return self.first is not None and key >= self.first and (self.limit is None or key > self.limit)

    def make(self, count: int) -> range:
        """In place of a run that inserts so many rows without keys."""
        self.first, self.top, self.count, self.is_spoilt = self.floor + 1, self.floor + count, count, False
        return range(self.first, self.top + 1)

    def give(self, largest: int) -> None:
        """In place of a run whose rows all have their keys."""
        self.first, self.top, self.count, self.is_spoilt = None, max(largest, 0), 0, False

    @contextmanager
    def making(self, connection: apsw.Connection) -> Iterator[None]:
        """Around each run."""
        self._connection, self._counts, self.first = connection, counts_of(connection), None
        self.top = self.count = 0
        self._is_placed = self._is_above = self.is_spoilt = False
        self._counts.listeners[self.table.id] = self._on
        if self._is_sequence:
            self._counts.run_uncounted("DELETE FROM sqlite_sequence WHERE name = ?", self.table.name)
            self._counts.run_uncounted("INSERT INTO sqlite_sequence VALUES (?, ?)", self.table.name, self.floor)
        try:
            yield
        finally:
            del self._counts.listeners[self.table.id]
        if connection.in_transaction:
            self._end()

    def _end(self) -> None:
        self._leave_ignored()
        self.top = max(self.top, self._largest() or 0)
        if self._is_sequence and ((self.count and self._is_read) or has_autoincrement(self.table)):
            last = last_in_sequence(self._connection, self.table)
            if self.count or last > self.floor:  # It also shows a given key whose row is gone again.
                self.top = max(self.top, last)
        if self.first is not None and self.top < self.first:  # No row took it.
            self.first = None

    def _on(self, event: str) -> None:
        if event == "inserted":
            self._remove()
            if self._needs_key.get(self.count) is False:  # Not this time, with other rows in scratch.
                self._needs_key[self.count] = self.is_spoilt = True
            self._is_above = not self._is_read
            self.top = max(self.top, self._largest() or 0)
            return
        self._leave_ignored()
        self.count += event == "generating"
        if event != "generating" or self._is_above:
            return
        if self._needs_key.get(self.count) is False:
            self._place(0, is_taken=True)
            return
        largest = self._largest() or 0
        below = max(largest, self.floor, self.top)
        self.first = self.first or below + 1
        if self._is_sequence:
            self._is_above = True
        elif largest < below or self._is_read:
            self._place(below, is_taken=largest == below)
        else:
            self._is_above = True

    def _place(self, key: int, *, is_taken: bool) -> None:
        """Even with no placeholder, it hears whether the row is inserted."""
        self._counts.run_uncounted(f"INSERT INTO _p2_placed_{self.table.id} VALUES (?)", None if is_taken else key)
        if not is_taken:
            self._counts.run_uncounted(f"INSERT INTO _p2_twin_{self.table.id} (rowid) VALUES (?)", key)
        self._is_placed, self._is_visible = True, self._is_read and not is_taken

    def _leave_ignored(self) -> None:
        if self._is_placed:
            self._remove()
            if self._is_visible and self.count not in self._needs_key:
                self._needs_key[self.count], self.is_spoilt = False, True

    def _remove(self) -> None:
        number, self._is_placed = self.table.id, False
        self._counts.run_uncounted(f"DELETE FROM _p2_twin_{number} WHERE rowid = (SELECT key FROM _p2_placed_{number})")
        self._counts.run_uncounted(f"DELETE FROM _p2_placed_{number} WHERE 1")

    def _largest(self) -> int | None:
        largest: int | None = self._connection.execute(self._largest_query).get
        return largest

    @cached_property
    def _largest_query(self) -> str:
        return f"SELECT max({rowid_column(self.table)}) FROM {quote(self.table.name)}"
