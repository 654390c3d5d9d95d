"""A write's target in scratch: its rows go in, and what the statement did to them comes out as edits."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

import apsw

from dbops.executor.scratch import Scratch
from dbops.model import positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import MAX_CHANGE_BYTES
from dbops.model.packing import length, pack, unpack
from dbops.model.schema import Schema, Table, quote
from dbops.planner.accesses import whole_rows
from dbops.storage.changes import Row
from dbops.storage.layout import layout_of
from dbops.syntax import mirrors
from dbops.syntax.definitions import rowid_name, with_autoincrement
from dbops.syntax.schema_clock import refuse_now
from dbops.syntax.words import find_phrase, split_words
from dbops.txn.edits import Edit, TooLarge, key_places, lock_keys_of


@dataclass
class Fetched:
    missed: list[str] = field(default_factory=list)  # Members that did not answer for a LOCAL table.
    target_keys: set[bytes] = field(default_factory=set)  # The lock keys at which the target's rows were looked up.
    target_groups: set[Group] = field(default_factory=set)  # Groups from which all the target's rows were fetched.


class Target:
    """What is the same for every write to one table."""

    def __init__(self, table: Table) -> None:
        self.table, self.layout, self.access = table, layout_of(table), whole_rows(table)
        self.with_autoincrement = table._replace(sql=with_autoincrement(table))
        self.resolves_conflicts = find_phrase(split_words(table.sql), "on", "conflict") is not None
        self.key = key_places(table)
        self.given = [position for position, column in enumerate(table.columns) if not column.generated]
        self.insert = mirrors.insert_into(table.name, [table.columns[position].name for position in self.given])
        names = [quote(column.name) for column in table.columns] + ([] if table.key else [f"{rowid_name(table)} + ?"])
        self.select = f"SELECT {', '.join(names)} FROM {quote(table.name)}"

    def key_of(self, row: Row) -> Row:
        return [row[position] for position in self.key]

    def lock_keys(self, rows: Sequence[Row]) -> list[bytes]:
        return lock_keys_of(self.table, rows)


@lru_cache(maxsize=256)
def target_of(schema: Schema, name: str) -> Target:
    table = schema.table(name)
    assert table
    return Target(table)


class Images(NamedTuple):
    old_rows: Sequence[Row]
    new_rows: Sequence[Row]


class Workbench:
    """The target of one statement, with the rows that were loaded into it."""

    def __init__(self, target: Target, scratch: Scratch, groups: int = 1) -> None:
        self._target, self._scratch = target, scratch
        self._batches: list[bytes] = []
        self._max_bytes = MAX_CHANGE_BYTES * groups

    @property
    def batch_count(self) -> int:
        return len(self._batches)

    def load(self, batch: bytes) -> None:
        self._batches.append(batch)
        self._scratch.load_later(partial(self._put, batch), length(batch), len(batch))

    def _put(self, batch: bytes) -> None:
        rows, given = unpack(batch), self._target.given
        if rows and len(given) < len(rows[0]):
            rows = [[row[position] for position in given] for row in rows]
        put_stored(self._scratch.connection, self._target.insert, rows)

    def all_as_new(self, first_hidden_key: int) -> Images:
        """A quicker `compare`, if nothing was loaded and the request itself listed the rows."""
        return Images((), self._select(first_hidden_key - 1).fetchall())

    def compare(self, first_hidden_key: int | None) -> Images:
        """How the table differs from what was loaded. With `first_hidden_key`, no changed row keeps its hidden key."""
        is_keyless = not self._target.table.key
        loaded: dict[bytes, None] = {}  # Packed, because 1 and 1.0 are equal to Python.
        hidden_keys = []
        for batch in self._batches:
            rows = unpack(batch)
            loaded.update(dict.fromkeys(map(pack, rows)))
            hidden_keys += [row[-1] for row in rows] if is_keyless else []
        fresh_keys = count(first_hidden_key) if is_keyless and first_hidden_key else None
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
        return self._scratch.connection.execute(self._target.select, () if self._target.table.key else (rowid_offset,))

    def loaded_rows(self) -> list[Row]:
        return [row for batch in self._batches for row in unpack(batch)]

    def edits(self, catalog: Catalog, images: Images, fetched: Fetched) -> list[Edit]:
        target, table = self._target, self._target.table
        if not table.has_integer_key:
            refuse_null_keys(table, images.new_rows)
        refuse_now(table, images.new_rows)
        old, new = (positions.rows_by_group(catalog, table, rows) for rows in images)
        edits = []
        for group in old | new:
            own = Images(old.get(group, ()), new.get(group, ()))
            edits.append(Edit(table, group, *own, list(map(target.key_of, self.unseen(group, own, fetched)))))
        return edits

    def unseen(self, group: Group, images: Images, fetched: Fetched) -> Sequence[Row]:
        """Those of a group's new rows at whose keys the store may hold a row which scratch did not see."""
        if self._target.table.key and group in fetched.target_groups:
            return ()
        if not images.old_rows and not fetched.target_keys:
            return images.new_rows
        replaced = set(self._target.lock_keys(images.old_rows))
        keyed = zip(self._target.lock_keys(images.new_rows), images.new_rows, strict=True)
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


def refuse_null_keys(table: Table, rows: Sequence[Row]) -> None:
    for position in table.key:
        if any(row[position] is None for row in rows):
            name = f"{table.name}.{table.columns[position].name}"
            raise SqlError(f"NOT NULL constraint failed: {name}, which is in the primary key", "IntegrityError")
