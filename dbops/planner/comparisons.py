"""What a condition says of the kind that an index can serve: how an expression of a row compares with constants."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from dbops.model.caches import cache_if_short
from dbops.model.keys import calculate
from dbops.planner.expressions import (
    Collate,
    Constant,
    Expression,
    Nest,
    Unplannable,
    affinity_of,
    collation_of,
    disjuncts,
    split,
    substitute,
    unwrapped,
    variables_in,
    walk,
    written,
)
from dbops.syntax.text import Query
from elements.state.sqlite import ERRORS

NOT_NULL = "IS NOT NULL"
PATTERNS = "LIKE", "GLOB"
INEQUALITIES = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}  # Each with its mirror image.
_ARITHMETIC = {"+", "-", "*", "/", "%", "&", "|", "<<", ">>", "~"}
_TIGHTER = {*_ARITHMETIC, "||", "->", "->>", "TRUE", "FALSE"}  # Than a comparison.
_MAX_PIECES = 200  # Of the arithmetic in one comparison, which may be computed within a step.
_NULL = Constant("NULL")


class Unserved(Exception):
    """With these parameters, the index is of no use."""


class Value(NamedTuple):
    number: int  # Of a parameter, or 0.
    literal: Any = None
    query: Query | None = None  # If it has to be computed.
    is_sure: bool = False  # That can neither fail nor take long.

    @classmethod
    def of(cls, constant: Constant) -> "Value":
        if constant.text[0] == "?":
            return cls(int(constant.text[1:]))
        if re.fullmatch(r"-?[0-9]{1,18}", constant.text):
            return cls(0, int(constant.text))
        return cls(0, _literal(constant.text))

    @classmethod
    def computed(cls, expression: Expression) -> "Value":
        match unwrapped(expression):
            case (Constant() as constant,):
                return cls.of(constant)
        return cls(0, query=Query.of(f"SELECT {written(expression, str)}"), is_sure=is_arithmetic([expression]))

    def given(self, values: Sequence[Any]) -> Any:
        if self.query is None:
            return values[self.number - 1] if self.number else self.literal
        try:
            return calculate(self.query.sql, self.query.values(values), is_brief=not self.is_sure)[0][0]
        except ERRORS:  # If it is more than too costly, the statement itself will tell.
            raise Unserved from None


def is_arithmetic(operands: Sequence[Expression]) -> bool:
    """Whether they are a little arithmetic on constants, which SQLite answers for any values."""
    pieces = [piece for operand in operands for piece in walk(operand)]
    return len(pieces) <= _MAX_PIECES and all(
        piece in _ARITHMETIC if isinstance(piece, str) else isinstance(piece, Constant | Nest) for piece in pieces
    )


@cache_if_short(256)
def _literal(text: str) -> Any:
    return calculate(f"SELECT {text}")[0][0]


class Subject(NamedTuple):
    """What is compared, sorted or indexed."""

    expression: Expression
    collation: str

    @classmethod
    def of(cls, expression: Expression) -> "Subject":
        try:
            collation = collation_of(expression) or "BINARY"
        except Unplannable:
            collation = "UNKNOWN"
        return cls(_uncollated(expression), collation)


class Comparison(NamedTuple):
    """With `=`, the subject equals any of the operands. An inequality has as many subjects as operands."""

    subjects: tuple[Subject, ...]
    operator: str  # Or IS, NOT_NULL, or one of PATTERNS, whose second operand is the ESCAPE.
    operands: tuple[Expression, ...]


Guards: TypeAlias = list[tuple[Value, Value]]  # Parameters, each with the literal that it must be.


def comparisons_in(condition: Expression) -> list[Comparison]:
    """Together, they hold exactly when the condition does. Empty if there are none such."""
    if len(branches := disjuncts(condition)) > 1:
        return _any_equal([comparisons_in(branch) for branch in branches])
    signs = [piece for piece in condition if isinstance(piece, str) and piece not in _TIGHTER]
    sides = split(condition, *signs)
    match signs, sides:
        case (["ISNULL"], [left, ()]):
            return _compared(left, "IS", (_NULL,))
        case (["NOTNULL"], [left, ()]) | (["NOT", "NULL"], [left, (), ()]) if _is_subject(left):
            return [Comparison((Subject.of(left),), NOT_NULL, ())]
        case (["IS", "NOT"], [left, (), (Constant(text),)]) if text.upper() == "NULL" and _is_subject(left):
            return [Comparison((Subject.of(left),), NOT_NULL, ())]
        case (["BETWEEN", "AND"], [left, low, high]):
            both = _compared(left, ">=", low) + _compared(left, "<=", high)
            return both if len(both) == 2 else []
        case (["IN"], [left, (Nest(inner),)]) if _is_subject(left):
            operands = split(inner, ",") if inner else []
            return [Comparison((Subject.of(left),), "=", tuple(operands))] if all(map(_is_plain, operands)) else []
        case (["LIKE" | "GLOB"] | ["LIKE", "ESCAPE"], [left, *operands]) if _is_subject(left):
            return [Comparison((Subject.of(left),), signs[0], tuple(operands))] if all(map(_is_plain, operands)) else []
        case ([sign], [left, right]) if sign in ("=", "IS", *INEQUALITIES):
            return _compared(left, sign, right) or _compared(right, INEQUALITIES.get(sign, sign), left)
    return []


def _any_equal(branches: Sequence[Sequence[Comparison]]) -> list[Comparison]:
    if any(len(each) != 1 or each[0][:2] != (branches[0][0].subjects, "=") for each in branches):
        return []
    operands = dict.fromkeys(operand for (each,) in branches for operand in each.operands)
    return [branches[0][0]._replace(operands=tuple(operands))]


def _compared(left: Expression, sign: str, right: Expression) -> list[Comparison]:
    """Either side may be a row value."""
    subjects, operands = list[Subject](), list[Expression]()
    if len(_fields(left)) != len(_fields(right)):
        return []
    for one, other in zip(_fields(left), _fields(right), strict=True):
        if not (_is_subject(one) and other and _is_plain(operand := _uncollated(other))):
            return []
        if sign == "IS" and not {"TRUE", "FALSE"}.isdisjoint(operand):  # That tests truth, not equality.
            return []
        collates = [piece for piece in walk(other) if isinstance(piece, Collate)]
        subjects.append(Subject.of((Nest(one), *collates) if collates else one))
        operands.append(operand)
    if sign in INEQUALITIES:
        return [Comparison(tuple(subjects), sign, tuple(operands))]
    return [Comparison((subject,), sign, (operand,)) for subject, operand in zip(subjects, operands, strict=True)]


def _fields(side: Expression) -> list[Expression]:
    match unwrapped(side):
        case (Nest(inner),):
            return split(inner, ",")
    return [side]


def _is_subject(side: Expression) -> bool:
    return bool(variables_in(side)) and len(_fields(side)) == 1


def _is_plain(operand: Expression) -> bool:
    """A constant that has no say in a comparison's affinity or collation."""
    if len(operand) == 1 and isinstance(operand[0], Constant):
        return True
    has_collate = any(isinstance(piece, Collate) for piece in walk(operand))
    return bool(operand) and not (variables_in(operand) or has_collate or affinity_of(operand))


def _uncollated(expression: Expression) -> Expression:
    expression = unwrapped(expression)
    while expression and isinstance(expression[-1], Collate):
        expression = unwrapped(expression[:-1])
    return expression


def guards_for(declared: Expression, used: Expression) -> Guards | None:
    """What it takes for an expression in a statement to be one in an index's definition. None if it never is."""
    if declared == used:
        return []
    if len(declared) != len(used) or _blanked(declared) != _blanked(used):
        return None
    constants = ([Value.of(piece) for piece in walk(each) if isinstance(piece, Constant)] for each in (used, declared))
    pairs = list(zip(*constants, strict=True))
    literals = [pair for pair in pairs if not pair[0].number]
    return [pair for pair in pairs if pair[0].number] if all_hold(literals, ()) else None


def _blanked(expression: Expression) -> Expression:
    return substitute(expression, lambda piece: _NULL if isinstance(piece, Constant) else None)


def all_hold(guards: Guards, values: Sequence[Any]) -> bool:
    return all(repr(used.given(values)) == repr(declared.literal) for used, declared in guards)
