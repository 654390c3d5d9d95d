"""SQLite marks a value as JSON while it evaluates an expression. A value that travels arrives as plain text."""

from collections.abc import Iterator

from dbops.planner.expressions import Call, Expression, Piece, Subquery, Variable, calls_in, walk
from dbops.planner.tree import Bound, Compound, Query

_EMBEDDING = ("array", "object", "group_array", "group_object", "insert", "array_insert", "replace", "set", "quote")
_READS_THE_MARK = frozenset(["subtype", *(f"{prefix}_{name}" for prefix in ("json", "jsonb") for name in _EMBEDDING)])


def loses_json(bound: Bound) -> bool:
    """Whether a function might embed JSON in one SQLite, and quote it in a plan of sections."""
    sources = [source for select in bound.selects for source in select.sources]
    derived = {
        variable: (each.query, at) for each in sources if each.query for at, variable in enumerate(each.variables)
    }

    def origins(piece: Piece) -> Iterator[Expression]:
        """What is evaluated elsewhere to give this piece."""
        match piece:
            case Variable() if piece in derived:
                yield from _items(*derived[piece])
            case Subquery(free=free) if not free:
                yield from _items(piece.query, 0)
            case Call(name="min" | "max", is_aggregate=True):
                yield piece.arguments

    def is_json(expression: Expression) -> bool:
        return any(_makes_json(piece) or any(map(is_json, origins(piece))) for piece in walk(expression))

    calls = [call for select in bound.selects for call in calls_in(*select.expressions) if call.name in _READS_THE_MARK]
    return any(is_json(origin) for call in calls for piece in walk(call.arguments) for origin in origins(piece))


def _makes_json(piece: Piece) -> bool:
    if isinstance(piece, Subquery):
        return any(_makes_json(each) for item in _items(piece.query, 0) for each in walk(item))
    return piece == "->" or (isinstance(piece, Call) and piece.name.startswith("json"))


def _items(query: Query, at: int) -> list[Expression]:
    return [arm.items[at] for arm in (query.arms if isinstance(query, Compound) else [query])]
