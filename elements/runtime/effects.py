"""What a node asks of its driver.

After any number of steps a driver must, in this order: free the released snapshots, sync the store if it is dirty
or there are jobs, pin each new snapshot and one for each job that has none, send, and arrange to wake the node at its
deadline. It empties each list as it goes.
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
    sends: list[Send] = field(default_factory=list)
    jobs: list[BackgroundJob | Snapshot] = field(default_factory=list)  # A snapshot here is to be pinned.
    releases: list[Snapshot] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    derivations: list[Derivation] = field(default_factory=list)  # Only while tracing.
