"""Evaluates the properties of rule files, outside the simulated network.

Each node has a `Tap`, which passes the net changes of whole steps on to the observers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from elements.program import NODE_UP, Property
from elements.runtime.effects import Observation
from elements.runtime.node import Node
from elements.values import Row
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.observer import Observer, Rows, Step

if TYPE_CHECKING:
    from p2node._simulation.clock import Clock
    from p2node._simulation.host import Host

_LONGEST_START_S = 0.001  # A first step may wait for its sync, and that of a paused node for ever.


class Tap:
    """Follows one address, through crashes. A step counts once a crash can no longer take it back."""

    def __init__(self, checker: Checker, address: str) -> None:
        self._checker, self._address = checker, address
        self._node: Node | None = None
        self._wiring: object = None  # It changes whenever the node fills its tables afresh.
        self._rows: Rows = {}  # As of its last step.
        self._unsynced: list[Step] = []
        self._undo: Rows = {}  # What takes the durable tables back to the last sync.
        self._commits = 0

    def start(self, node: Node) -> None:
        """Call it again when more relations are read."""
        self._node, self._wiring, self._commits = node, None, node.store.commits
        for name in self._checker.relations:
            node.watch(name, with_sends=False)
        node.after_step = self._after_step
        if node.program.relations:  # Otherwise its first step is still to come.
            self._after_step(())

    def _after_step(self, observations: Sequence[Observation]) -> None:
        node = self._node
        assert node
        if is_refilled := node.wiring is not self._wiring:
            self._wiring = node.wiring
            changes = self._differences(self._read(node))
        elif observations:
            changes = {}
            for kind, name, row, _ in observations:
                if kind in ("insert", "delete") and name in self._checker.relations:
                    changes[name, row] = changes.get((name, row), 0) + (1 if kind == "insert" else -1)
        else:
            return
        self.note_sync()
        _add(self._rows, changes.items())
        if node.store.is_dirty or not is_refilled:  # A deferred change leaves the store clean.
            _add(self._undo, ((key, -change) for key, change in _durable(changes, node).items()))
        if node.store.is_dirty:
            self._unsynced.append(Step(changes, observations))
        else:
            self._checker.take(self._address, Step(changes, observations))

    def _read(self, node: Node) -> Rows:
        relations = node.program.relations
        tables = [name for name in self._checker.relations if name in relations and relations[name].is_table]
        return Counter([(NODE_UP, (self._address,)), *((name, row) for name in tables for row in node.table(name))])

    def _differences(self, rows: Rows) -> Rows:
        changes = dict(rows)
        _add(changes, ((key, -copies) for key, copies in self._rows.items()))
        return changes

    def note_sync(self) -> None:
        if self._node and self._node.store.commits != self._commits:
            self._commits = self._node.store.commits
            steps, self._unsynced, self._undo = self._unsynced, [], {}
            for step in steps:
                self._checker.take(self._address, step)

    def crash(self) -> None:
        """What is on its disk stays."""
        assert self._node
        self.note_sync()
        kept = _durable(self._rows, self._node)
        _add(kept, self._undo.items())
        for step in self._unsynced:
            _add(self._rows, ((key, -change) for key, change in step.changes.items()))
        self._node, self._unsynced, self._undo = None, [], {}
        self._keep(kept)

    def wipe(self) -> None:
        self._keep({})

    def _keep(self, rows: Rows) -> None:
        changes, self._rows = self._differences(rows), rows
        self._checker.take(self._address, Step(changes))


def _durable(rows: Rows, node: Node) -> Rows:
    relations = node.program.relations
    return {key: copies for key, copies in rows.items() if key[0] in relations and relations[key[0]].durable}


def _add(rows: Rows, changes: Iterable[tuple[tuple[str, Row], int]]) -> None:
    for key, change in changes:
        if total := rows.pop(key, 0) + change:
            rows[key] = total


class Checker:
    """The properties of all the files that a simulation's nodes run. Each is over every node."""

    def __init__(self, clock: Clock) -> None:
        self.relations: dict[str, None] = {}  # Those that any property reads.
        self.broken: list[PropertyBroken] = []  # Even those whose errors were caught.
        self._clock = clock
        self._observers: list[Observer] = []
        self._rows: Rows = {}  # Of all nodes, as the observers know them.
        self._matched: set[Property] = set()
        self._failed: set[Property] = set()
        self._raised = 0
        self._starting: set[str] = set()  # The new nodes, whose first steps count as one.
        self._first_steps: list[Step] = []

    def add(self, new: Host, hosts: Iterable[Host]) -> None:
        """Call it before the new host, which is one of `hosts`, starts."""
        properties = new.program.properties
        if properties and not any(each.properties.is_like(properties) for each in self._observers):
            self.relations |= dict.fromkeys([NODE_UP, *(reading.relation for reading in properties.tables)])
            for host in hosts:
                host.tap = host.tap or Tap(self, host.address)
                if host.node:
                    host.tap.start(host.node)
                    if not host.node.program.relations:
                        self._starting.add(host.address)
            self._observers.append(observer := Observer(properties, new.program.shapes))
            observer.take(self._clock.now, Step(self._rows), {})
        elif self._observers:
            new.tap = Tap(self, new.address)
        if self._observers:
            self._starting.add(new.address)

    def take(self, address: str, step: Step) -> None:
        if address not in self._starting:
            if self._first_steps:
                self._end_start()
            self._observe(step)
            return
        self._starting.remove(address)
        self._first_steps.append(step)
        if not self._starting:
            self._end_start()
        elif len(self._first_steps) == 1:
            self._clock.at(self._clock.now + _LONGEST_START_S, self._end_start)

    def _end_start(self) -> None:
        """Otherwise a property would see one node's facts without those of the nodes that were added with it."""
        if steps := self._first_steps:
            self._first_steps = []
            changes = {key: change for step in steps for key, change in step.changes.items()}
            self._observe(Step(changes, [event for step in steps for event in step.events]))

    def _observe(self, step: Step) -> None:
        for observer in self._observers:
            observer.take(self._clock.now, step, self._rows)
            if observer.has_news:
                self._judge(observer)
        _add(self._rows, step.changes.items())

    def _judge(self, observer: Observer) -> None:
        observer.has_news = False
        for each in observer.properties.checks:
            if each.kind == "finally never" or each in self._matched:
                continue
            if rows := observer.node.table(each.view):
                self._matched.add(each)
                if each.kind == "never":
                    self._break(PropertyBroken(each, self._clock.now, rows, observer.shapes))
            elif each not in self._failed and (error := self._failure(observer, each)):
                self._failed.add(each)
                self._break(error)

    def _failure(self, observer: Observer, checked: Property) -> PropertyBroken | None:
        """An expression that fails may hide a match."""
        if not (failure := observer.failure_of(checked)):
            return None
        return PropertyBroken(checked, self._clock.now, obstacle=f"an expression fails: {failure.message}")

    def _break(self, error: PropertyBroken) -> None:
        self.broken.append(error)
        self._clock.at(self._clock.now, self.raise_broken)  # Not from inside a node's step.

    def raise_broken(self) -> None:
        """Each is raised once, so a run can go on."""
        if self._raised < len(self.broken):
            self._raised += 1
            raise self.broken[self._raised - 1]

    def check_finally(self, obstacle: str = "") -> None:
        """`obstacle` says why no `finally never` can be judged, if none can."""
        self._end_start()
        self.raise_broken()
        for observer in self._observers:
            for each in observer.properties.checks:
                if each.kind != "finally never":
                    continue
                if obstacle:
                    raise PropertyBroken(each, self._clock.now, obstacle=obstacle)
                if rows := observer.node.table(each.view):
                    raise PropertyBroken(each, self._clock.now, rows, observer.shapes)
                if error := self._failure(observer, each):
                    raise error

    @property
    def unmet(self) -> list[str]:
        hopes = [each for one in self._observers for each in one.properties.checks if each.kind == "sometimes"]
        met = {each.name for each in hopes if each in self._matched}
        return list(dict.fromkeys(each.name for each in hopes if each.name not in met))
