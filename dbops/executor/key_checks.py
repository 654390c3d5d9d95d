"""Foreign keys outside a write: at a commit, at DROP TABLE, and for PRAGMA foreign_key_check."""

import heapq
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from dbops.executor import reads, selects, writes
from dbops.executor.debts import debt_of, orphan_query
from dbops.executor.linked_plans import policy_of
from dbops.model import positions
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Fetch, Read, Refresh, Steps, diverted
from dbops.model.packing import length, pack, unpack
from dbops.model.schema import LOCAL, Table, quote
from dbops.planner.accesses import Access
from dbops.planner.preparing import analyse
from dbops.storage.changes import Row
from dbops.storage.scans import Scan
from dbops.storage.spool import Spool
from dbops.syntax.definitions import rowid_name
from dbops.syntax.foreign_keys import VIOLATION, ForeignKey, declared_by, keys_from, keys_to
from dbops.syntax.statement import parse


class Orphans:
    """A row for each: its table, its rowid, the parent table and the number of the key."""

    def __init__(self, keys: Sequence[ForeignKey]) -> None:
        self._keys = keys  # Those of a table stand together.
        self._rowids = Spool()  # Each key is an origin.

    def add(self, origin: int, rowids: Sequence[Row]) -> None:
        """Those of one key come in order."""
        self._rowids.add(pack(rowids), origin)

    def __iter__(self) -> Iterator[Row]:
        for _, origins in groupby(self._rowids.origins, lambda origin: self._keys[origin].child.id):
            yield from heapq.merge(*map(self._of_key, origins), key=lambda row: row[1] or 0)

    def _of_key(self, origin: int) -> Iterator[Row]:
        key = self._keys[origin]
        for batch in self._rowids.batches([origin]):
            yield from ((key.child.name, rowid, key.declared.parent, key.declared.number) for (rowid,) in unpack(batch))


def before_commit(attempt: Attempt) -> Steps[None]:
    debt, schema = debt_of(attempt), attempt.catalog.schema
    owed = {key for key, _ in debt.violations}
    for table in filter(None, map(schema.by_id.get, sorted({key[0] for key in owed} | debt.unchecked))):
        for key in keys_from(schema, table):
            if key.id in owed or (table.id in debt.unchecked and (yield from _has_orphans(attempt, key))):
                raise SqlError(VIOLATION, "IntegrityError")


def before_drop(attempt: Attempt, table: Table) -> Steps[None]:
    """Its rows are deleted first, with all that this does to their children, but its own triggers do not fire."""
    policy = policy_of(attempt)._replace(drops_target=True)
    children = [key.child for key in keys_to(attempt.catalog.schema, table) if _bears_on_drop(key)]
    if policy.enforces_keys and children and (yield from _with_rows(attempt, children)):
        yield from writes.run(attempt, analyse(attempt, f"DELETE FROM {quote(table.name)}"), [()], False, policy)


def _bears_on_drop(key: ForeignKey) -> bool:
    """Rows that go with their parents anyway matter only if the action can fail, or fire a trigger."""
    harmless = ("NO ACTION",) if key.child.triggers else ("NO ACTION", "CASCADE")
    return bool(key.parent_places) and not (key.is_to_itself and key.declared.on_delete in harmless)


def foreign_key_check(attempt: Attempt, name: str | None) -> Steps[Orphans]:
    yield Refresh()
    schema = attempt.catalog.schema
    if name is not None and not (schema.table(name) or schema.view(name)):
        raise SqlError(f"no such table: {name}", "OperationalError")
    tables = schema.published if name is None else filter(None, [schema.table(name)])
    keys = [key for table in tables for key in declared_by(schema, table)]
    for key in keys:
        if attempt.client:  # Even that it finds nothing tells of both tables.
            analyse(attempt, orphan_query(key, "1"))
        if key.parent and not key.parent_places:
            names = [each.replace('"', '""') for each in (key.child.name, key.declared.parent)]
            raise SqlError('foreign key mismatch - "{}" referencing "{}"'.format(*names), "OperationalError")
    filled, orphans = (yield from _with_rows(attempt, [key.child for key in keys])), Orphans(keys)
    for origin, key in enumerate(keys):
        if key.child.id in filled:
            query = analyse(attempt, f"{orphan_query(key, _rowid(key.child))} ORDER BY 1")
            yield from diverted(selects.run(attempt, query, ()), partial(orphans.add, origin))
    return orphans


def _rowid(child: Table) -> str:
    if child.has_integer_key:
        return f"c.{quote(child.columns[child.key[0]].name)}"
    return "NULL" if parse(child.sql).has("without rowid") else f"c.{rowid_name(child)}"


def _has_orphans(attempt: Attempt, key: ForeignKey) -> Steps[bool]:
    rows: list[Row] = []
    yield from diverted(selects.run(attempt, analyse(attempt, f"{orphan_query(key, '1')} LIMIT 1"), ()), rows.extend)
    return bool(rows)


def _with_rows(attempt: Attempt, tables: Sequence[Table]) -> Steps[set[int]]:
    """The ids of those that may have any, in one round."""
    found = {table.id for table in tables if table.placement == LOCAL or reads.is_written(attempt, table)}
    wanted: list[Read] = []
    for table in {table.id: table for table in tables if table.id not in found}.values():
        access = Access(table, [0])
        scan = Scan([access.shape], f"{access.unfiltered.sql} LIMIT 1")

        def note(_: object, batch: bytes, table_id: int = table.id) -> None:
            if length(batch):
                found.add(table_id)

        groups = positions.groups_of(attempt.catalog, table)
        wanted += [read._replace(is_small=True) for read in reads.whole_table(table, groups, scan, note)]
    if wanted:
        yield Fetch(wanted, is_last=not attempt.written)
    return found
