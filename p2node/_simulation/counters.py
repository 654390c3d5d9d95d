"""Adds up the counters of rules and elements, over nodes and over their restarts."""

from typing import NamedTuple

from elements.graph import Element
from elements.program import Rule
from elements.runtime.node import Node
from elements.runtime.wiring import UnfusedWiring
from elements.runtime.workspace import RuleCounters


class ElementCounters(NamedTuple):
    rule: Rule
    element: str
    received: int
    emitted: int


class Totals:
    def __init__(self) -> None:
        self.rules: dict[Rule, RuleCounters] = {}
        self.elements: dict[Element, ElementCounters] = {}  # By the program's element, of which each node has a copy.

    def add_node(self, node: Node) -> None:
        for counters in node.counters():
            self._add_rule(counters)
        wiring = node.wiring
        if isinstance(wiring, UnfusedWiring):
            for strand, copies in wiring.strands.items():
                running = [each for copy in copies for each in copy.walk()]
                for element, copy in zip(strand.walk(), running, strict=True):
                    self._add_element(element, ElementCounters(strand.rule, str(copy), copy.received, copy.emitted))

    def add(self, other: "Totals") -> None:
        for counters in other.rules.values():
            self._add_rule(counters)
        for element, counts in other.elements.items():
            self._add_element(element, counts)

    def _add_rule(self, new: RuleCounters) -> None:
        if old := self.rules.get(new.rule):
            sums = old.runs + new.runs, old.derived + new.derived, old.failed + new.failed
            new = RuleCounters(new.rule, *sums, old.seconds + new.seconds)
        self.rules[new.rule] = new

    def _add_element(self, element: Element, new: ElementCounters) -> None:
        if old := self.elements.get(element):
            new = new._replace(received=old.received + new.received, emitted=old.emitted + new.emitted)
        self.elements[element] = new
