"""What is remembered of a run: each tuple with what it rests on, and how far each attempt to match a rule got."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from elements.expressions import Bindings
from elements.graph import Element
from elements.program import Program, Rule
from elements.runtime.shipping import ROWS
from elements.values import Row

MOST_TUPLES = 200_000
MOST_ATTEMPTS = 200_000
MOST_PREMISES = 50  # Of one aggregate.
RESTS = "~rests"  # Ends the name of the table that holds the rows of a cycle across nodes, each with one more field.

Key: TypeAlias = tuple[str, Row]


class Absence(NamedTuple):
    """A `notin` that held."""

    element: Element
    bindings: Bindings
    node: str


@dataclass(slots=True, eq=False)
class Record:
    """One coming into being of a tuple."""

    name: str
    row: Row
    time: float
    node: str  # Where it was derived.
    origin: str  # rule, view, delete, or else the words for a cause that is no rule.
    rule: Rule | None = None
    premises: tuple[Premise, ...] = ()
    left_out: int = 0  # Further matches of its aggregates.
    is_forgotten: bool = False  # Its premises have made room for later ones.
    home: str = ""  # Where it arrived.
    arrived: float | None = None
    lost: str = ""
    ended: float | None = None
    ending: str = ""
    ender: Record | None = None  # The deletion, or the row that took its key.
    is_retracted: bool = False  # This derivation of a view's row no longer holds, though another may.
    successor: Record | None = None  # That other one.

    @property
    def key(self) -> Key:
        return self.name, self.row

    def as_of(self, time: float) -> Record:
        record = self
        while record.successor and record.successor.time <= time:
            record = record.successor
        return record


Premise: TypeAlias = Record | Absence


class Attempt(NamedTuple):
    """One way through a strand, to its end or to the element that passed nothing on."""

    time: float
    node: str
    path: tuple[Element, ...]
    bindings: Bindings
    premises: tuple[Premise, ...]


class History:
    """The oldest records go first. A row that a table still holds keeps its own, but not what that rested on."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.programs: dict[str, Program] = {}
        self.records: deque[Record] = deque()
        self.attempts: deque[Attempt] = deque(maxlen=MOST_ATTEMPTS)
        self.held: dict[str, dict[Key, Record]] = {}  # By node.
        self.arrived: dict[Key, Record] = {}  # The last of each that reached a table or its rules.
        self.derived: dict[Key, Record] = {}  # The last of each, wherever it is now.
        self.by_identity: dict[tuple[str, int], Record] = {}  # Tells equal tuples apart, also across the network.
        self.crashes: deque[tuple[float, str]] = deque(maxlen=MOST_ATTEMPTS)  # Each with its time and node.
        self._has_forgotten = False

    @property
    def is_whole(self) -> bool:
        return not self._has_forgotten and len(self.attempts) < MOST_ATTEMPTS

    def add(self, record: Record) -> Record:
        self.records.append(record)
        if len(self.records) > MOST_TUPLES:
            self._forget(self.records.popleft())
        return record

    def _forget(self, record: Record) -> None:
        self._has_forgotten, record.is_forgotten, record.premises = True, bool(record.premises), ()
        record.successor = record.ender = None  # Or an aggregate's old match would keep every later refresh alive.
        for index in self.arrived, self.derived:
            if index.get(record.key) is record:
                del index[record.key]
        if self.by_identity.get(identity := (record.name, id(record.row))) is record:
            del self.by_identity[identity]

    def end_rows(self, node: str, ending: str) -> None:
        for record in self.held.get(node, {}).values():
            record.ended, record.ending = self.now(), ending
        self.held[node] = {}

    def behind(self, name: str, row: Row, sender: str) -> list[Record]:
        """The derivations that a tuple between nodes carries: its own, those of a batch, or those of a view's rows."""
        if record := self.by_identity.get((name, id(row))):
            return [record]
        if name == ROWS:
            boxes = [(f"{inbox}>", (sender, row[0], *fields)) for inbox, is_added, fields in row[2] if is_added]
            return [self.arrived[box] for box in boxes if box in self.arrived]
        if name not in self.programs[sender].batched or type(row[-1]) is not tuple:
            return []
        parts: list[Record] = []
        items = row[-1]
        for each in reversed(self.records):  # From the batch's last item to its first.
            if not items:
                break
            is_open = each.name == name and each.node == sender and each.arrived is None and not each.lost
            if is_open and each.row[:-1] == row[:-1] and (own := each.row[-1]) and items[-len(own) :] == own:
                parts.append(each)
                items = items[: -len(own)]
        return parts[::-1]
