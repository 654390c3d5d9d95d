"""Values that are known without running anything: constants in declarations, and tuples typed at a command line."""

from collections.abc import Mapping
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

from elements.expressions import Compound, Constant, Expression, MakeFact, MakeList, NodeConstant, is_wildcard, written
from elements.shapes import ANY, Shape
from elements.values import Fact, Value
from overlog.errors import File, Position, RuleError
from overlog.modules import Modules
from overlog.names import Names, left_out
from overlog.parse import parse
from overlog.schema import Schema
from overlog.syntax import Applied, Field, Symbol, is_impure
from overlog.tokens import Token, tokenize

NO_NODE: Any = SimpleNamespace(weigh=lambda value: value)


def constant_value(expression: Expression, position: Position, what: str, variables: Mapping[str, Value] = {}) -> Value:
    for name in expression.variables():
        if name not in variables:
            hint = f"The only variables here are {' and '.join(variables)}." if variables else "Is a #define missing?"
            raise RuleError(position, f"{what} must be a constant, and {written(name)} is not", hint)
    if is_impure(expression) or any(isinstance(part, NodeConstant) for part in expression.walk()):
        raise RuleError(position, f"{what} must be a constant, the same on every node")
    try:
        return expression.evaluate(dict(variables), NO_NODE)
    except Exception as error:
        raise RuleError(position, f"{what}: {error}") from None


def _parse_one(text: str) -> Applied:
    file = File("tuple", text)
    tokens = [token for token in tokenize(file) if token.kind != "NEWLINE"]
    if not tokens or tokens[-1].kind != ".":
        tokens.append(
            Token(".", "end of the tuple", Position(file, text.count("\n") + 1, len(text.split("\n")[-1]) + 1))
        )
    statement, *others = parse(tokens)
    if (
        others
        or statement.body is not None
        or statement.bare
        or statement.declaration
        or statement.label
        or statement.head.change
    ):
        raise RuleError(statement.position, "expected one tuple", 'For example: ping(@Node, "hello").')
    for part in statement.head.walk():
        if isinstance(part, Field):
            raise RuleError(part.position, "a field cannot be read here", "Write its value.")
    return statement.head


def tuple_variables(text: str) -> set[str]:
    return set(_parse_one(text).variables())


def _unnamed(part: Expression, shape: Shape, tuples: Mapping[str, Shape], names: Names) -> Expression:
    """Undo `show_named`, which is led by the same shapes."""
    if isinstance(part, Symbol) and part.name in shape.members:
        return Constant(part.name)
    if isinstance(part, MakeList):
        return MakeList(tuple([_unnamed(each, shape.item or ANY, tuples, names) for each in part.parts]))
    if not isinstance(part, Applied) or part.change or part.name.startswith("f_"):
        return part
    is_record = shape.base == "list" and bool(shape.fields) and str(shape) == part.name
    shape, parts = shape if is_record else tuples.get(part.name, ANY), part.parts
    if part.labels is not None:
        if not shape.fields:
            raise RuleError(part.position, "names of fields are not known here", "Give them in order: name(@Node, 1).")
        parts = names.in_order(shape, part.labels, parts, part.position)
    shapes = chain(shape.fields.values(), repeat(ANY))
    parts = tuple([_unnamed(each, inner, tuples, names) for each, inner in zip(parts, shapes, strict=False)])
    return MakeList(parts) if is_record else MakeFact(parts, part.name)


def parse_tuple(text: str, variables: Mapping[str, Value], shapes: Mapping[str, Shape] = {}) -> Fact:
    """With a program's `shapes`, it reads a tuple as it is printed. The variable _ gives any field that is left out."""
    head, names = _parse_one(text), Names(Schema([], Modules([], {})))
    whole = _unnamed(head, ANY, shapes, names)
    if "_" in variables:
        variables = {name: variables["_"] for name in whole.variables() if is_wildcard(name)} | dict(variables)
    elif complaint := next(filter(None, map(left_out, whole.variables())), None):
        raise RuleError(head.position, complaint)
    assert isinstance(whole, Compound)
    fields = [constant_value(names.expression(part), head.position, "a field", variables) for part in whole.parts]
    return Fact(head.name, fields)
