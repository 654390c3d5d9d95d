"""Fetching a statement's input: which groups are asked, under which locks, and for what."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any, TypeAlias

from dbops.placement.catalog import Catalog, Group
from dbops.query.system_tables import COLUMNS
from dbops.sql import keys, positions
from dbops.sql.analysis import Statement
from dbops.sql.cached_tables import CachedTables
from dbops.sql.needs import MAX_KEY_LOCKS, WHOLE, Attempt, Fetch, Inspect, Lock, Read, Sink, Steps, Survey, Work
from dbops.sql.outline import load_tokenizer
from dbops.sql.pushdown import Access, Constant, Query, accesses, is_outlined
from dbops.sql.schema import LOCAL, RANGE, REPLICATED
from dbops.sql.scratch import Scratch
from dbops.sql.text import Bindings
from dbops.storage.packing import pack
from dbops.storage.scans import Scan

Keys: TypeAlias = dict[bytes, Sequence[Any]]  # The values of primary keys, by their lock keys.

_MAX_COMBINATIONS = 10_000  # Of the IN lists on the columns of one key.


@dataclass
class Fetched:
    missed: list[str] = field(default_factory=list)  # Members that did not answer for a LOCAL table.
    target_reads: list[Read] = field(default_factory=list)  # They hold the exclusive locks.
    target_keys: set[bytes] = field(default_factory=set)  # The lock keys of the target's rows that were looked up.
    target_groups: set[Group] = field(default_factory=set)  # Groups from which all the target's rows were fetched.


class _Tokenizer:
    is_loaded = False


def plan(attempt: Attempt, statement: Statement) -> Steps[list[Access]]:
    tokenizer: _Tokenizer = attempt.shared(_Tokenizer)
    if not tokenizer.is_loaded and is_outlined(statement):
        yield Work(load_tokenizer)  # The import would hold up a step for a fifth of a second.
        tokenizer.is_loaded = True
    return statement.derived(accesses)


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
    fetched = Fetched()
    reads: list[Read] = []
    cached: CachedTables = attempt.shared(CachedTables)
    visits = []
    planned = yield from plan(attempt, statement)
    is_narrowed = any(access.conditions for access in planned)
    value_sets = [statement.parameters.values(bindings) for bindings in parameter_sets] if is_narrowed else [()]
    for access in planned:
        table, sink = access.table, scratch.sink(access.insert)
        found = keys_named(access, value_sets)
        query = access.filtered if len(value_sets) == 1 or not access.filtered.numbers else access.unfiltered
        if table is statement.target:
            assert target_sink
            if found is None:
                fetched.target_reads = scan_reads(attempt.catalog, access, query, value_sets, target_sink, True)
                if query.sql == access.unfiltered.sql:
                    fetched.target_groups = {read.group for read in fetched.target_reads}
            else:
                fetched.target_reads = lookups(attempt.catalog, access, access.by_key, found, target_sink, True)
                fetched.target_keys = set(found)
            reads += fetched.target_reads
        elif table.placement == LOCAL:
            missed = yield Survey(packed_scan(access, query, value_sets[0] if value_sets else ()), sink)
            fetched.missed += [address for address in missed if address not in fetched.missed]
        elif found is not None:
            reads += lookups(attempt.catalog, access, access.by_key, found, sink)
        elif table.placement == REPLICATED and (visit := cached.visit(attempt.catalog, access, scratch)):
            visits.append((len(reads), visit))
            reads.append(visit.read)
        else:
            reads += scan_reads(attempt.catalog, access, query, value_sets, sink)
    for name in statement.system_tables:
        rows = yield Inspect(name)
        scratch.load(f"INSERT INTO {name} VALUES ({', '.join('?' * len(COLUMNS[name]))})", rows)
    if statement.reads_schema:
        scratch.show_schema()
    if reads:
        versions = yield Fetch(reads, is_last=statement.target is None)
        for at, visit in visits:
            yield from visit.finish(versions[at])
    return fetched


def packed_scan(access: Access, query: Query, values: Sequence[Any], *, is_one_batch: bool = False) -> bytes:
    return pack(Scan(access.shape, query.sql, [query.values(values)], is_one_batch=is_one_batch))


def keys_named(access: Access, value_sets: Sequence[Sequence[Any]]) -> Keys | None:
    """The primary keys outside of which the statement needs no row, if it lists them."""
    found = _combinations(access.key_choices, value_sets)
    return None if found is None else _by_lock_key(access, found)


def key_reads(
    catalog: Catalog, access: Access, wanted: Iterable[Sequence[Any]], sink: Sink, *, exclusive: bool = False
) -> list[Read]:
    """Look up rows by their primary or hidden keys."""
    return lookups(catalog, access, access.by_key, _by_lock_key(access, wanted), sink, exclusive)


def lookups(
    catalog: Catalog, access: Access, query: str, wanted: Keys, sink: Sink, exclusive: bool = False
) -> list[Read]:
    """Run the query for each key, in the key's group."""
    table = access.table
    places = [table.key.index(position) for position in table.partition] if table.key else [0]
    by_group: dict[Group, tuple[bytes, Keys]] = {}
    for lock_key, key in wanted.items():
        place = positions.position(table, [key[at] for at in places])
        by_group.setdefault(positions.group_at(catalog, table, place), (place, {}))[1][lock_key] = key
    reads = []
    for group, (place, own) in by_group.items():
        is_small = len(own) <= MAX_KEY_LOCKS
        locks = [Lock(lock_key, exclusive) for lock_key in (own if is_small else [WHOLE])]
        scan = pack(Scan(access.shape, query, list(own.values())))
        reads.append(Read(group, locks, scan, sink, is_small, position=place))
    return reads


