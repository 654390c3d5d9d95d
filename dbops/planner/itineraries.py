"""The order in which the node that was asked fetches a statement's tables, so that the rows of one lead to the next.

A table that follows another is read like any other, under one more condition, `column = parameter`. The other's rows
give the values of that parameter, and all of them go to each fragment in one request.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import ceil, inf, prod
from typing import Any, NamedTuple, TypeAlias

from dbops.model.connection_state import COUNTS
from dbops.model.needs import MAX_KEY_LOCKS, Attempt, Steps
from dbops.model.schema import LOCAL, REPLICATED, Table, quote
from dbops.planner.accesses import Access, accesses
from dbops.planner.analysis import Statement
from dbops.planner.costs import FEW_ROWS, LOOKUP, MOVE, choose, first_count
from dbops.planner.estimates import Estimates
from dbops.planner.expressions import Constant, Expression, Nest, Variable, joined, variables_in, written
from dbops.planner.paths import Route, Search, search_for
from dbops.planner.reach import Reach
from dbops.planner.statistics import Sample, Statistics
from dbops.planner.ties import Tie, ties
from dbops.planner.tree import Source
from dbops.storage.layout import HIDDEN
from dbops.syntax.rowids import rowid_names
from dbops.syntax.text import Query

_MAX_KEYS, _MAX_LISTED = 10_000, 2000
_LEAST_BUDGET = 5 * FEW_ROWS * LOOKUP  # Starting again has its own cost.
_LEEWAY = 1.5  # It is never given up for costing only so many times what was expected.
_MANY_USES, _SMALL_ROWS = 8, 1000  # With so many tables, a section for each takes longer than gathering so many rows.

_Firsts: TypeAlias = Mapping[Access, Sequence[int]]  # Stop.counts, for those that are to have any.


class Lead:
    """How one use of a table follows another."""

    def __init__(self, tie: Tie, own: Access, leading: Reach, first_number: int) -> None:
        (self._reach,), self._own, self._first_number = own.reaches, own, first_number
        self.table = leading.table
        self.columns = {ours: theirs for ours, theirs in tie.columns.items() if not self._is_fixed(ours)}
        self.leading = leading
        self._listing: dict[tuple[int, ...], Access] = {}  # By the lengths of its lists.

    @cached_property
    def subject(self) -> tuple[int, ...]:
        """The same for all leads that ask one table by the same columns."""
        return self._own.table.id, *(self._reach.source.places[each] for each in self.columns)

    @property
    def takes_all(self) -> bool:
        """It fetches every row that has its values."""
        return not self._reach.conditions

    def _is_fixed(self, variable: Variable) -> bool:
        return len(self._reach.pinned.get(self._reach.source.places[variable], ())) == 1

    def _narrowed(self, conditions: Iterator[Expression]) -> Access:
        reach = Reach(self._reach.source, [*self._reach.conditions, *conditions])
        return replace(self._own, reaches=[reach], search=None)

    @cached_property
    def access(self) -> Access:
        """For one set of values of the columns."""
        access = self._narrowed(
            (each, "=", Constant(f"?{n}")) for n, each in enumerate(self.columns, self._first_number)
        )
        access.search = search_for(access.reaches[0])
        return access

    @property
    def is_direct(self) -> bool:
        """A key or a global index tells where the rows are. Otherwise all the values go to every fragment."""
        return self.access.is_keyed or bool(self.access.search)

    @cached_property
    def is_scan(self) -> bool:
        """Not even inside a fragment does a key or an index find the rows."""
        return not (self.is_direct or self._served_by(_inside(self.access)))

    @cached_property
    def route(self) -> Route:
        """Of its search, the one that uses most of its columns."""
        assert self.access.search
        return max(self.access.search.routes, key=lambda route: len(self._served_by(route)))

    def _served_by(self, route: Route) -> list[Variable]:
        served = variables_in(*(each for path in route for each in path.ranges.served))
        return [each for each in self.columns if each in served]

    @cached_property
    def located(self) -> list[Variable]:
        """Those of its columns that narrow what is fetched."""
        if self.access.search:
            return self._served_by(self.route)
        if not self.is_direct:
            return self._served_by(_inside(self.access)) or list(self.columns)
        (reach,) = self.access.reaches
        return [
            each for each in self.columns if reach.source.places[each] in identity_of(reach.table)[: reach.key_length]
        ]

    @cached_property
    def query(self) -> Query:
        """The values, from the leading table's rows in the scratch database."""
        source = self.leading.source
        names: dict[Any, str] = {each: quote(each.label) for each in source.variables}
        if source.has_hidden_key:
            names[source.variables[HIDDEN]] = rowid_names(self.table)[0]
        conditions = [*self.leading.conditions, *((each, "NOTNULL") for each in self.columns.values())]
        items, condition = (
            map(names.__getitem__, self.columns.values()),
            written(joined("AND", conditions), names.__getitem__),
        )
        return Query.of(f"SELECT DISTINCT {', '.join(items)} FROM {quote(self.table.name)} WHERE {condition}")

    def given(self, values: Sequence[Any], found: Sequence[Sequence[Any]]) -> tuple[Access, list[Sequence[Any]]]:
        """What to fetch for the rows of `query`, with its sets of parameters."""
        values = [*values, *[None] * (self._first_number - 1 - len(values))]
        if self.is_direct:
            return self.access, [[*values, *row] for row in found]
        lists = [_padded(list(dict.fromkeys(each))) for each in zip(*found, strict=True)]
        if not (access := self._listing.get(lengths := tuple(map(len, lists)))):
            numbers = count(self._first_number)
            marks = [Nest(joined(",", [(Constant(f"?{next(numbers)}"),) for _ in each])) for each in lists]
            access = self._narrowed((each, "IN", nest) for each, nest in zip(self.columns, marks, strict=True))
            if sum(lengths) <= MAX_KEY_LOCKS:
                self._listing[lengths] = access
        return access, [[*values, *(value for each in lists for value in each)]]


