"""Match: push in, push out. Starts a strand by binding variables to the fields of its tuple."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from elements.code import Code
from elements.expressions import Bindings, written
from elements.graph import Element
from elements.values import Row

# Bindings that no rule can spell: the strand's own tuple, its second argument, and the head built so far.
ROW, ARGUMENT, HEAD = "$row", "$argument", "$head"

Names: TypeAlias = tuple[str | None, ...]  # For each field, the variable that it binds, if any.


def extended(bindings: Bindings, names: Names, fields: Row) -> Bindings:
    return bindings | {name: field for name, field in zip(names, fields, strict=True) if name}


def targets(code: Code, names: Names) -> str:
    return ", ".join(code.variable(name) if name else "_" for name in names) + ","


def fuse_binding(code: Code, names: Names, fields: str) -> None:
    if any(names):
        code.line(f"{targets(code, names)} = {fields}")


def listed(names: Names) -> str:
    return ", ".join(written(name or "_") for name in names)


@dataclass(eq=False)
class Match(Element):
    relation: str
    names: Names

    def process(self, item: tuple[Row, Any]) -> None:
        row, argument = item
        self.workspace.runs[self.rule.number] += 1
        self.emit(extended({ROW: row, ARGUMENT: argument}, self.names, row))

    def fuse(self, code: Code) -> None:
        if any(self.names):
            code.bind_row(self.names)

    def detail(self) -> str:
        return f"{self.relation}({listed(self.names)})"
