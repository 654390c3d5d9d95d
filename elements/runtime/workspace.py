"""All that a strand can see and do: the node's tables and constants, and the lists that a round fills."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from elements.errors import Error, Halt
from elements.program import (
    AFTER_SYNC,
    CHARACTERS_PER_DERIVATION,
    ITEMS_PER_DERIVATION,
    Program,
    Relation,
    Rule,
    is_private,
)
from elements.registry import place_in_plugin
from elements.runtime.effects import Derivation, Effects, Failure
from elements.runtime.guard import Guard
from elements.state.table import Ledger, Table
from elements.state.view_table import AnnotatedTable, ViewTable
from elements.values import ID, Fact, Row, Value, brief

if TYPE_CHECKING:
    from elements.runtime.stages import Stages
    from elements.witness import Witness

Arrival: TypeAlias = tuple[str, Row, str | None]  # The outside tuple of a step, and its sender.

_NUMBERS = float, int
_MAX_FAILURES = 1000  # Reported between two visits of the driver. The counters miss none.


@dataclass(frozen=True)
class Identity:
    address: str
    node_id: ID
    landmark: str


class RuleCounters(NamedTuple):
    rule: Rule
    runs: int
    derived: int
    failed: int
    seconds: float


def misfit(relation: Relation, row: Row) -> str | None:
    """Why this row cannot belong to the relation, if it cannot."""
    if relation.arity is not None and len(row) != relation.arity:
        return f"{relation.name} has {relation.arity} fields, not {len(row)}"
    needed = max(relation.location, *relation.key or (0,)) + 1
    return f"{relation.name} needs at least {needed} fields" if len(row) < needed else None


def in_words(error: Exception) -> str:
    is_plain = isinstance(error, Error | TypeError | ValueError | ArithmeticError | IndexError)
    message = str(error) if is_plain else f"{type(error).__name__}: {error}".removesuffix(": ")
    if place := place_in_plugin(error):
        message += f" (at {place})"
    return message.encode(errors="replace").decode()  # It may have to travel.


class Workspace:
    __slots__ = (  # Python keeps so many attributes in a dictionary otherwise, and every strand reads them.
        *("program", "address", "node_id", "landmark", "random", "now", "clock_offset_s", "tracing", "stages"),
        *("ledger", "tables", "soft_tables", "events", "serial_events", "next_round", "inserts", "deletes", "pending"),
        *("timer_changes", "ready_modules", "is_stopping", "failure_notes", "last_words", "effects", "sends"),
        *("arrival", "runs", "counts", "failed", "seconds", "guard", "first_stretch", "budget", "is_plain"),
        "witness",
    )
    stages: Stages

    def __init__(self, program: Program, identity: Identity, random: Random, effects: Effects) -> None:
        self.program = program
        self.address, self.node_id, self.landmark = identity.address, identity.node_id, identity.landmark
        self.random = random
        self.now = 0.0  # Monotonic.
        self.clock_offset_s = 0.0  # How far the system's clock is ahead of `now`.
        self.tracing = False
        self.witness: Witness | None = None  # Only while tracing.

        self.ledger = Ledger()
        self.tables = {name: self._table(relation) for name, relation in program.relations.items() if relation.is_table}
        self.soft_tables = [table for table in self.tables.values() if table.relation.is_soft]
        for table in self.tables.values():
            if isinstance(table, AnnotatedTable) and table.relation.annotated_in:
                table.annotated = self.tables[table.relation.annotated_in]

        self.events: deque[tuple[str, Row]] = deque()
        self.serial_events: deque[tuple[str, Row]] = deque()
        self.next_round: list[tuple[Rule, Relation, Row]] = []
        self.inserts: list[tuple[Table, Row]] = []
        self.deletes: list[tuple[Table, Row]] = []
        self.pending: dict[str, dict[Row, int]] = defaultdict(dict)  # Changes in derivation counts, by target.
        self.timer_changes: list[tuple[Rule, Row]] = []  # Tuples of sys::after.
        self.ready_modules: list[str | None] = []
        self.is_stopping = False
        self.failure_notes: list[str] | None = None  # An element's, until the step ends.
        self.last_words: str | None = None  # Why the rules want the node to end with a failure.
        self.is_plain = False  # So far the step has only derived ordinary tuples and set timers.
        self.arrival: Arrival | None = None
        self.effects = effects
        self.sends = effects.sends

        self.runs = [0] * len(program.rules)
        # What each rule has derived, and then the runs of fused code. One list is one place to fetch from memory.
        self.counts = [0] * len(program.rules)
        self.failed: dict[int, int] = defaultdict(int)
        self.seconds = [0.0] * len(program.rules)
        self.guard = Guard(program, self.counts)
        self.first_stretch = self.guard.first_stretch
        self.budget: float = self.first_stretch

    def _table(self, relation: Relation) -> Table:
        kind = AnnotatedTable if relation.annotated_in else ViewTable if relation.derived else Table
        return kind(relation, self.ledger)

    def run_counter(self, rules: tuple[int, ...]) -> int:
        """The place in `counts` of one counter for these rules, since a fused function runs them all together."""
        places = self.program.run_counters
        place = places.setdefault(rules, len(self.runs) + len(places))
        self.counts += [0] * (place + 1 - len(self.counts))
        return place

    def _all_runs(self) -> list[int]:
        runs = self.runs[:]
        for rules, count in zip(self.program.run_counters, self.counts[len(runs) :], strict=False):
            for number in rules:
                runs[number] += count
        return runs

    def take_counters(self, old: Workspace) -> None:
        """Go on counting from where another workspace of this program stopped."""
        self.counts[:] = old.counts + [0] * (len(self.counts) - len(old.counts))
        self.runs[:], self.seconds[:] = old.runs, old.seconds
        self.failed = old.failed

    def counters(self) -> list[RuleCounters]:
        runs = self._all_runs()
        return [
            RuleCounters(rule, runs[n], self.counts[n], self.failed.get(n, 0), self.seconds[n])
            for n, rule in enumerate(self.program.rules)
        ]

    def relation(self, name: str) -> Relation:
        return self.program.relations.get(name) or Relation(name)

    def accept(self, relation: Relation, row: Row) -> None:
        if relation.is_table:
            self.inserts.append((self.tables[relation.name], row))
            self.is_plain = False
        elif relation.serial:
            self.serial_events.append((relation.name, row))
            self.is_plain = False
        else:
            self.events.append((relation.name, row))

    def route(self, rule: Rule, relation: Relation, row: Row) -> None:
        if relation.batched:
            self.hold(rule, relation, row)
        elif row[relation.location] == self.address:
            self.accept(relation, row)
        else:
            self.sends.append((row[relation.location], relation.name, row, rule))

    def hold(self, rule: Rule, relation: Relation, row: Row) -> None:
        if type(row[-1]) is tuple:
            self.sends.append((row[relation.location], relation.name, row, rule))
            self.effects.is_holding, self.effects.is_bare = True, False
        else:
            self.fail(rule, f"{relation.name} is batched, so its last field must be a list, not {brief(row[-1])}")

    def emit(self, rule: Rule, destination: Value, fact: Value) -> None:
        if placed := self.place(rule, destination, fact):
            if self.witness:
                self.witness.resume(rule, fact)
            self.trace(rule, "derive", *placed)
            self.route(rule, *placed)

    def place(self, rule: Rule, destination: Value, fact: Value) -> tuple[Relation, Row] | None:
        """A tuple value as a row at the destination, or None after reporting why it is not one."""
        if type(fact) is not Fact:
            self.fail(rule, f"{brief(fact)} is not a tuple")
            return None
        relation, fields = self.relation(fact.name), fact.fields
        problem = misfit(relation, fields)
        if fact.name.startswith("sys::") or is_private(fact.name.replace("::", "")):
            problem = f"only the runtime makes {brief(fact.name)}"
        if problem:
            self.fail(rule, problem)
            return None
        return relation, (*fields[: relation.location], destination, *fields[relation.location + 1 :])

    def after(self, rule: Rule, here: Value, key: Value, delay_s: Value, fact: Value) -> None:
        is_number = isinstance(delay_s, _NUMBERS) and delay_s == delay_s
        if (is_number and type(fact) is Fact) or delay_s is None:
            self.timer_changes.append((rule, (here, key, delay_s, fact)))
        else:
            self.fail(
                rule, f"{brief(fact)} is not a tuple" if is_number else f"{brief(delay_s)} is not a number of seconds"
            )

    def after_sync(self, rule: Rule, _: Value, fact: Value) -> None:
        if type(fact) is Fact:
            self.sends.append((self.address, AFTER_SYNC, (self.address, fact), rule))
            self.effects.is_holding = self.stages.store.is_dirty = True  # Deferred writes count too.
            self.effects.is_bare = False
        else:
            self.fail(rule, f"{brief(fact)} is not a tuple")

    def ready(self, rule: Rule, _: Value) -> None:
        self.ready_modules.append(rule.module)
        self.is_plain = False

    def stop(self, rule: Rule, _: Value) -> None:
        self.is_stopping, self.is_plain = True, False

    def stop_failing(self, rule: Rule, _: Value, message: Value) -> None:
        self.is_plain = False
        if self.last_words is None:
            self.last_words = message if isinstance(message, str) else brief(message)

    def trace(self, rule: Rule, action: str, relation: Relation, row: Row) -> None:
        if self.tracing and relation.name != "sys::emit":
            self.effects.derivations.append(Derivation(rule, action, relation.name, row, relation.location))
            self.effects.is_bare = False
            if self.witness:
                self.witness.derive(rule, action, relation, row)

    def fail(self, rule: Rule, cause: Exception | str) -> None:
        """An expression or element failed, which only a strict module does not survive."""
        message = cause if isinstance(cause, str) else in_words(cause)
        if rule.strict:
            raise Halt(
                f"{rule.file}:{rule.line}: {rule.label}: {message} (the module is strict, so the node stops)"
            ) from (None if isinstance(cause, str) else cause)
        if self.failure_notes is not None and not self.failure_notes:
            self.failure_notes.append(f"{rule.file}:{rule.line}: {rule.label}: {message}")
        self.report(rule, message)

    def report(self, rule: Rule | None, message: str) -> None:
        if rule and rule.number < len(self.program.rules) and self.program.rules[rule.number] is rule:
            self.failed[rule.number] += 1
        self.effects.is_bare = False
        if len(self.effects.failures) < _MAX_FAILURES:
            self.effects.failures.append(Failure(self.now, self.address, rule, message))

    def spend(self, rule: Rule, row: Row, derivations: int = 1) -> None:
        self.counts[rule.number] += derivations
        self.budget -= derivations
        if self.budget < 0:
            self.overdraw(rule, row)

    def overdraw(self, rule: Rule, row: Row) -> None:
        self.is_plain = False
        self.budget = self.guard.extend(-self.budget, rule, row)

    def weigh(self, value: Value) -> Value:
        """Count a list or string that was just built against the step's limit."""
        if type(value) is tuple:
            self.budget -= len(value) // ITEMS_PER_DERIVATION
        elif type(value) is str or type(value) is bytes:
            self.budget -= len(value) // CHARACTERS_PER_DERIVATION
        return value