def _padded(values: list[Any]) -> list[Any]:
    """To a power of two, so that few texts serve all lengths."""
    return values + values[-1:] * ((1 << (len(values) - 1).bit_length()) - len(values))


def _inside(access: Access) -> Route:
    """The key or index inside each fragment that its equalities use most, if any."""
    paths = Search(access.reaches[0], []).inside if len(access.reaches) == 1 else []
    return sorted((path for path in paths if path.ranges.pinned), key=lambda path: path.narrows)[-1:]


class Stop(NamedTuple):
    access: Access
    is_shared: bool = False  # Its table has other stops too, so a row may come twice.
    lead: Lead | None = None
    most_keys: int = 0  # With more from its lead, it is better off without one.
    counts: Sequence[int] = ()  # If it takes only the access's `first_rows`: how many of each.
    price: float = 0  # Of each of its lead's keys, with the lookups that its rows lead to.
    cost_alone: float = 0  # Without its lead.


class Itinerary(NamedTuple):
    stops: Sequence[Stop]
    samples: Sequence[Sample] = ()
    is_short: bool = False  # It is cheaper than any plan with sections.
    budget: float = inf  # That no longer holds once a stop turns out to cost more than this.


class _Way(NamedTuple):
    cost: float
    fetched: float  # Rows.
    stop: Stop
    is_scan: bool = False
    keys: float = 0  # From its lead.


def identity_of(table: Table) -> list[int]:
    """The columns by which a row that comes twice is known."""
    return list(table.key or [HIDDEN])


