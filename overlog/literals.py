"""Values that are known without running anything: constants in declarations, and tuples typed at a command line."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from elements.expressions import Expression, NodeConstant, written
from elements.values import Fact, Value
from overlog.errors import File, Position, RuleError
from overlog.modules import Modules
from overlog.names import Names
from overlog.parse import parse
from overlog.schema import Schema
from overlog.syntax import Applied, Field, is_impure
from overlog.tokens import Token, tokenize

_NO_NODE: Any = SimpleNamespace(weigh=lambda value: value)


def constant_value(expression: Expression, position: Position, what: str, variables: Mapping[str, Value] = {}) -> Value:
    for name in expression.variables():
        if name not in variables:
            hint = f"The only variables here are {' and '.join(variables)}." if variables else "Is a #define missing?"
            raise RuleError(position, f"{what} must be a constant, and {written(name)} is not", hint)
    if is_impure(expression) or any(isinstance(part, NodeConstant) for part in expression.walk()):
        raise RuleError(position, f"{what} must be a constant, the same on every node")
    try:
        return expression.evaluate(dict(variables), _NO_NODE)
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
        if isinstance(part, Field) or (isinstance(part, Applied) and part.labels is not None):
            raise RuleError(part.position, "names of fields are not known here", "Give them in order: name(@Node, 1).")
    return statement.head


def tuple_variables(text: str) -> set[str]:
    return set(_parse_one(text).variables())


def parse_tuple(text: str, variables: Mapping[str, Value]) -> Fact:
    head = _parse_one(text)
    names = Names(Schema([], Modules([], {})))
    fields = [constant_value(names.expression(part), head.position, "a field", variables) for part in head.parts]
    return Fact(head.name, fields)
