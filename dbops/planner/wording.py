"""Expressions for EXPLAIN, in the terms of the statement rather than those that the planner has put in their place."""

from collections.abc import Iterable

from dbops.model.schema import fold
from dbops.planner.expressions import (
    Expression,
    Piece,
    Subquery,
    Variable,
    enclosed,
    joined,
    substitute,
    unwrapped,
    written,
)
from dbops.planner.plans import Plan
from dbops.planner.relations import Block, Combination, Received, Stored, parts_in
from dbops.planner.tree import Bound, Compound, Source


class Wording:
    def __init__(self, bound: Bound, plan: Plan) -> None:
        self._slots, self._originals = plan.slots, dict(plan.originals)
        sources = [source for select in bound.selects for source in select.sources]
        for select in bound.selects:
            for name, output, item in zip(
                select.names, select.outputs, select.items, strict=False
            ):  # EXISTS drops its items.
                if not name:
                    self._originals[output] = enclosed(item)
        for source in sources:
            if source.query:
                triples = zip(source.query.names, source.variables, source.query.outputs, strict=False)
                self._originals |= {variable: output for name, variable, output in triples if not name}
        owners: dict[str, set[str]] = {}
        for source in sources:
            for name in source.names:
                owners.setdefault(name, set()).add(source.alias)
        self._qualified = {
            variable: f"{source.alias}.{variable.label}"
            for source in sources
            for name, variable in zip(source.names, source.variables, strict=False)
            if source.alias and len(owners[name]) > 1
        }

    def text(self, expression: Expression) -> str:
        return written(unwrapped(substitute(expression, self._original)), self._name)

    def listed(self, expressions: Iterable[Expression]) -> str:
        return ", ".join(map(self.text, expressions))

    def all_of(self, conditions: Iterable[Expression]) -> str:
        return written(substitute(joined("AND", conditions), self._original), self._name) or "true"

    def _original(self, piece: Piece) -> Piece | None:
        return substitute((self._originals[piece],), self._original)[0] if piece in self._originals else None

    def _name(self, piece: Variable | Subquery) -> str:
        if isinstance(piece, Variable):
            return self._qualified.get(piece, piece.label)
        query = piece.query
        first = query.arms[0] if isinstance(query, Combination | Compound) else query
        if isinstance(first, Block):
            parts = parts_in(query)
            tables = [table_and_alias(part.reach.source) for part in parts if isinstance(part, Stored)]
            tables += [f"stage {self._slots[part.section] + 1}" for part in parts if isinstance(part, Received)]
        else:
            tables = [table_and_alias(source) or "..." for source in first.sources]
        return f"(SELECT {self.listed(first.items)}{' FROM ' * bool(tables)}{', '.join(tables)})"


def table_and_alias(source: Source) -> str:
    if not source.table:
        return source.alias
    return source.table.name if fold(source.table.name) == source.alias else f"{source.table.name} AS {source.alias}"
