"""Chooses the order of a query's joins and the strategy of each, by the bytes that they move."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

from dbops.planning.estimates import OTHER_SHARE
from dbops.planning.exchange import Exchange, Meeting, Side
from dbops.planning.expressions import (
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
from dbops.planning.relations import Derived, Outer, Relation, projection
from dbops.planning.subqueries import Subqueries

_MAX_SEARCHED = 9  # More items than this are joined in a fixed order.
_KEPT = 3


class Item(NamedTuple):
    """A source with its candidate plans. Without any, it is one condition that has subqueries."""

    candidates: Sequence[Relation]
    variables: frozenset[Variable]
    join: str = "INNER"
    on: Sequence[Expression] = ()


def cheapest(relations: Iterable[Relation]) -> list[Relation]:
    """The best few that lie differently, since a dearer one may lie better for what comes next."""
    best: dict[object, Relation] = {}
    for relation in sorted(relations, key=lambda each: each.cost):
        best.setdefault((relation.home, relation.keys), relation)
    return list(best.values())[:_KEPT]


class Joins:
    """Sets of items are bit masks."""

    def __init__(
        self,
        exchange: Exchange,
        subqueries: Subqueries,
        items: Sequence[Item],
        where: Sequence[Expression],
        wanted: Collection[Variable],
    ) -> None:
        self._exchange, self._subqueries, self._wanted = exchange, subqueries, frozenset(wanted)
        self._items = [*items, *(Item((), frozenset(), "FILTER", [each]) for each in where if subqueries_in(each))]
        self._is_rigid = any(item.join in ("RIGHT", "FULL") for item in items)
        self._sources = 2 ** len(items) - 1
        inner = frozenset().union(*(item.variables for item in items if item.join == "INNER" and not self._is_rigid))
        links = {each: link for each in where if (link := as_link(each)) and inner.issuperset(link)}
        self._classes = classes_of(links.values())
        self._where = [each for each in where if each not in links and not subqueries_in(each)]
        self._rows: dict[int, float] = {}
        self._best: Callable[[int], list[Relation]] = cache(self._search)
        self._variables: Callable[[int], frozenset[Variable]] = cache(
            lambda mask: frozenset().union(*(item.variables for item in self._members(mask)))
        )

    def plan(self) -> list[Relation]:
        if found := self._best(2 ** len(self._items) - 1):
            return found
        raise Unplannable("the order of its joins")

    def _members(self, mask: int) -> list[Item]:
        return [item for at, item in enumerate(self._items) if mask >> at & 1]

    def _conditions(self, mask: int) -> list[Expression]:
        """Those of WHERE that can be tested on these items."""
        if self._is_rigid:
            return self._where if mask & self._sources == self._sources else []
        return [each for each in self._where if variables_in(each) <= self._variables(mask)]

    def _needed(self, mask: int) -> set[Variable]:
        is_waiting = all(item.join != "INNER" for item in self._members(mask))  # For its outer join.
        done, others = ([], self._items) if is_waiting else (self._conditions(mask), self._members(~mask))
        later = [*(each for each in self._where if each not in done), *(each for item in others for each in item.on)]
        if self._is_rigid:
            later += [each for item in self._items for each in item.on]
        return set(self._wanted | variables_in(*later)) & self._variables(mask)

    def _search(self, mask: int) -> list[Relation]:
        if not mask & (mask - 1):
            return self._alone(mask)
        splits = [pair for pair in self._splits(mask) if self._is_allowed(*pair)]
        connected = [pair for pair in splits if self._are_connected(*pair) and all(map(self._is_viable, pair))]
        is_whole = mask == 2 ** len(self._items) - 1
        if not connected and (is_whole or not self._is_searched):
            return self._in_written_order(mask)
        return cheapest(relation for pair in connected for relation in self._combine(*pair))

    def _in_written_order(self, mask: int) -> list[Relation]:
        """For a cross join."""
        last = 1 << (mask.bit_length() - 1)
        left = self._best(mask ^ last) or self._in_written_order(mask ^ last)
        return cheapest(self._combine(mask ^ last, last, left)) if self._is_allowed(mask ^ last, last) else []

    def _is_viable(self, mask: int) -> bool:
        return not mask & (mask - 1) or bool(self._best(mask))

    @property
    def _is_searched(self) -> bool:
        return len(self._items) <= _MAX_SEARCHED and not self._is_rigid

    def _splits(self, mask: int) -> Iterator[tuple[int, int]]:
        if not self._is_searched:
            yield mask ^ (last := 1 << (mask.bit_length() - 1)), last
            return
        right = (mask - 1) & mask
        while right:
            if right > mask ^ right or (not right & (right - 1) and self._members(right)[0].join != "INNER"):
                yield mask ^ right, right
            right = (right - 1) & mask

    def _is_allowed(self, left: int, right: int) -> bool:
        """An outer join or a filter comes by itself, after all that it mentions."""
        if all(item.join != "INNER" for item in self._members(left)):
            return False
        item, *others = self._members(right)
        return bool(others) or variables_in(*item.on) <= self._variables(left | right)

    def _are_connected(self, left: int, right: int) -> bool:
        one, other = self._variables(left), self._variables(right)
        if not right & (right - 1) and self._members(right)[0].join != "INNER":
            return True
        sets = [*self._classes, *map(variables_in, self._where)]
        return any(each & one and each & other for each in sets)

    def _alone(self, mask: int) -> list[Relation]:
        (item,) = self._members(mask)
        if item.join != "INNER":
            return list(item.candidates)
        alike = [ordered(each & item.variables) for each in self._classes]
        conditions = [*self._conditions(mask), *((each[0], "=", other) for each in alike for other in each[1:])]
        return [each.where(conditions, OTHER_SHARE ** len(conditions)) for each in item.candidates]

    def _combine(self, left: int, right: int, lefts: Sequence[Relation] = ()) -> Iterator[Relation]:
        item = self._members(right)[0] if not right & (right - 1) else Item((), frozenset())
        earlier = [*self._conditions(left), *(self._conditions(right) if item.join == "INNER" else ())]
        where = [each for each in self._conditions(left | right) if each not in earlier]
        for one in lefts or self._best(left):
            if item.join == "FILTER":
                yield from self._subqueries.filter(Side(one, self._columns(one, left)), item.on[0])
                continue
            for other in self._best(right):
                for relation in self._join(
                    Side(one, self._columns(one, left)), Side(other, self._columns(other, right)), item, where
                ):
                    yield replace(relation, rows=self._rows.setdefault(left | right, relation.rows))

    def _columns(self, relation: Relation, mask: int) -> set[Variable]:
        """With one variable of each class that goes on outside."""
        needed = self._needed(mask)
        for each in self._classes:
            if not each <= self._variables(mask) and (present := ordered(each & relation.variables)):
                needed.add(next((variable for variable in present if variable in needed), present[0]))
        return needed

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
        share = self._exchange.estimates.share_linked(links) * prod(
            self._share(each) for each in on if not as_link(each)
        )
        rows = max(
            left.relation.rows * right.relation.rows * share,
            left.relation.rows * (item.join in ("LEFT", "FULL")),
            right.relation.rows * (item.join in ("RIGHT", "FULL")),
        )
        left = left._replace(may_copy=item.join in ("INNER", "RIGHT"))
        right = right._replace(may_copy=item.join in ("INNER", "LEFT"))
        for meeting in self._exchange.meetings(left, right, links):
            relation, conditions = self._subqueries.attach(
                _inner(meeting, links) if item.join == "INNER" else meeting.left, on, has_keys=False
            )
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
    if len(right.all_parts) == 1 and join == "LEFT":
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
