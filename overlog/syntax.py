"""Statements as the parser gives them, and the clauses that the later passes rewrite."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, TypeAlias

from elements.expressions import Call, Compound, Expression, MakeFact, MakeList, Variable
from elements.program import Rule
from overlog.errors import Position, RuleError
from overlog.tokens import Token


@dataclass(frozen=True)
class _Syntax(Compound):
    """A part of an expression that is gone before anything is evaluated."""

    position: Position = field(compare=False)

    def evaluate(self, *_: object) -> NoReturn:
        raise NotImplementedError

    def source(self, code: object) -> NoReturn:
        raise NotImplementedError


@dataclass(frozen=True)
class Symbol(_Syntax):
    """A bare name, such as a table's in a declaration."""

    name: str


@dataclass(frozen=True)
class Applied(_Syntax):
    """`name(...)`: an atom, a function call or a tuple value."""

    name: str
    marks: tuple[int, ...]  # The fields marked with @.
    change: str | None


@dataclass(frozen=True)
class Aggregated(_Syntax):
    kind: str


@dataclass(frozen=True)
class Interval(_Syntax):
    operator: str


@dataclass(frozen=True)
class Atom:
    name: str
    fields: tuple[Expression, ...]
    position: Position
    location: int | None  # None only for a fact without a mark.
    change: str | None = None
    negated: bool = False

    @property
    def place(self) -> Expression:
        return self.fields[self.location or 0]

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.fields


@dataclass(frozen=True)
class Bind:
    """`pattern := value`, which compares whatever is already bound."""

    pattern: Expression
    value: Expression
    symmetric: bool = False  # The value is a variable, which a bound pattern may bind instead.

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.pattern, self.value


@dataclass(frozen=True)
class Loop:
    pattern: Expression
    items: Expression

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.pattern, self.items


@dataclass(frozen=True)
class Condition:
    test: Expression

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return (self.test,)


Term: TypeAlias = Atom | Bind | Loop | Condition


@dataclass(frozen=True)
class Statement:
    """A rule, a fact, or a declaration. `module a.` and the like have a head with a Symbol for each name."""

    tokens: Sequence[Token]
    head: Applied
    body: tuple[Term, ...] | None = None
    label: str | None = None
    delete: bool = False
    bare: bool = False  # Written without parentheses.

    @property
    def position(self) -> Position:
        return self.tokens[0].position


@dataclass(frozen=True)
class Clause:
    """A rule, or one of the pieces that it is cut into."""

    rule: Rule
    tokens: Sequence[Token]
    head: Atom
    body: tuple[Term, ...]
    delete: bool = False
    maintained: bool = False  # A view or a maintained aggregate, as opposed to a rule that fires.

    @property
    def atoms(self) -> list[Atom]:
        return [term for term in self.body if isinstance(term, Atom)]

    @property
    def aggregates(self) -> list[tuple[int, Aggregated]]:
        return [(place, part) for place, part in enumerate(self.head.fields) if isinstance(part, Aggregated)]

    def error(self, word: str, message: str, hint: str | None = None) -> RuleError:
        """An error that points at the first use of a word in this rule."""
        token = next((token for token in self.tokens if token.text == word), self.tokens[0])
        return RuleError(token.position, message, hint)


def variables(things: Iterable[Term | Expression]) -> list[str]:
    """In the order of writing, with repeats."""
    parts = [part for thing in things for part in ((thing,) if isinstance(thing, Expression) else thing.expressions)]
    return [name for part in parts for name in part.variables()]


def calls(thing: Term | Expression) -> list[Call]:
    parts = (thing,) if isinstance(thing, Expression) else thing.expressions
    return [each for part in parts for each in part.walk() if isinstance(each, Call)]


def is_random(thing: Term | Expression) -> bool:
    return any(call.function.random for call in calls(thing))


def is_impure(thing: Term | Expression) -> bool:
    return any(call.function.reads_node for call in calls(thing))


def pattern_variables(pattern: Expression) -> list[str]:
    """The variables that matching a value against this pattern can bind."""
    if isinstance(pattern, Variable):
        return [pattern.name]
    if isinstance(pattern, MakeList | MakeFact):
        return [name for part in pattern.parts for name in pattern_variables(part)]
    return []


def rewrite(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """Apply `change` to every part, innermost first."""
    if isinstance(expression, Compound) and expression.parts:
        expression = replace(expression, parts=tuple([rewrite(part, change) for part in expression.parts]))
    return change(expression)


def rewrite_term(term: Term, change: Callable[[Expression], Expression]) -> Term:
    parts = tuple([rewrite(part, change) for part in term.expressions])
    if isinstance(term, Atom):
        return replace(term, fields=parts)
    if isinstance(term, Bind):
        return replace(term, pattern=parts[0], value=parts[1])
    return Loop(*parts) if isinstance(term, Loop) else Condition(*parts)


class FreshVariables:
    """Names that no rule can spell."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._count = prefix, 0

    def __call__(self) -> Variable:
        self._count += 1
        return Variable(f"{self._prefix}'{self._count}")
