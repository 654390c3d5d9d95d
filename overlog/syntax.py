"""Statements as the parser gives them, and the clauses that the later passes rewrite."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import NamedTuple, TypeAlias

from elements.expressions import Call, Compound, Expression, MakeFact, MakeList, Operation, Variable
from elements.program import Rule
from elements.shapes import Shape
from overlog.errors import Position, RuleError
from overlog.tokens import Token

Label: TypeAlias = Token | None  # A field's name, or None for the location.


@dataclass(frozen=True)
class _Syntax(Compound):
    """A part of an expression that is gone before anything is evaluated."""

    position: Position = field(compare=False)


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
    labels: tuple[Label, ...] | None = None  # If it is written `name{...}`.


@dataclass(frozen=True)
class Field(_Syntax):
    """`Txn.Start`, until its record is known."""

    name: str

    def __str__(self) -> str:
        return f"{self.parts[0]}.{self.name}"


@dataclass(frozen=True)
class Item(Operation):
    """`Txn.Start` as the index that it is."""

    name: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.parts[0]}.{self.name}"


@dataclass(frozen=True)
class MakeRecord(MakeList):
    shape: Shape = field(compare=False)

    def __str__(self) -> str:
        return f"{self.shape}({self._listed()})"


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
    labels: tuple[Label, ...] | None = None  # Of `name{...}`, until its fields are put in their places.
    ever: bool = False  # In a property: at this or any earlier step.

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


@dataclass(frozen=True)
class Fold:
    """`pattern := kind<argument> of (body)`."""

    pattern: Expression
    kind: str
    argument: Expression
    body: tuple[Term, ...]
    position: Position
    inputs: frozenset[str] = frozenset()  # The variables that the terms around it bind. The others are its own.

    @property
    def atoms(self) -> list[Atom]:
        return [term for term in all_terms(self.body) if isinstance(term, Atom)]

    @property
    def name(self) -> str:
        return self.atoms[0].name

    @property
    def place(self) -> Expression:
        return self.atoms[0].place

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.pattern, self.argument, *(part for term in self.body for part in term.expressions)


Term: TypeAlias = Atom | Bind | Loop | Condition | Fold


class FieldDeclaration(NamedTuple):
    name: Token
    is_location: bool
    type_name: Token | None = None
    depth: int = 0  # The pairs of brackets around the type.


class Owner(NamedTuple):
    name: Token
    links: tuple[tuple[Token | None, Token], ...]  # The owner's field, if it is named, and the owned table's.


@dataclass(eq=False)
class Declaration:
    kind: str  # table, event, tuple, record or enum.
    name: Token
    fields: tuple[FieldDeclaration, ...] = ()
    members: tuple[Token, ...] = ()
    options: dict[str, Expression | None] = field(default_factory=dict)
    key: list[Token] = field(default_factory=list)
    owners: list[Owner] = field(default_factory=list)

    @property
    def location(self) -> int | None:
        return next((place for place, each in enumerate(self.fields) if each.is_location), None)


@dataclass(frozen=True)
class Statement:
    """A rule, a fact, or a declaration. `module a.` and the like have a head with a Symbol for each name."""

    tokens: Sequence[Token]
    head: Applied
    body: tuple[Term, ...] | None = None
    label: str | None = None
    delete: bool = False
    bare: bool = False  # Written without parentheses.
    others: tuple[tuple[Applied, bool], ...] = ()  # Its further heads, and whether each deletes.
    declaration: Declaration | None = None
    claim: str | None = None  # Of a property, whose head is only its name: never, sometimes or finally never.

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
    others: tuple[tuple[Atom, bool], ...] = ()  # Its further heads, and whether each deletes.

    @property
    def heads(self) -> tuple[tuple[Atom, bool], ...]:
        return (self.head, self.delete), *self.others

    def with_heads(self, heads: Sequence[tuple[Atom, bool]]) -> Clause:
        return replace(self, head=heads[0][0], delete=heads[0][1], others=tuple(heads[1:]))

    def split(self) -> list[Clause]:
        """A clause for each head."""
        return [self.with_heads([head]) for head in self.heads] if self.others else [self]

    @property
    def folds(self) -> list[Fold]:
        return [term for term in self.body if isinstance(term, Fold)]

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


def all_terms(body: Iterable[Term]) -> Iterator[Term]:
    """With those inside its aggregates."""
    for term in body:
        yield term
        if isinstance(term, Fold):
            yield from all_terms(term.body)


def variables(things: Iterable[Term | Expression]) -> list[str]:
    """In the order of writing, with repeats."""
    parts = [part for thing in things for part in ((thing,) if isinstance(thing, Expression) else thing.expressions)]
    return [name for part in parts for name in part.variables()]


def calls(thing: Term | Expression) -> list[Call]:
    parts = (thing,) if isinstance(thing, Expression) else thing.expressions
    return [each for part in parts for each in part.walk() if isinstance(each, Call)]


def is_random(thing: Term | Expression) -> bool:
    if isinstance(thing, Fold) and (thing.kind == "choose" or any(map(is_random, thing.body))):
        return True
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
        parts = tuple([rewrite(part, change) for part in expression.parts])
        if not all(map(is_, parts, expression.parts)):
            expression = replace(expression, parts=parts)
    return change(expression)


def rewrite_term(term: Term, change: Callable[[Expression], Expression]) -> Term:
    if isinstance(term, Fold):
        body = tuple([rewrite_term(each, change) for each in term.body])
        return replace(term, pattern=rewrite(term.pattern, change), argument=rewrite(term.argument, change), body=body)
    parts = tuple([rewrite(part, change) for part in term.expressions])
    if all(map(is_, parts, term.expressions)):
        return term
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
