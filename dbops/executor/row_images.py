"""The one way from SQL to checked row images, wherever a write runs.

The target is in scratch, with its constraints. Its rows go in, the statement runs, and what differs comes out.
"""

from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain
from math import inf
from typing import Any, NamedTuple

import apsw

from dbops.executor.counts import counts_of
from dbops.executor.differences import Differences, as_patches, differences
from dbops.executor.held_changes import have_groups
from dbops.executor.key_makers import KeyMaker
from dbops.executor.scratch import Scratch
from dbops.model import positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import SqlError, as_sql_error, as_sql_errors
from dbops.model.needs import MAX_CHANGE_BYTES, Options
from dbops.model.packing import length, pack, pack_each, unpack
from dbops.model.schema import Index, Schema, Table, quote
from dbops.planner.accesses import whole_rows
from dbops.storage.batches import Batcher, PackedRows, execute_rows
from dbops.storage.changes import Row
from dbops.storage.layout import HIDDEN
from dbops.storage.seen import Seen
from dbops.storage.spool import Spool, read_ahead
from dbops.syntax import mirrors, rowids
from dbops.syntax.schema_clock import refuse_now
from dbops.syntax.statement import parse
from dbops.syntax.text import Bindings
from dbops.txn import slices
from dbops.txn.edits import Edit, TooLarge, key_places, lock_keys_of
from dbops.txn.index_entries import edits_for
from dbops.txn.write_set import Bulk, Patches

_MEMORY_SLICES = 2  # Rows beyond so many slices are compared on disk.
_NEW = Options()  # The state of a connection that has run nothing.


@dataclass
class Fetched:
    missed: list[str] = field(default_factory=list)  # Members that did not answer for a LOCAL table.
    target_keys: set[bytes] = field(default_factory=set)  # The lock keys at which the target's rows were looked up.
    target_groups: set[Group] = field(default_factory=set)  # Groups from which all the target's rows were fetched.
    limit: int = 0  # If not 0, a table has given only its first rows, which are enough if the result has so many.


class Target:
    """What is the same for every write to one table."""

    def __init__(self, table: Table) -> None:
        self.table, self.access = table, whole_rows(table)
        self.resolves_conflicts = parse(table.sql).resolves_conflicts
        self.key = key_places(table)
        self.given = [position for position, column in enumerate(table.columns) if not column.generated]
        self.insert = mirrors.insert_into(table.name, [table.columns[position].name for position in self.given])
        names = [quote(column.name) for column in table.columns] + ([] if table.key else [rowids.rowid_column(table)])
        self.select = f"SELECT {', '.join(names)} FROM {quote(table.name)}"

    @cached_property
    def insert_with_rowid(self) -> str:
        table = self.table
        if table.key:
            return rowids.insert_with_rowid(table, self.given)
        return mirrors.insert_into(
            table.name, [*(table.columns[at].name for at in self.given), rowids.rowid_column(table)]
        )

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


class Outcome(NamedTuple):
    """Of a statement that writes."""

    changed: int
    last_key: int | None = None
    returned: Iterable[Sequence[Any]] = ()  # Batches of the rows of RETURNING.
    edits: Sequence[Edit] = ()
    more_edits: Iterable[Sequence[Edit]] = ()  # Those that are too many for memory, in runs. They come first.
    at_leaders: Sequence[Bulk] = ()  # Changes that are not row images.
    debt: Any = None  # What the transaction owes to deferred foreign keys after it, if that has changed.
    last_changed: int | None = None  # By the last set of parameters, if there were several.
    total: int | None = None  # With what triggers and foreign keys have changed, if any ran.
    failure: SqlError | None = None  # Of RAISE(FAIL), to be raised once the edits are made.


