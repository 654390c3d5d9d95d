"""What running a plan came to, for warnings and for EXPLAIN ANALYZE."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dbops.model.packing import length
from dbops.planner.plans import Plan
from dbops.planner.relations import Stage
from dbops.storage.spool import Spool


class Tally(NamedTuple):
    rows: int
    messages: int  # Those that carry rows.
    size_bytes: int
    seconds: float

    @classmethod
    def of(cls, spool: Spool, seconds: float) -> "Tally":
        return cls(sum(map(length, spool.batches())), spool.count(None), spool.size_bytes, seconds)


@dataclass
class Tallies:
    plan: Plan | str = ""
    gathered: Tally | None = None
    stages: dict[Stage, Tally] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)  # Members that did not answer for a LOCAL table.
    answers: dict[Stage, int] = field(default_factory=dict)  # How many did.

    def of_stage(self, stage: Stage) -> Tally:
        """Rows that are merged up the broadcast tree arrive as one batch, but took a message from each member."""
        return self.stages[stage]._replace(messages=self.answers[stage]) if stage.merge else self.stages[stage]

    def miss(self, addresses: Iterable[str]) -> None:
        self.missed += [address for address in addresses if address not in self.missed]
