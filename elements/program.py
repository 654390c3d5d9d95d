"""A compiled program. It holds no state, so any number of nodes can share one."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from elements.aggregates import Grouping
from elements.expressions import Constant, Expression, MakeFact
from elements.shapes import Shape
from elements.values import Value

if TYPE_CHECKING:
    from elements.graph import Element

DEFAULT_MAX_DERIVATIONS = 2_000_000
# Other work counts against that limit too, or a loop in which each turn costs more would take hours to reach it.
# An item is one of a list that grew, a match of an aggregate, or a match of a rule that joins its own view twice.
ITEMS_PER_DERIVATION, CHARACTERS_PER_DERIVATION = 32, 256
LINK_RESET = "sys::linkReset"
AFTER_SYNC = "sys::afterSync"
NODE_UP = "sys::up"  # Only properties read it.


def change_event(table: str, change: str) -> str:
    """The event that announces an insert, delete, expire or refresh."""
    return sys.intern(f"{table}#{change}")


def is_private(name: str) -> bool:
    """Whether a relation belongs to a module, the runtime or the compiler."""
    return "::" in name or "~" in name or "#" in name


@dataclass(frozen=True)
class Rule:
    """A statement of a rule file, as counters and errors name it."""

    number: int  # Its place in Program.rules.
    label: str  # The head's name where the rule has no label.
    file: str
    line: int
    module: str | None = None
    strict: bool = False
    is_implied: bool = False  # By `owned by`.

    def __str__(self) -> str:
        return f"{self.label} ({self.file}:{self.line})"


@dataclass(frozen=True)
class Relation:
    name: str
    arity: int | None = None  # None when no rule shows it.
    location: int = 0
    serial: bool = False
    batched: bool = False  # Its tuples wait for the end of the turn, and are joined by their last field.
    early: bool = False  # Its tuples need not wait for the sync.
    is_table: bool = False
    lifetime_s: float = math.inf
    size: float = math.inf
    key: tuple[int, ...] | None = None  # Positions from 0, the location left out. None makes every insert a new row.
    durable: bool = False
    deferred: bool = False  # Durable, but tuples need not wait for its changes to reach the disk.
    derived: bool = False  # A view or a maintained aggregate writes to it.
    annotated_in: str | None = None  # The table that holds its rows together with what each rests on.
    shape: Shape | None = field(default=None, compare=False)  # Its fields' names and types, if they are declared.

    def label(self, position: int) -> str:
        """A field's name, or else its number from 1."""
        return (
            list(self.shape.fields)[position] if self.shape and position < len(self.shape.fields) else str(position + 1)
        )

    @property
    def is_soft(self) -> bool:
        return self.lifetime_s < math.inf

    @property
    def key_is_row(self) -> bool:
        """Such a row is its own key, which saves building one."""
        return self.key is not None and len(self.key) > 1 and len(self.key) + 1 == self.arity


class Role(Enum):
    """When a strand runs, and so how it is called."""

    EVENT = "event"  # strand(row), for each event named by its trigger.
    COUNT = "count"  # strand(rows, sign), while the changed rows of its trigger table are in that table.
    FOLLOW = "follow"  # strand(rows, found): the heads of a recursive view that rest on these rows.
    FOLLOW_ABSENCE = "follow absence"  # The same, for heads that rest on these rows being absent.
    CHECK = "check"  # strand(rows, found): which of these heads of a recursive view can be derived.
    RECOUNT = "recount"  # strand(rows, sign) on a whole table, for an aggregate that reads the clock or dice.


@dataclass(frozen=True, eq=False)
class Strand:
    """A chain of elements, from the tuple that starts it to the effect that it has."""

    rule: Rule
    role: Role
    trigger: str
    elements: tuple[Element, ...]
    target: str = ""  # The view or maintained aggregate that it feeds.
    reads: tuple[str, ...] = ()  # The other tables in its rule's body.
    row_by_row: bool = False  # Its count is right only if its trigger table changes one row at a time.

    def walk(self) -> Iterator[Element]:
        """With the elements inside its elements."""
        return (each for element in self.elements for each in element.walk())


@dataclass(frozen=True)
class MaintainedAggregate:
    name: str
    rule: Rule
    head: str
    grouping: Grouping


@dataclass(frozen=True)
class Stratum:
    """Views that are brought up to date together, after the aggregates that feed them."""

    tables: tuple[str, ...]
    aggregates: tuple[MaintainedAggregate, ...]


@dataclass(frozen=True)
class Shipment:
    """Rows (here, there, ...) of the view `outbox` are kept as rows (there, here, ...) of `inbox` there."""

    rule: Rule
    outbox: str
    inbox: str
    cyclic: bool


