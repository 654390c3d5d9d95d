"""RunKeyed: a leader runs flights of statements that each name one key (txn/keyed.olg).

A get is the user's own text, run on the stored table under the user's names. A put runs as keyed_rows.py says.
One that fails, or would take long, has no result and no effect.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from dbops.executor.keyed_plans import KeyedPlan, KeyedPlans
from dbops.executor.keyed_rows import KeyedRows
from dbops.model.brief import briefly
from dbops.model.catalog import Group, read_catalog
from dbops.model.needs import WRITING
from dbops.model.packing import pack, unpack
from dbops.storage import layout
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.changes import Row, pack_changes
from dbops.storage.pacing import Traffic
from dbops.storage.usage import Usage
from elements.registry import trusted_element
from elements.runtime.stages import Context
from elements.state.sqlite import ERRORS, is_damage
from elements.values import Fact

Result: TypeAlias = tuple[bytes | None, int, int | None]  # Packed rows, Changed and LastKey. A stored format.

_MOST_STATEMENTS = 1000  # In one step. Later flights are left out,
_MOST_BYTES = 8 * BATCH_BYTES  # as are the statements whose results and row images go beyond this.
_MOST_RETURNED_BYTES = 1024  # The rows of RETURNING stay in the outcome's memo.
_PLAN = attrgetter("plan")


class _Item(NamedTuple):
    plan: KeyedPlan
    values: Sequence[Any]
    lock_key: bytes
    position: bytes
    now: float  # At its gateway.
    results: list[Result | None]  # Its flight's,
    place: int  # where its own goes.


@trusted_element
class RunKeyed:
    """runFlights(@N, G, IsPut, Flights, Taken, Catalog) -> ranFlights(@N, G, Outcomes, Locks, Changes)

    Taken has the starts of keys that others have locked. Changes is null if there is nothing to log.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._room_bytes = 0

    def __call__(self, event: Fact) -> Iterator[Row]:
        node, group, is_put, flights, taken, catalog = event.fields
        context, schema, changes = self._context, read_catalog(catalog).schema, None
        shared, plans = context.shared, context.shared(KeyedPlans)
        items, outcomes, is_asked_again = list[_Item](), [], False
        for txn, asker, horizon, (_, locks, statements), is_current in flights:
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
        held = tuple([(item.lock_key, WRITING) for item in done]) if changes else ()
        packed = tuple([(*about, pack(own) if any(own) else b"") for *about, own in outcomes])
        yield node, group, packed, held, changes

    def _get(self, group: Group, items: Sequence[_Item]) -> None:
        store = self._context.read()
        for plan, alike in groupby(items, _PLAN):
            sql = plan.reading(layout.source(store, group, plan.shape))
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
        rows = KeyedRows(self._context, group)
        for plan, alike in groupby(items, _PLAN):
            with rows.of_table(plan.table, plan.statement.reads_clock, plan.budget):
                for _, values, lock_key, _, now, results, place in alike:
                    key = plan.key_for(values)
                    if written := rows.run(plan.statement.sql, values, key, lock_key, now, is_blind=plan.is_blind):
                        packed = pack(written.returned) if written.returned else None
                        if len(packed or b"") <= _MOST_RETURNED_BYTES and self._has_room(len(pack(written[:2]))):
                            rows.keep(lock_key, written)
                            results[place] = packed, written.changed, written.last_key
        return pack_changes(rows.net_changes()) if rows.has_effect else None

    def _has_room(self, size_bytes: int) -> bool:
        if size_bytes > min(self._room_bytes, BATCH_BYTES):
            return False
        self._room_bytes -= size_bytes
        return True
