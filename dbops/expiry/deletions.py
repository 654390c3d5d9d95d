"""The transaction that deletes expired rows from one group."""

from dbops.executor import writes
from dbops.model.catalog import Group
from dbops.model.keys import lock_key, lock_prefix
from dbops.model.needs import EXCLUSIVE, MAX_KEY_LOCKS, Attempt, Fetch, Lock, Read, Steps, Work
from dbops.model.packing import unpack
from dbops.model.positions import groups_of
from dbops.model.requests import request
from dbops.model.schema import fold, quote
from dbops.planner.accesses import whole_rows
from dbops.planner.consequences import Change, Consequences, Policy
from dbops.planner.preparing import analyse
from dbops.storage.changes import Row
from dbops.storage.layout import HIDDEN, column_name
from dbops.storage.scans import Scan
from dbops.storage.times import seconds_of
from dbops.syntax.definitions import rowid_name
from dbops.txn.edits import Edit, key_places
from dbops.txn.index_entries import edits_for
from dbops.txn.write_set import WriteSet


@request("db::expire", "expire {0}")
def delete(attempt: Attempt, table_id: int, group: Group, packed_keys: bytes) -> Steps[None]:
    """The keys were found without locks, so a row may since have been renewed, deleted or moved, or the ttl changed."""
    catalog, keys = attempt.catalog, unpack(packed_keys)
    table = catalog.schema.by_id.get(table_id)
    if not table or table.ttl is None or group not in groups_of(catalog, table):
        return
    access, is_few = whole_rows(table), len(keys) <= MAX_KEY_LOCKS
    time = seconds_of(column_name([column.id for column in table.columns].index(table.ttl_column or 0)))
    tests = [*(f"{column_name(at)} = ?" for at in table.key or [HIDDEN]), f"{time} <= ?"]
    query = f"{access.unfiltered.sql} WHERE {' AND '.join(tests)}"
    scan = Scan([access.shape], query, [(*key, attempt.now - table.ttl) for key in keys])
    locks = [Lock(lock_key(table, key), EXCLUSIVE) for key in keys] if is_few else [Lock(lock_prefix(table), EXCLUSIVE)]
    rows: list[Row] = []
    yield Fetch([Read(group, locks, scan, lambda batch: rows.extend(unpack(batch)), is_few)], is_last=False)

    policy = Policy(enforces_keys=True, skips_failures=True)
    if rows and Consequences(catalog.schema, [Change(fold(table.name), "DELETE")], policy).exist:
        names = [quote(table.columns[at].name) for at in table.key] or [str(rowid_name(table))]
        sql = f"DELETE FROM {quote(table.name)} WHERE {' AND '.join(f'{name} = ?' for name in names)}"
        found = [[row[at] for at in key_places(table)] for row in rows]
        yield from writes.run(attempt, analyse(attempt, sql), found, True, policy)
        return

    def edits() -> list[Edit]:
        return [Edit(table, group, rows, ()), *edits_for(catalog, table, rows, ())] if rows else []

    is_brief = is_few and not any(index.name for index in table.global_indexes)
    yield from WriteSet().commit(edits() if is_brief else (yield Work(edits)))
