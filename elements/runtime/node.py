"""A node: it takes a tuple and the time, and leaves effects for its driver. See `effects` for the driver's part.

Any method that takes the time may raise Halt, after which the driver must neither sync nor send.
"""

import sqlite3
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

from elements.errors import CodecError, Halt, Refused, StoreError
from elements.program import LINK_RESET, Periodic, Program, Relation, Rule, is_private
from elements.runtime.dataflow import Dataflow
from elements.runtime.effects import Effects, Observation
from elements.runtime.loading import Snapshot, load_facts, restore, snapshot
from elements.runtime.shipping import ROWS, Shipping
from elements.runtime.stages import BackgroundJob, Stages
from elements.runtime.timers import Timers
from elements.runtime.workspace import Identity, Runaway, Workspace, misfit
from elements.state.durable import DurableTables
from elements.state.store import Store, is_fatal
from elements.values import Fact, Row, Value, brief

_SHORTEST_DELAY_S = 1e-6  # So that a timer which sets itself cannot stop a simulation's clock.
_LONGEST_DELAY_S = 1e15


class RuleCounters(NamedTuple):
    rule: Rule
    runs: int
    derived: int
    failed: int
    seconds: float


def _private_name(value: Value) -> str | None:
    unseen = [value]
    while unseen:
        value = unseen.pop()
        if type(value) is Fact and is_private(value.name):
            return value.name
        if type(value) in (Fact, tuple):
            unseen += [
                part for part in (value if type(value) is tuple else value.fields) if type(part) in (Fact, tuple)
            ]
    return None