class _Planner:
    """One statement's."""

    def __init__(self, statement: Statement) -> None:
        self.wholes = statement.derived(accesses)
        self.plain = Itinerary([Stop(each) for each in self.wholes])
        self.reaches = {reach.source: reach for each in self.wholes for reach in each.reaches}
        self.sampled = [each.table for each in self.wholes if each.table.placement != LOCAL and each.reaches]
        self._alone = {source: stop for each in self.wholes for source, stop in self._stops_of(each)}
        self._leads: dict[Source, list[tuple[Source, Lead]]] = {}
        first_number = len(statement.parameters.names) + 2 + len(COUNTS)
        for tie in ties(statement) if len(self.reaches) > 1 else ():
            own, leading = self._alone.get(tie.led), self.reaches.get(tie.leading)
            if not (own and leading) or leading.table.placement == LOCAL or own.access.is_point:
                continue
            if (lead := Lead(tie, own.access, leading, first_number)).columns:
                self._leads.setdefault(tie.leading, []).append((tie.led, lead))
        self.has_leads = bool(self._leads)
        self._inside = {stop.access for stop in self._alone.values() if _inside(stop.access)}
        self.has_search = bool(self._inside) or any(stop.access.search for stop in self._alone.values())
        shared = [stop.access for source, stop in self._alone.items() if stop.is_shared and self._leads_surely(source)]
        self.topped = [access for access in [*self.wholes, *shared] if access.first_rows]
        self.bounded = self.bounded_by({})
        self.latest: tuple[object, Itinerary] | None = None

    @staticmethod
    def _stops_of(whole: Access) -> Iterator[tuple[Source, Stop]]:
        """For each use that can be fetched by itself."""
        if whole.table.placement in (LOCAL, REPLICATED):
            return
        if len(whole.reaches) == 1:
            yield whole.reaches[0].source, Stop(whole)
        elif not whole.is_keyed and (whole.table.key or not whole.table.partition):
            columns = list(dict.fromkeys([*whole.columns, *identity_of(whole.table)]))
            whole = replace(whole, columns=columns, has_rowids=whole.has_rowids or not whole.table.key)
            for reach in whole.reaches:
                access = replace(whole, reaches=[reach])
                access.search = search_for(reach)
                yield reach.source, Stop(access, is_shared=True)

    def _leads_surely(self, source: Source) -> bool:
        """Another use of its table may bring rows that tie with its first. Those must not lead anywhere new."""
        leads, tops = self._leads.get(source, ()), self._alone[source].access.first_rows
        led_by = [source.places[each] for _, lead in leads for each in lead.columns.values()]
        if all(top.decides(led_by) for top in tops):
            return True
        others = [each for each in self.reaches if each.table is source.table and each is not source]
        return all(
            [led] == others and all(led.places[a] == source.places[b] for a, b in lead.columns.items())
            for led, lead in leads
        )

    def bounded_by(self, firsts: _Firsts) -> Itinerary | None:
        """If each table has one row for each key or leading row, or few first rows, statistics have nothing to add."""

        def is_bounded(stop: Stop) -> bool:
            return _finds_one(stop.access) or 0 < sum(stop.counts) <= FEW_ROWS

        stops = [
            each
            for each in _counted(self.plain.stops, firsts)
            if is_bounded(each) or each.access.table.placement == REPLICATED
        ]
        whole = {stop.access.table for stop in stops}
        stops += [
            each
            for each in _counted(self._alone.values(), firsts)
            if each.access.table not in whole and is_bounded(each)
        ]
        done = {reach.source for stop in stops for reach in stop.access.reaches}
        for stop in stops:  # It grows meanwhile.
            for reach in stop.access.reaches if stop.lead or is_bounded(stop) else ():
                for source, lead in self._leads.get(reach.source, ()):
                    if source not in done and _finds_one(lead.access):
                        done.add(source)
                        stops.append(self._alone[source]._replace(lead=lead, most_keys=_MAX_KEYS))
        is_complete = len(done) == len(self.reaches) and all(each.reaches for each in self.wholes)
        return Itinerary(stops, is_short=True) if is_complete else None

    def cheapest(
        self, estimates: Estimates, samples: Mapping[Table, Sample], rows: Mapping[Source, float], firsts: _Firsts
    ) -> Itinerary:
        """`rows` are those that pass each use's own conditions."""
        split = {stop.access.table for stop in self._alone.values() if stop.is_shared}
        split -= {access.table for access in self.wholes if access in firsts}
        while True:
            ways = self._greedy(estimates, samples, rows, split, firsts)
            if not (scanned := split.intersection(way.stop.access.table for way in ways if way.is_scan)):
                return self._judged(ways, samples)
            split -= scanned  # One scan serves all its uses.

    def _greedy(
        self,
        estimates: Estimates,
        samples: Mapping[Table, Sample],
        rows: Mapping[Source, float],
        split: set[Table],
        firsts: _Firsts,
    ) -> list[_Way]:
        """The cheapest next, since its rows may make others cheaper."""
        stops = [each for each in self.plain.stops if each.access.table not in split]
        stops += [each for each in self._alone.values() if each.access.table in split]
        own = {
            stop.access: _own_way(stop, samples.get(stop.access.table), rows, stop.access in self._inside)
            for stop in _counted(stops, firsts)
        }
        order = count()
        waiting = [(way.cost, next(order), way) for way in own.values()]
        heapq.heapify(waiting)
        ways: dict[Access, _Way] = {}
        while waiting:
            way = heapq.heappop(waiting)[-1]
            if ways.setdefault(way.stop.access, way) is not way:
                continue
            for reach in way.stop.access.reaches:
                for source, lead in self._leads.get(reach.source, ()):
                    if (alone := own.get(self._alone[source].access)) and alone.stop.access not in ways:
                        leading = min(way.fetched, rows[reach.source])
                        if led := _led_way(alone, lead, leading, estimates, samples):
                            heapq.heappush(waiting, (led.cost, next(order), led))
        return list(ways.values())

    def _judged(self, ways: Sequence[_Way], samples: Mapping[Table, Sample]) -> Itinerary:
        """Sections can follow primary keys too, but they scan where a global index would serve."""
        ways = _priced(ways)
        itinerary = Itinerary([way.stop for way in ways], list(samples.values()))
        if any(way.stop.access.table not in samples for way in ways):
            return itinerary
        searched = [way.stop for way in ways if way.stop.counts or (way.stop.lead or way.stop).access.search]
        spared = sum(samples[stop.access.table].rows for stop in searched)
        moved = [way for way in ways if way.stop.access.table.placement != REPLICATED]
        is_led = bool(searched) or not any(way.is_scan for way in moved)
        if len(self.reaches) >= _MANY_USES:
            is_led, moved = True, [way for way in moved if not way.is_scan or way.fetched > _SMALL_ROWS]
        large = [way for way in moved if way.fetched > FEW_ROWS]
        is_short = is_led and sum(way.fetched for way in large) <= spared / LOOKUP
        expected = max((way.keys * way.stop.price for way in ways), default=0)
        return itinerary._replace(is_short=is_short, budget=max(spared, _LEAST_BUDGET, _LEEWAY * expected))


