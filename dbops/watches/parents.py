"""Whether a query only filters, projects or groups the rows of another, and so can feed from that one's result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dbops.model.schema import LOCAL
from dbops.planner.comparisons import Value
from dbops.planner.expressions import (
    Constant,
    Expression,
    Variable,
    as_link,
    as_variable,
    ordered,
    substitute,
    variables_in,
    written,
)
from dbops.planner.tree import Select
from dbops.watches.shapes import Shape


def _columns(select: Select) -> dict[Any, str] | None:
    """A name for each variable that is the same in any query. None if a table is used twice."""
    tables = [source.table.id for source in select.sources if source.table and source.table.placement != LOCAL]
    if len(set(tables)) < len(select.sources):
        return None
    pairs = zip(tables, select.sources, strict=True)
    return {variable: f"t{table}.c{at}" for table, source in pairs for at, variable in enumerate(source.variables)}


def _normal(condition: Expression, columns: dict[Any, str], values: Sequence[Any]) -> str:
    if link := as_link(condition):
        return " = ".join(sorted(map(columns.__getitem__, link)))
    given = substitute(
        condition, lambda piece: repr(Value.of(piece).given(values)) if isinstance(piece, Constant) else None
    )
    return written(given, columns.__getitem__)


def narrowing(
    child: Shape, values: Sequence[Any], parent: Shape, parent_values: Sequence[Any]
) -> tuple[Shape, list[int]] | None:
    """The child's shape over the parent's rows, and which of the parent's columns that takes."""
    if not (child.select and parent.select) or not replace(parent.select, order=[]).is_plain:
        return None
    ours, theirs = _columns(child.select), _columns(parent.select)
    if ours is None or theirs is None or set(ours.values()) != set(theirs.values()):
        return None
    conditions = {_normal(each, ours, values): each for each in child.select.where}
    given = {_normal(each, theirs, parent_values) for each in parent.select.where}
    left = [each for text, each in conditions.items() if text not in given]
    offered = {theirs.get(as_variable(item)): at for at, item in enumerate(parent.select.items)}
    needed: Sequence[Variable] = ordered(variables_in(*left, *child.select.after_where))
    if not given <= conditions.keys() or any(ours[variable] not in offered for variable in needed):
        return None
    return Shape("", child.select, [child.uses[0]._replace(variables=needed)], left), [
        offered[ours[each]] for each in needed
    ]
