"""The one way from SQL to checked row images, wherever a write runs.

The target is in scratch, with its constraints. Its rows go in, the statement runs, and what differs comes out.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import apsw

from dbops.executor.scratch import Scratch
from dbops.model import positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import MAX_CHANGE_BYTES, Part
from dbops.model.packing import length, pack, unpack
from dbops.model.schema import Schema, Table, quote
from dbops.planner.accesses import whole_rows
from dbops.storage.changes import Row
from dbops.syntax import mirrors
from dbops.syntax.definitions import rowid_name, with_autoincrement
from dbops.syntax.schema_clock import refuse_now
from dbops.syntax.statement import parse
from dbops.syntax.text import Bindings
from dbops.txn.edits import Edit, TooLarge, key_places, lock_keys_of

_NO_ROWID = -(2**63) + 2  # SQLite's last rowid until the statement inserts a row.


@dataclass
class Fetched:
    missed: list[str] = field(default_factory=list)  # Members that did not answer for a LOCAL table.
    target_keys: set[bytes] = field(default_factory=set)  # The lock keys at which the target's rows were looked up.
    target_groups: set[Group] = field(default_factory=set)  # Groups from which all the target's rows were fetched.


class Target:
    """What is the same for every write to one table."""

    def __init__(self, table: Table) -> None:
        self.table, self.access = table, whole_rows(table)
        self.resolves_conflicts = parse(table.sql).resolves_conflicts
        self.key = key_places(table)
        self.given = [position for position, column in enumerate(table.columns) if not column.generated]
        self.insert = mirrors.insert_into(table.name, [table.columns[position].name for position in self.given])
        names = [quote(column.name) for column in table.columns] + ([] if table.key else [f"{rowid_name(table)} + ?"])
        self.select = f"SELECT {', '.join(names)} FROM {quote(table.name)}"

    def key_of(self, row: Row) -> Row:
        return [row[position] for position in self.key]

    def lock_keys(self, rows: Sequence[Row]) -> list[bytes]:
        return lock_keys_of(self.table, rows)

    def counting_keys(self, names_node: bool = False, address: str = "") -> tuple[str, ...]:
        """A blueprint's setup, after which generated keys count up from a workbench's `first_key`."""
        if not self.table.has_integer_key:
            return ()
        counting = self.table._replace(sql=with_autoincrement(self.table))
        return f"DROP TABLE {quote(self.table.name)}", *mirrors.exact(counting, names_node, address)


@lru_cache(maxsize=256)
def target_of(schema: Schema, name: str) -> Target:
    table = schema.table(name)
    assert table
    return Target(table)


class Images(NamedTuple):
    old_rows: Sequence[Row]
    new_rows: Sequence[Row]


class Outcome(NamedTuple):
    """Of a statement that writes."""

    changed: int
    last_key: int | None = None
    rows: Sequence[Any] = ()  # Of RETURNING.
    edits: Sequence[Edit] = ()
    at_leaders: Sequence[Part] = ()  # In place of edits, if its rows never came to the gateway.
    debt: Any = None  # What the transaction owes to deferred foreign keys after it, if that has changed.
    failure: SqlError | None = None  # Of RAISE(FAIL), to be raised once the edits are made.


class Workbench:
    """The target of one statement, with the rows that were loaded into it."""

    def __init__(self, target: Target, scratch: Scratch, groups: int = 1) -> None:
        self.target, self.scratch = target, scratch
        self.first_key: int | None = None  # Of those that it generates. With one, no changed row keeps its hidden key.
        self._batches: list[bytes] = []
        self._max_bytes = MAX_CHANGE_BYTES * groups

    @property
    def batch_count(self) -> int:
        return len(self._batches)

    def load(self, batch: bytes) -> None:
        self._batches.append(batch)
        self.scratch.load_later(partial(self._put, batch), length(batch), len(batch))

    def _put(self, batch: bytes) -> None:
        rows, given = unpack(batch), self.target.given
        if rows and len(given) < len(rows[0]):
            rows = [[row[position] for position in given] for row in rows]
        put_stored(self.scratch.connection, self.target.insert, rows)

    def execute(self, sql: str, parameter_sets: Sequence[Bindings], *, many: bool) -> Outcome:
        """After an error, the transaction may be gone, so nothing more may run in this scratch."""
        connection, table = self.scratch.connection, self.target.table
        if generates_keys := table.has_integer_key and self.first_key:
            connection.execute("DELETE FROM sqlite_sequence")
            seed = "INSERT INTO sqlite_sequence (rowid, name, seq) VALUES (?, ?, ? - 1)"
            connection.execute(seed, (_NO_ROWID, table.name, self.first_key))
        before = connection.total_changes()
        if many:  # As in sqlite3, its rows are dropped.
            deque(connection.executemany(sql, parameter_sets), 0)
            return Outcome(connection.total_changes() - before)
        rows = connection.execute(sql, parameter_sets[0]).fetchall()
        last_key = connection.last_insert_rowid() if generates_keys else _NO_ROWID
        return Outcome(connection.total_changes() - before, None if last_key == _NO_ROWID else last_key, rows)

    def checked_images(self, *, lists_rows: bool = False) -> Images:
        """Once they have passed the constraints that SQLite does not know of."""
        images, table = self.images(lists_rows=lists_rows), self.target.table
        for position in () if table.has_integer_key else table.key:
            if any(row[position] is None for row in images.new_rows):
                name = f"{table.name}.{table.columns[position].name}"
                raise SqlError(f"NOT NULL constraint failed: {name}, which is in the primary key", "IntegrityError")
        refuse_now(table, images.new_rows)
        return images

    def images(self, *, lists_rows: bool) -> Images:
        """How the table differs from what was loaded. `lists_rows`: the request did, so they fit in memory."""
        if lists_rows and not self._batches:
            return Images((), self._select((self.first_key or 0) - 1).fetchall())
        is_keyless = not self.target.table.key
        loaded: dict[bytes, None] = {}  # Packed, because 1 and 1.0 are equal to Python.
        hidden_keys = []
        for batch in self._batches:
            rows = unpack(batch)
            loaded.update(dict.fromkeys(map(pack, rows)))
            hidden_keys += [row[-1] for row in rows] if is_keyless else []
        fresh_keys = count(self.first_key) if is_keyless and self.first_key else None
        new_rows, size_bytes = [], 0
        with closing(self._select(0)) as cursor:
            for row in _with_hidden_keys(cursor, hidden_keys) if is_keyless else cursor:
                if (packed := pack(row)) in loaded:
                    del loaded[packed]
                    continue
                new_rows.append((*row[:-1], next(fresh_keys)) if fresh_keys else row)
                size_bytes += len(packed)
                if size_bytes > self._max_bytes:
                    raise TooLarge
        if sum(map(len, loaded)) > self._max_bytes:
            raise TooLarge
        return Images(list(map(unpack, loaded)), new_rows)

    def _select(self, rowid_offset: int) -> apsw.Cursor:
        return self.scratch.connection.execute(self.target.select, () if self.target.table.key else (rowid_offset,))

    def loaded_rows(self) -> list[Row]:
        return [row for batch in self._batches for row in unpack(batch)]

    def edits(self, catalog: Catalog, images: Images, fetched: Fetched) -> list[Edit]:
        target, table = self.target, self.target.table
        old, new = (positions.rows_by_group(catalog, table, rows) for rows in images)
        edits = []
        for group in old | new:
            own = Images(old.get(group, ()), new.get(group, ()))
            edits.append(Edit(table, group, *own, list(map(target.key_of, self.unseen(group, own, fetched)))))
        return edits

    def unseen(self, group: Group, images: Images, fetched: Fetched) -> Sequence[Row]:
        """Those of a group's new rows at whose keys the store may hold a row which scratch did not see."""
        if self.target.table.key and group in fetched.target_groups:
            return ()
        if not images.old_rows and not fetched.target_keys:
            return images.new_rows
        replaced = set(self.target.lock_keys(images.old_rows))
        keyed = zip(self.target.lock_keys(images.new_rows), images.new_rows, strict=True)
        return [row for key, row in keyed if key not in replaced and key not in fetched.target_keys]


def put_stored(connection: apsw.Connection, insert: str, rows: Sequence[Row]) -> None:
    """Into an exact table. A row that passed a CHECK once may fail it now, if that reads the clock."""
    before = connection.total_changes()
    try:
        connection.executemany(insert, rows)
    except apsw.ConstraintError as error:
        if getattr(error, "extendedresult", None) != apsw.SQLITE_CONSTRAINT_CHECK:
            raise
        connection.pragma("ignore_check_constraints", True)
        try:
            connection.executemany(insert, rows[connection.total_changes() - before :])
        finally:
            connection.pragma("ignore_check_constraints", False)


def _with_hidden_keys(cursor: apsw.Cursor, hidden_keys: list[int]) -> Iterator[Row]:
    """In place of rowids, which count the rows as they were loaded."""
    for *values, rowid in cursor:
        yield *values, hidden_keys[rowid - 1] if rowid <= len(hidden_keys) else None
