"""CREATE INDEX outside a transaction, while the table is being written.

The index is first declared as a draft, and from then on every write keeps it. The older rows are entered a chunk at a
time, each in a transaction of its own. Only then may queries use it. A draft is named by its build, because the
index's own name may be dropped and taken again meanwhile.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import Any

from dbops.cluster.commits import define
from dbops.ddl import changes
from dbops.executor import reads, selects
from dbops.model import positions
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Build, Commit, Fetch, Read, Refresh, Steps, Work, diverted
from dbops.model.packing import pack, unpack
from dbops.model.schema import LOCAL, Index, Schema, Table, quote
from dbops.planner.accesses import whole_rows
from dbops.planner.preparing import analyse
from dbops.storage.layout import HIDDEN, column_name
from dbops.storage.scans import Scan
from dbops.syntax.statement import Parsed, parse
from dbops.txn import index_entries as entries
from dbops.txn.edits import Edit, key_places, parts_of
from elements.values import Fact

_DROPPED = "the index was dropped before it was complete"
_CHUNK_ROWS, _CHUNK_BYTES = 4000, 4 * 2**20


def find_draft(schema: Schema, name: str) -> tuple[Table, Index] | None:
    return next(((table, index) for table in schema.tables for index in table.lookups if index.draft == name), None)


def run(attempt: Attempt, parsed: Parsed) -> Steps[bool]:
    """Returns whether the statement needed a build."""
    yield Refresh()
    name = f"_p2_draft_{attempt.random.getrandbits(60):x}"
    if not (found := find_draft((yield from changes.planned(attempt, parsed, name)), name)):
        return False
    table, index = found
    if index.is_unique:  # A build that is bound to fail should not get in writers' way.
        yield from refuse_duplicates(attempt, table, index)
    yield Build(name, Fact("db::newIndex", (parsed.sql,)))
    return True


def declare(attempt: Attempt, name: str, sql: str) -> Steps[bool]:
    """Returns whether the index still has to be built."""
    yield Refresh()
    new = yield from changes.planned(attempt, parse(sql), name)
    yield from define(attempt, new)
    return find_draft(new, name) is not None


def _draft(attempt: Attempt, name: str) -> Steps[tuple[Table, Index]]:
    if not find_draft(attempt.catalog.schema, name):
        yield Refresh()
    if found := find_draft(attempt.catalog.schema, name):
        return found
    raise SqlError(_DROPPED, "Unavailable")


def fill(attempt: Attempt, name: str, after: bytes | None) -> Steps[bytes | None]:
    """Enters the next rows in key order, whichever fragments have them now. Returns the last key, if there are more."""
    table, index = yield from _draft(attempt, name)
    if not index.entries:
        return None
    access, groups, places = whole_rows(table), attempt.catalog.fragments_of(table), key_places(table)
    key = ", ".join(map(column_name, table.key or [HIDDEN]))
    where = f" WHERE ({key}) > ({', '.join('?' * len(places))})" if after else ""
    limit = max(_CHUNK_ROWS // len(groups), 100)
    query = f"{access.unfiltered.sql}{where} ORDER BY {key} LIMIT {limit}"
    scan = Scan([access.shape], query, [unpack(after) if after else ()])
    found: dict[Any, list[Any]] = {group: [] for group in groups}
    sizes = dict.fromkeys(found, 0)

    def take(group: Any, batch: bytes) -> None:
        if sizes[group] <= _CHUNK_BYTES // len(groups):
            found[group] += unpack(batch)
        sizes[group] += len(batch)

    yield Fetch(reads.whole_table(table, groups, scan, take), is_last=False)
    collations = [table.columns[at].collation for at in table.key] or ["BINARY"]

    def order(row: Sequence[Any]) -> bytes:
        return b"".join([positions.ordered_value(row[at], each) for at, each in zip(places, collations, strict=True)])

    unfinished = [
        rows[-1] for group, rows in found.items() if len(rows) == limit or sizes[group] > _CHUNK_BYTES // len(groups)
    ]
    last = min(unfinished, key=order, default=None)
    end = order(last) if last else positions.BEYOND
    rows = [row for some in found.values() for row in some[: bisect_right(some, end, key=order)]]
    target = attempt.catalog.schema.by_id[index.entries]
    by_group = entries.by_group(attempt.catalog, target, (yield Work(partial(entries_of, table, index, rows))))
    yield Commit(parts_of([Edit(target, group, (), some, is_blind=True) for group, some in by_group.items()]))
    return pack([last[at] for at in places]) if last else None


def verify(attempt: Attempt, name: str) -> Steps[None]:
    """Raises SQLite's error if two rows clash."""
    table, index = yield from _draft(attempt, name)
    if not index.is_unique:
        return
    if not index.entries:
        yield from refuse_duplicates(attempt, table, index)
    elif (yield from _has_equal_entries(attempt, index)):
        raise SqlError(table.clash(index), "IntegrityError")


