"""Join: push in, push out. Emits the bindings once for each row that a lookup finds, extended by that row."""

from dataclasses import dataclass

from elements.code import Code
from elements.expressions import Bindings
from elements.graph import Element
from elements.strand.lookup import Lookup
from elements.strand.match import Names, extended, listed


@dataclass(eq=False)
class Join(Element):
    lookup: Lookup
    names: Names

    def process(self, bindings: Bindings) -> None:
        for row in self.lookup.find(self, bindings) or ():
            if self.witness:
                self.witness.joined = row
            self.emit(extended(bindings, self.names, row))

    def fuse(self, code: Code) -> None:
        self.lookup.fuse(code, self.lookup.fuse_key(code), self.names)

    def detail(self) -> str:
        return f"{self.lookup.relation.name}({listed(self.names)}) {self.lookup}"
