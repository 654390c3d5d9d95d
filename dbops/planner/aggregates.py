"""Aggregates in two or more steps.

Each site gives a row for each of its own groups: partial aggregates, and the columns of one member. The member's
columns give the same group again wherever partial results meet, and stand for all bare columns.
"""

from collections.abc import Collection, Sequence

from dbops.planner.exchange import Exchange
from dbops.planner.expressions import (
    Call,
    Collate,
    Constant,
    Expression,
    Nest,
    Piece,
    Variable,
    as_variable,
    calls_in,
    collation_of,
    ordered,
    subqueries_in,
    substitute,
    variables_in,
    walk,
)
from dbops.planner.relations import Block, Relation

_SUMS = {"sum": "sum", "total": "total", "avg": "total"}
_SPLITTABLE = ("count", "min", "max", *_SUMS)


class Partials:
    def __init__(self, exchange: Exchange, group: Sequence[Expression]) -> None:
        self._exchange, self._group = exchange, list(group)
        self._partials: dict[Call, tuple[Variable, Expression]] = {}  # Each with its column, and how that merges.
        self._finals: dict[Call, Piece] = {}
        self.members: set[Variable] = set()
        self.has_distinct = False

    @classmethod
    def of(
        cls,
        exchange: Exchange,
        group: Sequence[Expression],
        expressions: Sequence[Expression],
        own: Collection[Variable],
        relation: Relation | None = None,
    ) -> "Partials | None":
        """None if an aggregate needs all its rows in one place. `relation` may have equal values together already."""
        partials = cls(exchange, group)
        calls = [call for call in calls_in(*expressions) if call.is_aggregate]
        distinct = [as_variable(call.arguments[1:]) for call in calls if call.arguments[:1] == ("DISTINCT",)]
        are_together = relation is not None and all(relation.is_whole_for([each]) for each in distinct)
        if subqueries_in(*group, tuple(calls)) or not all(partials._split(call, are_together) for call in calls):
            return None
        if not variables_in(tuple(calls)).issubset(own):
            return None
        exchange.originals |= {final: call for call, final in partials._finals.items()}
        partials.members = set(variables_in(*partials._group, *expressions, enters_aggregates=False)) & set(own)
        return partials

    def _split(self, call: Call, are_together: bool) -> bool:
        # A COLLATE would reach out of the call.
        if call.name not in _SPLITTABLE or any(isinstance(piece, Collate) for piece in walk((call,))):
            return False
        if call.arguments[:1] == ("DISTINCT",) and not are_together:
            # Each distinct value gets a row of its own, and the call stays as it is.
            terms = [term for term in (call.arguments[1:], call.condition) if term and variables_in(term)]
            if call.condition and variables_in(call.condition):
                terms[-1] = "NOT", Nest(call.condition)
            self._group += [term for term in terms if term not in self._group]
            self.has_distinct = True
            return True
        if call.name in ("min", "max"):
            self._finals[call] = self._partial(
                call, call.name, collation_of(call.arguments[call.arguments[0] in ("DISTINCT", "ALL") :])
            )
            return True
        count = Call("count", call.arguments, call.condition, is_aggregate=True)
        total_count = Call("coalesce", (self._partial(count, "sum"), ",", Constant("0")))
        if call.name == "count":
            self._finals[call] = total_count
            return True
        # A sum of both infinities is NULL too, and unlike a sum of nothing it must spoil the total.
        part = Call(_SUMS[call.name], call.arguments, call.condition, is_aggregate=True)
        merged = self._partial(part, part.name)
        column = self._partials[part][0]
        spoilt = Call("total", (column, "IS", Constant("NULL"), "AND", self._partials[count][0]), is_aggregate=True)
        total = Call("iif", (spoilt, ",", Constant("NULL"), ",", merged))
        self._partials[part] = column, (total,)
        self._finals[call] = Nest((total, "/", total_count)) if call.name == "avg" else total
        return True

    def _partial(self, call: Call, merge: str, collation: str | None = None) -> Call:
        known = self._partials.get(call)
        column = known[0] if known else self._exchange.bound.variable(call.name, "BLOB", collation)
        merged = Call(merge, (column,), is_aggregate=True)
        self._partials.setdefault(call, (column, (merged,)))
        return merged

    def final(self, expression: Expression) -> Expression:
        """Over partial rows."""
        return substitute(expression, lambda piece: self._finals.get(piece) if isinstance(piece, Call) else None)

    def first(self, relation: Relation) -> Block:
        return self._block(relation, [(call,) for call in self._partials])

    def merged(self, relation: Relation) -> Block:
        return self._block(relation, [merge for _, merge in self._partials.values()])

    def _block(self, relation: Relation, aggregates: list[Expression]) -> Block:
        members = ordered(self.members)
        outputs = [*members, *(column for column, _ in self._partials.values())]
        items = [*((member,) for member in members), *aggregates]
        # Without GROUP BY, no rows would still give one, which bare columns and DISTINCT would take for a member.
        needs_member = not self._group and (members or self.has_distinct)
        group = [(Constant("NULL"),)] if needs_member else self._group
        if not outputs:
            outputs, items = [self._exchange.bound.variable("a row", "BLOB")], [(Constant("0"),)]
        groups = self._exchange.estimates.groups(variables_in(*self._group), relation.rows)
        rows = min(groups * relation.home.size, relation.rows)
        if set(group) == set(items) and rows < relation.rows:  # SQLite would sort every row for GROUP BY.
            return Block(relation, outputs, items, rows, is_distinct=True)
        return Block(relation, outputs, items, rows, group=group)
