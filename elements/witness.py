"""What a node tells somebody who records why its tuples exist. Only the unfused graph tells it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from elements.graph import Element
    from elements.program import Relation, Rule, Strand
    from elements.runtime.workspace import Workspace
    from elements.values import Fact, Row


class Witness(Protocol):
    joined: Row  # The row that a join is about to pass on.

    def attach(self, workspace: Workspace) -> None:
        """The node has new, empty tables. What enters them before `restored` was there before."""

    def wired(self, strands: dict[Strand, list[Element]]) -> None: ...

    def restored(self) -> None: ...

    def process(self, element: Element, item: Any) -> None:
        """Call `element.process(item)`."""

    def emit(self, element: Element, item: Any) -> None:
        """Push the item downstream."""

    def inserting(self) -> None:
        """The workspace's `inserts` are about to enter their tables, which may hold some of them already."""

    def dispatch(self, name: str, row: Row) -> None:
        """An event is about to reach its strands."""

    def resume(self, rule: Rule, cause: Fact) -> None:
        """The next derivation may be one that the rule put off: a timer's tuple, or a job's output for this event."""

    def derive(self, rule: Rule, action: str, relation: Relation, row: Row) -> None: ...
