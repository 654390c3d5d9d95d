"""Choosing between a scan and the routes through indexes. The unit of cost is one row that a fragment scans."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from dbops.model.needs import Attempt, Steps
from dbops.planner.comparisons import all_hold
from dbops.planner.estimates import Estimates
from dbops.planner.expressions import variables_in
from dbops.planner.paths import Path, Route, Search
from dbops.planner.statistics import Sample, Statistics
from dbops.planner.tops import Top

MOVE = 20  # Bringing a row that a scan has found to the gateway.
_ENTRY = 50  # The same for an entry of an index, and making a row of it.
LOOKUP = 200  # Bringing an entry, and then its row.
_FRAGMENT = 2000  # Asking one.
_LONG_SCAN = 40_000  # Its snapshots and background jobs, and the locks that keep every writer out.
FEW_ROWS = _LONG_SCAN // LOOKUP  # So many are looked up, however small the table.
_MAX_ENTRIES = 50_000  # They are held in memory,
MAX_HELD_BYTES = 16 * 2**20  # as are first rows.


class Choice(NamedTuple):
    route: Route = ()  # Empty: scan.
    most: int = _MAX_ENTRIES  # If there turn out to be more entries, a scan is cheaper after all.
    expected: float = 0  # Entries, if statistics were asked.


def choose(
    attempt: Attempt,
    search: Search,
    value_sets: Sequence[Sequence[Any]],
    columns: Sequence[int] | None = None,
    count: float = inf,
) -> Steps[Choice]:
    """`columns`: those that an index would have to cover. `count`: only so many rows are needed, in the order."""
    routes = [route for route in search.routes if all(_is_open(attempt, path, value_sets, count) for path in route)]
    if not (routes and value_sets):
        return Choice()
    for route in routes:  # Statistics have nothing to add to these.
        is_direct = all((path.is_sorted or path.sorts_ties) and path.is_exact for path in route)
        if is_direct and count * sum(path.ranges.combinations for path in route) <= FEW_ROWS:
            return Choice(route)
        if all(path.finds_one for path in route):
            return Choice(route, _MAX_ENTRIES + len(value_sets))
    if len(value_sets) > 1 and len(routes) == 1:
        return Choice(routes[0], _MAX_ENTRIES + len(value_sets))
    costs = _Costs((yield from _sample(attempt, search)), value_sets[0], columns, count)
    cost, route = min(((costs.of(each), each) for each in routes), key=lambda pair: pair[0])
    if len(value_sets) > 1:  # No one filter would serve a scan, so all the table's rows would travel.
        return Choice(route, _MAX_ENTRIES + len(value_sets))
    price = costs.price(route)
    scan = min(costs.of_scan(search, len(attempt.catalog.fragments_of(search.reach.table))), _MAX_ENTRIES * price)
    # An estimate is rough, and giving up wastes what was read.
    return Choice(route, min(int(2 * scan / price), _MAX_ENTRIES), cost / price) if cost <= scan else Choice()


def first_count(attempt: Attempt, top: Top, values: Sequence[Any], columns: Sequence[int], stretch: int) -> Steps[int]:
    """How many first rows to fetch. 0 if that is not the way. A tentative top takes `stretch` times its LIMIT."""
    table = top.reach.table
    count = top.counts(values)[1] * (stretch if top.is_tentative else 1)
    if not count or attempt.catalog.is_imaginary(table):
        return 0
    if count > FEW_ROWS:
        sample, fragments = (yield from _sample(attempt, top.search)), attempt.catalog.fragments_of(table)
        is_dear = top.is_sorted_inside and count * LOOKUP > 2 * (sample.rows + _LONG_SCAN)  # Else `choose` tells.
        if is_dear or count * len(fragments) * sum(sample.widths) > MAX_HELD_BYTES:
            return 0
    return (
        count if top.is_sorted_inside or (yield from choose(attempt, top.search, [values], columns, count)).route else 0
    )


def _sample(attempt: Attempt, search: Search) -> Steps[Sample]:
    return (yield from attempt.shared(Statistics).of_all(attempt, [search.reach.table], is_last=False))[0]


def _is_open(attempt: Attempt, path: Path, value_sets: Sequence[Sequence[Any]], count: float) -> bool:
    catalog = attempt.catalog
    if count < inf and path.index and catalog.is_imaginary(catalog.schema.by_id[path.index.entries]):
        return False  # Its entries are at the gateway, in no order.
    return not path.ranges.guards or all(all_hold(path.ranges.guards, values) for values in value_sets)


class _Costs:
    def __init__(self, sample: Sample, values: Sequence[Any], columns: Sequence[int] | None, count: float) -> None:
        self._sample, self._columns, self._count = sample, columns, count
        self._estimates, self._values = Estimates({sample.table.id: sample}, values), values

    def of(self, route: Route) -> float:
        return sum(map(self._rows, route)) * self.price(route)

    def price(self, route: Route) -> int:
        """Of each entry. A walk must count the rows that pass, so it cannot leave any condition for later."""
        if self._columns is None or (self._count < inf and not all(path.is_exact for path in route)):
            return LOOKUP
        return _ENTRY if all(path.covers(self._columns) for path in route) else LOOKUP

    def of_scan(self, search: Search, fragments: int) -> float:
        is_limited = self._count < inf
        useful = [path for path in search.inside if path.narrows or path.sorts or (is_limited and path.is_sorted)]
        rows = min([self._sample.rows, *map(self._rows, useful)])
        return rows + _FRAGMENT * fragments + _LONG_SCAN * (rows >= self._sample.rows or not is_limited)

    def _rows(self, path: Path) -> float:
        """That it reads."""
        reach, ranges, estimates = path.reach, path.ranges, self._estimates
        if path.finds_one:
            return ranges.combinations
        found = estimates.passing(reach, [*ranges.admitted(self._values), *path.implied])
        if self._count == inf or not (path.sorts or path.is_sorted):
            return found
        needed = self._count * ranges.combinations
        if not path.is_exact:
            needed *= found / max(estimates.passing(reach, reach.conditions), 1)
        if not (path.is_sorted or path.sorts_ties):  # All that tie with the last must be read too.
            sorting = [term.expression for term in ranges.terms[ranges.pinned : path.depth]]
            needed += found / estimates.groups(variables_in(*sorting), found)
        return min(found, needed)
