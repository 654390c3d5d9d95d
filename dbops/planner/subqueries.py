"""Brings the rows of subqueries to where they are needed.

One that stands alone is evaluated once. A correlated one is a join: its tables are joined and filtered first, and then
placed so that each outer row has all the rows that can match it. The subquery itself then runs there as it was
written, so NULLs and empty sets need no special care.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Protocol

from dbops.planner.aggregates import Partials
from dbops.planner.estimates import OTHER_SHARE
from dbops.planner.exchange import Exchange, Meeting, Side, can_look_up
from dbops.planner.expressions import (
    Expression,
    Link,
    Subquery,
    Unplannable,
    Variable,
    are_alike,
    links_between,
    ordered,
    subqueries_in,
    substitute,
    variables_in,
    walk,
)
from dbops.planner.relations import GATEWAY, Block, Received, Relation, Result, as_relation, projection
from dbops.planner.tree import FIRST_ROW, Query, Select


class Planner(Protocol):
    def results(self, query: Query) -> list[Result]: ...

    def joined(self, select: Select, where: Sequence[Expression], wanted: Collection[Variable]) -> list[Relation]: ...


class Subqueries:
    def __init__(self, exchange: Exchange, planner: Planner) -> None:
        self._exchange, self._planner = exchange, planner
        self._inner: dict[Query, list[Relation]] = {}
        self._once: dict[Query, Relation] = {}

    def filter(self, side: Side, condition: Expression) -> Iterator[Relation]:
        """For a condition of WHERE. Its first subquery may move the outer rows."""
        first, *_ = subqueries_in(condition)
        for relation, subquery, share in self._ways(side, first, condition):
            relation, (placed,) = self.attach(relation, [substitute(condition, {first: subquery}.get)])
            yield relation.where([placed], share)

    def attach(
        self, relation: Relation, expressions: Sequence[Expression], *, has_keys: bool = True
    ) -> tuple[Relation, list[Expression]]:
        """The expressions, made fit to evaluate where the relation is. Without `has_keys`, they may name more."""
        placed: dict[Subquery, Subquery] = {}
        for subquery in subqueries_in(*expressions):
            if isinstance(subquery.query, Query):
                side = Side(relation if has_keys else Relation(relation.home, cost=relation.cost), (), may_move=False)
                context = next(each for each in expressions if subquery in walk(each))
                best, placed[subquery], _ = min(self._ways(side, subquery, context), key=lambda way: way[0].cost)
                relation = replace(relation, cost=best.cost)
        return relation, [substitute(each, placed.get) if placed else each for each in expressions]

    def _ways(self, side: Side, subquery: Subquery, context: Expression) -> Iterator[tuple[Relation, Subquery, float]]:
        """Each with the share of the outer rows that should pass."""
        query, side = subquery.query, side._replace(may_copy=False)
        if subquery.free:
            yield from self._correlated(side, subquery)
        elif _follows("IN", subquery, context):
            yield from self._set(side, subquery, context)
        else:
            rows = self._first_row(query)
            if (home := side.relation.home) != GATEWAY:
                rows = self._exchange.send(projection(rows, query.outputs), home, "a subquery, evaluated once")
            found = Subquery(projection(rows, query.outputs), frozenset())
            yield replace(side.relation, cost=side.relation.cost + rows.cost), found, OTHER_SHARE

    def _first_row(self, query: Query) -> Relation:
        def first(result: Result) -> Result:
            return replace(projection(as_relation(result), query.outputs), limit=FIRST_ROW, rows=1)

        if query not in self._once:
            ways = [
                self._exchange.collect(first(result), "a subquery's first row")
                for result in self._planner.results(query)
            ]
            self._once[query] = min(ways, key=lambda way: way.cost)
        return self._once[query]

    def _set(self, side: Side, subquery: Subquery, context: Expression) -> Iterator[tuple[Relation, Subquery, float]]:
        """Only under a plain `x IN` is a value that matches nothing as good as absent."""
        estimates, outputs = self._exchange.estimates, subquery.query.outputs
        links = []
        match context:
            case (Variable() as tested, "IN", Subquery()) if side.may_move and are_alike(tested, outputs[0]):
                links = [Link(tested, outputs[0])]

        def distinct(relation: Relation) -> Block:
            rows = min(estimates.groups(outputs, relation.rows) * relation.home.size, relation.rows)
            is_safe = all(each.collation == "BINARY" and each.affinity not in (None, "BLOB") for each in outputs)
            return replace(projection(relation, outputs), is_distinct=is_safe or bool(links), rows=rows)

        for result in self._planner.results(subquery.query):
            share = min(result.rows / estimates.distinct(links[0].left), 1) if links else OTHER_SHARE
            for meeting in self._exchange.meetings(side, Side(as_relation(result), outputs, shrink=distinct), links):
                yield _outer_rows(meeting), Subquery(projection(meeting.right, outputs), frozenset()), share

    def _correlated(self, side: Side, subquery: Subquery) -> Iterator[tuple[Relation, Subquery, float]]:
        select = subquery.query
        if not isinstance(select, Select):
            raise Unplannable("a correlated set operation")
        own = select.own
        tests = [each for each in select.where if not variables_in(each) <= own]
        on = [condition for source in select.sources for condition in source.on]
        is_lateral = any(source.query and source.query.free for source in select.sources)
        if is_lateral or not variables_in(*on) <= own or subqueries_in(*tests, *select.after_where):
            raise Unplannable("a subquery that is correlated at several levels")
        whole = Block(Relation(side.relation.home), select.outputs, select.items, 1, select.is_distinct)
        whole = replace(whole, group=select.group, having=select.having, order=select.order, limit=select.limit)
        if not select.sources:
            block = replace(whole, relation=whole.relation.where(select.where, 1))
            yield side.relation, Subquery(block, subquery.free), OTHER_SHARE
            return
        needed = variables_in(*tests, *select.after_where) & own
        if select not in self._inner:
            self._inner[select] = self._planner.joined(
                select, [each for each in select.where if each not in tests], needed
            )
        links = links_between(tests, subquery.free, own)
        keys = ordered({link.right for link in links})
        shrink, shrunk = self._shrinking(select, whole, keys) if len(links) == len(tests) else (None, whole)
        usable = [link for link in links if link.left in side.relation.variables]
        for inner in self._inner[select]:
            guest = Side(inner, needed, shrink=shrink, is_usable_in_place=can_look_up(inner, keys))
            for meeting in self._exchange.meetings(side, guest, usable):
                rows, has_moved = meeting.right, meeting.right.parts != inner.parts
                if isinstance(received := rows.parts[0], Received) and len(rows.parts) == 1:
                    rows = replace(rows, parts=(Received(received.section, keys),))
                block = replace(shrunk if has_moved else whole, relation=rows.where(tests, 1))
                yield _outer_rows(meeting), Subquery(block, subquery.free), 0.5

    def _shrinking(
        self, select: Select, whole: Block, keys: Sequence[Variable]
    ) -> tuple[Callable[[Relation], Block] | None, Block]:
        """If only equalities tie it to the outer rows, one row for each key may do. Also the subquery over those."""
        if not keys or select.group or select.has_window or select.order:
            return None, whole
        if not select.is_grouped and (select.limit or variables_in(*select.items) & select.own):
            return None, whole
        partials = Partials.of(self._exchange, [(key,) for key in keys], [*select.items, *select.having], select.own)
        if partials is None or (partials.members - set(keys) and not partials.has_distinct):
            return None, whole
        items, having = ([partials.final(each) for each in part] for part in (select.items, select.having))
        return partials.first, replace(whole, items=items, having=having)


def _outer_rows(meeting: Meeting) -> Relation:
    left, right = meeting.left, meeting.right
    return replace(left, cost=left.cost + right.cost, notes=left.notes + right.notes)


def _follows(word: str, subquery: Subquery, expression: Expression) -> bool:
    pieces = list(walk(expression))
    return any(before == word and piece == subquery for before, piece in pairwise(pieces))
