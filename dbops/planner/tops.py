"""Uses of a table that need only its first rows in some order: for a LIMIT, or for min() and max()."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dbops.model.schema import LOCAL, RANGE
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.comparisons import Subject, Unserved, Value
from dbops.planner.expressions import (
    Constant,
    Expression,
    as_variable,
    calls_in,
    enclosed,
    subqueries_in,
    variables_in,
)
from dbops.planner.paths import Path, Search, routes_for
from dbops.planner.reach import Reach
from dbops.planner.tree import Bound, Limit, Select, Source, Term

MAX_ROWS = 50_000  # They are sorted in memory.
_ONE = Limit((Constant("1"),), (Constant("0"),))


@dataclass(eq=False)
class Top:
    reach: Reach
    order: Sequence[Term]
    limit: Limit
    # A join, a subquery or DISTINCT may drop some of its rows. Only the statement's result tells if they were enough.
    is_tentative: bool = False
    keeps_ties: bool = False  # Rows that tie may form a group, so it has all of them or none.

    @property
    def is_extreme(self) -> bool:
        return self.limit is _ONE

    @cached_property
    def search(self) -> Search:
        return Search(self.reach, [] if self.reach.is_keyed else routes_for(self.reach, self.order), self.order)

    @cached_property
    def subjects(self) -> list[Subject]:
        return [Subject.of(term.expression) for term in self.order]

    def decides(self, places: Sequence[int]) -> bool:
        """Whether rows that tie in its order are equal in these columns."""
        key = self.reach.table.key
        return any({*self.reach.subjects(each)} <= {*self.subjects} for each in [places, *[key] * bool(key)])

    @cached_property
    def is_sorted_inside(self) -> bool:
        """Whether a fragment finds its first rows without reading the others."""
        return not self.order or any(path.sorts or path.is_sorted for path in self.search.inside)

    @cached_property
    def _across(self) -> Path:
        return Path(self.reach, None, self.reach.subjects(self.reach.table.partition), self.order)

    def direction(self, values: Sequence[Any]) -> int | None:
        """1 or -1 if the fragments, taken in that order, give the rows in theirs."""
        table = self.reach.table
        if not self.order:
            return 1
        if table.placement == RANGE and (self._across.is_sorted or self._across.depth == len(table.partition)):
            with suppress(Unserved):
                return None if len(self._across.intervals(values)) > 1 else -1 if self._across.is_descending else 1
        return None

    @cached_property
    def _limit(self) -> list[Value]:
        return list(map(Value.computed, self.limit))

    def counts(self, values: Sequence[Any]) -> tuple[int, int]:
        """How many rows the LIMIT returns, and how many that takes with its OFFSET. 0 unless they are few."""
        try:
            rows, offset = (each.given(values) for each in self._limit)
        except Unserved:
            return 0, 0
        if isinstance(rows, int) and isinstance(offset, int) and 0 < rows <= rows + max(offset, 0) <= MAX_ROWS:
            return rows, rows + max(offset, 0)
        return 0, 0


def tops_for(statement: Statement, reaches: Sequence[Reach]) -> list[Top]:
    """Of those uses of one table that need only first rows, which a key or an index helps to find."""
    bound, tops = statement.derived(bind), list[Top]()
    if bound.obstacle or not reaches or reaches[0].table.placement == LOCAL:
        return []
    for reach in reaches:
        if reach.table is statement.target and not bound.precedes_changes(reach.source):
            continue
        own = next((_sure(select, reach) for select in bound.selects if select.sources == [reach.source]), [])
        if not own and len(reaches) == 1 and not statement.target:
            own = _tentative(bound, reach)
        tops += own if all(map(_is_helped, own)) else []
    return tops


def _is_helped(top: Top) -> bool:
    if top.reach.is_point or any(each.collation not in ("BINARY", "NOCASE", "RTRIM") for each in top.subjects):
        return False
    return top.is_sorted_inside or bool(top.search.routes)


def _sure(select: Select, reach: Reach) -> list[Top]:
    """The select's own conditions, order and limit decide."""
    are_filters = all(each in reach.conditions or not variables_in(each) for each in select.where)
    if not are_filters or select.group or select.has_window:
        return []
    if select.is_grouped:
        return _extremes(select, reach)
    is_own = all(_is_of(reach.source, term.expression) for term in select.order)
    return [Top(reach, select.order, select.limit)] if select.limit and is_own and not select.is_distinct else []


def _extremes(select: Select, reach: Reach) -> list[Top]:
    calls = [call for call in calls_in(*select.after_where) if call.is_aggregate]
    # A bare column is taken from the row with the extreme, and from any row if all have NULL.
    has_bare = not variables_in(*select.after_where, enters_aggregates=False).isdisjoint(select.own)
    tops = []
    for call in calls:
        argument = call.arguments[call.arguments[:1] in (("DISTINCT",), ("ALL",)) :]
        if call.name not in ("min", "max") or call.condition or not _is_of(reach.source, argument):
            return []
        if call.name == "max":
            tops.append(Top(reach, [Term(argument, True, False)], _ONE))
        elif has_bare:
            tops.append(Top(reach, [Term(argument, False, False)], _ONE))
        else:
            tops.append(
                Top(Reach(reach.source, [*reach.conditions, (enclosed(argument), "NOTNULL")]), [Term(argument)], _ONE)
            )
    return [] if has_bare and len(tops) > 1 else tops


def _tentative(bound: Bound, reach: Reach) -> list[Top]:
    """The statement's own LIMIT, if this table drives its order."""
    select = bound.query
    if not (isinstance(select, Select) and select.limit) or select.has_window:
        return []
    order: Sequence[Term] | None = select.order or list(map(Term, select.group))
    sorted_by = {term.expression for term in order or ()}
    if select.is_grouped and not (select.group and sorted_by <= set(select.group)):
        return []
    if select.is_distinct and not sorted_by <= set(select.items):
        return []
    order = _order_of(reach.source, select, order or ())
    return [] if order is None else [Top(reach, order, select.limit, is_tentative=True, keeps_ties=select.is_grouped)]


def _order_of(source: Source, select: Select, order: Sequence[Term]) -> Sequence[Term] | None:
    """In terms of the source, which may lie behind views. Without an order, the first source drives."""
    for each in select.sources if order else select.sources[:1]:
        if select.is_rigid or each.join != "INNER" or not all(_is_of(each, term.expression) for term in order):
            continue
        if each is source:
            return order
        if isinstance(inner := each.query, Select) and inner.is_plain:
            items: dict[Any, Expression] = dict(zip(each.variables, inner.items, strict=True))
            if all(as_variable(term.expression) for term in order):
                return _order_of(
                    source, inner, [t._replace(expression=items[as_variable(t.expression)]) for t in order]
                )
    return None


def _is_of(source: Source, expression: Expression) -> bool:
    return frozenset() < variables_in(expression) <= source.own and not subqueries_in(expression)
