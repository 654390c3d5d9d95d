"""The two ways to run a program's strands: as a graph of elements, or as fused functions."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias

from elements.fusion import Chain, chain, fuse
from elements.graph import Element, Graph
from elements.program import Role, Strand
from elements.runtime.workspace import Workspace
from elements.strand.demux import Demux
from elements.strand.queue import Queue
from elements.values import Row

BUSY_RUNS = 100  # After so many, an event is worth generating again with those that follow it.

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
        self._events, self._demux = workspace.events, Demux()
        self.handlers: dict[str, Callable[[Row], None]] = {}
        self.graph.connect(Queue(workspace.events), self._demux)
        for strand in workspace.program.strands:
            elements = self.strands[strand] = [element.attach(workspace, strand.rule) for element in strand.elements]
            if strand.role is Role.EVENT:
                self.graph.connect(self._demux, elements[0], strand.trigger)
            self.graph.chain(elements)
        self.graph.check()
        self._witness = workspace.witness
        if self._witness:
            self._witness.wired(self.strands)

    def bind(self, strand: Strand) -> Callable[..., None]:
        return _runner(self.strands[strand][0], strand.role)

    def connect(self, name: str) -> Callable[[Row], None]:
        return lambda row: self._events.append((name, row))

    def rewire(self) -> None:
        pass

    def drain(self) -> None:
        self._demux.drain(self._dispatch)

    def _dispatch(self, name: str, row: Row) -> None:
        if self._witness:
            self._witness.dispatch(name, row)
        if name in self._watched:
            self._observe(name, row)


def _ignore(row: Row) -> None:
    pass


def _each(handlers: Sequence[Callable[[Row], None]]) -> Callable[[Row], None]:
    def run(row: Row) -> None:
        for handler in handlers:
            handler(row)

    return run


class FusedWiring:
    """One function for each event, and a loop in place of the queue and the demux."""

    __slots__ = "_clock", "_events", "_observe", "_watched", "_workspace", "handlers"

    def __init__(
        self, workspace: Workspace, watched: set[str], observe: Observer, clock: Callable[[], float] | None
    ) -> None:
        self._workspace, self._watched, self._observe, self._clock = workspace, watched, observe, clock
        self._events = workspace.events
        self.handlers: dict[str, Callable[[Row], None]] = {}

    def bind(self, strand: Strand) -> Callable[..., None]:
        if fused := self._fuse(((strand,),)):
            return fused
        elements = [element.attach(self._workspace, strand.rule) for element in strand.elements]
        Graph().chain(elements)
        return _runner(elements[0], strand.role)

    def _fuse(self, events: Chain) -> Callable[..., None] | None:
        binds, key = self._workspace.program.fused, (events, self._clock is not None)
        if key not in binds:
            binds[key] = fuse(*key)
        return bind(self._workspace, self._clock) if (bind := binds[key]) else None

    def rewire(self) -> None:
        """The watched relations have changed."""
        self.handlers.clear()

    def connect(self, name: str) -> Callable[[Row], None]:
        """What takes an event that `handlers` lacks."""
        program = self._workspace.program
        handler: Callable[[Row], None] = _ignore
        if strands := program.event_strands.get(name):
            is_busy = program.early_runs[name] >= BUSY_RUNS
            handler = self._fuse(self._chain(name) if is_busy else (tuple(strands),)) or _each(
                list(map(self.bind, strands))
            )
            if not is_busy:
                handler = partial(self._count_run, name, handler)
        if name in self._watched:
            observe = partial(self._observe, name)
            handler = _each([observe, handler]) if strands else observe
        if name.partition("#")[0] in program.relations:  # Outsiders can make up any number of names.
            self.handlers[name] = handler
        return handler

    def _count_run(self, name: str, handler: Callable[[Row], None], row: Row) -> None:
        runs = self._workspace.program.early_runs
        runs[name] += 1
        if runs[name] >= BUSY_RUNS:
            self.handlers.pop(name, None)
        handler(row)

    def _chain(self, name: str) -> Chain:
        program = self._workspace.program
        own, *others = program.chains.get(name) or program.chains.setdefault(name, chain(program, name))
        return own, *takewhile(lambda strands: strands[0].trigger not in self._watched, others)

    def drain(self) -> None:
        events, handlers = self._events, self.handlers
        while events:
            name, row = events.popleft()
            try:
                handler = handlers[name]
            except KeyError:
                handler = self.connect(name)
            handler(row)
