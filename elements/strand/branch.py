"""Branch: push in, push out. Gives the bindings to the elements of one head, and then passes them on to the next."""

from elements.code import Code
from elements.expressions import Bindings
from elements.graph import Element
from elements.strand.project import Project


class Branch(Element):
    def __init__(self, inner: tuple[Element, ...]) -> None:
        self.inner = inner

    def process(self, bindings: Bindings) -> None:
        self.inner[0].push(bindings)
        self.emit(bindings)

    def fuse(self, code: Code) -> None:
        first = self.inner[0]
        code.mark()
        if not isinstance(first, Project) or first.expression.can_fail():  # Dropping must spare the other heads.
            code.once()
        for element in self.inner:
            element.fuse(code)
        code.close()
