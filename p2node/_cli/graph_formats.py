"""A drawing, and how DOT and Mermaid spell it. Names are numbered, so a user's text appears only in escaped labels."""

import textwrap
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from p2node._terminal import printable

Shape: TypeAlias = Literal["box", "table", "event"]
Style: TypeAlias = Literal["plain", "heavy", "dashed", "push", "pull"]

_LABEL_COLUMNS = 44
_DOT_SHAPES = {"box": "shape=box", "table": "shape=cylinder", "event": "shape=ellipse"}
# As Click draws them: a push port is filled, and a pull port hollow.
_DOT_STYLES = {
    "plain": "style=solid",
    "heavy": "penwidth=2",
    "dashed": "style=dashed",
    "push": "dir=both, arrowtail=box, arrowhead=normal",
    "pull": "dir=both, arrowtail=obox, arrowhead=onormal",
}
_MERMAID_SHAPES = {"box": "[{}]", "table": "[({})]", "event": "([{}])"}
_MERMAID_STYLES = {"plain": "-->", "heavy": "==>", "dashed": "-.->", "push": "-->", "pull": "--o"}


class _Node(NamedTuple):
    name: str
    label: str
    shape: Shape
    group: Hashable


@dataclass
class Drawing:
    nodes: dict[Hashable, _Node] = field(default_factory=dict)
    edges: dict[tuple[str, str, str, Style], None] = field(default_factory=dict)

    def node(self, key: Hashable, label: str, shape: Shape, group: Hashable = None) -> str:
        """Add a node unless it is there, and return its name. A group is framed, and titled with its `str`."""
        return self.nodes.setdefault(key, _Node(f"n{len(self.nodes)}", label, shape, group)).name

    def edge(self, source: str, target: str, label: str = "", style: Style = "plain") -> None:
        self.edges[source, target, label, style] = None

    def groups(self) -> dict[Hashable, list[_Node]]:
        groups: dict[Hashable, list[_Node]] = {}
        for node in self.nodes.values():
            groups.setdefault(node.group, []).append(node)
        return groups


def _wrapped(label: str) -> list[str]:
    lines = printable(label).split("\n")
    return [part for line in lines for part in textwrap.wrap(line, _LABEL_COLUMNS, max_lines=8, placeholder="...")]


def _dot_text(label: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in _wrapped(label)) + '"'


def _mermaid_text(label: str) -> str:
    lines = ["".join(c if c.isalnum() or c in " ,.()" else f"#{ord(c)};" for c in line) for line in _wrapped(label)]
    return '"' + "<br>".join(lines) + '"'


def as_dot(drawing: Drawing) -> Iterator[str]:
    yield "digraph {"
    for part in "graph", "node", "edge":
        yield f'  {part} [fontname="Helvetica", fontsize=10];'
    for number, (group, nodes) in enumerate(drawing.groups().items()):
        lines = [f"{node.name} [label={_dot_text(node.label)}, {_DOT_SHAPES[node.shape]}];" for node in nodes]
        if group:
            lines = [f"label={_dot_text(str(group))}; labelloc=b; color=gray;", *lines]
            lines = [f"subgraph cluster_{number} {{", *(f"  {line}" for line in lines), "}"]
        yield from (f"  {line}" for line in lines)
    for source, target, label, style in drawing.edges:
        yield f"  {source} -> {target} [{f'label={_dot_text(label)}, ' if label else ''}{_DOT_STYLES[style]}];"
    yield "}"


def as_mermaid(drawing: Drawing) -> Iterator[str]:
    yield "flowchart TD"
    for number, (group, nodes) in enumerate(drawing.groups().items()):
        lines = [node.name + _MERMAID_SHAPES[node.shape].format(_mermaid_text(node.label)) for node in nodes]
        if group:
            lines = [f"subgraph g{number} [{_mermaid_text(str(group))}]", *(f"  {line}" for line in lines), "end"]
        yield from (f"  {line}" for line in lines)
    for source, target, label, style in drawing.edges:
        yield f"  {source} {_MERMAID_STYLES[style]}{f'|{_mermaid_text(label)}|' if label else ''} {target}"