def _priced(ways: Sequence[_Way]) -> list[_Way]:
    """More keys than expected mean more for all later stops, so an itinerary can be given up before it is long."""
    later: dict[Source, float] = {}  # The cost of what follows each use.
    priced = []
    for way in reversed(ways):
        stop = way.stop
        if lead := stop.lead:
            following = sum(later.get(reach.source, 0) for reach in stop.access.reaches)
            stop = stop._replace(price=stop.price + following / way.keys)
            if stop.cost_alone > _LEAST_BUDGET:  # Or else it can do without its lead.
                source = lead.leading.source
                later[source] = later.get(source, 0) + way.keys * stop.price
        priced.append(way._replace(stop=stop))
    return priced[::-1]


def _counted(stops: Iterable[Stop], firsts: _Firsts) -> list[Stop]:
    return [stop._replace(counts=firsts.get(stop.access, ())) for stop in stops]


def _finds_one(access: Access) -> bool:
    return access.is_point or bool(access.search and access.search.finds_one)


def _own_way(stop: Stop, sample: Sample | None, rows: Mapping[Source, float], is_inside: bool) -> _Way:
    access = stop.access
    if sample is None:
        return _Way(0, inf, stop, is_scan=True)
    fetched = sum(rows[reach.source] for reach in access.reaches)
    if stop.counts:
        fetched = min(fetched, sum(stop.counts))
    if access.search or stop.counts:
        return _Way(fetched * LOOKUP, fetched, stop)
    if access.is_keyed or is_inside or access.table.placement == REPLICATED:
        return _Way(fetched * MOVE, fetched, stop)
    return _Way(max(sample.rows + fetched * MOVE, FEW_ROWS * LOOKUP), fetched, stop, is_scan=True)


