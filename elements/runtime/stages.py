"""Runs the Python elements that `stage` statements name."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, TypeAlias, TypeVar, cast, overload

import apsw

from elements.errors import Halt
from elements.functions import f_systemTime
from elements.program import Relation
from elements.registry import TRUSTED_ELEMENTS, is_bundled
from elements.runtime.workspace import RuleCounters, Workspace, in_words, misfit
from elements.shapes import Shape
from elements.state import dbapi
from elements.state.plugin_connection import PluginConnection
from elements.state.sqlite import is_damage, is_disk_fault
from elements.state.store import Store
from elements.strand.stage import StageDefinition
from elements.suggestions import did_you_mean
from elements.values import ID, Fact, Row, Value, to_value

Outputs: TypeAlias = Iterable[Fact | Row] | Fact | None
_State = TypeVar("_State")

MAX_HELD_SNAPSHOTS = 512


def _is_class(element: object) -> bool:
    return isinstance(element, type)


def _checked(definition: StageDefinition, outputs: Outputs) -> Iterator[tuple[Relation, Row]]:
    for output in [outputs] if isinstance(outputs, Fact) else outputs or ():
        if isinstance(output, Fact):
            relation = definition.outputs_by_name.get(output.name)
            if relation is None:
                raise ValueError(f"{output.name} is not an output of the stage")
        elif isinstance(output, tuple | list) and len(definition.outputs) == 1:
            relation = definition.outputs[0]
        else:
            raise TypeError("an element yields Facts, or tuples of fields if its stage has one output")
        row = output.fields if isinstance(output, Fact) else output
        if definition.element not in TRUSTED_ELEMENTS:
            row = to_value(row)
        if len(row) != relation.arity and (problem := misfit(relation, row)):
            raise ValueError(problem)
        yield relation, row


class Snapshot:
    """Names a state of the store, which the driver holds until it is released."""

    is_released = False


@dataclass(frozen=True)
class BackgroundJob:
    """Long work. The driver runs it on a snapshot of the store, and hands each output back as a step."""

    definition: StageDefinition
    event: Fact  # For which it was started.
    work: Callable[[Any], Outputs]
    snapshot: Snapshot | None = None
    is_urgent: bool = False
    reads_store: bool = True

    @property
    def is_dropped(self) -> bool:
        """Whether its outputs and its failure are no longer wanted."""
        return self.snapshot is not None and self.snapshot.is_released

    def run(self, connection: apsw.Connection | None) -> Generator[tuple[Relation, Row], None, None]:
        is_lent = connection is not None and not is_bundled(self.definition.element)
        outputs = self.work(dbapi.Connection(lambda: cast(apsw.Connection, connection)) if is_lent else connection)
        try:
            yield from _checked(self.definition, outputs)
        finally:
            if isinstance(outputs, Generator):  # It must clean up while the connection is still its own.
                outputs.close()


class Context:
    """An element's view of its node."""

    def __init__(self, stages: "Stages", definition: StageDefinition) -> None:
        self._stages, self._definition = stages, definition

    @property
    def address(self) -> str:
        return self._stages.workspace.address

    @property
    def node_id(self) -> ID:
        return self._stages.workspace.node_id

    @property
    def now(self) -> float:
        """For durations. It starts at the system's time, and ignores later corrections of that."""
        return self._stages.workspace.now

    @property
    def system_time(self) -> float:
        """Seconds since 1970 by the system's clock, which can jump either way."""
        return f_systemTime(self._stages.workspace)

    @property
    def random(self) -> Random:
        """The node's generator, which a simulation's seed fixes."""
        return self._stages.workspace.random

    @property
    def is_durable(self) -> bool:
        """Whether the store survives a restart."""
        return self._stages.store.is_durable

    def declared(self, name: str) -> Shape:
        """The record, tuple, event or table that the stage's module knows by this name. Call it to build one."""
        program, module = self._stages.workspace.program, self._definition.rule.module
        for full_name in f"{module}::{name}", name:
            if (shape := program.types.get(full_name) or program.shapes.get(full_name)) and shape.fields:
                return shape
        hint = did_you_mean(name, map(str, [*program.types.values(), *program.shapes.values()]))
        raise ValueError(f"the rules declare no fields for {name}. {hint or ''}".rstrip())

    def counters(self) -> list[RuleCounters]:
        """Each rule's `runs`, `derived`, `failed` and `seconds` on this node."""
        return self._stages.workspace.counters()

    def is_tested_for(self, event: str, value: Value, outside: Collection[str]) -> bool:
        """Whether, outside these modules, some rule handles the event and some rule compares with the constant."""
        program = self._stages.workspace.program
        handlers = {strand.rule.module for strand in program.event_strands.get(event, ())}
        return bool((handlers & program.modules_testing(value)).difference(outside))

    def note_failures(self, notes: list[str]) -> None:
        """Add to this empty list why the step is not whole: a rule fails, it is undone, or it leaves work for later."""
        self._stages.workspace.failure_notes = notes

    def read(self) -> apsw.Connection:
        """The store, for reading. Use up each cursor before returning."""
        return self._stages.store.read()

    def write(self, *, deferred: bool = False) -> apsw.Connection:
        """The store, for writing. The writes commit together with durable tables; never commit them yourself.

        Tuples do not wait for `deferred` writes to reach the disk.
        """
        stops_node = self._definition.rule.strict and not self._definition.fault  # Then nothing need be undone alone.
        return self._stages.store.write(in_element=not stops_node, deferred=deferred)

    def pin(self) -> Snapshot:
        """Hold the store as of this step's sync, until `release`."""
        snapshot = Snapshot()
        self._stages.workspace.effects.jobs.append(snapshot)
        return snapshot

    def release(self, snapshot: Snapshot) -> None:
        """Interrupt the snapshot's running job, drop those that wait, and free it. This is never undone."""
        if not snapshot.is_released:
            snapshot.is_released = True
            self._stages.workspace.effects.releases.append(snapshot)

    @overload
    def background(
        self, work: Callable[[apsw.Connection], Outputs], snapshot: None = None, is_urgent: bool = False
    ) -> None: ...

    @overload
    def background(
        self, work: Callable[[apsw.Connection | None], Outputs], snapshot: Snapshot | None, is_urgent: bool = False
    ) -> None: ...

    def background(
        self, work: Callable[[Any], Outputs], snapshot: Snapshot | None = None, is_urgent: bool = False
    ) -> None:
        """Call `work(connection)` outside the step, once this step's writes are synced. It must not use the context.

        The jobs of one snapshot run in order, and get None if it is lost. Temporary tables last for one job.
        """
        if snapshot is not None and not isinstance(snapshot, Snapshot):
            raise TypeError(f"a snapshot comes from context.pin(), and cannot be a {type(snapshot).__name__}")
        if snapshot and snapshot.is_released:
            snapshot = Snapshot()  # One that was never pinned, and so is lost.
        job = BackgroundJob(self._definition, self._stages.event, work, snapshot, bool(is_urgent))
        self._stages.workspace.effects.jobs.append(job)

    def compute(self, work: Callable[[], Outputs]) -> None:
        """As `background`, for work that does not read the store. It pins no snapshot, however long it takes."""
        job = BackgroundJob(self._definition, self._stages.event, lambda _: work(), reads_store=False)
        self._stages.workspace.effects.jobs.append(job)

    def shared(self, kind: Callable[[], _State]) -> _State:
        """The node's one `kind()`, for state that several elements need."""
        if kind not in self._stages.shared:
            self._stages.shared[kind] = kind()
        state: _State = self._stages.shared[kind]
        return state


