"""Unnest: push in, push out. Emits the bindings once for each item of a list."""

from dataclasses import dataclass

from elements.code import Code
from elements.expressions import Bindings, Call, Expression, written
from elements.functions import as_list
from elements.graph import FAILED, Element
from elements.registry import Function

_AS_LIST = Function("list", as_list, 1, 1)


@dataclass(eq=False)
class Unnest(Element):
    name: str
    items: Expression

    def process(self, bindings: Bindings) -> None:
        items = self.evaluate(Call((self.items,), _AS_LIST), bindings)
        if items is not FAILED:
            for item in items:
                self.emit(bindings | {self.name: item})

    def fuse(self, code: Code) -> None:
        code.loop(code.variable(self.name), code.value(Call((self.items,), _AS_LIST)))

    def detail(self) -> str:
        return f"{written(self.name)} in {self.items}"
