"""Reduce: push in, push out. Binds a variable to an aggregate over the matches that its own elements find."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from elements.aggregates import FOLDS
from elements.code import Code
from elements.expressions import Bindings, Call, Expression, Variable, written
from elements.graph import FAILED, Element, Graph
from elements.program import ITEMS_PER_DERIVATION, Rule
from elements.registry import Function
from elements.values import Value

if TYPE_CHECKING:
    from elements.runtime.workspace import Workspace

_VALUES = "$values"


def _choose(workspace: Workspace, values: list[Value]) -> Value:
    return workspace.random.choice(values) if values else None


@dataclass(eq=False)
class _Keep(Element):
    output = None
    argument: Expression

    def process(self, bindings: Bindings) -> None:
        value = self.evaluate(self.argument, bindings)
        if value is not None and value is not FAILED:
            bindings[_VALUES].append(value)


@dataclass(eq=False)
class Reduce(Element):
    name: str
    kind: str
    argument: Expression
    inner: tuple[Element, ...]

    @cached_property
    def _result(self) -> Expression:
        is_choice = self.kind == "choose"
        function = Function(self.kind, _choose if is_choice else FOLDS[self.kind], 1, 1, reads_node=is_choice)
        return Call((Variable(_VALUES),), function)

    def attach(self, workspace: Workspace, rule: Rule) -> Self:
        attached = super().attach(workspace, rule)
        attached.inner = tuple([element.attach(workspace, rule) for element in (*self.inner, _Keep(self.argument))])
        Graph().chain(attached.inner)
        return attached

    def process(self, bindings: Bindings) -> None:
        within = bindings | {_VALUES: []}
        self.inner[0].push(within)
        self.workspace.budget -= len(within[_VALUES]) // ITEMS_PER_DERIVATION
        result = self.evaluate(self._result, within)
        if result is not FAILED:
            self.emit(bindings | {self.name: result})

    def fuse(self, code: Code) -> None:
        values = code.temporary()
        code.line(f"{values} = []")
        code.mark()
        code.loop("_", "(None,)")
        for element in self.inner:
            element.fuse(code)
        code.assign("value", self.argument)
        code.line(f"if value is not None: {values}.append(value)")
        code.close()
        code.line(f"workspace.budget -= len({values}) // {ITEMS_PER_DERIVATION:d}")
        code.line(f"{code.variable(_VALUES)} = {values}")
        code.assign(code.variable(self.name), self._result)

    def detail(self) -> str:
        return f"{written(self.name)} := {self.kind}<{self.argument}> of ({' -> '.join(map(str, self.inner))})"
