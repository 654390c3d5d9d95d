"""UPDATEs and DELETEs of one row each, by its whole key. They travel with the commit, and no row is read before it.

The leader locks, computes and logs in one round. The gateway guesses that each changes its row. If one does not, fails
or would take long, the leader reports a collision, and the next attempt reads the rows first.
"""

from collections.abc import Sequence
from functools import lru_cache

from dbops.executor.keyed_rows import KeyedRows
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.write_plans import WritePlan
from dbops.model.brief import Budget, budget_for
from dbops.model.catalog import Group
from dbops.model.needs import MAX_KEY_LOCKS, WRITING, Attempt, Lock
from dbops.model.packing import pack, unpack
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.planner.reach import located
from dbops.storage.changes import Change, Row
from dbops.syntax.rowids import is_hashed, may_name_rowid
from dbops.syntax.text import Bindings
from dbops.txn.edits import Postponed
from elements.runtime.stages import Context

MAX_ROWS = 2 * MAX_KEY_LOCKS  # Of a transaction. A leader computes its share within one step.


def is_keyed_update(statement: Statement) -> bool:
    """If no trigger or foreign key bears on it."""
    if not ((table := statement.target) and table.key and statement.derived(WritePlan).runs_at_data):
        return False
    if is_hashed(table) and may_name_rowid(table, statement.mentions):
        return False
    (access,) = statement.derived(accesses)
    return access.is_point and access.reaches[0].only_key is not None


def postponed(attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings]) -> list[Postponed]:
    (access,), write = statement.derived(accesses), RemoteWrite.of(attempt, statement, statement.sql)
    keys = access.reaches[0].prefixes([values_of(attempt, statement, each) for each in parameter_sets])
    by_group: dict[Group, list[tuple[Bindings, Row, bytes]]] = {}
    places = located(attempt.catalog, access.table, keys)
    for (group, _, lock_key), key, bindings in zip(places, keys, parameter_sets, strict=True):
        by_group.setdefault(group, []).append((bindings, key, lock_key))
    return [
        Postponed(access.table, group, [Lock(lock_key, WRITING) for _, _, lock_key in runs], pack((write, runs)))
        for group, runs in by_group.items()
    ]


def computed(context: Context, group: Group, updates: Sequence[bytes]) -> list[Change] | None:
    """At the leader, under their locks. None if the guess was wrong."""
    rows = KeyedRows(context, group)
    for fields, runs in map(unpack, updates):
        write = RemoteWrite(*fields)
        with rows.of_table(write.table, write.reads_clock, _budget(write.sql, write.table.sql)):
            for bindings, key, lock_key in runs:
                written = rows.run(write.sql, bindings, key, lock_key, write.now)
                if not written or written.changed != 1:
                    return None
                rows.keep(lock_key, written)
    return rows.net_changes()


@lru_cache(maxsize=256)
def _budget(*texts: str) -> Budget:
    return min(map(budget_for, texts))