def _by_lock_key(access: Access, wanted: Iterable[Sequence[Any]]) -> Keys:
    return {keys.lock_key(access.table, key): key for key in wanted}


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
    groups = groups_named(catalog, access, value_sets)
    return [Read(group, [Lock(WHOLE, exclusive)], scan, sink, position=place) for group, place in groups.items()]


def groups_named(catalog: Catalog, access: Access, value_sets: Sequence[Sequence[Any]]) -> dict[Group, bytes | None]:
    """The groups that may hold the statement's rows, each with the position at which it starts looking, if it does."""
    table, groups = access.table, dict[Group, bytes | None]()
    if (found := _combinations(access.partition_choices, value_sets)) is not None:
        places = [positions.position(table, values) for values in found]
        return {positions.group_at(catalog, table, place): place for place in places}
    if table.placement != RANGE or not (access.bounds or access.prefix_choices):
        return dict.fromkeys(positions.groups_of(catalog, table))
    for values in value_sets:
        prefixes = _combinations(access.prefix_choices, [values])
        for prefix in [()] if prefixes is None else prefixes:
            low, high = _interval(access, prefix, values)
            for number, group in enumerate(catalog.fragments_between(table, low, high)):
                groups.setdefault(group, None if number else low or None)
    return groups


def _interval(access: Access, prefix: tuple[Any, ...], values: Sequence[Any]) -> tuple[bytes, bytes]:
    """The positions that start with these values, and meet the bounds on the next partition column."""
    table = access.table
    low = positions.position(table, prefix)
    high = low + positions.BEYOND
    for bound in access.bounds:
        if table.partition[len(prefix) :][:1] == (bound.position,):
            place = positions.position(table, (*prefix, bound.constant.value(values)))
            place += positions.BEYOND if bound.operator in (">", "<=") else b""
            low, high = (max(low, place), high) if bound.operator[0] == ">" else (low, min(high, place))
    return low, high


def _combinations(
    choices: list[tuple[Constant, ...]] | None, value_sets: Sequence[Sequence[Any]]
) -> list[tuple[Any, ...]] | None:
    if choices is None or (len(choices) > 1 and prod(map(len, choices)) > _MAX_COMBINATIONS):
        return None
    found: list[tuple[Any, ...]] = []
    for values in value_sets:
        found += product(*[[constant.value(values) for constant in one] for one in choices])
    return found
