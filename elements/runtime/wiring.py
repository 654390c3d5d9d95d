"""The two ways to run a program's strands: as a graph of elements, or as fused functions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from elements.graph import Element, Graph
from elements.program import Role, Strand
from elements.runtime.workspace import Workspace
from elements.strand.demux import Demux
from elements.strand.queue import Queue
from elements.values import Row

Observer: TypeAlias = Callable[[str, Row], None]


def _runner(first: Element, role: Role) -> Callable[..., None]:
    def run_batch(rows: Sequence[Row], argument: Any) -> None:
        for row in rows:
            first.push((row, argument))

    return (lambda row: first.push((row, None))) if role is Role.EVENT else run_batch


class UnfusedWiring:
    """Every element runs by itself and counts its tuples. For tracing, and as a check on fusion."""

    def __init__(self, workspace: Workspace, watched: set[str], observe: Observer) -> None:
        self.graph = Graph()
        self.strands: dict[Strand, list[Element]] = {}
        self._watched, self._observe = watched, observe
        self._demux = Demux()
        self.graph.connect(Queue(workspace.events), self._demux)
        for strand in workspace.program.strands:
            elements = self.strands[strand] = [element.attach(workspace, strand.rule) for element in strand.elements]
            if strand.role is Role.EVENT:
                self.graph.connect(self._demux, elements[0], strand.trigger)
            self.graph.chain(elements)
        self.graph.check()

    def bind(self, strand: Strand) -> Callable[..., None]:
        return _runner(self.strands[strand][0], strand.role)

    def rewire(self) -> None:
        pass

    def drain(self) -> None:
        self._demux.drain(lambda name, row: self._observe(name, row) if name in self._watched else None)


class FusedWiring:
    """One function for each strand, and a loop in place of the queue and the demux."""

    def __init__(
        self, workspace: Workspace, watched: set[str], observe: Observer, clock: Callable[[], float] | None
    ) -> None:
        self._workspace, self._watched, self._observe, self._clock = workspace, watched, observe, clock
        self._events = workspace.events
        self._handlers: dict[str, list[Callable[[Row], None]]] = {}

    def bind(self, strand: Strand) -> Callable[..., None]:
        run: Callable[..., None]
        if strand.fused:
            run = strand.fused(self._workspace)
        else:
            elements = [element.attach(self._workspace, strand.rule) for element in strand.elements]
            Graph().chain(elements)
            run = _runner(elements[0], strand.role)
        return self._timed(run, strand, self._clock) if self._clock else run

    def _timed(self, run: Callable[..., None], strand: Strand, clock: Callable[[], float]) -> Callable[..., None]:
        seconds, number = self._workspace.seconds, strand.rule.number

        def timed(*arguments: Any) -> None:
            start = clock()
            run(*arguments)
            seconds[number] += clock() - start

        return timed

    def rewire(self) -> None:
        """The watched relations have changed."""
        self._handlers.clear()

    def _connect(self, name: str) -> list[Callable[[Row], None]]:
        handlers = [self.bind(strand) for strand in self._workspace.program.event_strands.get(name, ())]
        if name in self._watched:
            handlers.insert(0, lambda row: self._observe(name, row))
        if name.partition("#")[0] in self._workspace.program.relations:  # Outsiders can make up any number of names.
            self._handlers[name] = handlers
        return handlers

    def drain(self) -> None:
        events, handlers = self._events, self._handlers
        while events:
            name, row = events.popleft()
            for strand in handlers[name] if name in handlers else self._connect(name):
                strand(row)