def _led_way(
    alone: _Way, lead: Lead, leading: float, estimates: Estimates, samples: Mapping[Table, Sample]
) -> _Way | None:
    if not lead.located:
        return None
    size, keys = samples[lead.access.table].rows, estimates.groups(lead.columns.values(), leading)
    distinct = [estimates.distinct_beside(each, lead.columns[each]) for each in lead.located]
    # Columns that refer to the leading table together are far from independent.
    combinations = max(min(prod(distinct), samples[lead.table].rows), *distinct)
    each = 1 if _finds_one(lead.access) else max(size / combinations, 1)
    if lead.is_scan:
        each *= alone.fetched / max(size, 1)
    price = LOOKUP + each * (LOOKUP if lead.access.search else MOVE)
    cost = max(size + keys * price, FEW_ROWS * LOOKUP) if lead.is_scan else keys * price
    most = min(max(alone.cost / price, FEW_ROWS), _MAX_KEYS if lead.is_direct else _MAX_LISTED / len(lead.columns))
    stop = alone.stop._replace(lead=lead, most_keys=int(most), counts=(), price=price, cost_alone=alone.cost)
    return _Way(cost, keys * each, stop, lead.is_scan, keys) if keys <= most and cost < alone.cost else None


def plain(statement: Statement) -> Itinerary:
    """Each table by its own conditions."""
    return statement.derived(_Planner).plain


def itinerary_for(attempt: Attempt, statement: Statement, values: Sequence[Any], stretch: int = 0) -> Steps[Itinerary]:
    """With `stretch`, a table that drives the statement's order may give only so many times the rows of its LIMIT."""
    planner, firsts = statement.derived(_Planner), dict[Access, Sequence[int]]()
    for access in planner.topped:
        counts = []
        for top in access.first_rows:
            if top.is_tentative and stretch:
                stretch *= yield from _dilution(
                    attempt, [each for each in planner.reaches.values() if each.table is not access.table], values
                )
            counts.append((yield from first_count(attempt, top, values, access.columns, stretch)))
        firsts |= {access: counts} if all(counts) else {}
    plain = Itinerary(_counted(planner.plain.stops, firsts)) if firsts else planner.plain
    if len(planner.reaches) < 2:
        is_short = len(plain.stops) == 1 and (yield from _is_near(attempt, plain.stops[0], values))
        return plain._replace(is_short=True) if is_short else plain
    if bounded := planner.bounded or (firsts and stretch < 2 and planner.bounded_by(firsts)):
        return bounded
    is_keyed = all(each.is_keyed or each.table.placement == REPLICATED for each in planner.wholes)
    has_choices = planner.has_leads or planner.has_search or is_keyed or len(planner.reaches) >= _MANY_USES
    if not (has_choices or firsts) or any(map(attempt.catalog.is_imaginary, planner.sampled)):
        return plain
    samples = yield from attempt.shared(Statistics).of_all(attempt, planner.sampled, is_last=not statement.target)
    estimates = Estimates({sample.table.id: sample for sample in samples}, values)
    rows = {source: estimates.stored(reach).rows for source, reach in planner.reaches.items()}
    basis = samples, list(rows.values()), firsts
    if not planner.latest or planner.latest[0] != basis:
        planner.latest = (
            basis,
            planner.cheapest(estimates, dict(zip(planner.sampled, samples, strict=True)), rows, firsts),
        )
    return planner.latest[1]


def _dilution(attempt: Attempt, others: Sequence[Reach], values: Sequence[Any]) -> Steps[int]:
    """How many rows of a table it should take to get one past the conditions on the others."""
    reaches = [
        each for each in others if each.conditions and each.source.join == "INNER" and each.table.placement != LOCAL
    ]
    if not reaches or any(attempt.catalog.is_imaginary(each.table) for each in reaches):
        return 1
    samples = yield from attempt.shared(Statistics).of_all(attempt, [each.table for each in reaches], is_last=False)
    estimates = Estimates({sample.table.id: sample for sample in samples}, values)
    pairs = zip(reaches, samples, strict=True)
    return ceil(prod(max(sample.rows / estimates.stored(reach).rows, 1) for reach, sample in pairs))


def _is_near(attempt: Attempt, stop: Stop, values: Sequence[Any]) -> Steps[bool]:
    """For the only use of a table in a statement. One section does as well where fragments come in the right order."""
    access = stop.access
    if stop.counts:
        top = access.first_rows[0]
        return bool(top.search.routes) or top.is_extreme or top.is_tentative or not top.direction(values)
    return bool(access.search and (yield from choose(attempt, access.search, [values], access.columns)).route)
