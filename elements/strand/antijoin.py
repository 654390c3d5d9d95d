"""AntiJoin: push in, push out. Passes the bindings for which a lookup finds no row that passes the filters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from elements.code import Code
from elements.expressions import Bindings
from elements.graph import Element, Graph
from elements.program import Rule
from elements.strand.lookup import Lookup, Skip
from elements.strand.match import Names, extended

if TYPE_CHECKING:
    from elements.runtime.workspace import Workspace


class _Tally(Element):
    output = None

    def process(self, bindings: Bindings) -> None:
        pass


@dataclass(eq=False)
class AntiJoin(Element):
    lookup: Lookup
    names: Names
    filters: tuple[Element, ...]  # For patterns and repeated variables, which no index can test.

    def attach(self, workspace: Workspace, rule: Rule) -> Self:
        attached = super().attach(workspace, rule)
        attached.filters = (*(element.attach(workspace, rule) for element in self.filters), _Tally())
        Graph().chain(attached.filters)
        return attached

    def process(self, bindings: Bindings) -> None:
        rows = self.lookup.find(self, bindings)
        if rows is None:
            return
        first, tally = self.filters[0], self.filters[-1]
        before = tally.received
        for row in rows:
            first.push(extended(bindings, self.names, row))
            if tally.received > before:
                return
        self.emit(bindings)

    def fuse(self, code: Code) -> None:
        if not self.filters and self.lookup.skip is Skip.NOTHING:
            code.require(f"not {self.lookup.fuse_test(code)}")
            return
        absent, key = code.temporary(), self.lookup.fuse_key(code)
        code.line(f"{absent} = True")
        code.mark()
        if self.lookup.by_key:
            code.once()
        self.lookup.fuse(code, key, self.names)
        for element in self.filters:
            element.fuse(code)
        code.line(f"{absent} = False; break")
        code.close()
        code.require(absent)

    def detail(self) -> str:
        return f"{self.lookup.relation.name} {self.lookup}"
