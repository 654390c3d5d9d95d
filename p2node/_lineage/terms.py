"""Tuples with wildcards, and the terms of a compiled rule in their author's words."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from elements.errors import Error
from elements.expressions import Compound, Constant, Expression, MakeList, Operation, Variable, is_wildcard
from elements.program import Program
from elements.runtime.workspace import misfit
from elements.shapes import show_tuple
from elements.strand.antijoin import AntiJoin
from elements.strand.join import Join
from elements.strand.select import Select
from elements.suggestions import did_you_mean
from elements.values import Fact, Row, Value
from overlog import parse_tuple, tuple_variables
from overlog.literals import NO_NODE
from p2node._lineage.history import RESTS

_MOST_CHARACTERS = 300


class _Any:
    def __repr__(self) -> str:
        return "_"


ANY = _Any()


def fits(wanted: Value, value: Value) -> bool:
    if isinstance(wanted, Fact):
        return isinstance(value, Fact) and wanted.name == value.name and fits(wanted.fields, value.fields)
    if isinstance(wanted, tuple):
        return isinstance(value, tuple) and len(wanted) == len(value) and all(map(fits, wanted, value))
    return wanted is ANY or bool(wanted == value)


class Pattern(NamedTuple):
    name: str
    fields: Row  # Some may be ANY.


def parse_pattern(text: str, programs: list[Program]) -> Pattern:
    if named := sorted(name for name in tuple_variables(text) if not is_wildcard(name)):
        raise Error(f'{named[0]} is a variable: write _ for any value, or "{named[0]}" for the string')
    fact = parse_tuple(text, {"_": ANY}, {name: each for program in programs for name, each in program.shapes.items()})
    relations = {name: each for program in programs for name, each in program.relations.items() if "~" not in name}
    if fact.name not in relations:
        raise Error(f"the rules have no relation {fact.name}. {did_you_mean(fact.name, relations) or ''}".strip())
    if problem := misfit(relations[fact.name], fact.fields):
        raise Error(problem)
    return Pattern(fact.name, fact.fields)


def plain(name: str, row: Row) -> Pattern:
    """Without what a cycle across nodes adds."""
    return Pattern(name.removesuffix(RESTS), row[:-1]) if name.endswith(RESTS) else Pattern(name, row)


def cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."


def written(name: str, row: Row, program: Program | None) -> str:
    return cut(show_tuple(*plain(name, row), program.shapes if program else {}))


def _has_any(value: Value) -> bool:
    return any(map(_has_any, value)) if isinstance(value, tuple) else value is ANY


def value_of(expression: Expression, bindings: Mapping[str, Value]) -> Value:
    """As far as it is known without calling a function, which might draw a random number."""
    if isinstance(expression, MakeList):
        return tuple([value_of(part, bindings) for part in expression.parts])
    if isinstance(expression, Variable):
        return bindings.get(expression.name, ANY)
    if isinstance(expression, Operation):
        parts = [value_of(part, bindings) for part in expression.parts]
        with suppress(Exception):  # The rule has reported it.
            if not any(map(_has_any, parts)):
                return replace(expression, parts=tuple(map(Constant, parts))).evaluate({}, NO_NODE)
    return expression.value if isinstance(expression, Constant) else ANY


def sought(element: Join | AntiJoin, bindings: Mapping[str, Value], node: str) -> Pattern:
    """The rows that it looks for."""
    lookup = element.lookup
    fields = [bindings.get(name or "", ANY) for name in element.names]
    for position, expression in zip(lookup.positions, lookup.values, strict=True):
        fields[position] = value_of(expression, bindings)
    for each in element.filters if isinstance(element, AntiJoin) else ():  # What the table's key leaves to test.
        if isinstance(each, Select) and isinstance(test := each.condition, Operation) and test.operator == "==":
            for field, wanted in test.parts, test.parts[::-1]:
                if isinstance(field, Variable) and field.name in element.names:
                    fields[element.names.index(field.name)] = value_of(wanted, bindings)
                    break
    fields[lookup.relation.location] = node
    return plain(lookup.relation.name, tuple(fields))


def spelt(expression: Expression, bindings: Mapping[str, Value]) -> Expression:
    """With values in place of the variables that the compiler made up."""
    if isinstance(expression, Variable) and "'" in expression.name and expression.name in bindings:
        return Constant(bindings[expression.name])
    if isinstance(expression, Compound):
        return replace(expression, parts=tuple([spelt(part, bindings) for part in expression.parts]))
    return expression
