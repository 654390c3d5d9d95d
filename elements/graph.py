"""Elements, their ports, and the graph that checks the wiring."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Self

from elements.errors import WiringError

if TYPE_CHECKING:
    from elements.code import Code
    from elements.expressions import Bindings, Expression
    from elements.program import Rule
    from elements.runtime.workspace import Workspace
    from elements.witness import Witness

FAILED = object()


class Port(Enum):
    PUSH = "push"  # The upstream element decides when a tuple moves.
    PULL = "pull"  # The downstream element does.


class Element:
    """One operation on tuples. `received` and `emitted` count them while the graph runs unfused.

    The compiler makes elements that belong to no node. `attach` gives a node its own copy, and `fuse` writes the
    same behaviour as Python instead.
    """

    input: ClassVar[Port | None] = Port.PUSH
    output: ClassVar[Port | None] = Port.PUSH
    fans_out: ClassVar[bool] = False  # Whether the output may feed several elements.

    inner: tuple[Element, ...] = ()  # A chain that it runs by itself, for each tuple that it receives.
    received = 0
    emitted = 0
    witness: Witness | None = None
    workspace: Workspace
    rule: Rule
    upstream: Element
    downstream: Element

    def attach(self, workspace: Workspace, rule: Rule) -> Self:
        attached = copy.copy(self)
        attached.workspace, attached.rule, attached.witness = workspace, rule, workspace.witness
        if self.inner:
            attached.inner = tuple([element.attach(workspace, rule) for element in self.inner])
            Graph().chain(attached.inner)
        return attached

    def walk(self) -> Iterator[Element]:
        yield self
        for element in self.inner:
            yield from element.walk()

    def connect(self, downstream: Element, label: str) -> None:
        self.downstream = downstream

    def push(self, item: Any) -> None:
        self.received += 1
        if self.witness:
            self.witness.process(self, item)
        else:
            self.process(item)

    def process(self, item: Any) -> None:
        raise WiringError(f"{self} has no push input")

    def pull(self) -> Any:
        raise WiringError(f"{self} has no pull output")

    def emit(self, item: Any) -> None:
        self.emitted += 1
        if self.witness:
            self.witness.emit(self, item)
        else:
            self.downstream.push(item)

    def evaluate(self, expression: Expression, bindings: Bindings) -> Any:
        """The expression's value, or FAILED once the failure has been reported."""
        try:
            return expression.evaluate(bindings, self.workspace)
        except Exception as error:
            self.workspace.fail(self.rule, error)
            return FAILED

    def fuse(self, code: Code) -> None:
        raise WiringError(f"{self} cannot be fused")

    def detail(self) -> str:
        return ""

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.detail()}".strip()


class Graph:
    def __init__(self) -> None:
        self.elements: list[Element] = []
        self.edges: list[tuple[Element, Element, str]] = []
        self._known: set[int] = set()
        self._fed: set[int] = set()
        self._feeding: set[int] = set()

    def add(self, element: Element) -> None:
        if id(element) not in self._known:
            self._known.add(id(element))
            self.elements.append(element)

    def connect(self, source: Element, target: Element, label: str = "") -> None:
        if source.output is None or target.input is None:
            raise WiringError(f"{source} has no output" if source.output is None else f"{target} has no input")
        if source.output is not target.input:
            raise WiringError(
                f"the {source.output.value} output of {source} cannot feed the {target.input.value} input of {target}"
            )
        if id(source) in self._feeding and not source.fans_out:
            raise WiringError(f"the output of {source} is already connected")
        if id(target) in self._fed and target.input is Port.PULL:
            raise WiringError(f"the pull input of {target} is already connected")
        self.add(source)
        self.add(target)
        self._feeding.add(id(source))
        self._fed.add(id(target))
        self.edges.append((source, target, label))
        source.connect(target, label)
        target.upstream = source

    def chain(self, elements: Sequence[Element]) -> None:
        self.add(elements[0])
        for position in range(1, len(elements)):
            self.connect(elements[position - 1], elements[position])

    def check(self) -> None:
        """An output that leads nowhere would lose tuples, and a pull input with no source would never get one."""
        for element in self.elements:
            if element.output and not element.fans_out and id(element) not in self._feeding:
                raise WiringError(f"the output of {element} is not connected")
            if element.input is Port.PULL and id(element) not in self._fed:
                raise WiringError(f"the pull input of {element} is not connected")
