"""A leader runs writes that each name one key, for the short path (keyed.py) and for commits (keyed_updates.py).

Each runs in an exact copy of its table, which holds only the row at its key, and sees the writes before it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.executor.row_images import Target
from dbops.model.brief import Budget, briefly
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.packing import pack
from dbops.model.schema import Table, all_equal
from dbops.storage import layout
from dbops.storage.changes import Change, Row
from dbops.syntax import mirrors, rowids
from dbops.syntax.ambient import Ambient
from dbops.syntax.schema_clock import computes_dates, refuse_now
from elements.runtime.stages import Context
from elements.state.sqlite import ERRORS, is_damage, rollback

_MAX_BENCHES = 64
_NO_ROWID = -(2**63) + 2


class Written(NamedTuple):
    """What one statement would do."""

    stored: Row | None
    row: Row | None
    returned: Sequence[Row]
    changed: int
    last_key: int | None


class _Bench:
    """An exact copy of one table, which is empty between statements."""

    def __init__(self, table: Table, reads_clock: bool) -> None:
        self.connection, self._target = apsw.Connection(":memory:"), Target(table)
        self.ambient = Ambient(self.connection, reads_clock)
        for sql in mirrors.exact(table, names_node=False):
            self.connection.execute(sql)
        self.layout, self.shape = layout.layout_of(table), layout.shape_of(table)
        self.has_key = all_equal(rowids.key_names(table))
        self._has_rowids = table.has_integer_key or bool(rowids.rowid_names(table))
        self._computes_dates = computes_dates(table)

    def run(self, sql: str, values: Any, old: Row | None) -> tuple[Row | None, list[Row], int, int | None]:
        connection, target = self.connection, self._target
        try:
            connection.execute("BEGIN")
            if old:
                given = old if len(old) == len(target.given) else [old[at] for at in target.given]
                connection.execute(target.insert, given)
            connection.set_last_insert_rowid(_NO_ROWID)
            returned: list[Any] = connection.execute(sql, values).fetchall()
            changed, has_inserted = connection.changes(), connection.last_insert_rowid() != _NO_ROWID
            rows = connection.execute(target.select).fetchall()
        finally:
            rollback(connection)
        if self._computes_dates:
            refuse_now(target.table, rows)
        last_key = rowids.of_row(target.table, rows[0]) if has_inserted and self._has_rowids else None
        return rows[0] if rows else None, returned, changed, last_key

    def lies_at(self, row: Row, key: Row, lock_key: bytes) -> bool:
        return self._target.key_of(row) == [*key] or self._target.lock_keys([row]) == [lock_key]


class _Benches(dict[tuple[int, bool], _Bench]):
    """A node's. Each keeps its table alive, so that the table's identity can stand for it."""

    def of(self, table: Table, reads_clock: bool) -> _Bench:
        key = id(table), reads_clock
        bench = self[key] = self.pop(key) if key in self else _Bench(table, reads_clock)
        if len(self) > _MAX_BENCHES:
            del self[next(iter(self))]
        return bench


_Images: TypeAlias = tuple[bytes, Row | None, Row | None]  # A layout, the stored row and the latest.


class KeyedRows:
    """The rows that some writes to one group have changed."""

    _bench: _Bench

    def __init__(self, context: Context, group: Group) -> None:
        self._store, self._group, self._random = context.read(), group, context.random
        self._benches, self._lookup = context.shared(_Benches), ""
        self._images: dict[bytes, _Images] = {}  # By lock key.
        self.has_effect = False  # Even if later writes have undone it.

    @contextmanager
    def of_table(self, table: Table, reads_clock: bool, budget: Budget) -> Iterator[None]:
        """`run` and `keep` are for this block, whose statements share the budget."""
        bench = self._bench = self._benches.of(table, reads_clock)
        self._lookup = f"SELECT * FROM ({layout.source(self._store, self._group, bench.shape)}) WHERE {bench.has_key}"
        with briefly(self._store, budget), briefly(bench.connection, budget):
            yield

    def run(
        self, sql: str, values: Any, key: Row, lock_key: bytes, now: float, *, is_blind: bool = False
    ) -> Written | None:
        """None if it fails, would take long, or leaves a row at another key. A blind write ignores the old row."""
        bench = self._bench
        try:
            if known := self._images.get(lock_key):
                _, stored, present = known
            else:
                found = self._store.execute(self._lookup, key).fetchall()
                stored = present = found[0] if found else None
            bench.ambient.reset(now, lambda: self._random)
            written = Written(stored, *bench.run(sql, values, None if is_blind else present))
        except (SqlError, *ERRORS) as error:
            if is_damage(error):
                raise
            return None
        return written if not written.row or bench.lies_at(written.row, key, lock_key) else None

    def keep(self, lock_key: bytes, written: Written) -> None:
        self.has_effect = self.has_effect or _differ(written.stored, written.row)
        self._images[lock_key] = self._bench.layout, written.stored, written.row

    def net_changes(self) -> list[Change]:
        by_layout: dict[bytes, tuple[list[Row], list[Row]]] = {}
        for table, old, new in self._images.values():
            if _differ(old, new):
                old_rows, new_rows = by_layout.setdefault(table, ([], []))
                old_rows += [old] if old else []
                new_rows += [new] if new else []
        return [Change(table, *rows) for table, rows in by_layout.items()]


def _differ(old: Row | None, new: Row | None) -> bool:
    return old != new or pack(old) != pack(new)  # 1 and 1.0 are equal to Python.
