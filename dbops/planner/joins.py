"""Chooses the order of a query's joins and the strategy of each, by the bytes that they move."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod

from dbops.planner.estimates import OTHER_SHARE
from dbops.planner.exchange import Exchange, Meeting, Side
from dbops.planner.expressions import (
    Expression,
    Link,
    Unplannable,
    Variable,
    as_link,
    classes_of,
    links_between,
    ordered,
    subqueries_in,
    variables_in,
)
from dbops.planner.join_graph import Item, JoinGraph
from dbops.planner.relations import Derived, Outer, Relation, projection
from dbops.planner.subqueries import Subqueries

_KEPT = 3


def cheapest(relations: Iterable[Relation]) -> list[Relation]:
    """The best few that lie differently, since a dearer one may lie better for what comes next."""
    best: dict[object, Relation] = {}
    for relation in sorted(relations, key=lambda each: each.cost):
        best.setdefault((relation.home, relation.keys), relation)
    return list(best.values())[:_KEPT]


class Joins:
    def __init__(
        self,
        exchange: Exchange,
        subqueries: Subqueries,
        items: Sequence[Item],
        where: Sequence[Expression],
        wanted: Collection[Variable],
    ) -> None:
        self._exchange, self._subqueries, self._wanted = exchange, subqueries, frozenset(wanted)
        filters = [Item((), frozenset(), "FILTER", [each]) for each in where if subqueries_in(each)]
        self._is_rigid = any(item.join in ("RIGHT", "FULL") for item in items)
        inner = frozenset().union(*(item.variables for item in items if item.join == "INNER" and not self._is_rigid))
        links = {each: link for each in where if (link := as_link(each)) and inner.issuperset(link)}
        self._classes = classes_of(links.values())
        others = {each: variables_in(each) for each in where if each not in links and not subqueries_in(each)}
        self._graph = graph = JoinGraph([*items, *filters], [*self._classes, *others.values()])
        # Each condition, with the items that must be joined before it is tested.
        sources = 2 ** len(items) - 1
        self._where = [(each, sources if self._is_rigid else graph.owners(used)) for each, used in others.items()]
        self._splits = {} if self._is_rigid else graph.splits(exchange.joins_to_try)
        exchange.joins_to_try -= sum(map(len, self._splits.values()))
        self._rows: dict[int, float] = {}
        self._best: dict[int, list[Relation]] = {bit: self._alone(bit) for bit in graph.items}
        self._needed: Callable[[int], frozenset[Variable]] = cache(self._needed_after)

    def plan(self) -> list[Relation]:
        graph = self._graph
        if graph.whole in self._splits:
            return self._search(graph.whole)
        done, *order = graph.items if self._is_rigid else graph.greedy_order()
        for bit in order:
            if not graph.is_allowed(done, bit):
                raise Unplannable("the order of its joins")
            self._splits.setdefault(done | bit, [(done, bit)])
            done |= bit
        return self._search(done)

    def _search(self, mask: int) -> list[Relation]:
        if mask not in self._best:
            self._best[mask] = cheapest(relation for pair in self._splits[mask] for relation in self._combine(*pair))
        return self._best[mask]

    def _is_tested(self, owners: int, mask: int) -> bool:
        """The right side of an outer join must wait for that join."""
        return not owners & ~mask and (mask not in self._graph.items or self._graph.items[mask].join == "INNER")

    def _needed_after(self, mask: int) -> frozenset[Variable]:
        later = [each for each, owners in self._where if not self._is_tested(owners, mask)]
        is_alone = mask in self._graph.items
        for item in self._graph.members(self._graph.whole if is_alone or self._is_rigid else ~mask):
            later += item.on
        return self._wanted | variables_in(*later)

    def _alone(self, bit: int) -> list[Relation]:
        item = self._graph.items[bit]
        if item.join != "INNER":
            return list(item.candidates)
        conditions = [each for each, owners in self._where if self._is_tested(owners, bit)]
        for alike in (ordered(each & item.variables) for each in self._classes):
            conditions += [(alike[0], "=", other) for other in alike[1:]]
        return [each.where(conditions, OTHER_SHARE ** len(conditions)) for each in item.candidates]

    def _combine(self, left: int, right: int) -> Iterator[Relation]:
        item = self._graph.items.get(right) or Item((), frozenset())
        where = [
            each
            for each, owners in self._where
            if self._is_tested(owners, left | right)
            and not (self._is_tested(owners, left) or self._is_tested(owners, right))
        ]
        others = self._sides(right)
        for one in self._sides(left):
            if item.join == "FILTER":
                yield from self._subqueries.filter(one, item.on[0])
            for other in others:
                for relation in self._join(one, other, item, where):
                    yield replace(relation, rows=self._rows.setdefault(left | right, relation.rows))

    def _sides(self, mask: int) -> list[Side]:
        """With the columns that are needed later, and one of each class that goes on outside."""
        sides = []
        for relation in self._search(mask):
            columns = set(self._needed(mask) & relation.variables)
            for each in self._classes:
                if self._graph.owners(each) & ~mask and columns.isdisjoint(each):
                    columns.update(ordered(each & relation.variables)[:1])
            sides.append(Side(relation, columns))
        return sides

    def _share(self, condition: Expression) -> float:
        match condition:
            case (Variable() as one, "=" | "IS", Variable() as other):
                return self._exchange.estimates.share_linked([Link(one, other)])
        return OTHER_SHARE

    def _join(self, left: Side, right: Side, item: Item, where: list[Expression]) -> Iterator[Relation]:
        one, other = frozenset(left.columns), frozenset(right.columns)
        linked = [(ordered(each & one), ordered(each & other)) for each in self._classes]
        on = [*item.on, *((ours[0], "=", theirs[0]) for ours, theirs in linked if ours and theirs)]
        if item.join == "INNER":
            on, where = on + where, []
        links = links_between(on, one, other)
        share = self._exchange.estimates.share_linked(links)
        share *= prod(self._share(each) for each in on if not as_link(each))
        rows = max(
            left.relation.rows * right.relation.rows * share,
            left.relation.rows * (item.join in ("LEFT", "FULL")),
            right.relation.rows * (item.join in ("RIGHT", "FULL")),
        )
        left = left._replace(may_copy=item.join in ("INNER", "RIGHT"))
        right = right._replace(may_copy=item.join in ("INNER", "LEFT"))
        for meeting in self._exchange.meetings(left, right, links):
            relation = _inner(meeting, links) if item.join == "INNER" else meeting.left
            relation, conditions = self._subqueries.attach(relation, on, has_keys=False)
            if item.join == "INNER":
                relation = relation.where(conditions, 1)
            else:
                relation = _outer(meeting._replace(left=relation), item.join, conditions, self._is_rigid)
            yield replace(relation, rows=rows).where(where, OTHER_SHARE ** len(where))


def _inner(meeting: Meeting, links: Sequence[Link]) -> Relation:
    left, right = meeting.left, meeting.right
    if any(outer.join != "LEFT" for outer in left.outer):  # Only a LEFT join can wait until the inner ones are done.
        left = _closed(left)
    keys = right.keys if meeting.is_left_copied else left.keys
    if not (meeting.is_left_copied or meeting.is_right_copied) and len(left.keys) == len(right.keys):
        keys = tuple([one | other for one, other in zip(left.keys, right.keys, strict=True)])
    keys = tuple([key.union(*(link for link in links if not key.isdisjoint(link))) for key in keys])
    return Relation(
        left.home,
        left.parts + right.parts,
        left.conditions + right.conditions,
        left.outer + right.outer,
        keys,
        left.reaches + right.reaches,
        cost=left.cost + right.cost,
        notes=left.notes + right.notes,
    )


def _outer(meeting: Meeting, join: str, on: Sequence[Expression], is_rigid: bool) -> Relation:
    left, right = meeting.left, meeting.right
    if is_rigid and (left.conditions or len(left.all_parts) > 1):
        left = _closed(left)
    if len(right.all_parts) == 1 and (join == "LEFT" or not right.conditions):
        outer = Outer(join, right.parts[0], (*on, *right.conditions))
    else:
        outer = Outer(join, _whole(replace(right, notes=())), tuple(on))
    kept = left if join == "LEFT" else right if join == "RIGHT" else Relation(left.home)
    return replace(
        left,
        outer=(*left.outer, outer),
        keys=kept.keys,
        reaches=kept.reaches,
        cost=left.cost + right.cost,
        notes=left.notes + right.notes,
    )


def _closed(relation: Relation) -> Relation:
    return replace(relation, parts=(_whole(relation),), conditions=(), outer=(), notes=())


def _whole(relation: Relation) -> Derived:
    variables = ordered(relation.variables)
    return Derived(projection(relation, variables), variables)
