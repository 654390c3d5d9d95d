"""Branch: push in, push out. Gives the bindings to the elements of one head, and then passes them on to the next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from elements.code import Code
from elements.expressions import Bindings
from elements.graph import Element, Graph
from elements.program import Rule
from elements.strand.project import Project

if TYPE_CHECKING:
    from elements.runtime.workspace import Workspace


@dataclass(eq=False)
class Branch(Element):
    inner: tuple[Element, ...]

    def attach(self, workspace: Workspace, rule: Rule) -> Self:
        attached = super().attach(workspace, rule)
        attached.inner = tuple([element.attach(workspace, rule) for element in self.inner])
        Graph().chain(attached.inner)
        return attached

    def process(self, bindings: Bindings) -> None:
        self.inner[0].push(bindings)
        self.emit(bindings)

    def fuse(self, code: Code) -> None:
        first = self.inner[0]
        code.mark()
        if not isinstance(first, Project) or first.expression.can_fail():  # Dropping must spare the other heads.
            code.loop("_", "(None,)")
        for element in self.inner:
            element.fuse(code)
        code.close()

    def detail(self) -> str:
        return " -> ".join(map(str, self.inner))
