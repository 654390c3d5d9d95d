"""One table's part in a chunk. Its rows come from the store into scratch when a statement first needs them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from operator import itemgetter
from typing import Any

import apsw

from dbops.executor.linked_writes import switch
from dbops.executor.row_images import Target, put_stored
from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.packing import pack
from dbops.model.schema import all_equal, quote
from dbops.storage import scans
from dbops.storage.changes import Row
from dbops.storage.layout import column_name
from dbops.syntax.rowids import has_autoincrement, last_in_sequence
from dbops.syntax.schema_clock import refuse_now
from dbops.txn.edits import Edit


class Broken(BaseException):
    """The fault is not a record's, so no step may catch it, and no record is rejected for it."""


class Holding:
    def __init__(
        self,
        target: Target,
        scratch: apsw.Connection,
        snapshot: apsw.Connection,
        group: Group,
        chunk_keys: Mapping[bytes, Sequence[Any]],
        is_linked: bool = False,
    ) -> None:
        """`is_linked`: scratch has the user's triggers and foreign keys, which stored rows must not set off."""
        self._is_linked = is_linked
        self.table = table = target.table
        self._target, self._scratch, self._snapshot, self._group = target, scratch, snapshot, group
        self._chunk_keys = chunk_keys
        self.is_complete = False  # It has every row of the chunk's keys.
        self.is_written = self.is_loading = False
        self.largest_key = 0  # After `edit`: of the integer keys that it has written.
        self._originals: dict[Any, Row] = {}  # By primary key. Without one, by a negative rowid.
        self._key_of = itemgetter(*table.key or [-1])
        self._prefixes: set[bytes] = set()
        self._queries: dict[tuple[int, ...], str] = {}
        self._recent: list[Row] = []  # What has been put into scratch since `keep`.
        self._insert = target.insert if table.key else target.insert_with_rowid

    def _stored(self, places: tuple[int, ...], value_sets: Iterable[Sequence[Any]]) -> Iterator[Row]:
        try:
            if places not in self._queries:
                access, test = self._target.access, all_equal(list(map(column_name, places)))
                query = f"{access.unfiltered.sql} WHERE {test}"
                self._queries[places] = scans.sql_of(self._snapshot, self._group, [access.shape], query, "")
            for values in value_sets:
                yield from self._snapshot.execute(self._queries[places], values)
        except apsw.Error as error:
            raise Broken(f"cannot read {self.table.name}: {error}") from error

    def load_all(self) -> None:
        table, places = self.table, self.table.partition
        if self.is_complete:
            return
        if set(places) == set(table.key[: len(places)]):
            self._load(self._stored(places, self._chunk_keys.values()))
        else:
            self._load(filter(self._is_own, self._stored((), [()])))
        self.is_complete = True

    def load_strangers(self, rows: Iterable[Row]) -> None:
        """Those of other keys among these. No statement can change them, but they keep their unique values taken."""
        self._load(filterfalse(self._is_own, rows))
        self.keep()

    def _is_own(self, row: Row) -> bool:
        return keys.encode_rows(self.table, self.table.partition, [row])[0] in self._chunk_keys

    def load_prefix(self, prefix: Sequence[Any]) -> None:
        if (packed := pack(prefix)) not in self._prefixes:
            self._load(self._stored(self.table.key[: len(prefix)], [prefix]))
            self._prefixes.add(packed)

    def lacks(self, key: Sequence[Any]) -> bool:
        """Whether the store has a row with this primary key, which scratch has not been given."""
        found = [] if self.is_complete or not key else list(self._stored(self.table.key, [key]))
        return bool(found) and self._key_of(found[0]) not in self._originals

    def _load(self, rows: Iterable[Row]) -> None:
        given, originals, new = self._target.given, self._originals, list[Row]()
        for row in rows:
            if not self.table.key:
                originals[rowid := -len(originals) - 1] = row
                new.append([*(row[at] for at in given), rowid])
            elif (key := self._key_of(row)) not in originals:
                originals[key] = row
                new.append(row if len(given) == len(row) else [row[at] for at in given])
        self._recent += new
        self._put(new)

    def _put(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        self.is_loading = True
        if self._is_linked:
            were_keys_on = self._scratch.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, -1)
            switch(self._scratch, triggers=False, keys=False)
        try:
            put_stored(self._scratch, self._insert, rows)
        except apsw.Error as error:
            raise Broken(f"cannot copy the rows of {self.table.name}: {error}") from error
        finally:
            self.is_loading = False
            if self._is_linked:
                switch(self._scratch, triggers=True, keys=bool(were_keys_on))

    def keep(self) -> None:
        self._recent = []

    def restore(self) -> None:
        """After a rollback, which has also undone the loads since `keep`."""
        self._put(self._recent)

    def edit(self, hidden_keys: Iterator[int]) -> Edit:
        table, left = self.table, dict(self._originals)
        old_rows, new_rows, absent = [], [], []
        for row in self._scratch.execute(self._target.select):
            old = left.pop(self._key_of(row), None)
            if not table.key:
                row = *row[:-1], old[-1] if old else next(hidden_keys)
                absent += [] if old else [row[-1:]]
            if old is None or pack(old) != pack(row):  # To Python, 1 and 1.0 are equal.
                new_rows.append(row)
                old_rows += [old] if old else []
        refuse_now(table, new_rows)
        if table.has_integer_key:
            self.largest_key = max(map(self._key_of, new_rows), default=0)
        if has_autoincrement(table):
            self.largest_key = max(self.largest_key, last_in_sequence(self._scratch, table))
        return Edit(table, self._group, [*old_rows, *left.values()], new_rows, absent)


def triggers(target: Target, has_strangers: bool = False) -> list[str]:
    """They ask `_p2_admits` about each row that would be written at a new key, or be displaced by one."""
    table, found = target.table, []
    names = [quote(table.columns[at].name) for at in (*table.partition, *table.key)]
    events = [("BEFORE INSERT", "NEW"), (f"BEFORE UPDATE OF {', '.join(names)}", "NEW")]
    events += [("BEFORE UPDATE", "OLD"), ("BEFORE DELETE", "OLD")] * (
        has_strangers or any(index.is_unique for index in table.lookups)
    )
    events += [("AFTER INSERT", "NEW")] * table.has_integer_key  # Until then, a key that was left out reads as -1.
    for number, (event, row) in enumerate(events):
        test = f"_p2_admits({table.id}, {', '.join(f'{row}.{name}' for name in names)})"
        found.append(
            f"CREATE TRIGGER _p2_guard_{table.id}_{number} {event} ON {quote(table.name)} WHEN NOT {test} "
            "BEGIN SELECT RAISE(ABORT, 'not admitted'); END"
        )
    return found
