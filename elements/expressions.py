"""Expression trees, which can be evaluated as they are or written as Python for a fused strand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from elements.operators import OPERATORS
from elements.registry import Function
from elements.shortcuts import with_shortcut
from elements.values import Fact, Value, brief

if TYPE_CHECKING:
    from elements.code import Code
    from elements.runtime.workspace import Workspace

Bindings: TypeAlias = dict[str, Value]


class Expression:
    """Not an ABC, whose slow isinstance the compiler would call half a million times for the database."""

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        raise NotImplementedError

    def source(self, code: Code) -> str:
        raise NotImplementedError

    def walk(self) -> Iterator[Expression]:
        yield self

    def variables(self) -> list[str]:
        return []

    def can_fail(self) -> bool:
        return any(isinstance(part, Call) or (isinstance(part, Operation) and part.is_partial) for part in self.walk())


@dataclass(frozen=True)
class Constant(Expression):
    value: Value

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        return self.value

    def source(self, code: Code) -> str:
        return code.constant(self.value)

    def __str__(self) -> str:
        return brief(self.value)


@dataclass(frozen=True)
class Variable(Expression):
    name: str

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        return bindings[self.name]

    def source(self, code: Code) -> str:
        return code.variable(self.name)

    def variables(self) -> list[str]:
        return [self.name]

    def __str__(self) -> str:
        return written(self.name)


def is_wildcard(name: str) -> bool:
    """The parser makes each `_` a variable of its own."""
    return name.startswith("_#")


def written(name: str) -> str:
    return "_" if is_wildcard(name) else name


NODE_CONSTANTS = {"LOCALADDRESS": "address", "LANDMARK": "landmark", "NODEID": "node_id"}


@dataclass(frozen=True)
class NodeConstant(Expression):
    """Read when the rule runs, so that one compiled program serves every node."""

    name: str

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        return getattr(workspace, NODE_CONSTANTS[self.name])

    def source(self, code: Code) -> str:
        return code.workspace(NODE_CONSTANTS[self.name])

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Compound(Expression):
    parts: tuple[Expression, ...]

    def walk(self) -> Iterator[Expression]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def variables(self) -> list[str]:
        return [name for part in self.parts for name in part.variables()]

    def _values(self, bindings: Bindings, workspace: Workspace) -> tuple[Value, ...]:
        return tuple([part.evaluate(bindings, workspace) for part in self.parts])

    def _sources(self, code: Code) -> str:
        return "".join(part.source(code) + ", " for part in self.parts)

    def _listed(self) -> str:
        return ", ".join(map(str, self.parts))


@dataclass(frozen=True)
class MakeList(Compound):
    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        return self._values(bindings, workspace)

    def source(self, code: Code) -> str:
        return f"({self._sources(code)})"

    def __str__(self) -> str:
        return f"[{self._listed()}]"


@dataclass(frozen=True)
class MakeFact(Compound):
    name: str

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        return Fact(self.name, self._values(bindings, workspace))

    def source(self, code: Code) -> str:
        if not self.parts:
            return code.constant(Fact(self.name))
        return f"{code.constant(Fact)}({code.constant(self.name)}, ({self._sources(code)}))"

    def __str__(self) -> str:
        return f"{self.name}({self._listed()})"


@dataclass(frozen=True)
class Call(Compound):
    function: Function

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        arguments = self._values(bindings, workspace)
        if self.function.reads_node:
            return self.function.call(workspace, *arguments)
        result = self.function.call(*arguments)
        return workspace.weigh(result) if self.function.grows else result

    def source(self, code: Code) -> str:
        first = "workspace, " if self.function.reads_node else ""
        call = f"{code.constant(self.function.call)}({first}{{}})"
        if self.function.grows:
            call = f"workspace.weigh({call})"
        return with_shortcut(code, self.function.name, [part.source(code) for part in self.parts], call)

    def __str__(self) -> str:
        return f"{self.function.name}({self._listed()})"


# The operators that mean in Python what they mean in rules.
_NATIVE = {
    "==": "({} == {})",
    "!=": "({} != {})",
    "!": "(not {})",
    "&&": "(True if {} else False)",
    "||": "(True if {} else False)",
    "?:": "({1} if {0} else {2})",
}


def _is_bare_tuple(code: Code, source: str, constant: str) -> str | None:
    """The test for a tuple value without fields, if that is the constant. Its own `==` would be a call."""
    if type(wanted := code.constants.get(constant)) is not Fact or wanted.fields or not source.isidentifier():
        return None
    is_named = f"type({source}) is {code.constant(Fact)} and {source}.name == {code.constant(wanted.name)}"
    return f"({is_named} and not {source}.fields)"


@dataclass(frozen=True)
class Operation(Compound):
    operator: str

    @property
    def is_partial(self) -> bool:
        return self.operator not in _NATIVE

    @property
    def _has_fixed_place(self) -> bool:
        place = self.parts[1]
        return isinstance(place, Constant) and type(place.value) is int and place.value >= 0

    def evaluate(self, bindings: Bindings, workspace: Workspace) -> Value:
        if self.operator == "?:":
            return self.parts[1 if self.parts[0].evaluate(bindings, workspace) else 2].evaluate(bindings, workspace)
        if self.operator in ("&&", "||"):
            return (all if self.operator == "&&" else any)(part.evaluate(bindings, workspace) for part in self.parts)
        result = OPERATORS[self.operator](*self._values(bindings, workspace))
        return workspace.weigh(result) if self.operator == "+" else result

    def source(self, code: Code) -> str:
        if self.operator in _NATIVE:
            parts = [part.source(code) for part in self.parts]
            if self.operator in ("==", "!=") and "None" in parts:
                return f"({parts[0]} {'is' if self.operator == '==' else 'is not'} {parts[1]})"
            if self.operator == "==" and (test := _is_bare_tuple(code, *parts) or _is_bare_tuple(code, *parts[::-1])):
                return test
            if self.operator in ("&&", "||"):
                parts = [(" and " if self.operator == "&&" else " or ").join(parts)]
            return _NATIVE[self.operator].format(*parts)
        parts = [part.source(code) for part in self.parts]
        if all(type(code.constants.get(part)) in (int, float) for part in parts):
            with suppress(Exception):  # It must fail each time that it runs.
                return code.constant(OPERATORS[self.operator](*map(code.constants.get, parts)))
        call = f"{code.constant(OPERATORS[self.operator])}({{}})"
        has_number = any(isinstance(part, Constant) and isinstance(part.value, int | float) for part in self.parts)
        if self.operator == "+" and not has_number:
            call = f"workspace.weigh({call})"
        name = "field" if self.operator == "index" and self._has_fixed_place else self.operator
        return with_shortcut(code, name, parts, call)

    def __str__(self) -> str:
        parts = [f"({part})" if isinstance(part, Operation) else str(part) for part in self.parts]
        if self.operator.startswith("in") and len(parts) == 3:
            return f"{parts[0]} in {self.operator[2]}{parts[1]}, {parts[2]}{self.operator[3]}"
        special = {"?:": "{} ? {} : {}", "index": "{}[{}]", "negate": "-{}", "number": "{}"}
        if self.operator in special:
            return special[self.operator].format(*parts)
        return self.operator + parts[0] if len(parts) == 1 else f" {self.operator} ".join(parts)
