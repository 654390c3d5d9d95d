"""RunKeyed: a leader runs a batch of statements that each name one key (txn/keyed.olg).

A get is the user's own text, run on the stored table under the user's names. A put runs in an exact copy of its table,
which holds only the row at its key. One that fails, or would take long, has no result and no effect.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from random import Random
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.executor.keyed_plans import KeyedPlan, KeyedPlans
from dbops.executor.row_images import Target
from dbops.model.brief import briefly
from dbops.model.catalog import Group, read_catalog
from dbops.model.connection_state import counts
from dbops.model.needs import Lock
from dbops.model.packing import pack, unpack
from dbops.model.schema import Schema, Table, all_equal, quote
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

Result: TypeAlias = tuple[bytes | None, int, int | None, Any]  # Packed rows, and the fields of needs.Done that matter.

_MOST_BYTES = 8 * BATCH_BYTES  # Of one batch's results and row images. The statements beyond that are left out.
_MOST_RETURNED_BYTES = 1024  # The rows of RETURNING stay in the outcome's memo.
_MAX_BENCHES = 64
_NO_ROWID = -(2**63) + 2


class _Item(NamedTuple):
    place: int
    plan: KeyedPlan
    values: Sequence[Any]
    lock_key: bytes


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

    def run(self, item: _Item, old: Row | None) -> tuple[Row | None, Result] | None:
        """The row that it leaves at its key, and its result."""
        connection, target = self.connection, self._target
        connection.execute("BEGIN")
        try:
            if old:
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
        return rows[0] if rows else None, (packed, changed, last_key, counts(last_key, changed, changed))

    def _given(self, row: Row) -> Row:
        return [row[at] for at in self._target.given]


@lru_cache(maxsize=1024)
def _shape(plan: KeyedPlan) -> layout.Shape:
    return layout.shape_of(plan.table)


@element
class RunKeyed:
    """runBatch(@N, G, From, Txn, Batch, Catalog, Taken) -> ranBatch(@N, G, From, Txn, Horizon, Locks, Changes, Results)

    Taken has the starts of keys that others have locked. Catalog is null if the batch is out of date.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._benches: dict[tuple[Table, bool], _Bench] = {}
        self._room_bytes = 0

    def __call__(self, event: Fact) -> Iterator[Row]:
        node, group, asker, txn, batch, catalog, taken = event.fields
        _, locks, packed, horizon = batch.fields
        context, statements = self._context, unpack(packed)
        items = self._items(read_catalog(catalog).schema, statements, locks, taken) if catalog else []
        results: list[Result | None] = [None] * len(locks)
        self._room_bytes, changes = _MOST_BYTES, None
        layout.remember(context.read())
        if items and items[0].plan.is_put:
            changes = self._put(group, items, results, now=txn[0])
        else:
            self._get(group, items, results)
        done = [at for at, result in enumerate(results) if result]
        used, now = context.shared(Usage)[group], context.now
        if done and items[0].plan.is_put:
            used.writes.add(len(done), now)
        elif done:
            used.reads.add(len(done), now)
            used.places_read.extend([(now, statements[at][2]) for at in done])
        context.shared(Traffic).extend(now, len(done))
        held: list[Lock] = [locks[at] for at in done] if changes else []
        yield node, group, asker, txn, horizon, held, changes, results if done else ()

    def _items(self, schema: Schema, statements: Row, locks: Sequence[Lock], taken: tuple[bytes, ...]) -> list[_Item]:
        shared = self._context.shared
        plans = shared(KeyedPlans)
        return [
            _Item(place, plan, values, key)
            for place, ((sql, values, _), (key, _)) in enumerate(zip(statements, locks, strict=True))
            if not key.startswith(taken) and (plan := plans.of(shared, schema, sql))
        ]

    def _get(self, group: Group, items: Sequence[_Item], results: list[Result | None]) -> None:
        store = self._context.read()
        for plan, alike in groupby(items, lambda item: item.plan):
            rows = layout.source(store, group, _shape(plan))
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
                        results[item.place] = packed, -1, None, ()

    def _put(self, group: Group, items: Sequence[_Item], results: list[Result | None], now: float) -> bytes | None:
        """Each sees those before it. Returns their net changes."""
        store = self._context.read()
        images: dict[bytes, tuple[bytes, Row | None, Row | None]] = {}  # By lock key: a layout, an old and a new row.
        for plan, alike in groupby(items, lambda item: item.plan):
            bench = self._bench(plan)
            bench.ambient.reset(now, partial(Random, self._context.random.getrandbits(64)))
            lookup = f"SELECT * FROM ({layout.source(store, group, bench.shape)}) WHERE {bench.has_key}"
            with briefly(store, plan.budget), briefly(bench.connection, plan.budget):
                for item in alike:
                    try:
                        if known := images.get(item.lock_key):
                            _, old, present = known
                        else:
                            found = store.execute(lookup, plan.key_for(item.values)).fetchall()
                            old = present = found[0] if found else None
                        outcome = bench.run(item, present)
                    except ERRORS as error:
                        if is_damage(error):
                            raise
                        continue
                    if outcome and self._has_room(len(pack((old, outcome[0])))):
                        images[item.lock_key], results[item.place] = (bench.layout, old, outcome[0]), outcome[1]
        return _net_changes(images.values())

    def _has_room(self, size_bytes: int) -> bool:
        if size_bytes > min(self._room_bytes, BATCH_BYTES):
            return False
        self._room_bytes -= size_bytes
        return True

    def _bench(self, plan: KeyedPlan) -> _Bench:
        key = plan.table, plan.statement.reads_clock
        bench = self._benches[key] = self._benches.pop(key, None) or _Bench(*key)
        if len(self._benches) > _MAX_BENCHES:
            del self._benches[next(iter(self._benches))]
        return bench


def _net_changes(images: Iterable[tuple[bytes, Row | None, Row | None]]) -> bytes | None:
    by_layout: dict[bytes, tuple[list[Row], list[Row]]] = {}
    for table, old, new in images:
        if old != new or pack(old) != pack(new):  # 1 and 1.0 are equal to Python.
            old_rows, new_rows = by_layout.setdefault(table, ([], []))
            old_rows += [old] if old else []
            new_rows += [new] if new else []
    return pack_changes([Change(table, *rows) for table, rows in by_layout.items()]) if by_layout else None
