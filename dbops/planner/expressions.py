"""Expressions, as the user's own operators in the user's own order, with each name bound to a variable.

There is no precedence here, and no operator is ever rewritten. So an expression means the same wherever it is written
out, as long as its variables have the same affinity and collation there.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias


class Unplannable(Exception):
    """No distributed plan is sure to be the same. The message names what stands in the way."""


@dataclass(eq=False)
class Variable:
    """One column of one use of a table, or one result of a query."""

    number: int
    label: str
    affinity: str | None  # None, unlike BLOB, gives way to the other side of a comparison.
    collation: str = "BINARY"

    def __hash__(self) -> int:
        return self.number  # So that sets of them have the same order in every run.

    @property
    def name(self) -> str:
        return f"v{self.number}"

    @property
    def family(self) -> tuple[str, str]:
        """Variables of one family are compared without conversion, so equal values hash alike."""
        return "NUMERIC" if self.affinity in ("INTEGER", "REAL") else self.affinity or "BLOB", self.collation


@dataclass(frozen=True)
class Constant:
    text: str  # A literal, or ?N.


@dataclass(frozen=True)
class Collate:
    name: str


@dataclass(frozen=True)
class Nest:
    """Parentheses, which are also put round CASE ... END."""

    inner: "Expression"


@dataclass(frozen=True)
class Call:
    name: str  # Folded. A CAST is a call too, whose arguments end with AS and a type.
    arguments: "Expression"
    condition: "Expression | None" = None  # Of FILTER.
    window: "Expression | None" = None
    is_aggregate: bool = False


@dataclass(frozen=True)
class Subquery:
    query: Any  # A tree.Query at first, and a relations.Result once its rows are at hand.
    free: frozenset[Variable]  # What it takes from the queries around it.


Piece: TypeAlias = str | Variable | Constant | Collate | Nest | Call | Subquery
Expression: TypeAlias = tuple[Piece, ...]


class Link(NamedTuple):
    """An equality between two variables of one family."""

    left: Variable
    right: Variable


def walk(expression: Iterable[Piece], *, enters_aggregates: bool = True) -> Iterator[Piece]:
    """Every piece, but not those inside subqueries."""
    for piece in expression:
        yield piece
        if isinstance(piece, Nest):
            yield from walk(piece.inner, enters_aggregates=enters_aggregates)
        elif isinstance(piece, Call) and (enters_aggregates or not piece.is_aggregate):
            inside = (*piece.arguments, *(piece.condition or ()), *(piece.window or ()))
            yield from walk(inside, enters_aggregates=enters_aggregates)


def variables_in(*expressions: Expression, enters_aggregates: bool = True) -> frozenset[Variable]:
    found: set[Variable] = set()
    for expression in expressions:
        for piece in walk(expression, enters_aggregates=enters_aggregates):
            if isinstance(piece, Variable):
                found.add(piece)
            elif isinstance(piece, Subquery):
                found |= piece.free
    return frozenset(found)


def subqueries_in(*expressions: Expression) -> list[Subquery]:
    return list(dict.fromkeys(piece for each in expressions for piece in walk(each) if isinstance(piece, Subquery)))


def calls_in(*expressions: Expression) -> list[Call]:
    return list(dict.fromkeys(piece for each in expressions for piece in walk(each) if isinstance(piece, Call)))


def substitute(expression: Expression, change: Callable[[Any], Piece | None]) -> Expression:
    """With what `change` gives in place of each piece. Where that is None, it goes on inside the piece."""

    def visit(piece: Piece) -> Piece:
        if (changed := change(piece)) is not None:
            return changed
        if isinstance(piece, Nest):
            return Nest(substitute(piece.inner, change))
        if isinstance(piece, Call):
            return replace(
                piece,
                arguments=substitute(piece.arguments, change),
                condition=piece.condition and substitute(piece.condition, change),
                window=piece.window and substitute(piece.window, change),
            )
        return piece

    return tuple(map(visit, expression))


def written(expression: Expression, name: Callable[[Variable | Subquery], str]) -> str:
    """As SQL, with `name` for each variable and subquery."""

    def text(piece: Piece) -> str:
        if isinstance(piece, str):
            return piece
        if isinstance(piece, Constant):
            return piece.text
        if isinstance(piece, Collate):
            return f"COLLATE {piece.name}"
        if isinstance(piece, Nest):
            return f"({written(piece.inner, name)})"
        if isinstance(piece, Call):
            condition = "" if piece.condition is None else f" FILTER (WHERE {written(piece.condition, name)})"
            window = "" if piece.window is None else f" OVER ({written(piece.window, name)})"
            return f"{piece.name}({written(piece.arguments, name)}){condition}{window}"
        return name(piece)

    return "".join([("" if piece == "," else " ") + text(piece) for piece in expression])[1:]


def readable(expression: Expression) -> str:
    return written(expression, lambda piece: piece.label if isinstance(piece, Variable) else "(a subquery)")


def split(expression: Expression, *separators: str) -> list[Expression]:
    parts: list[list[Piece]] = [[]]
    for piece in expression:
        if isinstance(piece, str) and piece in separators:
            parts.append([])
        else:
            parts[-1].append(piece)
    return list(map(tuple, parts))


def joined(separator: str, expressions: Iterable[Expression]) -> Expression:
    return tuple([piece for expression in expressions for piece in (separator, enclosed(expression))])[1:]


def enclosed(expression: Expression) -> Piece:
    return expression[0] if len(expression) == 1 else Nest(expression)


def unwrapped(expression: Expression) -> Expression:
    while len(expression) == 1 and isinstance(expression[0], Nest) and "," not in expression[0].inner:
        expression = expression[0].inner
    return expression


def as_variable(expression: Expression) -> Variable | None:
    expression = unwrapped(expression)
    return expression[0] if len(expression) == 1 and isinstance(expression[0], Variable) else None


def conjuncts(expression: Expression) -> list[Expression]:
    """Conditions that all hold exactly when this one does."""
    expression = unwrapped(expression)
    if expression[0] == "CASE" or "OR" in expression:
        return [expression]
    parts: list[list[Piece]] = [[]]
    betweens = 0
    for piece in expression:
        if piece == "AND" and not betweens:
            parts.append([])
        else:
            betweens += (piece == "BETWEEN") - (piece == "AND")
            parts[-1].append(piece)
    return [expression] if len(parts) == 1 else [found for part in parts for found in conjuncts(tuple(part))]


def disjuncts(expression: Expression) -> list[Expression]:
    """Conditions of which one holds exactly when this one does. `a BETWEEN b OR c AND d` has only itself."""
    if "OR" not in expression or expression[0] == "CASE":
        return [expression]
    betweens = 0
    for piece in expression:
        if piece == "OR" and betweens:
            return [expression]
        betweens = max(betweens + (piece == "BETWEEN") - (piece == "AND"), 0)
    return [found for branch in split(expression, "OR") for found in disjuncts(unwrapped(branch))]


def as_link(condition: Expression) -> Link | None:
    match condition:
        case (Variable() as left, "=", Variable() as right) if left is not right and are_alike(left, right):
            return Link(left, right)
    return None


def are_alike(one: Variable, other: Variable) -> bool:
    return one.family == other.family


def links_between(
    conditions: Sequence[Expression], left: frozenset[Variable], right: frozenset[Variable]
) -> list[Link]:
    found = [link for link in map(as_link, conditions) if link]
    both_ways = [*found, *(Link(other, one) for one, other in found)]
    return [link for link in both_ways if link.left in left and link.right in right]


def classes_of(links: Iterable[Link]) -> list[frozenset[Variable]]:
    """The sets of variables that these links make equal."""
    classes: list[frozenset[Variable]] = []
    for link in links:
        touched = [each for each in classes if not each.isdisjoint(link)]
        classes = [*(each for each in classes if each not in touched), frozenset(link).union(*touched)]
    return classes


def ordered(variables: Iterable[Variable]) -> tuple[Variable, ...]:
    return tuple(sorted(variables, key=lambda variable: variable.number))


def affinity_of(expression: Expression) -> str | None:
    match unwrapped(expression):
        case (Variable() as variable,):
            return variable.affinity
        case (Call(name="cast", arguments=(*_, str(affinity))),):
            return affinity
        case (Subquery(query=query),):
            found: str | None = query.outputs[0].affinity
            return found
        case (operand, *rest) if rest and all(isinstance(piece, Collate) for piece in rest):
            return affinity_of((operand,))
    return None


def collation_of(expression: Expression) -> str | None:
    match unwrapped(expression):
        case (Variable() as variable,):
            return variable.collation
        case (Call(name="cast", arguments=(*operand, _, _)),):
            return collation_of(tuple(operand))
        case ("+", *operand):
            if set(operand[:-1]) <= {"+"}:
                return collation_of(tuple(operand))
    names = {piece.name for piece in walk(expression) if isinstance(piece, Collate)}
    if len(names) > 1 or (names and any(call.condition or call.window for call in calls_in(expression))):
        raise Unplannable("COLLATE in several roles")
    return next(iter(names), None)
