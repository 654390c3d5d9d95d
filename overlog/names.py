"""Decides what each name in a rule means, and puts fields that are given by name in their places."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import elements.functions  # noqa: F401  (It registers the built-in functions.)
from elements.expressions import Call, Constant, Expression, MakeFact, Operation, Variable
from elements.program import NODE_UP
from elements.registry import FUNCTIONS
from elements.shapes import Shape
from elements.suggestions import did_you_mean
from overlog.errors import Position, RuleError
from overlog.modules import SYSTEM_EVENTS, SYSTEM_HEADS
from overlog.schema import Schema, no_such_field
from overlog.syntax import (
    Aggregated,
    Applied,
    Atom,
    Fold,
    Interval,
    Label,
    MakeRecord,
    Symbol,
    Term,
    rewrite,
    rewrite_term,
)
from overlog.syntax_errors import BRACES_HINT
from overlog.tokens import Token


def left_out(variable: str) -> str | None:
    """The complaint, if this wildcard stands for a field that `name{...}` does not give."""
    shape, _, name = variable.rpartition("#")[2].partition(".")
    return f"{shape} needs its field {name}: only a pattern may leave fields out" if name else None


class Names:
    def __init__(self, schema: Schema, *, in_property: bool = False) -> None:
        self._schema, self._modules = schema, schema.modules
        self._wildcards, self._in_property = count(), in_property

    def relation(self, name: str, position: Position) -> str:
        if name in SYSTEM_HEADS or name in SYSTEM_EVENTS or name == "periodic":
            return name
        if name == NODE_UP:
            if not self._in_property:
                raise RuleError(position, f"only a property can read {NODE_UP}", "No node knows which others are up.")
            return name
        if name.startswith("sys::"):
            raise RuleError(position, f"unknown relation {name}", did_you_mean(name, [*SYSTEM_HEADS, *SYSTEM_EVENTS]))
        if "::" in name:
            raise RuleError(position, f"{name} is private to its module", "The module can export it.")
        name = self._modules.qualified(name, position.file)
        if name in self._schema.tuples:
            self._schema.reached(self._schema.tuples[name], position)
        return name

    def in_order(
        self, shape: Shape, labels: Sequence[Label], parts: Sequence[Expression], position: Position
    ) -> tuple[Expression, ...]:
        """The fields of `name{...}` by position, with a wildcard for each that is left out."""
        location = shape.location
        given: dict[str, Expression] = {}
        for label, part in zip(labels, parts, strict=True):
            if label is None and location is None:
                kind = "record" if shape.base == "list" else "tuple"
                raise RuleError(position, f"the {kind} {shape} has no location")
            name, where = (label.text, label.position) if label else (list(shape.fields)[location or 0], position)
            if name not in shape.fields:
                raise no_such_field(shape, name, where)
            if name in given:
                raise RuleError(where, f"the field {name} of {shape} is given twice")
            given[name] = part
        return tuple(
            [given.get(name) or Variable(f"_#{next(self._wildcards)}#{shape}.{name}") for name in shape.fields]
        )

    def _undeclared(self, short: str, position: Position) -> RuleError:
        if hidden := self._schema.types.get(self._modules.qualified(short, position.file)):
            self._schema.reached(hidden, position)
        known = [
            str(each.shape)
            for space in (self._schema.tuples, self._schema.types)
            for each in self._schema.seen(space, position.file)
        ]
        hint = (
            did_you_mean(short, known) or "Declare it with table, event, tuple or record, or give its fields in order."
        )
        return RuleError(position, f"the fields of {short} have no names", hint)

    def _atom(self, atom: Atom) -> Atom:
        name = self.relation(atom.name, atom.position)
        declared = self._schema.tuples.get(name)
        if declared and declared.declaration.kind == "tuple":
            hint = f"It is declared at {declared.declaration.name.position}. An event needs `event` and a location."
            raise RuleError(atom.position, f"{atom.name} is only a tuple value", hint)
        if atom.labels is None:
            return replace(atom, name=name)
        if declared is None:
            raise self._undeclared(atom.name, atom.position)
        fields = self.in_order(declared.shape, atom.labels, atom.fields, atom.position)
        location = None if atom.location is None else declared.declaration.location
        return replace(atom, name=name, fields=fields, location=location, labels=None)

    def _value(self, value: Applied) -> Expression:
        """A record or a tuple. An unmarked tuple that only shares its name with a relation is not bound by that."""
        file, parts = value.position.file, value.parts
        is_plain = value.labels is None and not value.marks and "::" not in value.name and value.name != "periodic"
        name = self._modules.qualified(value.name, file)
        declared = self._schema.types.get(name)
        if not declared or declared.shape.members or value.marks or not self._schema.is_seen(declared, file):
            name = name if is_plain else self.relation(value.name, value.position)
            declared = self._schema.tuples.get(name)
            if (
                declared
                and is_plain
                and (declared.declaration.kind != "tuple" or not self._schema.is_seen(declared, file))
            ):
                declared = None
        if value.labels is not None:
            if declared is None:
                raise self._undeclared(value.name, value.position)
            parts = self.in_order(declared.shape, value.labels, parts, value.position)
        elif declared and len(parts) != len(declared.shape.fields):
            message = f"{value.name} has {len(parts)} fields here, but {len(declared.shape.fields)}"
            raise RuleError(value.position, f"{message} at {declared.declaration.name.position}")
        if declared and declared.declaration.kind == "record":
            return MakeRecord(parts, declared.shape)
        return MakeFact(parts, name)

    def _member(self, symbol: Symbol) -> Constant:
        members = [
            member
            for each in self._schema.seen(self._schema.types, symbol.position.file)
            for member in each.shape.members
        ]
        if symbol.name in members:
            return Constant(symbol.name)
        hint = f'A variable starts with a capital, and a string has quotes: "{symbol.name}".'
        if hidden := next((each for each in self._schema.types.values() if symbol.name in each.shape.members), None):
            hint = f"It is a member of {hidden.shape}, which is not exported. {hint}"
        raise RuleError(symbol.position, f"{symbol.name} is not a value", did_you_mean(symbol.name, members) or hint)

    def refuse_names_in_parentheses(self, tokens: Sequence[Token]) -> None:
        """`t(@N, Phase: read)` would pass as a variable with a P2 type, which is ignored."""
        callers: list[Token | None] = []
        tokens = [token for token in tokens if token.kind != "CHANGE"]
        for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
            if token.kind in ("(", "[", "{"):
                callers.append(before if token.kind == "(" else None)
            elif token.kind in (")", "]", "}"):
                callers.pop()
            elif after.kind == ":" and before.kind in ("(", ",") and callers and (caller := callers[-1]):
                name = self._modules.qualified(caller.text, caller.position.file)
                declared = self._schema.tuples.get(name) or self._schema.types.get(name)
                if declared and token.text in declared.shape.fields:
                    message = f"in parentheses, the fields of {caller.text} go in order and have no names"
                    raise RuleError(token.position, message, BRACES_HINT)

    def head(self, atom: Atom) -> Atom:
        """Resolve a head, whose fields may be aggregates."""
        fields = [
            replace(part, parts=(self.expression(part.parts[0]),))
            if isinstance(part, Aggregated)
            else self.expression(part)
            for part in atom.fields
        ]
        return self._atom(replace(atom, fields=tuple(fields)))

    def term(self, term: Term) -> Term:
        if isinstance(term, Fold):
            pattern, argument = self.expression(term.pattern), self.expression(term.argument)
            return replace(term, pattern=pattern, argument=argument, body=tuple(map(self.term, term.body)))
        term = rewrite_term(term, self._resolve)
        return self._atom(term) if isinstance(term, Atom) else term

    def expression(self, expression: Expression) -> Expression:
        return rewrite(expression, self._resolve)

    def _resolve(self, part: Expression) -> Expression:
        if isinstance(part, Symbol):
            return self._member(part)
        if isinstance(part, Aggregated):
            hint = f"In a body, write X := {part.kind}<...> of (...)."
            raise RuleError(part.position, f"the aggregate {part.kind} can only be a field of a rule's head", hint)
        if isinstance(part, Interval):
            return Operation(part.parts, part.operator)
        if not isinstance(part, Applied):
            return part
        if part.change:
            raise RuleError(part.position, f"{part.name}#{part.change} can only be a term of a rule's body")
        if not part.name.startswith("f_") or part.labels is not None:
            return self._value(part)
        function = FUNCTIONS.get(part.name)
        if function is None:
            hint = did_you_mean(part.name, FUNCTIONS) or ""
            hint = f"{hint} A plugin's functions need @p2node.function, and --plugin.".strip()
            raise RuleError(part.position, f"unknown function {part.name}", hint)
        arguments = part.parts
        if not function.least_arguments <= len(arguments) <= function.most_arguments:
            least, most = function.least_arguments, function.most_arguments
            wanted = (
                f"{least}" if least == most else f"at least {least}" if len(arguments) < least else f"at most {most}"
            )
            raise RuleError(part.position, f"{part.name} takes {wanted} arguments, not {len(arguments)}")
        if part.name == "f_tuple" and isinstance(arguments[0], Constant) and isinstance(arguments[0].value, str):
            arguments = (Constant(self.relation(arguments[0].value, part.position)), *arguments[1:])
        return Call(arguments, function)
