"""Unpack: push in, push out. Binds the parts of a list or tuple value, and drops a value of another shape."""

from dataclasses import dataclass

from elements.code import Code
from elements.expressions import Bindings
from elements.graph import Element
from elements.strand.match import Names, extended, fuse_binding, listed
from elements.values import Fact


@dataclass(eq=False)
class Unpack(Element):
    source: str
    tuple_name: str | None  # None for a list.
    names: Names

    def process(self, bindings: Bindings) -> None:
        parts = bindings[self.source]
        if self.tuple_name is not None:
            parts = parts.fields if type(parts) is Fact and parts.name == self.tuple_name else None
        if type(parts) is tuple and len(parts) == len(self.names):
            self.emit(extended(bindings, self.names, parts))

    def fuse(self, code: Code) -> None:
        parts = code.variable(self.source)
        if self.tuple_name is None:
            code.require(f"type({parts}) is tuple")
        else:
            name = code.about(self.source, f"{{0}}.name if type({{0}}) is {code.constant(Fact)} else None")
            code.require(f"{name} == {code.constant(self.tuple_name)}")
            parts += ".fields"
        code.require(f"len({parts}) == {len(self.names):d}")
        fuse_binding(code, self.names, parts)

    def detail(self) -> str:
        pattern = f"{self.tuple_name}({listed(self.names)})" if self.tuple_name else f"[{listed(self.names)}]"
        return f"{pattern} := {self.source}"
