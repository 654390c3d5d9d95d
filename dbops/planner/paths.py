"""The ways to the rows that one use of a table needs: through which indexes, and in which order they come."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from typing import Any, TypeAlias

from dbops.model.schema import Index, fold
from dbops.planner.comparisons import NOT_NULL, Comparison, Guards, Subject, comparisons_in, guards_for
from dbops.planner.expressions import Expression, Unplannable, as_variable, conjuncts, disjuncts
from dbops.planner.phrases import nested
from dbops.planner.ranges import Interval, Ranges
from dbops.planner.reach import Reach
from dbops.planner.reader import read
from dbops.planner.scopes import Scope
from dbops.planner.tree import Source, Term
from dbops.storage.layout import HIDDEN
from dbops.syntax.statement import parse
from dbops.syntax.text import Parameters

_MAX_BRANCHES = 100  # Of an OR.


class Path:
    """Through one index, or with None through the primary key, to the rows that pass all the reach's conditions."""

    def __init__(self, reach: Reach, index: Index | None, terms: Sequence[Subject], order: Sequence[Term]) -> None:
        self.reach, self.index, self.ranges = reach, index, Ranges(terms, reach.comparisons)
        self.implied: list[Expression] = []  # The conditions that say a row is in a partial index.
        self.depth = self.ranges.pinned  # So many terms of the index decide the order within an interval.
        self.is_descending = self.parts_nulls = False
        rest = list(dropwhile(self._follows, order))
        self.is_sorted = not rest
        # Entries with equal values lie in the order of an integer key, except that negative keys come last.
        self.sorts_ties = bool(index and rest) and self.depth == len(terms) and self._is_key(rest[0])
        if self.sorts_ties:
            self.is_descending = rest[0].is_descending

    def _follows(self, term: Term) -> bool:
        ranges, subject = self.ranges, Subject.of(term.expression)
        if any(ranges.is_term(at, subject) for at in range(self.depth)):
            return True
        is_usual = term.is_descending != term.has_nulls_first
        can_follow = self.depth == ranges.pinned or (is_usual and term.is_descending == self.is_descending)
        if not (can_follow and ranges.is_term(self.depth, subject)):
            return False
        self.is_descending, self.parts_nulls = term.is_descending, self.parts_nulls or not is_usual
        self.depth += 1
        return True

    def _is_key(self, term: Term) -> bool:
        table, has_direction = self.reach.table, self.depth > self.ranges.pinned
        is_key = table.has_integer_key and [Subject.of(term.expression)] == self.reach.subjects(table.key)
        return is_key and not (has_direction and term.is_descending != self.is_descending)

    @property
    def sorts(self) -> bool:
        """Whether it gives at least the start of the order."""
        return self.depth > self.ranges.pinned or self.sorts_ties

    @property
    def narrows(self) -> float:
        return self.ranges.narrows + 0.25 * bool(self.implied)

    @property
    def finds_one(self) -> bool:
        """For each combination of values."""
        return self.ranges.pins_all and (self.index is None or self.index.is_unique)

    @cached_property
    def is_exact(self) -> bool:
        """Every row that it leads to passes."""
        return set(self.reach.conditions) <= set(self.ranges.settled)

    @cached_property
    def held(self) -> dict[int, int]:
        """By column, the term of the index that is just that column."""
        places: dict[Any, int] = self.reach.source.places
        variables = [as_variable(term.expression) for term in self.ranges.terms]
        return {places[variable]: at for at, variable in enumerate(variables) if variable}

    def covers(self, columns: Sequence[int]) -> bool:
        """Whether an entry has these columns of its row."""
        return self.index is not None and set(columns) <= {*self.held, *(self.reach.table.key or [HIDDEN])}

    def intervals(self, values: Sequence[Any]) -> list[Interval]:
        """Each is in order by itself. Raises Unserved."""
        found = self.ranges.intervals(values)
        return [part for each in found for part in each.with_nulls_apart()] if self.parts_nulls else found


Route: TypeAlias = Sequence[Path]  # Together, they lead to all the rows.


