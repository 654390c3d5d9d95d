"""Finding rows by key or through an index: for a statement's conditions, and for values that must be unique."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from dbops.executor import reads
from dbops.executor.covering import row_maker
from dbops.model import keys, positions
from dbops.model.catalog import Catalog, Group
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import EXCLUSIVE, MAX_KEY_LOCKS, SHARED, Attempt, Fetch, Lock, Read, Restart, Sink, Steps, Work
from dbops.model.packing import length, pack, unpack
from dbops.model.schema import Index, Table
from dbops.planner import costs
from dbops.planner.accesses import Access, whole_rows
from dbops.planner.comparisons import Unserved
from dbops.planner.paths import Path
from dbops.planner.ranges import Interval
from dbops.planner.reach import Place, places_of
from dbops.storage.batches import Batcher, marks
from dbops.storage.changes import Row
from dbops.storage.layout import column_name
from dbops.storage.scans import Scan
from dbops.txn import index_entries as entries
from dbops.txn import index_values
from dbops.txn.index_entries import Locator

_Result = TypeVar("_Result")

_MAX_SOUGHT_BYTES = 15 * 2**20  # A scan has each value at both ends of an interval, and must fit in one frame.
_MAX_IN_STEP = 500  # More keys than this are encoded and placed in the background.


def sized(count: int, call: Callable[[], _Result]) -> Steps[_Result]:
    """Calls this within the step, unless it has to go through many keys."""
    return (yield Work(call)) if count > _MAX_IN_STEP else call()


def locate(
    attempt: Attempt, access: Access, value_sets: Sequence[Sequence[Any]], covered: Sink | None = None
) -> Steps[dict[Group, Place] | None]:
    """The keys of its rows, for any of these parameters. None if they are better scanned.

    With `covered`, a row that an index has all of may go there instead. Only its entry is locked then.
    """
    if access.is_point or (access.is_keyed and access.query_for(value_sets) is access.unfiltered):

        def named() -> dict[Group, Place]:
            prefixes = [key for reach in access.reaches for key in reach.prefixes(value_sets)]
            return places_of(attempt.catalog, access.table, prefixes)

        return (yield from sized(len(value_sets), named))
    if not access.search:
        return None
    choice = yield from costs.choose(attempt, access.search, value_sets, access.columns if covered else None)
    try:
        return (yield from _follow(attempt, access, value_sets, choice, covered)) if choice.route else None
    except Unserved:
        return None


def _follow(
    attempt: Attempt, access: Access, value_sets: Sequence[Sequence[Any]], choice: costs.Choice, covered: Sink | None
) -> Steps[dict[Group, Place] | None]:
    catalog, found, count, size_bytes = attempt.catalog, list[tuple[Path, bytes]](), 0, 0
    is_covered = covered and all(path.covers(access.columns) for path in choice.route)

    def are_too_many() -> bool:
        return count > choice.most or size_bytes > costs.MAX_HELD_BYTES

    def take(path: Path, batch: bytes) -> None:
        nonlocal count, size_bytes
        count, size_bytes = count + length(batch), size_bytes + len(batch)
        found.extend([] if are_too_many() else [(path, batch)])

    def plan(path: Path) -> dict[Group, list[Interval]]:
        assert path.index
        return spread(catalog, path.index, [each for values in value_sets for each in path.ranges.intervals(values)])

    wanted = []
    for path in choice.route:
        if path.index:
            for group, own in (
                yield from sized(len(value_sets) * path.ranges.combinations, partial(plan, path))
            ).items():
                wanted.append(entry_read(attempt, path.index, group, own, partial(take, path), limit=choice.most + 1))
    if wanted:
        yield Fetch(wanted, is_last=False)
    if are_too_many():
        return None

    def sort_out() -> tuple[dict[Group, Place], list[Row]]:
        rows: dict[bytes, Any] = {}  # By locator. None: it is to be looked up.
        for path, batch in found:
            row_of = row_maker(path, access.columns) if is_covered else lambda _: None
            rows |= {entry[-1]: row_of(entry) for entry in unpack(batch)}
        locators = [Locator(*unpack(each)) for each, row in rows.items() if row is None]
        locators += [each for path in choice.route if not path.index for each in named_by(path, value_sets)]
        return located(catalog, access.table, locators), list(filter(None, rows.values()))

    places, rows = yield from sized(count, sort_out)
    if covered:
        yield from give(rows, len(rows), covered)
    return places


def give(rows: Iterable[Row], count: int, sink: Sink) -> Steps[None]:
    """Many rows take a step for each batch, as those of a scan do."""
    batcher = Batcher(rows)
    while not batcher.is_done and (yield from sized(count, batcher.take)):
        sink(batcher.last_packed())


def named_by(path: Path, value_sets: Sequence[Sequence[Any]]) -> list[Locator]:
    """For a path through the primary key."""
    table = path.reach.table
    places = [table.key.index(at) for at in table.partition]
    return [
        Locator(positions.position(table, [key[at] for at in places]), key) for key in path.reach.prefixes(value_sets)
    ]


def located(catalog: Catalog, table: Table, locators: Iterable[Locator]) -> dict[Group, Place]:
    listed, found = list(locators), dict[Group, Place]()
    for (position, key), lock_key in zip(listed, keys.lock_keys(table, [key for _, key in listed]), strict=True):
        if (group := positions.group_at(catalog, table, position)) not in found:
            found[group] = Place(position, {})
        prefixes = found[group].prefixes
        assert prefixes is not None
        prefixes[lock_key] = key
    return found


def spread(catalog: Catalog, index: Index, intervals: Iterable[Interval]) -> dict[Group, list[Interval]]:
    """By the fragments of the index that each overlaps."""
    table, found = catalog.schema.by_id[index.entries], dict[Group, list[Interval]]()
    for each in dict.fromkeys(intervals):
        low, high = positions.position(table, each.low), positions.position(table, each.high)
        for group in catalog.fragments_between(table, low, high):
            found.setdefault(group, []).append(each)
    return found


def entry_read(
    attempt: Attempt,
    index: Index,
    group: Group,
    intervals: Sequence[Interval],
    sink: Sink,
    *,
    limit: int = -1,
    is_descending: bool = False,
    mode: int = SHARED,
) -> Read:
    """Up to `limit` entries of each interval, in order. It locks all that could lie in them, in this fragment."""
    if sum([len(value) for _, low, high in intervals for value in (*low, *high)]) > 2 * _MAX_SOUGHT_BYTES:
        most = f"the limit of {_MAX_SOUGHT_BYTES >> 20} MiB, in which a zero byte counts twice"
        raise SqlError(f"the values to look up in an index are over {most}", "DataError")
    table = attempt.catalog.schema.by_id[index.entries]
    access, sql = _ordered(table, is_descending)
    padding, width = (b"",) * len(table.key), len(table.key)
    value_sets = [[*(low + padding)[:width], *(high + padding)[:width], limit] for _, low, high in intervals]
    is_few = len(intervals) <= MAX_KEY_LOCKS
    prefixes = dict.fromkeys([each.prefix for each in intervals]) if is_few else [()]
    starts = [keys.lock_key(table, prefix) for prefix in prefixes]
    reads.give_imaginary(attempt, access, group, starts, sink)
    scan, position = Scan([access.shape], sql, value_sets), positions.position(table, intervals[0].low)
    return Read(group, [Lock(key, mode) for key in starts], scan, sink, is_few, position=position)


@lru_cache(maxsize=256)
def _ordered(table: Table, is_descending: bool) -> tuple[Access, str]:
    access, names = whole_rows(table), list(map(column_name, table.key))
    key, edge = f"({', '.join(names)})", marks(len(names))
    order = ", ".join(name + " DESC" * is_descending for name in names)
    return access, f"{access.unfiltered.sql} WHERE {key} >= {edge} AND {key} < {edge} ORDER BY {order} LIMIT ?"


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
    found: list[Any] = []

    def sink(batch: bytes) -> None:
        found.extend(unpack(batch))

    if index.entries:
        by_group = yield from sized(len(wanted), partial(spread, attempt.catalog, index, map(Interval.of, wanted)))
        if probes := [entry_read(attempt, index, group, own, sink, mode=EXCLUSIVE) for group, own in by_group.items()]:
            yield Fetch(probes, is_last=False)
        return list(map(entries.locator_in, found))
    access, places, lookups = whole_rows(table), table.places(index), []
    tests = [f"{column_name(at)} = ? COLLATE {each}" for at, each in zip(places, index.collations, strict=True)]
    for group, own in positions.rows_by_group(attempt.catalog, table, list(wanted.values())).items():
        is_few = len(own) <= MAX_KEY_LOCKS
        held = [pack((index.columns, each)) for each, _ in entries.values_of(table, index, own)] if is_few else [b""]
        query = f"{access.unfiltered.sql} WHERE {' AND '.join(tests)}"
        scan = Scan([access.shape], query, [[row[at] for at in places] for row in own])
        reads.give_imaginary(attempt, access, group, [keys.lock_prefix(table)], sink)
        lookups.append(
            Read(group, [Lock(keys.lock_prefix(table) + each, EXCLUSIVE) for each in held], scan, sink, is_few)
        )
    if lookups:
        yield Fetch(lookups, is_last=False)
    return entries.locators_of(table, [row for each, row in entries.values_of(table, index, found) if each in wanted])
