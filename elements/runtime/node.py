"""A node: it takes a tuple and the time, and leaves effects for its driver. See `effects` for the driver's part.

The time is monotonic, and starts at the system's. Any method that takes it may raise Halt, after which the driver
must neither sync nor send.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

import apsw

from elements.errors import CodecError, Halt, Refused, StoreError
from elements.program import AFTER_SYNC, LINK_RESET, Program, Relation, Rule
from elements.runtime.admission import check_client_tuple, unheard
from elements.runtime.dataflow import Dataflow
from elements.runtime.effects import Effects, Observation, Send
from elements.runtime.guard import TOO_DEEP, Runaway
from elements.runtime.loading import Snapshot, load_facts, note_differences, restore, snapshot
from elements.runtime.outgoing import Outgoing
from elements.runtime.schedule import SHORTEST_DELAY_S, Schedule
from elements.runtime.shipping import ROWS, Shipping
from elements.runtime.stages import BackgroundJob, Stages
from elements.runtime.timers import Timers
from elements.runtime.wiring import FusedWiring, UnfusedWiring
from elements.runtime.workspace import Arrival, Identity, RuleCounters, Workspace, misfit
from elements.state.durable import DurableTables
from elements.state.sqlite import is_disk_fault
from elements.state.store import Store
from elements.values import Fact, Row, Value, brief
from elements.witness import Witness

LINK_BUSY_S = 0.25
_STEPS_PER_TURN = 1024  # For batches and sys::afterSync. The rest follow in later turns.
_MAX_HELD = 1_000_000
_REBUILD_LEEWAY = 10  # Views that grew over many steps are rebuilt in one.


class Node:
    __slots__ = (
        *("identity", "store", "effects", "is_stopping", "has_work", "clock_offset_s", "_workspace", "_dataflow"),
        *("_clean_sends", "_reports_sends", "_timers", "_outgoing", "_schedule", "_stages", "_shipping", "_durable"),
        *("_watched", "_random", "_fused", "_tracing", "_clock", "_ready_modules", "_handlers", "after_step"),
        "_witness",
    )

    def __init__(
        self,
        identity: Identity,
        random: Random,
        store: Store,
        *,
        fused: bool = True,
        tracing: bool = False,
        clock: Callable[[], float] | None = None,
        witness: Witness | None = None,
    ) -> None:
        """`tracing` reports each derivation, and runs unfused, as a `witness` does. A `clock` times fused rules."""
        self._witness, tracing = witness, tracing or witness is not None
        self.identity, self.store = identity, store
        self.effects = Effects()
        self.is_stopping = False  # The rules want the driver to end this node, once it has performed the effects.
        self.has_work = True  # If not, the steps since the last turn have left only tuples, timers and reports.
        self._random, self._fused, self._tracing, self._clock = random, fused and not tracing, tracing, clock
        self._timers = Timers()
        self._schedule = Schedule(self._timers)
        self._stages = Stages(store)
        self._shipping = Shipping(self._timers)
        self._outgoing = Outgoing(identity.address)
        self._clean_sends = 0  # So many of the turn's sends come from steps that ended with nothing to commit.
        self._watched: dict[str, None] = {}  # By the driver. A program's own watches go with it.
        self._reports_sends = False
        self._ready_modules: set[str | None] = set()
        self.clock_offset_s = 0.0
        self.after_step: Callable[[list[Observation]], None] | None = None  # Takes those of each whole step.
        self._build(Program({}, (), ()), {}, 0.0)

    @property
    def program(self) -> Program:
        return self._workspace.program

    @property
    def ready(self) -> bool:
        return self.program.ready_modules <= self._ready_modules

    @property
    def awaited_modules(self) -> frozenset[str | None]:
        """Those that have yet to derive sys::ready. None stands for the rules outside any module."""
        return self.program.ready_modules - self._ready_modules

    @property
    def deadline(self) -> float:
        """When to call `wake`, which may find nothing due. Infinite if there is nothing to wait for."""
        expiry, timer = self._workspace.ledger.next_expiry, self._timers.deadline
        return expiry if expiry < timer else timer

    @property
    def awaits_sync(self) -> bool:
        """Whether the last turn has left tuples that wait for another commit."""
        return self.store.commits + 1 in self._outgoing.waiting

    @property
    def steps_after_sync(self) -> bool:
        """Whether a tuple of sys::afterSync waits."""
        return any(name == AFTER_SYNC for sends in self._outgoing.waiting.values() for _, name, _, _ in sends)

    @property
    def wiring(self) -> FusedWiring | UnfusedWiring:
        return self._dataflow.wiring

    def table(self, name: str) -> list[Row]:
        return list(self._workspace.tables[name].rows.values())

    def counters(self) -> list[RuleCounters]:
        return self._workspace.counters()

    def watch(self, name: str, *, with_sends: bool = True) -> None:
        """Report what happens to this relation in `effects.observations`."""
        self._watched[name] = None
        self._reports_sends |= with_sends
        self._dataflow.watch(name)

    def correct_clock(self, now: float, offset_s: float) -> None:
        """The system's clock has been set, and is from now on this far ahead of the time that the driver passes."""
        self.clock_offset_s = self._workspace.clock_offset_s = offset_s
        if self._durable:
            self._step(now, partial(self._durable.correct_clock, offset_s))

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
            raise (Refused(str(error)) if isinstance(error, Runaway) else error) from None
        self._schedule.change_program(old.program, now)
        self._shipping.resynchronize()
        self._step(now, partial(self._start, old, stored))

    def _start(self, old: Workspace, stored: set[str]) -> None:
        note_differences(self._workspace, old, stored)
        load_facts(self._workspace, old.program, stored)
        self._dataflow.commit()

    def check_client_tuple(self, name: str, row: Row) -> None:
        """Raise Refused unless a client may send this."""
        check_client_tuple(self._workspace, name, row)
        if problem := self.unheard(name):
            raise Refused(problem)

    def unheard(self, name: str) -> str | None:
        """A complaint, if no rule mentions this relation and nothing watches it."""
        return None if name in self._dataflow.watched else unheard(self.program, name)

    def receive(self, now: float, name: str, row: Row, source: str | None) -> None:
        """Take a tuple from outside. One that does not fit is dropped and reported."""
        workspace = self._workspace
        if now >= workspace.ledger.next_expiry:
            workspace = self._expire(now)
        relation = workspace.program.relations.get(name)
        if relation is None or len(row) != relation.arity or row[relation.location] != workspace.address:
            self._receive_unusual(now, name, row, source)
        elif relation.is_table:
            self._step(now, partial(workspace.accept, relation, row), (name, row, source))
        else:
            self._step(now, None, (name, row, source))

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
        self._step(now, partial(workspace.accept, relation, row), (name, row, source))

    def delete(self, now: float, name: str, row: Row) -> None:
        self.change(now, [(name, row)], ())

    def change(self, now: float, deleted: Sequence[tuple[str, Row]], inserted: Sequence[tuple[str, Row]]) -> None:
        """Delete and insert rows of the named tables, all in one commit."""
        workspace = self._expire(now)

        def begin() -> None:
            workspace.deletes += [(workspace.tables[name], row) for name, row in deleted]
            workspace.inserts += [(workspace.tables[name], row) for name, row in inserted]

        self._step(now, begin)

    def link_reset(self, now: float, peer: str) -> None:
        """Tuples to or from this peer may have been lost. A driver must call this after each loss."""
        self._expire(now).now = now
        self._shipping.link_reset(peer)
        self._workspace.is_plain = False
        self.receive(now, LINK_RESET, (self.identity.address, peer), None)

    def link_busy(self, now: float, peer: str) -> None:
        """Bulk is moving to or from this peer. A driver must call this every LINK_BUSY_S while that lasts."""
        self.receive(now, "sys::linkBusy", (self.identity.address, peer), None)

    def job_output(self, now: float, job: BackgroundJob, relation: Relation, row: Row) -> None:
        workspace, rule = self._expire(now), job.definition.rule
        if workspace.program.relations.get(relation.name) == relation:  # The rules may have changed meanwhile.
            if self._witness:
                self._witness.resume(rule, Fact(job.definition.full_name(job.event.name), job.event.fields))
            workspace.trace(rule, "derive", relation, row)
            self._step(now, partial(workspace.route, rule, relation, row))

    def job_failed(self, now: float, job: BackgroundJob, error: Exception) -> None:
        self._expire(now)
        self._step(now, partial(self._stages.fail, job.definition, job.event, error))

    def report(self, now: float, rule: Rule | None, message: str) -> None:
        """Count and report a failure, such as a tuple that the driver had to drop."""
        self._workspace.now = now
        self._workspace.report(rule, message)

    def wake(self, now: float) -> None:
        """Expire what is over, and fire one timer if one is due."""
        self._expire(now)
        self._timers.sort()
        if self._timers.deadline <= now and (action := self._timers.pop()):
            self._step(now, action)

    def end_turn(self, now: float) -> list[Send]:
        """Take the steps that were held for this moment, and return the tuples that may leave."""
        effects, outgoing, store = self.effects, self._outgoing, self.store
        is_synced = not store.is_dirty and store.commits == store.synced_commits
        if is_synced and not (effects.is_holding or outgoing.waiting or outgoing.local):
            ready = [*effects.sends]
            effects.sends.clear()
            self._clean_sends, self.has_work = 0, False
            return ready
        ready, self.has_work = [], True
        self._sort_sends()
        if outgoing.waiting:
            outgoing.take_waiting(ready, store.synced_commits)
        for _ in range(_STEPS_PER_TURN):
            if not outgoing.local:
                break
            send, depth = outgoing.take_local()
            if depth < self._workspace.program.max_derivations:
                self._deliver(now, *send)
            else:
                self._end_loop(now, send, depth)
            self._sort_sends(depth + 1)
        else:
            if len(outgoing.local) > _MAX_HELD:
                raise Halt(f"over {_MAX_HELD:,} batches wait for their steps, so the rules derive them without end")
            self._timers.set("turn", now + SHORTEST_DELAY_S, None)
        outgoing.take_remote(ready, store.synced_commits)
        effects.is_holding = False
        return ready

    def _end_loop(self, now: float, send: Send, depth: int) -> None:
        _, name, _, rule = send
        message = f"dropped {name}, since {depth:,} batches in a row have each derived the next (MAX_DERIVATIONS)"
        if rule and rule.strict:
            raise Halt(f"{rule}: {message} (the module is strict, so the node stops)")
        self.report(now, rule, message)

    def _sort_sends(self, depth: int = 0) -> None:
        if sends := self.effects.sends:
            program, clean = self._workspace.program, self._clean_sends if self.store.is_dirty else len(sends)
            if clean:
                self._outgoing.add(sends[:clean], program, self.store.commits, depth)
            if clean < len(sends):
                self._outgoing.add(sends[clean:], program, self.store.commits + 1, depth)
            sends.clear()
        self._clean_sends = 0

    def _deliver(self, now: float, address: Value, name: str, row: Row, rule: Rule | None) -> None:
        if name == AFTER_SYNC and rule:
            self._step(now, partial(self._expire(now).emit, rule, *row))
        else:
            self.receive(now, name, row, address)

    def _expire(self, now: float) -> Workspace:
        if now >= self._workspace.ledger.next_expiry:
            if not self._step(now, self._expire_and_commit):
                for table in self._workspace.tables.values():  # The rows go all the same, and no rule hears of it.
                    table.hooks = None
                    table.generalize()
                self._expire_rows()
                self._finish_step()
                self._undo(self.program, snapshot(self._workspace), now)
            ledger = self._workspace.ledger
            ledger.next_expiry = max(ledger.next_expiry, now + SHORTEST_DELAY_S)
        return self._workspace

    def _expire_rows(self) -> None:
        workspace = self._workspace
        expiries = [table.expire(workspace.now) for table in workspace.soft_tables if table.rows]
        workspace.ledger.next_expiry = min(expiries, default=math.inf)

    def _expire_and_commit(self) -> None:
        self._expire_rows()
        self._dataflow.commit()

    def _step(self, now: float, begin: Callable[[], None] | None, arrival: Arrival | None = None) -> bool:
        """Without `begin`, it begins with the event that has arrived. Return False if the step was undone."""
        workspace, effects = self._workspace, self.effects
        workspace.now, workspace.budget, workspace.arrival = now, workspace.first_stretch, arrival
        if not workspace.is_plain:  # As the last step left it.
            workspace.guard.reset()
        sends = len(effects.sends)
        if effects.is_bare:
            jobs = observations = 0
        else:
            jobs, observations = len(effects.jobs), len(effects.observations)
        try:
            if begin:
                begin()
                workspace.is_plain = False
            elif arrival:
                name, row, _ = arrival
                (self._handlers.get(name) or self.wiring.connect(name))(row)
            if workspace.events:
                self._dataflow.wiring.drain()
            if not workspace.is_plain:
                self._go_on(sends, jobs)
            elif workspace.timer_changes:
                self._schedule.apply_changes()
        except (Runaway, RecursionError, CodecError) as error:
            del effects.sends[sends:], effects.jobs[jobs:], effects.observations[observations:]
            self._abort(error, now)
            return False
        except apsw.Error as error:
            raise Halt(f"the store failed: {error}") from error
        workspace.arrival = None
        if effects.sends:
            if not effects.is_bare and not self.store.is_dirty:
                self._clean_sends = len(effects.sends)
            if self._reports_sends:
                self._observe_sends(sends)
        if self.after_step:
            self.after_step(effects.observations[observations:])
        return True

    def _observe_sends(self, first: int) -> None:
        effects, address = self.effects, self.identity.address
        for destination, name, row, _ in effects.sends[first:]:
            if name in self._dataflow.watched and destination != address:
                effects.observations.append(Observation("send", name, row, address))
                effects.is_bare = False

    def _go_on(self, sends: int, jobs: int) -> None:
        """The rest of a step that is more than one plain round. It began with so many sends and jobs."""
        workspace, effects = self._workspace, self.effects
        self.has_work, effects.is_bare = True, False
        self._dataflow.run()
        if workspace.failure_notes is not None and (
            workspace.timer_changes or effects.sends[sends:] or effects.jobs[jobs:]
        ):
            workspace.failure_notes.append("its rules must end within their step, but left a message, a timer or a job")
        self._finish_step()
        if workspace.last_words is not None:
            self.store.sync()  # The step is whole, and may have noted why the node must not run again.
            raise Halt(workspace.last_words)
        workspace.failure_notes, workspace.is_plain = None, workspace.guard.is_fresh

    def _abort(self, error: BaseException, now: float) -> None:
        if not isinstance(error, Runaway):
            error = self._workspace.guard.blame(TOO_DEEP if isinstance(error, RecursionError) else str(error))
        if any(rule.strict for rule in error.rules):
            raise Halt(f"{error} (the module is strict, so the node stops)") from None
        if (notes := self._workspace.failure_notes) is not None:
            notes.append(f"the step was undone: {error}")
        self._undo(self.program, snapshot(self._workspace), now)
        self._workspace.report(error.rules[0] if error.rules else None, f"the step was undone: {error}")

    def _finish_step(self) -> None:
        workspace = self._workspace
        if journal := workspace.ledger.journal:
            if self._durable and (touched := [(table, key) for table, key, _ in journal if table.relation.durable]):
                self._durable.save(touched)
            journal.clear()
        if self.store.step_wrote:
            self.store.end_step(keep=True)
        if workspace.timer_changes:
            self._schedule.apply_changes()
        if workspace.ready_modules:
            self._ready_modules.update(workspace.ready_modules)
            workspace.ready_modules.clear()
        if workspace.is_stopping:
            self.is_stopping = True
        if self._shipping.unsent:
            self._shipping.flush()

    def _build(self, program: Program, rows: Snapshot, now: float) -> set[str]:
        """Set up a program with these rows and its views of them. Return the durable tables that the store knew."""
        self.store.write_held_back()  # Durable tables are filled from the store.
        workspace = self._workspace = Workspace(program, self.identity, self._random, self.effects)
        workspace.now, workspace.tracing, workspace.stages = now, self._tracing, self._stages
        workspace.clock_offset_s = self.clock_offset_s
        if self._witness:
            workspace.witness = self._witness
            self._witness.attach(workspace)
        workspace.guard.reset(_REBUILD_LEEWAY)
        self._stages.workspace = self._schedule.workspace = workspace
        self._shipping.attach(workspace)
        self._dataflow = Dataflow(workspace, self._shipping, fused=self._fused, clock=self._clock)
        self._handlers = self._dataflow.wiring.handlers
        self._reports_sends |= bool(program.watches)
        for name in [*self._watched, *program.watches]:
            self._dataflow.watch(name)
        is_durable = any(relation.durable for relation in program.relations.values())
        self._durable = DurableTables(self.store, self.clock_offset_s) if is_durable else None
        try:
            stored = restore(workspace, rows, self._durable)
        except apsw.Error as error:
            raise (Halt if is_disk_fault(error) else StoreError)(f"the store failed: {error}") from error
        if self._witness:
            self._witness.restored()
        self._dataflow.views.settle()
        return stored

    def _undo(self, program: Program, rows: Snapshot, now: float) -> None:
        """Start again from the rows as they were. It is rare, so simplicity matters more than speed."""
        old, effects = self._workspace, self.effects
        self.has_work, effects.is_bare = True, False
        reported = [(kind, len(kind)) for kind in (effects.failures, effects.observations, effects.derivations)]
        self.store.end_step(keep=False)
        try:
            self._build(program, rows, now)
            self._shipping.recover(self._dataflow.commit)
        except Runaway as error:
            raise Halt(f"the views cannot be rebuilt: {error}") from None
        workspace = self._workspace
        if old.program is program:
            workspace.take_counters(old)
        for kind, length in reported:  # Nothing about the rebuilding is news.
            del kind[length:]
        workspace.events.clear()
        workspace.serial_events.clear()
        self._finish_step()