class Node:
    def __init__(
        self,
        identity: Identity,
        random: Random,
        store: Store,
        *,
        fused: bool = True,
        tracing: bool = False,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`tracing` reports each derivation, and runs unfused. With a `clock`, fused rules are timed."""
        self.identity, self.store = identity, store
        self.effects = Effects()
        self._random, self._fused, self._tracing, self._clock = random, fused and not tracing, tracing, clock
        self._timers = Timers()
        self._stages = Stages(store)
        self._shipping = Shipping(self._timers)
        self._watched: dict[str, None] = {}
        self._ready_modules: set[str | None] = set()
        self._build(Program({}, (), ()), {}, 0.0)

    @property
    def program(self) -> Program:
        return self._workspace.program

    @property
    def ready(self) -> bool:
        return self.program.ready_modules <= self._ready_modules

    @property
    def deadline(self) -> float:
        """When to call `wake`. Infinite if there is nothing to wait for."""
        expiry, timer = self._workspace.ledger.next_expiry, self._timers.deadline
        return expiry if expiry < timer else timer

    def table(self, name: str) -> list[Row]:
        return list(self._workspace.tables[name].rows.values())

    def counters(self) -> list[RuleCounters]:
        counts = self._workspace
        return [
            RuleCounters(rule, counts.runs[n], counts.derived[n], counts.failed.get(n, 0), counts.seconds.get(n, 0.0))
            for n, rule in enumerate(self.program.rules)
        ]

    def watch(self, name: str) -> None:
        """Report what happens to this relation in `effects.observations`."""
        self._watched[name] = None
        self._dataflow.watch(name)

    def load(self, now: float, program: Program) -> None:
        """Start running a program, or change to another. Tables keep their rows, and timers keep running.

        Raises Refused or StoreError, having changed nothing, if the rows do not fit the new program.
        """
        self._expire(now)
        old = self._workspace
        rows = snapshot(old)
        try:
            stored = self._build(program, rows, now)
        except (Refused, StoreError, Runaway) as error:
            self._undo(old.program, rows, now)
            raise (Refused(self._blame(error)) if isinstance(error, Runaway) else error) from None
        for periodic in old.program.periodics:
            if all(periodic.event != kept.event for kept in program.periodics):
                self._timers.cancel(periodic.event)
        for periodic in program.periodics:
            if all(periodic.event != running.event for running in old.program.periodics):
                self._schedule(periodic, now + periodic.delay_s, 0)
        self._step(now, partial(self._start, old, stored))

    def _start(self, old: Workspace, stored: set[str]) -> None:
        workspace = self._workspace
        for name, table in workspace.tables.items():
            if table.announced and name in old.tables:  # Only the difference is news.
                table.before = dict.fromkeys(table.rows) | old.tables[name].rows
        workspace.ledger.changed[:] = [table for table in workspace.tables.values() if table.before]
        workspace.events.clear()
        load_facts(workspace, old.program, stored)
        self._dataflow.commit()
        self._shipping.resynchronize()

    def check_client_tuple(self, name: str, row: Row) -> None:
        """Raise Refused unless a client may send this."""
        if private := _private_name(Fact(name, row)):
            raise Refused(f"{brief(private)} is private, so a client cannot send it")
        relation = self._workspace.relation(name)
        if problem := misfit(relation, row):
            raise Refused(problem)
        if row[relation.location] != self.identity.address:
            raise Refused(f"{name} is located at {brief(row[relation.location])}, not at {self.identity.address}")

    def receive(self, now: float, name: str, row: Row, source: str | None) -> None:
        """Take a tuple from outside. One that does not fit is dropped and reported."""
        workspace = self._workspace
        if now >= workspace.ledger.next_expiry:
            workspace = self._expire(now)
        relation = workspace.program.relations.get(name)
        if relation is None or len(row) != relation.arity or row[relation.location] != workspace.address:
            self._receive_unusual(now, name, row, source)
            return
        self._dataflow.arrival, self._dataflow.source = row, source
        workspace.accept(relation, row)
        self._step(now)

    def _receive_unusual(self, now: float, name: str, row: Row, source: str | None) -> None:
        workspace, relation = self._workspace, self._workspace.relation(name)
        try:
            if name == ROWS and source:
                self._step(now, self._shipping.receive(row, source))
                return
            if problem := "that is not a relation" if "#" in name else misfit(relation, row):
                raise Refused(problem)
        except Refused as error:
            self.report(now, None, f"dropped {brief(Fact(name, row))}: {error}")
            return
        # The sender may know this node by another name, such as localhost.
        row = (*row[: relation.location], workspace.address, *row[relation.location + 1 :])
        self._dataflow.arrival, self._dataflow.source = row, source
        self._step(now, partial(workspace.accept, relation, row))

    def delete(self, now: float, name: str, row: Row) -> None:
        workspace = self._expire(now)
        self._step(now, lambda: workspace.deletes.append((workspace.tables[name], row)))

    def link_reset(self, now: float, peer: str) -> None:
        """Tuples to or from this peer may have been lost. A driver must call this after each loss."""
        self._expire(now).now = now
        self._shipping.link_reset(peer)
        self.receive(now, LINK_RESET, (self.identity.address, peer), None)

    def job_output(self, now: float, job: BackgroundJob, relation: Relation, row: Row) -> None:
        workspace, rule = self._expire(now), job.definition.rule
        if workspace.program.relations.get(relation.name) == relation:  # The rules may have changed meanwhile.
            workspace.trace(rule, "derive", relation, row)
            self._step(now, partial(workspace.route, rule, relation, row))

    def job_failed(self, now: float, job: BackgroundJob, error: Exception) -> None:
        self._workspace.now = now
        self._workspace.fail(job.definition.rule, error)

    def report(self, now: float, rule: Rule | None, message: str) -> None:
        """Count and report a failure, such as a tuple that the driver had to drop."""
        self._workspace.now = now
        self._workspace.report(rule, message)

    def wake(self, now: float) -> None:
        """Expire what is over, and fire one timer if one is due."""
        self._expire(now)
        if self._timers.deadline <= now:
            self._step(now, self._timers.pop())

    def _expire(self, now: float) -> Workspace:
        if now >= self._workspace.ledger.next_expiry:
            self._step(now, self._expire_rows)
            if now >= self._workspace.ledger.next_expiry:  # The step was undone. The rows go all the same.
                self._expire_rows()
                self._finish_step()
                self._undo(self.program, snapshot(self._workspace), now)
        return self._workspace

    def _expire_rows(self) -> None:
        workspace = self._workspace
        soft = [table for table in workspace.tables.values() if table.relation.is_soft]
        workspace.ledger.next_expiry = min(table.expire(workspace.now) for table in soft)
        self._dataflow.commit()

    def _schedule(self, periodic: Periodic, due: float, fired: int) -> None:
        jitter_s = self._random.random() * periodic.jitter_s if periodic.jitter_s else 0.0
        self._timers.set(periodic.event, due + jitter_s, partial(self._fire, periodic, due, fired + 1))

    def _fire(self, periodic: Periodic, due: float, fired: int) -> None:
        workspace = self._workspace
        if fired != periodic.count:
            # A node that was paused does not make up for every firing that it missed.
            self._schedule(periodic, max(due + periodic.period_s, workspace.now - periodic.jitter_s), fired)
        workspace.events.append((periodic.event, (workspace.address, self._random.getrandbits(63))))

    def _deliver_later(self, rule: Rule, fact: Fact) -> None:
        self._workspace.emit(rule, self.identity.address, fact)

    def _step(self, now: float, begin: Callable[[], None] | None = None) -> None:
        workspace, effects = self._workspace, self.effects
        workspace.now, workspace.budget, workspace.sample = now, workspace.allowance, None
        sends, jobs, observations = len(effects.sends), len(effects.jobs), len(effects.observations)
        try:
            if begin:
                begin()
            self._dataflow.run()
            self._finish_step()
        except (Runaway, RecursionError, CodecError) as error:
            del effects.sends[sends:], effects.jobs[jobs:], effects.observations[observations:]
            culprits: list[Rule] = error.args[0] if isinstance(error, Runaway) else []
            if any(rule.strict for rule in culprits):
                raise Halt(self._blame(error)) from None
            self._undo(workspace.program, snapshot(workspace), now)
            self._workspace.report(culprits[0] if culprits else None, f"the step was undone: {self._blame(error)}")
            return
        except sqlite3.Error as error:
            raise Halt(f"the store failed: {error}") from error
        self._dataflow.arrival = None
        if self._watched:
            for _, name, row, _ in effects.sends[sends:]:
                if name in self._watched:
                    effects.observations.append(Observation("send", name, row, workspace.address))

    def _finish_step(self) -> None:
        workspace = self._workspace
        if journal := workspace.ledger.journal:
            if self._durable:
                self._durable.save({(table, key): None for table, key, _ in journal if table.relation.durable})
            journal.clear()
        if self.store.step_wrote:
            self.store.end_step(keep=True)
        if workspace.timer_changes:
            for rule, key, delay_s, fact in workspace.timer_changes:
                if delay_s is None or fact is None:
                    self._timers.cancel((rule.module, "after", key))
                else:
                    deadline = workspace.now + min(max(delay_s, _SHORTEST_DELAY_S), _LONGEST_DELAY_S)
                    self._timers.set((rule.module, "after", key), deadline, partial(self._deliver_later, rule, fact))
            workspace.timer_changes.clear()
        if workspace.ready_modules:
            self._ready_modules.update(workspace.ready_modules)
            workspace.ready_modules.clear()
        if self._shipping.unsent:
            self._shipping.flush()

    def _blame(self, error: BaseException) -> str:
        if not isinstance(error, Runaway):
            return "a value is nested too deeply" if isinstance(error, RecursionError) else str(error)
        rules = ", ".join(map(str, error.args[0]))
        return f"over the limit of {self.program.max_derivations:,} derivations (MAX_DERIVATIONS), in {rules}"

    def _build(self, program: Program, rows: Snapshot, now: float) -> set[str]:
        """Set up a program with these rows and its views of them. Return the durable tables that the store knew."""
        workspace = self._workspace = Workspace(program, self.identity, self._random, self.effects)
        workspace.now, workspace.tracing, workspace.stages = now, self._tracing, self._stages
        workspace.budget = max(workspace.allowance, 0) * 10  # Views that grew over many steps are rebuilt in one.
        self._stages.workspace = workspace
        self._shipping.attach(workspace)
        self._dataflow = Dataflow(workspace, self._shipping, fused=self._fused, clock=self._clock)
        for name in [*self._watched, *program.watches]:
            self.watch(name)
        self._durable = DurableTables(self.store) if any(r.durable for r in program.relations.values()) else None
        try:
            stored = restore(workspace, rows, self._durable)
        except sqlite3.Error as error:
            raise (Halt if is_fatal(error) else StoreError)(f"the store failed: {error}") from error
        self._dataflow.views.settle()
        return stored

    def _undo(self, program: Program, rows: Snapshot, now: float) -> None:
        """Start again from the rows as they were. It is rare, so simplicity matters more than speed."""
        old = self._workspace
        self.store.end_step(keep=False)
        try:
            self._build(program, rows, now)
        except Runaway as error:
            raise Halt(f"the views cannot be rebuilt: {self._blame(error)}") from None
        workspace = self._workspace
        if old.program is program:
            workspace.runs[:], workspace.derived[:] = old.runs, old.derived
            workspace.failed.update(old.failed)
            workspace.seconds.update(old.seconds)
        for table in workspace.ledger.changed:
            table.before.clear()
        for rebuilt in workspace.ledger.changed, workspace.events, workspace.serial_events:
            rebuilt.clear()
        self._shipping.resynchronize()
        self._finish_step()
