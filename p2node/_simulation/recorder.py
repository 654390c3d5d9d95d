"""Collects what simulated nodes report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from elements.program import Rule
from elements.runtime.effects import Derivation, Effects, Failure, Observation
from elements.values import Row, Value

if TYPE_CHECKING:
    from p2node._lineage.lineage import Lineage

_MAX_ERRORS = 100_000  # The older half then goes, so that a long run with faults stays bounded.


class Seen(NamedTuple):
    time: float
    node: str
    kind: str  # event, insert or delete
    fields: Row
    source: str | None  # The sender: the node itself for its own rules, and None for Simulation.send.


class Message(NamedTuple):
    """A tuple between nodes. One object stands for it from its send to its receipt or drop."""

    sender: str
    receiver: Value
    name: str
    fields: Row
    rule: Rule | None


class Happening(NamedTuple):
    """What the simulator does to nodes and their messages."""

    time: float
    kind: str  # fault, send, receive or drop
    node: str  # Where it happens, or "" for a fault of the network.
    text: str = ""  # A fault as `sim --at` writes it, or the reason for a drop.
    message: Message | None = None


@dataclass
class Recorder:
    fused: bool = True
    timer: Callable[[], float] | None = None  # Times each rule.
    on_derivation: Callable[[float, str, Derivation], None] | None = None
    on_observation: Callable[[float, str, Observation], None] | None = None
    watches: dict[str, list[list[Seen]]] = field(default_factory=dict)
    listeners: list[Callable[[Happening], None]] = field(default_factory=list)
    errors: list[Failure] = field(default_factory=list)
    lineage: "Lineage | None" = None
    stopped: list[Failure] = field(default_factory=list)  # The errors that ended a node.

    @property
    def tracing(self) -> bool:
        return self.on_derivation is not None

    def take(self, now: float, address: str, effects: Effects) -> None:
        if self.on_derivation:
            for derivation in effects.derivations:
                self.on_derivation(now, address, derivation)
        for observation in effects.observations:
            if self.on_observation:
                self.on_observation(now, address, observation)
            if observation.kind in ("event", "insert", "delete"):
                for seen in self.watches.get(observation.name, ()):
                    seen.append(Seen(now, address, observation.kind, observation.fields, observation.source))
        if effects.failures:
            self.fail(failure._replace(time=now) for failure in effects.failures)  # A node's own clock may be off.
        for taken in effects.derivations, effects.observations, effects.failures:
            taken.clear()

    def tell(self, happening: Happening) -> None:
        for listener in self.listeners:
            listener(happening)

    def fail(self, failures: Iterable[Failure]) -> None:
        self.errors += failures
        if len(self.errors) > _MAX_ERRORS:
            del self.errors[: _MAX_ERRORS // 2]
