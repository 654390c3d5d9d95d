"""The order of a site's own join loops. SQLite would have to guess it, as it knows neither sizes nor filters there."""

from collections.abc import Sequence

from dbops.planner.estimates import Estimates
from dbops.planner.expressions import (
    Call,
    Constant,
    Expression,
    Link,
    Nest,
    Subquery,
    Variable,
    as_link,
    classes_of,
    ordered,
)
from dbops.planner.relations import Part, Relation, Stored

# In units of a row scanned. A probe that finds nothing in an automatic index is mostly stopped by its Bloom filter.
_PROBE, _MISS, _INDEXING = 5, 0.5, 8
_MAX_STARTS, _MAX_STEPS = 8, 4000
_FALSE = Constant("0")


def nesting_order(relation: Relation, estimates: Estimates) -> tuple[Sequence[Part], Sequence[Expression]]:
    """Also the conditions, with each equality between a part and those before it spelt out."""
    if len(relation.parts) < 2:
        return relation.parts, relation.conditions
    inner = {variable for part in relation.parts for variable in part.variables}
    links = {each: link for each in relation.conditions if (link := as_link(each)) and inner.issuperset(link)}
    classes = classes_of(links.values())
    smallest = sorted(relation.parts, key=lambda part: part.rows)[
        : max(min(_MAX_STARTS, _MAX_STEPS // len(relation.parts) ** 2), 1)
    ]
    plans = [_greedy(first, relation.parts, classes, estimates) for first in relation.parts if first in smallest]
    _, loops = min(plans, key=lambda plan: plan[0])
    order = list(loops)
    conditions = [_postponed(each, loops, classes) for each in relation.conditions if each not in links]
    for each in classes:
        first, *others = [variable for part in order for variable in ordered(each.intersection(part.variables))]
        conditions += [(other, "=", first) for other in others]
    return order, conditions


def _postponed(condition: Expression, loops: dict[Part, float], classes: Sequence[frozenset[Variable]]) -> Expression:
    """SQLite tests a condition in the first loop that it can. A dear EXISTS should wait for the fewest rows."""
    match condition:
        case ("EXISTS", Subquery(free=free)) | ("NOT", "EXISTS", Subquery(free=free)):
            order = list(loops)
            first = max((at for at, part in enumerate(order) if not free.isdisjoint(part.variables)), default=None)
            if first is not None and 2 * loops[best := min(order[first:], key=loops.__getitem__)] < loops[order[first]]:
                column = next((each for each in best.variables if any(each in alike for alike in classes)), None)
                return (
                    (Call("iif", (column, "IS", column, ",", Nest(condition), ",", _FALSE)),) if column else condition
                )
    return condition


def _greedy(
    first: Part, parts: Sequence[Part], classes: Sequence[frozenset[Variable]], estimates: Estimates
) -> tuple[float, dict[Part, float]]:
    """The cost, and the parts in order, each with the rows that pass its loop."""
    owners = {variable: part for part in parts for variable in part.variables}
    open_classes = {variable: each for each in classes for variable in each}
    links: dict[Part, list[Link]] = {part: [] for part in parts}  # For those that are still to come.
    order, part, rows, cost = dict[Part, float](), first, first.rows, first.scanned
    while True:
        order[part] = rows
        del links[part]
        for ours in part.variables:
            alike = ordered(open_classes.get(ours, ()))
            for other, theirs in {owners[each]: each for each in alike if owners[each] in links}.items():
                links[other].append(Link(ours, theirs))
            for each in alike:
                del open_classes[each]
        if not links:
            return cost, order
        # A cross join comes last: it looks cheap just where the rows so far have been underestimated.
        ready = [each for each, own in links.items() if own or each.scanned <= 1] or links
        steps = {each: _step(each, rows, links[each], estimates) for each in ready}
        part = min(steps, key=lambda each: steps[each][0] * _PROBE + steps[each][1])
        rows, cost = steps[part][0], cost + steps[part][1]


def _step(part: Part, rows: float, links: list[Link], estimates: Estimates) -> tuple[float, float]:
    """The rows after joining this part, and what that costs."""
    if not links:
        return rows * part.rows, rows * part.scanned
    result = rows * part.rows * estimates.share_linked(links)
    if isinstance(part, Stored):
        key = [part.variables[at] for at in part.reach.table.key[:1]]
        if by_key := [link for link in links if link.right in key]:
            return result, rows * (_PROBE + part.scanned * estimates.share_linked(by_key))
    return result, part.scanned + _INDEXING * part.rows + _MISS * rows + _PROBE * min(rows, result)
