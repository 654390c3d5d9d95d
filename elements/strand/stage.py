"""Stage: push in, no output. Runs a plugin's element, whose tuples are events of the next round."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from elements.code import Code
from elements.graph import Element
from elements.program import Relation, Rule
from elements.shapes import Shape
from elements.values import Row


def _short(name: str) -> str:
    """An element knows relations without their module."""
    return name.rpartition("::")[2]


@dataclass(frozen=True, eq=False)
class StageDefinition:
    rule: Rule
    element: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[Relation, ...]
    fault: Relation | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)  # Of the inputs that are declared, by their short names.

    def full_name(self, short: str) -> str:
        return next(name for name in self.inputs if _short(name) == short)

    @cached_property
    def outputs_by_name(self) -> dict[str, Relation]:
        return {name: relation for relation in self.outputs for name in (_short(relation.name), relation.name)}


@dataclass(eq=False)
class Stage(Element):
    output = None
    definition: StageDefinition
    event: str

    def process(self, item: tuple[Row, None]) -> None:
        self.workspace.runs[self.rule.number] += 1
        self.workspace.stages.run(self.definition, _short(self.event), item[0])

    def fuse(self, code: Code) -> None:
        code.line(f"workspace.stages.run({code.constant(self.definition)}, {code.constant(_short(self.event))}, row)")

    def detail(self) -> str:
        return self.definition.element.__name__
