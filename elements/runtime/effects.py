"""What a node asks of its driver.

A turn is any number of steps. To end one, a driver sends what `Node.end_turn` returns, and frees the released
snapshots. If the store is dirty or there are jobs, it then syncs, pins each new snapshot and one for each job that has
none, and ends a turn again. Last, it arranges to wake the node at its deadline. It empties each list as it goes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from elements.program import Rule
from elements.values import Row, Value

if TYPE_CHECKING:
    from elements.runtime.stages import BackgroundJob, Snapshot

Send: TypeAlias = tuple[Value, str, Row, Rule | None]  # Destination (any value), relation, fields, deriving rule.


class Failure(NamedTuple):
    """A failed expression, a dropped tuple or an undone step."""

    time: float
    node: str
    rule: Rule | None
    message: str

    def __str__(self) -> str:
        return f"{self.rule.file}:{self.rule.line}: {self.rule.label}: {self.message}" if self.rule else self.message


class Observation(NamedTuple):
    """Something that happened to a watched relation."""

    kind: str  # event, insert, delete, refresh or send
    name: str
    fields: Row
    source: str | None  # Who sent it; the node's own address if its rules derived it.


class Derivation(NamedTuple):
    """One line of a trace."""

    rule: Rule
    action: str  # derive, delete or retract
    name: str
    fields: Row
    location: int


@dataclass(slots=True)
class Effects:
    sends: list[Send] = field(default_factory=list)  # Until the turn ends. Some are for this node's later steps.
    is_holding: bool = False  # Whether any of those is of a batched event, or of sys::afterSync.
    # A driver may set this once it is done, unless `Node.has_work`. While it holds, steps have left only sends
    # that may leave at once, and the deadline has come no nearer. So the driver need only send them.
    is_bare: bool = False
    jobs: list[BackgroundJob | Snapshot] = field(default_factory=list)  # A snapshot here is to be pinned.
    releases: list[Snapshot] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    derivations: list[Derivation] = field(default_factory=list)  # Only while tracing.
