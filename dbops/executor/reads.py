"""The reads that bring a table's rows to the node that was asked, as its transaction has left them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from dbops.model import keys, positions
from dbops.model.catalog import Catalog, Group, is_imaginary
from dbops.model.errors import SqlError
from dbops.model.needs import SHARED, Attempt, Fetch, Found, Lock, Read, Refresh, Restart, Sink, Steps, Survey
from dbops.model.packing import length
from dbops.model.schema import Table
from dbops.planner.accesses import Access
from dbops.planner.reach import Place, is_few, lock_keys
from dbops.storage.batches import packed_batches
from dbops.storage.changes import Row
from dbops.storage.scans import Scan
from dbops.txn.write_set import KeyedRead


def is_written(attempt: Attempt, table: Table) -> bool:
    return attempt.written is not None and table.id in attempt.written.table_ids


def scan_of(access: Access, value_sets: Sequence[Sequence[Any]]) -> Scan:
    query = access.query_for(value_sets)
    return Scan([access.shape], query.sql, [query.values(value_sets[0] if value_sets else ())])


def lookups(attempt: Attempt, access: Access, places: dict[Group, Place], sink: Sink, mode: int = SHARED) -> list[Read]:
    """Of rows by their primary or hidden keys, or by the starts of those."""
    reads, table = list[Read](), access.table
    for group, place in places.items():
        assert place.prefixes
        prefixes, length = place.prefixes, len(next(iter(place.prefixes.values())))
        is_whole = length >= len(table.key)
        if is_whole and attempt.written and (known := attempt.written.unshown(group, table)):
            _give(attempt, access, filter(None, map(known.new.get, prefixes)), sink)
            prefixes = {key: values for key, values in prefixes.items() if key not in known.new}
        else:
            give_imaginary(attempt, access, group, list(prefixes), sink)
        scan = Scan([access.shape], access.by_prefix(length), list(prefixes.values()))
        locks, kind = [Lock(key, mode) for key in lock_keys(table, place)], KeyedRead if is_whole else Read
        reads.append(kind(group, locks, scan, sink, is_few(place), position=place.position))
    return reads


def scans(
    attempt: Attempt, access: Access, value_sets: Sequence[Sequence[Any]], sink: Sink, mode: int = SHARED
) -> list[Read]:
    """Of each group that may hold rows for these parameters."""
    scan, reads = scan_of(access, value_sets), []
    for group, places in places_named(attempt.catalog, access, value_sets).items():
        starts = [key for place in places for key in lock_keys(access.table, place)]
        give_imaginary(attempt, access, group, starts, sink)
        locks = [Lock(key, mode) for key in starts]
        reads.append(Read(group, locks, scan, sink, all(map(is_few, places)), position=places[0].position))
    return reads


def until_enough(wanted: Sequence[Read], missing: float, *, is_last: bool) -> Steps[dict[Group, Found]]:
    """One fragment, then two, then four, until they have given so many rows."""

    def counting(read: Read, batch: bytes) -> None:
        nonlocal missing
        missing -= length(batch)
        read.sink(batch)

    wanted, step = [read._replace(sink=partial(counting, read)) for read in wanted], 1
    found: dict[Group, Found] = {}
    while len(wanted) > step and 0 < missing < math.inf:
        found |= yield Fetch(wanted[:step], is_last=False)
        wanted, step = wanted[step:], 2 * step
    if missing > 0 or is_last:
        found |= yield Fetch(wanted if missing > 0 else [], is_last)
    return found


def survey(attempt: Attempt, access: Access, value_sets: Sequence[Sequence[Any]], sink: Sink) -> Survey:
    named = [reach.members(values) for reach in access.reaches for values in value_sets]
    members = set[str]().union(*filter(None, named)) if named and all(named) else None
    return Survey(scan_of(access, value_sets), sink, members=members)


def ask(attempt: Attempt, request: Survey) -> Steps[Sequence[str]]:
    """Returns the members that did not answer, if the statement can do without them."""
    if attempt.written:
        yield from attempt.written.show_own_rows()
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


def whole_table(table: Table, groups: Iterable[Group], scan: Any, take: Callable[[Group, bytes], Any]) -> list[Read]:
    return [Read(group, [Lock(keys.lock_prefix(table), SHARED)], scan, partial(take, group)) for group in groups]


def places_named(catalog: Catalog, access: Access, value_sets: Sequence[Sequence[Any]]) -> dict[Group, list[Place]]:
    if not access.reaches:
        return {group: [Place(None, None)] for group in positions.groups_of(catalog, access.table)}
    found: dict[Group, list[Place]] = {}
    for reach in access.reaches:
        for group, place in reach.places(catalog, value_sets).items():
            found.setdefault(group, []).append(place)
    return found


def give_imaginary(attempt: Attempt, access: Access, group: Group, starts: Sequence[bytes], sink: Sink) -> None:
    """An imaginary group has only the transaction's own rows. The sink gets those whose keys start so."""
    if is_imaginary(group) and (known := attempt.written.unshown(group, access.table)):
        beginnings = tuple(starts)
        _give(attempt, access, [row for key, row in known.new.items() if row and key.startswith(beginnings)], sink)


def _give(attempt: Attempt, access: Access, rows: Iterable[Row], sink: Sink) -> None:
    address = len(access.table.columns)
    for batch in packed_batches(
        [attempt.address if at == address else row[at] for at in access.columns] for row in rows
    ):
        sink(batch)
