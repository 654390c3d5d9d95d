"""The order of a site's own join loops. SQLite would have to guess it, as it knows neither sizes nor filters there."""

from collections.abc import Sequence

from dbops.planner.estimates import Estimates
from dbops.planner.expressions import Expression, Link, Variable, as_link, classes_of, ordered
from dbops.planner.relations import Part, Relation, Stored

# In units of a row scanned.
_PROBE, _INDEXING = 5, 8
_MAX_STARTS = 8


def nesting_order(relation: Relation, estimates: Estimates) -> tuple[Sequence[Part], Sequence[Expression]]:
    """Also the conditions, with each equality between a part and those before it spelt out."""
    if len(relation.parts) < 2:
        return relation.parts, relation.conditions
    inner = {variable for part in relation.parts for variable in part.variables}
    links = {each: link for each in relation.conditions if (link := as_link(each)) and inner.issuperset(link)}
    classes = classes_of(links.values())
    smallest = sorted(relation.parts, key=lambda part: part.rows)[:_MAX_STARTS]
    plans = [_greedy(first, relation.parts, classes, estimates) for first in relation.parts if first in smallest]
    _, order = min(plans, key=lambda plan: plan[0])
    conditions = [each for each in relation.conditions if each not in links]
    for each in classes:
        first, *others = [variable for part in order for variable in ordered(each.intersection(part.variables))]
        conditions += [(other, "=", first) for other in others]
    return order, conditions


def _greedy(
    first: Part, parts: Sequence[Part], classes: Sequence[frozenset[Variable]], estimates: Estimates
) -> tuple[float, list[Part]]:
    order, known, rows, cost = [first], set(first.variables), first.rows, first.scanned
    while rest := [part for part in parts if part not in order]:
        steps = [_step(part, rows, _links(known, part, classes), estimates) for part in rest]
        at = min(range(len(rest)), key=lambda each: steps[each][0] * _PROBE + steps[each][1])
        rows, cost = steps[at][0], cost + steps[at][1]
        order.append(rest[at])
        known.update(rest[at].variables)
    return cost, order


def _links(known: set[Variable], part: Part, classes: Sequence[frozenset[Variable]]) -> list[Link]:
    sides = [(ordered(each & known), ordered(each.intersection(part.variables))) for each in classes]
    return [Link(ours[0], theirs[0]) for ours, theirs in sides if ours and theirs]


def _step(part: Part, rows: float, links: list[Link], estimates: Estimates) -> tuple[float, float]:
    """The rows after joining this part, and what that costs."""
    result = rows * part.rows * estimates.share_linked(links)
    if not links:
        return result, rows * part.scanned
    if isinstance(part, Stored):
        key = [part.variables[at] for at in part.reach.table.key[:1]]
        if by_key := [link for link in links if link.right in key]:
            return result, rows * (_PROBE + part.scanned * estimates.share_linked(by_key))
    return result, part.scanned + _INDEXING * part.rows + _PROBE * rows