class Workbench:
    """The target of one statement, with the rows that were loaded into it."""

    def __init__(self, target: Target, scratch: Scratch, *, names_rowid: bool = False) -> None:
        self.target, self.scratch, self.counts = target, scratch, counts_of(scratch.connection)
        self.maker: KeyMaker | None = None  # If the statement may write new rowids that are counted.
        self._has_rowids = not target.table.key or (names_rowid and rowids.is_hashed(target.table))
        self._seen = Seen()
        self._stand_ins: dict[int, int] = {}  # Hidden keys, by the rowids that their rows have in scratch.
        self._rowids: dict[int, Sequence[int]] = {}  # For each batch that has a stand-in.
        self._loaded = Spool()  # Each batch is an origin.
        self.batch_count = self._row_count = 0

    def load(self, batch: bytes) -> None:
        self._loaded.add(batch, self.batch_count)
        self.scratch.load_later(partial(self._put, self.batch_count), length(batch), len(batch))
        if self.target.table.partition and not self.target.table.key:
            self._note_stand_ins([row[-1] for row in unpack(batch)])
        self.batch_count, self._row_count = self.batch_count + 1, self._row_count + length(batch)

    def _note_stand_ins(self, hidden_keys: list[int]) -> None:
        """In format 1, rows in different fragments could get the same hidden key."""
        new = self._seen.add(marks := pack_each(hidden_keys))
        if len(new) == len(marks):
            return
        for at, mark in enumerate(marks):
            if mark in new:
                new.remove(mark)
            else:
                self._stand_ins[rowid := -(2**62) - len(self._stand_ins)] = hidden_keys[at]
                hidden_keys[at] = rowid
        self._rowids[self.batch_count] = array("q", hidden_keys)

    def _put(self, number: int) -> None:
        (rows,) = map(unpack, self._loaded.batches([number]))
        if number in self._rowids:
            rows = [(*row[:-1], rowid) for row, rowid in zip(rows, self._rowids[number], strict=True)]
        self.put(rows)

    def put(self, rows: Sequence[Row]) -> None:
        """At once, and not among the rows that it compares with."""
        target = self.target
        given = target.given if target.table.key else [*target.given, HIDDEN]
        if rows and len(given) < len(rows[0]):
            rows = [[row[position] for position in given] for row in rows]
        put_stored(self.scratch.connection, target.insert_with_rowid if self._has_rowids else target.insert, rows)

    def execute(self, sql: str, parameter_sets: Sequence[Bindings], state: Options = _NEW, *, many: bool) -> Outcome:
        """After an error, the transaction may be gone, so nothing more may run in this scratch."""
        connection = self.scratch.connection
        rows: Iterable[Sequence[Any]] = ()
        self.counts.begin(state)
        with self.maker.making(connection) if self.maker else nullcontext():
            try:
                if many:  # As in sqlite3, its rows are dropped.
                    deque(connection.executemany(sql, parameter_sets), 0)
                else:
                    with closing(connection.execute(sql, parameter_sets[0])) as cursor:
                        rows = read_ahead(cursor)
            except apsw.ConstraintError as error:
                failure = as_sql_error(error)
                failure.ends_transaction = not connection.in_transaction
                raise failure from None
            last_changed = connection.changes() if parameter_sets else 0
        return Outcome(self.counts.changed, self.last_rowid(), rows, last_changed=last_changed)

    def last_rowid(self) -> int | None:
        """Of the statement that has just run, if it has inserted a row."""
        rowid, table = self.counts.last_rowid, self.target.table
        if rowid is None or rowids.is_counted(table):
            return rowid
        if not (names := rowids.rowid_names(table)):
            return None
        query = f"SELECT {', '.join(rowids.key_names(table))} FROM {quote(table.name)} WHERE {names[0]} = ?"
        keys = self.scratch.connection.execute(query, (rowid,)).fetchall()
        return rowids.hashed(*keys[0]) if keys else None

    def checked_images(self, *, lists_rows: bool = False) -> Images:
        """Once they have passed the constraints that SQLite does not know of."""
        return self._checked(self.images(lists_rows=lists_rows))

    def checked_runs(self, *, lists_rows: bool = False) -> Images | Differences:
        """The same, of any size. Many are on disk, where they can outlast the scratch."""
        most_bytes = _MEMORY_SLICES * slices.SLICE_BYTES
        with suppress(TooLarge):
            return self._checked(self.images(lists_rows=lists_rows, most_bytes=most_bytes))
        with closing(self._present()) as present:
            found = differences(self._loaded.batches(), present)
        if sum(spool.size_bytes for spool in found) <= most_bytes:
            return self._checked(Images(*[list(chain(*map(unpack, spool.batches()))) for spool in found]))
        for batch in found.new_rows.batches():
            self._checked(Images((), unpack(batch)))
        return found

    def checked_batches(self) -> Iterator[PackedRows]:
        """All the rows that are there now."""
        with closing(self.scratch.connection.execute(self.target.select)) as cursor:
            for rows, packed in Batcher(cursor).with_rows():
                yield self._checked(Images((), rows)).new_rows, packed

    def _checked(self, images: Images) -> Images:
        table = self.target.table
        for position in () if table.has_integer_key else table.key:
            if any(row[position] is None for row in images.new_rows):
                name = f"{table.name}.{table.columns[position].name}"
                raise SqlError(f"NOT NULL constraint failed: {name}, which is in the primary key", "IntegrityError")
        refuse_now(table, images.new_rows)
        return images

    def images(self, *, lists_rows: bool, most_bytes: int = MAX_CHANGE_BYTES, most_rows: float = inf) -> Images:
        """How the table differs from what was loaded. `lists_rows`: the request did, so they fit in memory."""
        if lists_rows and not self.batch_count:
            return Images((), self.scratch.connection.execute(self.target.select).fetchall())
        if self._loaded.size_bytes > most_bytes or self._row_count > most_rows:
            raise TooLarge
        loaded = dict.fromkeys(map(pack, self.loaded_rows()))  # Packed, because 1 and 1.0 are equal to Python.
        new_rows, size_bytes = [], 0
        with closing(self._present()) as present:
            for row in present:
                if (packed := pack(row)) in loaded:
                    del loaded[packed]
                    continue
                new_rows.append(row)
                if (size_bytes := size_bytes + len(packed)) > most_bytes or len(new_rows) > most_rows:
                    raise TooLarge
        return Images(list(map(unpack, loaded)), new_rows)

    def _present(self) -> Generator[Row, None, None]:
        with closing(self.scratch.connection.execute(self.target.select)) as cursor:
            if self._stand_ins:
                yield from ((*row[:-1], self._stand_ins.get(row[-1], row[-1])) for row in cursor)
            else:
                yield from cursor

    def loaded_rows(self) -> Iterator[Row]:
        return chain.from_iterable(map(unpack, self._loaded.batches()))

    def edits(self, catalog: Catalog, images: Images, fetched: Fetched) -> list[Edit]:
        target, table = self.target, self.target.table
        old, new = (positions.rows_by_group(catalog, table, rows) for rows in images)
        edits = []
        for group in old | new:
            own = Images(old.get(group, ()), new.get(group, ()))
            edits.append(Edit(table, group, *own, list(map(target.key_of, self.unseen(group, own, fetched)))))
        return edits

    def in_bulk(
        self,
        catalog: Catalog,
        found: Differences,
        fetched: Fetched,
        indexes: Sequence[Index],
        assigned: Sequence[int] = (),
    ) -> tuple[Iterable[list[Edit]], list[Patches]]:
        """For `Outcome.more_edits` and `at_leaders`. A table that has no leaders yet cannot take patches."""
        table = self.target.table

        def edits(images: Images) -> list[Edit]:
            with as_sql_errors():
                return self.edits(catalog, images, fetched) + edits_for(catalog, table, *images)

        def unseen(group: Group, rows: Sequence[Row]) -> Sequence[Row]:
            return self.unseen(group, Images((), rows), fetched)

        if not have_groups(catalog, table):
            gone = (Images(unpack(batch), ()) for batch in found.old_rows.batches())
            return map(edits, chain(gone, (Images((), unpack(batch)) for batch in found.new_rows.batches()))), []
        has_seen_all = table.key and fetched.target_groups.issuperset(positions.groups_of(catalog, table))
        return (), as_patches(catalog, table, found, indexes, None if has_seen_all else unseen, assigned)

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
        execute_rows(connection, insert, rows)
    except apsw.ConstraintError as error:
        if getattr(error, "extendedresult", None) != apsw.SQLITE_CONSTRAINT_CHECK:
            raise
        connection.pragma("ignore_check_constraints", True)
        try:
            connection.executemany(insert, rows[connection.total_changes() - before :])
        finally:
            connection.pragma("ignore_check_constraints", False)
