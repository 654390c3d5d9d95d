"""UPDATEs and DELETEs of one row each, by its whole key. They travel with the commit, and no row is read before it.

The leader locks, computes and logs in one round. The gateway guesses that each changes its row. If one does not, fails
or would take long, the leader reports a collision, and the next attempt reads the rows first.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.write_plans import WritePlan
from dbops.model.brief import LINEAR, briefly
from dbops.model.catalog import Group
from dbops.model.errors import SqlError
from dbops.model.needs import MAX_KEY_LOCKS, WRITING, Attempt, Lock
from dbops.model.packing import pack, pack_each, unpack
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.planner.reach import located
from dbops.storage.changes import Change, Row
from dbops.storage.scans import sql_of
from dbops.syntax.text import Bindings
from dbops.txn.edits import Edit, Postponed, change_of
from elements.runtime.stages import Context
from elements.state.sqlite import ERRORS, is_damage

MAX_ROWS = 2 * MAX_KEY_LOCKS  # Of a transaction. A leader computes its share within one step.


class _Update(NamedTuple):
    write: RemoteWrite
    keys: Sequence[Row]
    parameter_sets: Sequence[Bindings]


def is_keyed_update(statement: Statement) -> bool:
    """If no trigger or foreign key bears on it."""
    if not (statement.target and statement.derived(WritePlan).runs_at_data):
        return False
    (access,) = statement.derived(accesses)
    return access.is_point and access.reaches[0].only_key is not None


def postponed(attempt: Attempt, statement: Statement, parameter_sets: Sequence[Bindings]) -> list[Postponed]:
    (access,), write = statement.derived(accesses), RemoteWrite.of(attempt, statement, statement.sql)
    keys = access.reaches[0].prefixes([values_of(attempt, statement, each) for each in parameter_sets])
    by_group: dict[Group, tuple[list[Lock], list[Row], list[Bindings]]] = {}
    places = located(attempt.catalog, access.table, keys)
    for (group, _, lock_key), key, bindings in zip(places, keys, parameter_sets, strict=True):
        locks, own_keys, own_sets = by_group.get(group) or by_group.setdefault(group, ([], [], []))
        locks.append(Lock(lock_key, WRITING))
        own_keys.append(key)
        own_sets.append(bindings)
    return [Postponed(access.table, group, locks, pack((write, *own))) for group, (locks, *own) in by_group.items()]


def computed(context: Context, group: Group, updates: Sequence[bytes]) -> list[Change] | None:
    """At the leader, under their locks. None if the guess was wrong."""
    by_table: dict[bytes, list[_Update]] = {}
    for write, *rest in map(unpack, updates):
        by_table.setdefault(write[0], []).append(_Update(RemoteWrite(*write), *rest))
    changes = []
    for own in by_table.values():
        try:
            edit = _edit(context, group, own)
        except (SqlError, *ERRORS) as error:
            if is_damage(error):
                raise
            return None
        if not edit:
            return None
        changes += [change_of(edit)] if edit.old_rows else []
    return changes


def _edit(context: Context, group: Group, updates: Sequence[_Update]) -> Edit | None:
    """They are of one table, and each sees those before it."""
    write = reduce(RemoteWrite.together_with, {each.write.sql: each.write for each in updates}.values())
    bench, store = write.workbench(context.random, context.shared), context.read()
    table, access, scratch = bench.target.table, bench.target.access, bench.scratch
    with scratch:
        query = sql_of(store, group, [access.shape], access.by_prefix(len(updates[0].keys[0])), context.address)
        with briefly(store, LINEAR):
            found = store.executemany(query, [key for each in updates for key in each.keys]).fetchall()
        old = dict(zip(pack_each(found), found, strict=True))  # Packed, because 1 and 1.0 are equal to Python.
        with scratch.briefly():
            bench.put(list(old.values()))
            for each in updates:
                scratch.set_time(each.write.now)
                if bench.execute(each.write.sql, each.parameter_sets, many=True).changed != len(each.keys):
                    return None
            present = bench.checked_images(lists_rows=True).new_rows
    new_rows = [row for packed, row in zip(pack_each(present), present, strict=True) if not old.pop(packed, None)]
    return Edit(table, group, list(old.values()), new_rows)