@dataclass(eq=False)
class Search:
    """What there is to choose from, by cost."""

    reach: Reach
    routes: Sequence[Route]  # Through global indexes. The most promising comes first.
    order: Sequence[Term] = ()

    @cached_property
    def finds_one(self) -> bool:
        return bool(self.routes) and all(path.finds_one and not path.ranges.guards for path in self.routes[0])

    @cached_property
    def inside(self) -> list[Path]:
        """What SQLite has inside a fragment to make a scan short."""
        return list(_paths(self.reach, self.order, is_global=False))


def search_for(reach: Reach) -> Search | None:
    """None if its key is enough, or no index helps."""
    routes = [] if reach.is_keyed else routes_for(reach)
    return Search(reach, routes) if routes else None


def routes_for(reach: Reach, order: Sequence[Term] = ()) -> list[Route]:
    routes: list[Route] = [[path] for path in _useful(reach, order)]
    for condition in reach.conditions:
        branches = disjuncts(condition)
        if 1 < len(branches) <= _MAX_BRANCHES and not reach.comparisons[condition]:
            others = [each for each in reach.conditions if each is not condition]
            narrower = [Reach(reach.source, [*conjuncts(branch), *others]) for branch in branches]
            best = [max(_useful(each, order), key=_promise, default=None) for each in narrower]
            routes += [list(filter(None, best))] if all(best) else []
    return sorted(routes, key=lambda route: min(map(_promise, route)), reverse=True)


def _promise(path: Path) -> tuple[bool, float, int]:
    return path.finds_one, path.narrows, path.depth


def _useful(reach: Reach, order: Sequence[Term]) -> list[Path]:
    if reach.is_point and reach.table.key and reach.table.global_indexes:
        return [Path(reach, None, reach.subjects(reach.table.key), order)]
    return [path for path in _paths(reach, order, is_global=True) if path.narrows or path.sorts]


def _paths(reach: Reach, order: Sequence[Term], *, is_global: bool) -> Iterator[Path]:
    table = reach.table
    if not is_global and (table.key or reach.source.has_hidden_key):
        yield Path(reach, None, reach.subjects(table.key or [HIDDEN]), order)
    for index in table.lookups:
        if bool(index.entries) == is_global and not (index.draft or index.is_opaque):
            with suppress(Unplannable):
                yield from _through(reach, index, order)


def _through(reach: Reach, index: Index, order: Sequence[Term]) -> Iterator[Path]:
    table, source = reach.table, reach.source
    if index.name:
        expressions = [Subject.of(_bound(source, sql)).expression for sql in table.terms(index)]
    else:
        expressions = [each.expression for each in reach.subjects(table.places(index))]
    path = Path(reach, index, list(map(Subject, expressions, index.collations)), order)
    for required in conjuncts(_bound(source, sql)) if (sql := table.condition(index)) else ():
        if not (found := next(_implying(required, reach.comparisons), None)):
            return
        path.implied.append(found[0])
        path.ranges.guards += found[1]
    yield path


def _bound(source: Source, sql: str) -> Expression:
    """Part of an index's definition, with the variables of this use of its table."""
    assert source.table

    def no_query(*_: object) -> Any:
        raise Unplannable("a subquery")

    named = replace(source, alias=fold(source.table.name), merged=set())
    return read(nested(parse(f"SELECT {sql}").words)[1:], Scope(Parameters((), {}), (), no_query, sources=[named]))


def _implying(
    required: Expression, comparisons: Mapping[Expression, Sequence[Comparison]]
) -> Iterator[tuple[Expression, Guards]]:
    """By SQLite's two rules: a condition is the required one or a branch of it, or it cannot hold for a NULL."""
    for branch in dict.fromkeys([required, *disjuncts(required)]):
        wanted = [each.subjects[0].expression for each in comparisons_in(branch) if each.operator == NOT_NULL]
        for condition, own in comparisons.items():
            known = [each.subjects[0].expression for each in own if each.operator != "IS"]
            pairs = [(branch, condition), *((one, other) for one in wanted for other in known)]
            yield from ((condition, guards) for pair in pairs if (guards := guards_for(*pair)) is not None)
