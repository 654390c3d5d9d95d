"""Finding rows through an index: for a query's conditions, and for values that a write wants to be unique."""

from collections.abc import Sequence
from typing import Any

from dbops.executor import reads
from dbops.model import keys, positions
from dbops.model.catalog import Group
from dbops.model.errors import as_sql_errors
from dbops.model.needs import EXCLUSIVE, MAX_KEY_LOCKS, SHARED, Attempt, Fetch, Lock, Read, Restart, Steps, Work
from dbops.model.packing import pack, unpack
from dbops.model.schema import Index, Table
from dbops.planner.accesses import Search, whole_rows
from dbops.storage.changes import Row
from dbops.storage.layout import column_name
from dbops.storage.scans import Scan
from dbops.txn import index_entries as entries
from dbops.txn import index_values
from dbops.txn.index_entries import Locator

_MAX_FOUND = 10_000
_ANY = b"", positions.BEYOND * 9  # After an entry's values may come the eight bytes of a hash.


def find(attempt: Attempt, search: Search, value_sets: Sequence[Sequence[Any]]) -> Steps[list[Locator] | None]:
    """None if there are so many that a scan is better."""
    reach, index = search
    columns = [reach.table.columns[at] for at in reach.table.places(index)]

    def encoded(at: int, value: Any) -> bytes:
        return positions.ordered_value(keys.with_affinity(value, columns[at].affinity), columns[at].collation)

    ranges = []
    for values in value_sets:
        for prefix in reach.combinations(reach.table.places(index), [values]):
            low, high = _ANY
            for at, operator, value in reach.bounds:
                if reach.table.places(index)[len(prefix) :][:1] == [at]:
                    bound = encoded(len(prefix), value.given(values))
                    low, high = (max(low, bound), high) if operator[0] == ">" else (low, min(high, bound))
            ranges.append((tuple([encoded(at, value) for at, value in enumerate(prefix)]), low, high))
    return (yield from _entries(attempt, index, ranges, SHARED, _MAX_FOUND + 1))


def _entries(
    attempt: Attempt, index: Index, ranges: Sequence[tuple[tuple[bytes, ...], bytes, bytes]], mode: int, limit: int
) -> Steps[list[Locator] | None]:
    """A range is some first values, all ranges having equally many, and the least and greatest next one.

    None if the limit was reached.
    """
    table = attempt.catalog.schema.by_id[index.entries]
    access, by_group = whole_rows(table), dict[Group, list[Any]]()
    for prefix, low, high in ranges:
        start, end = positions.position(table, (*prefix, low)), positions.position(table, (*prefix, high))
        for group in attempt.catalog.fragments_between(table, start, end + positions.BEYOND):
            by_group.setdefault(group, []).append((*prefix, low, high))
    found: dict[bytes, Locator] = {}
    count = 0

    def take(batch: bytes) -> None:
        nonlocal count
        count += len(some := unpack(batch))
        if not 0 < limit <= count:
            found.update({entry[-1]: entries.locator_in(entry) for entry in some})

    wanted = []
    for holder, own in by_group.items():
        length = len(own[0]) - 2
        tests = [*(f"{column_name(at)} = ?" for at in range(length)), f"{column_name(length)} BETWEEN ? AND ?"]
        scan = Scan([access.shape], f"{access.unfiltered.sql} WHERE {' AND '.join(tests)} LIMIT {limit}", own)
        starts = [keys.lock_key(table, each[:length]) if length else keys.lock_prefix(table) for each in own]
        is_few = len(own) <= MAX_KEY_LOCKS
        locks = [Lock(key, mode) for key in (starts if is_few else [keys.lock_prefix(table)])]
        reads.give_imaginary(attempt, access, holder, starts, take)
        wanted.append(Read(holder, locks, scan, take, is_few, position=positions.position(table, own[0][:-1])))
    if wanted:
        yield Fetch(wanted, is_last=False)
    return None if 0 < limit <= count else list(found.values())


def holders(attempt: Attempt, table: Table, index: Index, rows: Sequence[Row]) -> Steps[list[Locator]]:
    """Where the rows are that have the same values as any of these. No other can take those values from now on."""
    found = yield from _holders(attempt, table, index, rows)
    if index.draft and not {*map(pack, found)} <= {*map(pack, entries.locators_of(table, rows))}:
        yield Restart("stale")  # It waits, or it might ignore or replace rows for an index that never comes to be.
    return found


def _holders(attempt: Attempt, table: Table, index: Index, rows: Sequence[Row]) -> Steps[list[Locator]]:
    def values() -> dict[tuple[bytes, ...], Row]:
        with as_sql_errors():
            found = entries.values_of(table, index, index_values.evaluable(table, index, rows))
        return {each: row for each, row in found if entries.can_clash(each)}

    wanted = (yield Work(values)) if index.name and rows else values()
    if index.entries:
        return (yield from _entries(attempt, index, [(values, *_ANY) for values in wanted], EXCLUSIVE, -1)) or []
    access, places, found = whole_rows(table), table.places(index), list[Any]()
    tests = [f"{column_name(at)} = ? COLLATE {each}" for at, each in zip(places, index.collations, strict=True)]
    lookups = []

    def sink(batch: bytes) -> None:
        found.extend(unpack(batch))

    for group, own in positions.rows_by_group(attempt.catalog, table, list(wanted.values())).items():
        is_few = len(own) <= MAX_KEY_LOCKS
        marks = [pack((index.columns, each)) for each, _ in entries.values_of(table, index, own)] if is_few else [b""]
        query = f"{access.unfiltered.sql} WHERE {' AND '.join(tests)}"
        scan = Scan([access.shape], query, [[row[at] for at in places] for row in own])
        reads.give_imaginary(attempt, access, group, [keys.lock_prefix(table)], sink)
        lookups.append(
            Read(group, [Lock(keys.lock_prefix(table) + mark, EXCLUSIVE) for mark in marks], scan, sink, is_few)
        )
    if lookups:
        yield Fetch(lookups, is_last=False)
    return entries.locators_of(table, [row for each, row in entries.values_of(table, index, found) if each in wanted])
