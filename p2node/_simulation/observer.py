"""A hidden node that keeps the rows of all the others, and whose views are one program's properties."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple, TypeAlias

from elements.program import Properties, Property, Rule
from elements.runtime.effects import Failure, Observation
from elements.runtime.node import Node
from elements.runtime.workspace import Identity
from elements.shapes import Shape
from elements.state.store import Store
from elements.values import ID, Row
from p2node._simulation.snapshots import open_memory

_OBSERVER = Identity("observer", ID(0), "observer")

Rows: TypeAlias = dict[tuple[str, Row], int]  # For a table's name and a row, its copies, or the change in their number.


class Step(NamedTuple):
    changes: Rows
    events: Sequence[Observation] = ()  # With each insert and delete.


class Observer:
    def __init__(self, properties: Properties, shapes: dict[str, Shape]) -> None:
        self.properties, self.shapes = properties, shapes
        self._tables: dict[tuple[str, int, str | None], list[tuple[str, bool]]] = {}
        for reading, table in properties.tables.items():
            self._tables.setdefault((reading.relation, reading.arity, reading.change), []).append((table, reading.ever))
        self.node = self._evaluate([])
        self._doubted: set[Rule | None] = set()  # The properties in which an expression has failed.
        self._note_failures()
        self.has_news = True
        self.passing: list[tuple[str, Row]] = []  # The events of the last step.

    def take(self, now: float, step: Step, before: Rows) -> None:
        deleted, inserted, here = self.passing, list[tuple[str, Row]](), _OBSERVER.address
        self.passing = []
        for (name, row), change in step.changes.items():
            had = before.get((name, row), 0)
            for table, ever in self._tables.get((name, len(row), None), ()):
                if ever:
                    inserted += [(table, (here, 0, *row))] * (change > 0)
                else:
                    inserted += [(table, (here, copy, *row)) for copy in range(had, had + change)]
                    deleted += [(table, (here, copy, *row)) for copy in range(had + change, had)]
        for kind, name, row, _ in step.events:
            for table, ever in self._tables.get((name, len(row), kind), ()):
                inserted.append((table, (here, 0, *row)))
                self.passing += inserted[-1:] * (not ever)
        if deleted or inserted:
            self.node.change(now, deleted, inserted)
            self._note_failures()
            self.has_news = True

    def _note_failures(self) -> None:
        if failures := self.node.effects.failures:
            self._doubted |= {each.rule for each in failures}
            failures.clear()

    def failure_of(self, checked: Property) -> Failure | None:
        """How one of its expressions fails on the rows as they are now. The rows of an earlier failure may be gone."""
        if checked.rule not in self._doubted:
            return None
        rows = [(table, row) for table in self.properties.tables.values() for row in self.node.table(table)]
        failures = [each for each in self._evaluate(rows).effects.failures if each.rule == checked.rule]
        if not failures:
            self._doubted.remove(checked.rule)
        return next(iter(failures), None)

    def _evaluate(self, rows: list[tuple[str, Row]]) -> Node:
        node = Node(_OBSERVER, Random(0), Store(open_memory, is_durable=False))
        node.load(0.0, self.properties.observer)
        node.change(0.0, (), [("always~", (_OBSERVER.address,)), *rows])
        return node
