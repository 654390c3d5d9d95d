"""Reduce and Keep: an aggregate in a body.

Reduce is push in, push out. It runs its inner elements, which end with Keep, and binds a variable to the aggregate of
the values that were kept.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from elements.aggregates import FOLDS
from elements.code import Code
from elements.expressions import Bindings, Call, Expression, Variable, written
from elements.graph import FAILED, Element
from elements.program import ITEMS_PER_DERIVATION
from elements.registry import Function
from elements.strand.join import Join
from elements.strand.unnest import Unnest
from elements.values import Value

if TYPE_CHECKING:
    from elements.runtime.workspace import Workspace


def _choose(workspace: Workspace, values: list[Value]) -> Value:
    return workspace.random.choice(values) if values else None


_FUNCTIONS = {kind: Function(kind, fold, 1, 1) for kind, fold in FOLDS.items()}
_FUNCTIONS["choose"] = Function("choose", _choose, 1, 1, reads_node=True)


@dataclass(eq=False)
class Keep(Element):
    output = None
    argument: Expression
    values: str  # The variable that holds the list.

    def process(self, bindings: Bindings) -> None:
        value = self.evaluate(self.argument, bindings)
        if value is not None and value is not FAILED:
            bindings[self.values].append(value)

    def fuse(self, code: Code) -> None:
        code.keep(code.variable(self.values), self.argument)

    def detail(self) -> str:
        return str(self.argument)


def _multiplies(element: Element) -> bool:
    return isinstance(element, Unnest) or (isinstance(element, Join) and not element.lookup.by_key)


class Reduce(Element):
    def __init__(self, name: str, kind: str, finders: tuple[Element, ...], keep: Keep) -> None:
        self.name, self.kind, self.inner, self._values = name, kind, (*finders, keep), keep.values
        self._argument = keep.argument

    @property
    def _result(self) -> Expression:
        return Call((Variable(self._values),), _FUNCTIONS[self.kind])

    def process(self, bindings: Bindings) -> None:
        within: Bindings = bindings | {self._values: []}
        self.inner[0].push(within)
        self.workspace.budget -= len(within[self._values]) // ITEMS_PER_DERIVATION
        result = self.evaluate(self._result, within)
        if result is not FAILED:
            self.emit(bindings | {self.name: result})

    def fuse(self, code: Code) -> None:
        if self.kind in ("min", "max") and not any(map(_multiplies, self.inner)):
            self._fuse_only_value(code)
            return
        values = code.variable(self._values)
        code.line(f"{values} = []")
        code.mark()
        code.once()
        for element in self.inner:
            element.fuse(code)
        code.close()
        code.line(f"if (size := len({values})) > 1: workspace.budget -= size // {ITEMS_PER_DERIVATION:d}")
        result = self._result.source(code)
        with code.guarded():
            shortcut = f"{values}[0] if size == 1 else " if self.kind in ("min", "max") else ""
            code.line(f"{code.variable(self.name)} = {shortcut}{result}")

    def _fuse_only_value(self, code: Code) -> None:
        """This is how rules read a row that may be missing, and it needs no list."""
        value = code.temporary()
        code.line(f"{value} = None")
        code.mark()
        code.once()
        for element in self.inner[:-1]:
            element.fuse(code)
        code.assign(value, self._argument)
        code.close()
        code.line(f"{code.variable(self.name)} = {value}")

    def detail(self) -> str:
        return f"{written(self.name)} := {self.kind}"
