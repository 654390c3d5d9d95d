"""The reads that bring a table's rows to the node that was asked, as its transaction has left them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from dbops.model import keys, positions
from dbops.model.catalog import OWN_ROWS, Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import SHARED, Attempt, Lock, Read, Refresh, Restart, Sink, Steps, Survey
from dbops.model.packing import pack, unpack
from dbops.model.schema import Table
from dbops.planner.accesses import Access
from dbops.planner.reach import Place, is_few, lock_keys
from dbops.storage.batches import packed_batches
from dbops.storage.layout import HIDDEN
from dbops.storage.scans import Scan


def is_written(attempt: Attempt, table: Table) -> bool:
    return attempt.written is not None and table.id in attempt.written.table_ids


def scan_of(access: Access, value_sets: Sequence[Sequence[Any]]) -> Scan:
    query = access.query_for(value_sets)
    return Scan([access.shape], query.sql, [query.values(value_sets[0] if value_sets else ())])


def lookups(attempt: Attempt, access: Access, places: dict[Group, Place], sink: Sink, mode: int = SHARED) -> list[Read]:
    """Of rows by their primary or hidden keys, or by the starts of those."""
    reads, table = [], access.table
    access = access.with_keys if is_written(attempt, table) else access
    for group, place in places.items():
        assert place.prefixes
        prefixes = list(place.prefixes.values())
        scan = Scan([access.shape], access.by_prefix(len(prefixes[0])), prefixes)
        are_whole = len(prefixes[0]) >= len(table.key)
        own = overlaid(attempt, access, group, list(place.prefixes), sink, are_whole=are_whole)
        locks = [Lock(key, mode) for key in lock_keys(table, place)]
        reads.append(Read(group, locks, scan, own, is_few(place), position=place.position))
    return reads


def scans(
    attempt: Attempt, access: Access, value_sets: Sequence[Sequence[Any]], sink: Sink, mode: int = SHARED
) -> list[Read]:
    """Of each group that may hold rows for these parameters."""
    access = access.with_keys if is_written(attempt, access.table) else access
    scan, reads = scan_of(access, value_sets), []
    for group, places in places_named(attempt.catalog, access, value_sets).items():
        starts = [key for place in places for key in lock_keys(access.table, place)]
        own = overlaid(attempt, access, group, starts, sink)
        locks = [Lock(key, mode) for key in starts]
        reads.append(Read(group, locks, scan, own, all(map(is_few, places)), position=places[0].position))
    return reads


def survey(attempt: Attempt, access: Access, value_sets: Sequence[Sequence[Any]], sink: Sink) -> Survey:
    access = access.with_keys if is_written(attempt, access.table) else access
    named = [reach.members(values) for reach in access.reaches for values in value_sets]
    members = set[str]().union(*filter(None, named)) if named and all(named) else None
    return Survey(scan_of(access, value_sets), overlaid(attempt, access, OWN_ROWS, None, sink), members=members)


def ask(attempt: Attempt, request: Survey) -> Steps[Sequence[str]]:
    """Returns the members that did not answer, if the statement can do without them."""
    missed: Sequence[str] = yield request
    if attempt.options.missed != "error":
        return missed
    if missed:
        cures = "bring it back, name the other members in _node IN (...), or run p2node forget"
        raise SqlError(f"{', '.join(missed)} did not answer for a LOCAL table; {cures}", "Unavailable")
    if request.members is None:  # A member that this node has yet to hear of would be silent without being missed.
        planned_on = attempt.catalog
        if not (yield Refresh()):
            raise SqlError("the catalog has no leader within reach, so members may be missing", "Unavailable")
        if attempt.catalog.members.keys() - planned_on.members.keys():
            yield Restart("stale")
        attempt.catalog = planned_on
    return ()


def whole_table(table: Table, groups: Iterable[Group], scan: Any, take: Callable[[Group, bytes], None]) -> list[Read]:
    return [Read(group, [Lock(keys.lock_prefix(table), SHARED)], scan, partial(take, group)) for group in groups]


def places_named(catalog: Catalog, access: Access, value_sets: Sequence[Sequence[Any]]) -> dict[Group, list[Place]]:
    if not access.reaches:
        return {group: [Place(None, None)] for group in positions.groups_of(catalog, access.table)}
    found: dict[Group, list[Place]] = {}
    for reach in access.reaches:
        for group, place in reach.places(catalog, value_sets).items():
            found.setdefault(group, []).append(place)
    return found


def overlaid(
    attempt: Attempt,
    access: Access,
    group: Group,
    starts: Sequence[bytes] | None,
    sink: Sink,
    *,
    are_whole: bool = False,
) -> Sink:
    """Gives the sink the transaction's own rows at these keys now. Returns one that drops the rows they replace."""
    table, columns = access.table, list(access.columns)
    if attempt.written is None or table.id not in attempt.written.table_ids:
        return sink
    width, prefix, written = (
        access.width or len(columns),
        keys.lock_prefix(table),
        attempt.written.keys_in(group, table),
    )
    own = attempt.written.rows_in(group, table, starts or [prefix], are_whole=are_whole) if written else []
    address = len(table.columns)
    for batch in packed_batches(
        [attempt.address if at == address else row[at] for at in columns[:width]] for row in own
    ):
        sink(batch)
    places = [columns.index(at) for at in table.key or [HIDDEN]]
    collations = [table.columns[at].collation for at in table.key] or ["BINARY"]

    def is_elsewhere(row: Sequence[Any]) -> bool:
        return address in columns and row[columns.index(address)] != attempt.address

    def take(batch: bytes) -> None:
        rows = unpack(batch)
        keyed = zip(keys.encode_columns(rows, places, collations), rows, strict=True)
        sink(pack([row[:width] for key, row in keyed if prefix + key not in written or is_elsewhere(row)]))

    return take
