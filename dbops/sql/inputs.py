"""Gathering a statement's input on the node that was asked: which groups are asked, under which locks, and for what."""

from collections.abc import Iterable, Sequence
from typing import Any

from dbops.placement.catalog import Catalog, Group
from dbops.planning.accesses import Access, accesses
from dbops.planning.plans import values_of
from dbops.planning.reach import Place, is_few, lock_keys, places_of
from dbops.query.system_tables import COLUMNS
from dbops.sql import keys, positions
from dbops.sql.analysis import Statement
from dbops.sql.cached_tables import CachedTables, Visit
from dbops.sql.needs import Attempt, Fetch, Found, Inspect, Lock, Read, Sink, Steps, Survey
from dbops.sql.row_images import Fetched
from dbops.sql.schema import LOCAL, REPLICATED
from dbops.sql.scratch import Scratch
from dbops.sql.text import Bindings, Query
from dbops.storage.packing import pack
from dbops.storage.scans import Scan

_MAX_FOLLOWED_KEYS = 10_000


def fill(
    attempt: Attempt,
    statement: Statement,
    parameter_sets: Sequence[Bindings],
    scratch: Scratch,
    target_sink: Sink | None = None,
) -> Steps[Fetched]:
    """Load into `scratch` all that the statement reads, with any of these parameters.

    If it reads its target, those rows go to `target_sink` instead, as they are stored, under exclusive locks. Of a
    LOCAL target, they are only this node's. A statement with a target must go on to a Commit.
    """
    fetched, catalog, planned = Fetched(), attempt.catalog, statement.derived(accesses)
    reads: list[Read] = []
    pending, visits, found = list[str](), list[Visit](), dict[Group, Found]()
    is_narrowed = any(reach.conditions for access in planned for reach in access.reaches)
    value_sets = [values_of(attempt, statement, bindings) for bindings in parameter_sets] if is_narrowed else [()]
    for access in planned:
        table, is_target = access.table, access.table is statement.target
        sink = target_sink if target_sink and is_target else scratch.sink(access.insert)
        query = access.filtered if len(value_sets) == 1 or not access.filtered.numbers else access.unfiltered
        prefixes = (
            [each for reach in access.reaches for each in reach.prefixes(value_sets)] if access.is_keyed else None
        )
        if access.leader and len(parameter_sets) == 1:
            if access.leader.table.name in pending:
                found |= yield Fetch(reads, is_last=False)
                reads, pending = [], []
            prefixes = _followed(scratch, access.leader.query, value_sets[0])
        if table.placement == LOCAL and not is_target:
            missed = yield Survey(packed_scan(access, query, value_sets[0] if value_sets else ()), sink)
            fetched.missed += [address for address in missed if address not in fetched.missed]
        elif prefixes is not None and (access.leader or access.is_point or query is not access.filtered):
            places = places_of(catalog, table, prefixes)
            reads += _lookups(access, places, sink, is_target)
            fetched.target_keys.update(key for place in places.values() for key in place.prefixes or () if is_target)
        elif (
            table.placement == REPLICATED
            and not is_target
            and (visit := attempt.shared(CachedTables).visit(catalog, access, scratch))
        ):
            visits.append(visit)
            reads.append(visit.read)
        else:
            scans = scan_reads(catalog, access, query, value_sets, sink, is_target)
            reads += scans
            if is_target and query is access.unfiltered:
                whole = Lock(keys.lock_prefix(table), True)
                fetched.target_groups = {read.group for read in scans if whole in read.locks}
        pending.append(table.name)
    for name in statement.system_tables:
        rows = yield Inspect(name)
        scratch.load(f"INSERT INTO {name} VALUES ({', '.join('?' * len(COLUMNS[name]))})", rows)
    if statement.reads_schema:
        scratch.show_schema()
    if reads or found:
        found |= yield Fetch(reads, is_last=statement.target is None)
    for each in visits:
        yield from each.finish(found[each.read.group].version)
    return fetched


def _followed(scratch: Scratch, query: Query, values: Sequence[Any]) -> list[Any] | None:
    found = scratch.connection.execute(f"{query.sql} LIMIT {_MAX_FOLLOWED_KEYS + 1}", query.values(values)).fetchall()
    return found if len(found) <= _MAX_FOLLOWED_KEYS else None


def packed_scan(access: Access, query: Query, values: Sequence[Any]) -> bytes:
    return pack(Scan([access.shape], query.sql, [query.values(values)]))


def key_reads(
    catalog: Catalog, access: Access, wanted: Iterable[Sequence[Any]], sink: Sink, *, exclusive: bool = False
) -> list[Read]:
    """Look up rows by their primary or hidden keys, or by the starts of those."""
    return _lookups(access, places_of(catalog, access.table, list(wanted)), sink, exclusive)


def _lookups(access: Access, places: dict[Group, Place], sink: Sink, exclusive: bool) -> list[Read]:
    reads = []
    for group, place in places.items():
        prefixes = list((place.prefixes or {}).values())
        scan = pack(Scan([access.shape], access.by_prefix(len(prefixes[0])), prefixes))
        locks = [Lock(key, exclusive) for key in lock_keys(access.table, place)]
        reads.append(Read(group, locks, scan, sink, is_few(place), position=place.position))
    return reads


def scan_reads(
    catalog: Catalog,
    access: Access,
    query: Query,
    value_sets: Sequence[Sequence[Any]],
    sink: Sink,
    exclusive: bool = False,
) -> list[Read]:
    """Run the query in each group that may hold rows for these parameters, which must agree on those that it uses."""
    scan = packed_scan(access, query, value_sets[0] if value_sets else ())
    reads = []
    for group, places in places_named(catalog, access, value_sets).items():
        locks = [Lock(key, exclusive) for place in places for key in lock_keys(access.table, place)]
        reads.append(Read(group, locks, scan, sink, all(map(is_few, places)), position=places[0].position))
    return reads


def places_named(catalog: Catalog, access: Access, value_sets: Sequence[Sequence[Any]]) -> dict[Group, list[Place]]:
    if not access.reaches:
        return {group: [Place(None, None)] for group in positions.groups_of(catalog, access.table)}
    found: dict[Group, list[Place]] = {}
    for reach in access.reaches:
        for group, place in reach.places(catalog, value_sets).items():
            found.setdefault(group, []).append(place)
    return found