def entries_of(table: Table, index: Index, rows: Sequence[Any]) -> list[Any]:
    with as_sql_errors():
        return entries.entries_of(table, index, rows)


def _has_equal_entries(attempt: Attempt, index: Index) -> Steps[bool]:
    """They are neighbours, within a fragment or at the ends of two, so nothing has to be sorted or sent."""
    table = attempt.catalog.schema.by_id[index.entries]
    access, groups = whole_rows(table), attempt.catalog.fragments_of(table)
    names, rows = [column_name(at) for at in range(len(index.collations))], access.unfiltered.sql
    not_null = " AND ".join(f"{name} != x'{entries.NULL.hex()}'" for name in names)
    equal = f"{rows} WHERE {not_null} GROUP BY {', '.join(names)} HAVING count(*) > 1 LIMIT 1"
    key = [*names, column_name(len(names))]
    first, last = (f"{rows} ORDER BY {', '.join(f'{name} {way}' for name in key)} LIMIT 1" for way in ("ASC", "DESC"))
    clashes: list[Any] = []
    ends: list[Any] = []

    def each_fragment(sql: str, found: list[Any]) -> list[Read]:
        scan = Scan([access.shape], sql, [()])
        return reads.whole_table(table, groups, scan, lambda _, batch: found.extend(unpack(batch)))

    attempt.is_query = True
    wanted = [*each_fragment(equal, clashes), *each_fragment(first, ends), *each_fragment(last, ends)]
    yield Fetch(wanted, is_last=True)
    values = [entry[:-2] for entry in set(ends) if entries.can_clash(entry[:-2])]
    return bool(clashes) or len(set(values)) < len(values)


def refuse_duplicates(attempt: Attempt, table: Table, index: Index) -> Steps[None]:
    """By a query, which does not need the index to be declared. GROUP BY would take a bare number for a position."""
    values = [f"coalesce({term}, NULL)" if index.name else term for term in table.terms(index)]
    terms = [f"{value} COLLATE {each}" for value, each in zip(values, index.collations, strict=True)]
    is_held = f"CASE WHEN {table.condition(index) or 1} THEN {' AND '.join(f'{term} NOT NULL' for term in terms)} END"
    groups = ["_node"] * (table.placement == LOCAL) + terms
    sql = f"SELECT 1 FROM {quote(table.name)} WHERE {is_held} GROUP BY {', '.join(groups)} HAVING count(*) > 1 LIMIT 1"
    clashes: list[Any] = []
    attempt.options = attempt.options.without_misses()
    yield from diverted(selects.run(attempt, analyse(attempt, sql), ()), clashes.extend)
    if clashes:
        raise SqlError(table.clash(index), "IntegrityError")


def publish(attempt: Attempt, name: str) -> Steps[None]:
    yield Refresh()
    if not (found := find_draft(attempt.catalog.schema, name)):
        raise SqlError(_DROPPED, "Unavailable")
    table, draft = found
    lookups = [index._replace(draft="") if index is draft else index for index in table.lookups]
    yield from define(attempt, attempt.catalog.schema.with_table(table._replace(lookups=tuple(lookups))))
