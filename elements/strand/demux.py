"""Demux: pull in, push out. Drains its input, and hands each event to the strands wired under its name, in order."""

from collections.abc import Callable

from elements.graph import Element, Port
from elements.values import Row


class Demux(Element):
    input = Port.PULL
    fans_out = True

    def __init__(self) -> None:
        self.routes: dict[str, list[Element]] = {}

    def connect(self, downstream: Element, label: str) -> None:
        self.routes.setdefault(label, []).append(downstream)

    def drain(self, observe: Callable[[str, Row], None]) -> None:
        while event := self.upstream.pull():
            self.received += 1
            name, row = event
            observe(name, row)
            for strand in self.routes.get(name, ()):
                self.emitted += 1
                strand.push((row, None))
