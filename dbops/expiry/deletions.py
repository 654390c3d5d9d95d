"""The transaction that deletes expired rows from one group."""

from collections.abc import Sequence

from dbops.model.catalog import Group
from dbops.model.keys import lock_key, lock_prefix
from dbops.model.needs import EXCLUSIVE, MAX_KEY_LOCKS, Attempt, Commit, Fetch, Lock, Part, Read, Steps, Work
from dbops.model.packing import unpack
from dbops.model.positions import groups_of
from dbops.planner.accesses import whole_rows
from dbops.storage.changes import Row
from dbops.storage.layout import HIDDEN, column_name
from dbops.storage.scans import Scan
from dbops.storage.times import seconds_of
from dbops.txn.edits import Edit, are_many, parts_of
from dbops.txn.index_entries import edits_for


def delete(attempt: Attempt, table_id: int, group: Group, keys: Sequence[Row]) -> Steps[None]:
    """The keys were found without locks, so a row may since have been renewed, deleted or moved, or the ttl changed."""
    catalog = attempt.catalog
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
    edit = Edit(table, group, rows, ())

    def parts() -> list[Part]:
        return parts_of([edit, *edits_for(catalog, table, rows, ())]) if rows else []

    yield Commit((yield Work(parts)) if are_many([edit]) else parts())