class _PluginContext(Context):
    """The bundled elements are trusted with the store's own connection, which is faster."""

    def read(self) -> Any:
        return PluginConnection(super().read, writes=False)

    def write(self, *, deferred: bool = False) -> Any:
        return PluginConnection(partial(super().write, deferred=deferred), writes=True)


class Stages:
    """Outlives a change of program, so that installing rules does not reset the other rules' elements."""

    workspace: Workspace
    event: Fact  # The one that an element is handling.

    def __init__(self, store: Store) -> None:
        self.store = store
        self.shared: dict[object, Any] = {}
        self._instances: dict[object, tuple[Context, Callable[[Fact], Outputs]]] = {}

    def _instance(self, definition: StageDefinition) -> Callable[[Fact], Outputs]:
        key = definition.element, definition.inputs
        if key not in self._instances:
            element = definition.element
            context = (Context if is_bundled(element) else _PluginContext)(self, definition)
            call = element(context) if _is_class(element) else partial(element, context)
            self._instances[key] = context, call
        context, call = self._instances[key]
        context._definition = definition
        return call

    def run(self, definition: StageDefinition, name: str, row: Row) -> None:
        workspace = self.workspace
        workspace.is_plain = False
        kind = definition.shapes[name].named if name in definition.shapes else Fact
        jobs, outputs, self.event = len(workspace.effects.jobs), [], kind(name, row)
        try:
            for relation, output in _checked(definition, self._instance(definition)(self.event)):
                workspace.spend(definition.rule, output)  # As they come, since an element may yield without end.
                outputs.append((definition.rule, relation, output))
        except Halt:
            raise
        except Exception as error:
            if self.store.element_wrote and is_disk_fault(error):
                raise Halt(f"the store failed: {error}") from error
            self.store.end_element(keep=False)
            del workspace.effects.jobs[jobs:]
            self.fail(definition, self.event, error)
            return
        self.store.end_element(keep=True)
        workspace.next_round += outputs
        if workspace.tracing:
            for rule, relation, output in outputs:
                workspace.trace(rule, "derive", relation, output)

    def fail(self, definition: StageDefinition, event: Fact, error: Exception) -> None:
        """The element, or a job that it started, has raised this."""
        workspace, rule = self.workspace, definition.rule
        if is_damage(error):
            raise Halt(f"the store failed: {error}") from error
        if definition.fault is None:
            workspace.fail(rule, error)
            return
        workspace.report(rule, reason := in_words(error))
        row = workspace.address, Fact(definition.full_name(event.name), event.fields), reason
        workspace.trace(rule, "derive", definition.fault, row)
        workspace.next_round.append((rule, definition.fault, row))