@dataclass(frozen=True)
class Periodic:
    rule: Rule
    event: str
    period_s: float
    count: int
    delay_s: float
    jitter_s: float


@dataclass(frozen=True)
class InitialFact:
    rule: Rule
    name: str
    fields: tuple[Expression, ...]


@dataclass(frozen=True)
class Reading:
    """How an atom of a property reads a relation of the nodes."""

    relation: str
    arity: int
    location: int
    change: str | None  # event, insert or delete. None for the rows of a table.
    ever: bool


@dataclass(frozen=True, eq=False)
class Property:
    kind: str  # never, sometimes or finally never.
    rule: Rule
    view: str  # For each match: the observer, null, a list of fields for each of `atoms`, and each of `variables`.
    atoms: tuple[Reading, ...]
    variables: tuple[str, ...]
    text: str
    absences: tuple[MakeFact, ...]  # What its `notin` terms look for.

    @property
    def name(self) -> str:
        return self.rule.label


@dataclass(frozen=True, eq=False)
class Properties:
    """What a simulator checks. No node reads this."""

    checks: tuple[Property, ...]
    tables: dict[Reading, str]  # The observer's. A row has the observer, a number that tells copies apart, and fields.
    observer: Program

    def is_like(self, other: Properties) -> bool:
        """As when nodes run one file with different macros."""
        return self is other or (self.tables, [each.text for each in self.checks]) == (
            other.tables,
            [each.text for each in other.checks],
        )


@dataclass(frozen=True, eq=False)
class Program:
    relations: dict[str, Relation]
    rules: tuple[Rule, ...]
    strands: tuple[Strand, ...]
    strata: tuple[Stratum, ...] = ()
    shipments: tuple[Shipment, ...] = ()
    periodics: tuple[Periodic, ...] = ()
    facts: tuple[InitialFact, ...] = ()
    shapes: dict[str, Shape] = field(default_factory=dict)  # Of the declared tables, events and tuples.
    types: dict[str, Shape] = field(default_factory=dict)  # The records and enums.
    watches: dict[str, frozenset[str]] = field(default_factory=dict)  # The kinds of observation to log.
    ready_modules: frozenset[str | None] = frozenset()  # The node is ready when each has derived sys::ready.
    announced: frozenset[str] = frozenset()  # The tables whose changes something waits for.
    max_derivations: int = DEFAULT_MAX_DERIVATIONS
    warnings: tuple[str, ...] = ()
    properties: Properties | None = None
    early_runs: dict[str, int] = field(default_factory=lambda: defaultdict(int))  # Until each event is busy.
    run_counters: dict[tuple[int, ...], int] = field(default_factory=dict)  # See `Workspace.run_counter`.
    chains: dict[str, tuple[tuple[Strand, ...], ...]] = field(default_factory=dict)  # See `fusion.chain`.
    fused: dict[object, Callable[..., Any] | None] = field(default_factory=dict)  # Generated on first use.

    @cached_property
    def event_strands(self) -> dict[str, list[Strand]]:
        by_trigger: dict[str, list[Strand]] = {}
        for strand in self.strands:
            if strand.role is Role.EVENT:
                by_trigger.setdefault(strand.trigger, []).append(strand)
        return by_trigger

    @cached_property
    def batched(self) -> dict[str, int | None]:
        """With their numbers of fields."""
        return {name: relation.arity for name, relation in self.relations.items() if relation.batched}

    @cached_property
    def early(self) -> frozenset[str]:
        return frozenset(name for name, relation in self.relations.items() if relation.early)

    @cached_property
    def skipping_fresh(self) -> frozenset[str]:
        """The tables whose new rows some trigger must tell from the older ones."""
        from elements.strand.join import Join
        from elements.strand.lookup import Skip

        triggers = [strand for strand in self.strands if "#" in strand.trigger]
        lookups = [element.lookup for strand in triggers for element in strand.walk() if isinstance(element, Join)]
        return frozenset(lookup.relation.name for lookup in lookups if lookup.skip is Skip.FRESH)

    def modules_testing(self, value: Value) -> set[str | None]:
        """The modules with a rule that compares something with this constant."""
        return self._modules_testing.get(value, set())

    @cached_property
    def _modules_testing(self) -> dict[Value, set[str | None]]:
        from elements.strand.select import Select

        found: dict[Value, set[str | None]] = {}
        for strand in self.strands:
            for select in strand.walk():
                for part in select.condition.walk() if isinstance(select, Select) else ():
                    if isinstance(part, Constant):
                        found.setdefault(part.value, set()).add(strand.rule.module)
        return found

    @cached_property
    def view_strands(self) -> list[Strand]:
        return [strand for strand in self.strands if strand.role is not Role.EVENT]
