"""Select: push in, push out. Passes the bindings for which a condition holds."""

from dataclasses import dataclass

from elements.code import Code
from elements.expressions import Bindings, Expression, Operation
from elements.graph import FAILED, Element
from elements.operators import ORDERINGS


@dataclass(eq=False)
class Select(Element):
    condition: Expression

    def process(self, bindings: Bindings) -> None:
        holds = self.evaluate(self.condition, bindings)
        if holds and holds is not FAILED:
            self.emit(bindings)

    def fuse(self, code: Code) -> None:
        condition = self.condition
        if isinstance(condition, Operation) and condition.operator in ORDERINGS:
            # Inline, since this is the inner loop of most scans. Unlike types are not ordered.
            left, right = (code.value(part) for part in condition.parts)
            code.line("try:")
            code.line(f"    if not {left} {condition.operator} {right}: {code.drop}")
            code.line(f"except TypeError: {code.drop}")
        else:
            code.require(code.value(condition))

    def detail(self) -> str:
        return str(self.condition)
