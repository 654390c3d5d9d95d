"""Assign: push in, push out. Binds a variable to the value of an expression."""

from dataclasses import dataclass

from elements.code import Code
from elements.expressions import Bindings, Expression, written
from elements.graph import FAILED, Element


@dataclass(eq=False)
class Assign(Element):
    name: str
    expression: Expression

    def process(self, bindings: Bindings) -> None:
        value = self.evaluate(self.expression, bindings)
        if value is not FAILED:
            self.emit(bindings | {self.name: value})

    def fuse(self, code: Code) -> None:
        code.assign(code.variable(self.name), self.expression)

    def detail(self) -> str:
        return f"{written(self.name)} := {self.expression}"
