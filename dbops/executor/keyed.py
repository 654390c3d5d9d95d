"""RunKeyed: a leader runs batches of statements that each name one key (txn/keyed.olg).

A get is the user's own text, run on the stored table under the user's names. A put runs in an exact copy of its table,
which holds only the row at its key. One that fails, or would take long, has no result and no effect.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.executor.keyed_plans import KeyedPlan, KeyedPlans
from dbops.executor.row_images import Target
from dbops.model.brief import briefly
from dbops.model.catalog import Group, read_catalog
from dbops.model.needs import WRITING
from dbops.model.packing import pack, unpack
from dbops.model.schema import Table, all_equal, quote
from dbops.storage import layout
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.changes import Change, Row, pack_changes
from dbops.storage.pacing import Traffic
from dbops.storage.usage import Usage
from dbops.syntax import mirrors, rowids
from dbops.syntax.ambient import Ambient
from dbops.syntax.schema_clock import refuse_now
from dbops.txn.edits import lock_keys_of
from elements.registry import element
from elements.runtime.stages import Context
from elements.state.sqlite import ERRORS, is_damage, rollback
from elements.values import Fact

Result: TypeAlias = tuple[bytes | None, int, int | None]  # Packed rows, Changed and LastKey. A stored format.

_MOST_STATEMENTS = 1000  # In one step. Later batches are left out,
_MOST_BYTES = 8 * BATCH_BYTES  # as are the statements whose results and row images go beyond this.
_MOST_RETURNED_BYTES = 1024  # The rows of RETURNING stay in the outcome's memo.
_MAX_BENCHES = 64
_NO_ROWID = -(2**63) + 2


class _Item(NamedTuple):
    plan: KeyedPlan
    values: Sequence[Any]
    lock_key: bytes
    position: bytes
    now: float  # At its gateway.
    results: list[Result | None]  # Its batch's,
    place: int  # where its own goes.


class _Bench:
    """An exact copy of one table, which is empty between statements."""

    def __init__(self, table: Table, reads_clock: bool) -> None:
        self.connection, self._target = apsw.Connection(":memory:"), Target(table)
        self.ambient = Ambient(self.connection, reads_clock)
        for sql in mirrors.exact(table, names_node=False):
            self.connection.execute(sql)
        self.layout = layout.layout_of(table)
        self.has_key = all_equal(rowids.key_names(table))
        self._has_rowids = table.has_integer_key or bool(rowids.rowid_names(table))

    def run(self, item: _Item, old: Row | None) -> tuple[Row | None, Result] | None:
        """The row that it leaves at its key, and its result."""
        connection, target = self.connection, self._target
        try:
            connection.execute("BEGIN")
            if old and not item.plan.is_blind:
                connection.execute(target.insert, old if len(old) == len(target.given) else self._given(old))
            connection.set_last_insert_rowid(_NO_ROWID)
            returned = connection.execute(item.plan.statement.sql, item.values).fetchall()
            changed, has_inserted = connection.changes(), connection.last_insert_rowid() != _NO_ROWID
            rows = connection.execute(target.select).fetchall()
        finally:
            rollback(connection)
        packed = pack(returned) if returned else None
        if (rows and lock_keys_of(target.table, rows) != [item.lock_key]) or len(packed or b"") > _MOST_RETURNED_BYTES:
            return None
        refuse_now(target.table, rows)
        last_key = rowids.of_row(target.table, rows[0]) if has_inserted and self._has_rowids else None
        return rows[0] if rows else None, (packed, changed, last_key)

    def _given(self, row: Row) -> Row:
        return [row[at] for at in self._target.given]


@element
class RunKeyed:
    """runBatches(@N, G, IsPut, Batches, Taken, Catalog) -> ranBatches(@N, G, Outcomes, Locks, Changes)

    Taken has the starts of keys that others have locked. Changes is null if there is nothing to log.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._benches: dict[tuple[Table, bool], _Bench] = {}
        self._room_bytes = 0

    def __call__(self, event: Fact) -> Iterator[Row]:
        node, group, is_put, batches, taken, catalog = event.fields
        context, schema, changes = self._context, read_catalog(catalog).schema, None
        shared, plans = context.shared, context.shared(KeyedPlans)
        items, outcomes, is_asked_again = list[_Item](), [], False
        for txn, asker, horizon, (_, locks, statements), is_current in batches:
            results: list[Result | None] = [None] * len(locks)
            outcomes.append((txn, asker, horizon, results))
            is_asked_again |= not locks
            if is_current and len(items) < _MOST_STATEMENTS:
                items += [
                    _Item(plan, values, key, position, txn[0], results, place)
                    for place, (sql, values, position) in enumerate(unpack(statements))
                    if not (key := locks[place][0]).startswith(taken) and (plan := plans.of(shared, schema, sql))
                ]
        self._room_bytes = _MOST_BYTES
        layout.remember(context.read())
        if is_put:
            changes = self._put(group, items) or (pack_changes(()) if is_asked_again else None)
        else:
            self._get(group, items)
        done = [item for item in items if item.results[item.place]]
        used, now = context.shared(Usage)[group], context.now
        (used.writes if is_put else used.reads).add(len(done), now)
        if not is_put:
            used.places_read.extend([(now, item.position) for item in done])
        context.shared(Traffic).extend(now, len(done))
        held = [(item.lock_key, WRITING) for item in done] if changes else ()
        yield node, group, [(*about, pack(own) if any(own) else b"") for *about, own in outcomes], held, changes

    def _get(self, group: Group, items: Sequence[_Item]) -> None:
        store = self._context.read()
        for plan, alike in groupby(items, lambda item: item.plan):
            rows = layout.source(store, group, plan.shape)
            sql = f"WITH {quote(plan.table.name)} AS NOT MATERIALIZED ({rows}) {plan.statement.sql}"
            with briefly(store, plan.budget):
                for item in alike:
                    try:
                        found = store.execute(sql, item.values).fetchall()
                    except ERRORS as error:
                        if is_damage(error):
                            raise
                        continue
                    packed = pack(found) if found else None
                    if self._has_room(len(packed or b"")):
                        item.results[item.place] = packed, -1, None

    def _put(self, group: Group, items: Sequence[_Item]) -> bytes | None:
        """Each sees those before it. Returns their net changes, or None if none of them has changed a row.

        Puts that undo each other need their entry too: a gateway in doubt must not run its own again.
        """
        has_effect = False
        store, random = self._context.read(), self._context.random
        images: dict[bytes, tuple[bytes, Row | None, Row | None]] = {}  # By lock key: a layout, an old and a new row.
        for plan, alike in groupby(items, lambda item: item.plan):
            bench = self._bench(plan)
            lookup = f"SELECT * FROM ({layout.source(store, group, plan.shape)}) WHERE {bench.has_key}"
            with briefly(store, plan.budget), briefly(bench.connection, plan.budget):
                for item in alike:
                    try:
                        if known := images.get(item.lock_key):
                            _, old, present = known
                        else:
                            found = store.execute(lookup, plan.key_for(item.values)).fetchall()
                            old = present = found[0] if found else None
                        bench.ambient.reset(item.now, lambda: random)
                        outcome = bench.run(item, present)
                    except ERRORS as error:
                        if is_damage(error):
                            raise
                        continue
                    if outcome and self._has_room(len(pack((old, outcome[0])))):
                        images[item.lock_key], item.results[item.place] = (bench.layout, old, outcome[0]), outcome[1]
                        has_effect = has_effect or _differ(present, outcome[0])
        return _net_changes(images.values()) if has_effect else None

    def _has_room(self, size_bytes: int) -> bool:
        if size_bytes > min(self._room_bytes, BATCH_BYTES):
            return False
        self._room_bytes -= size_bytes
        return True

    def _bench(self, plan: KeyedPlan) -> _Bench:
        key = plan.table, plan.statement.reads_clock
        bench = self._benches[key] = self._benches.pop(key) if key in self._benches else _Bench(*key)
        if len(self._benches) > _MAX_BENCHES:
            del self._benches[next(iter(self._benches))]
        return bench


def _differ(old: Row | None, new: Row | None) -> bool:
    return old != new or pack(old) != pack(new)  # 1 and 1.0 are equal to Python.


def _net_changes(images: Iterable[tuple[bytes, Row | None, Row | None]]) -> bytes:
    by_layout: dict[bytes, tuple[list[Row], list[Row]]] = {}
    for table, old, new in images:
        if _differ(old, new):
            old_rows, new_rows = by_layout.setdefault(table, ([], []))
            old_rows += [old] if old else []
            new_rows += [new] if new else []
    return pack_changes([Change(table, *rows) for table, rows in by_layout.items()])
