"""A run is a seeded simulation and a short list of deviations from it. That list is what is searched and shrunk."""

from typing import Annotated, Literal, NamedTuple, TypeAlias

import msgspec

Kind: TypeAlias = Literal["delay", "congestion", "late", "break", "crash", "pause", "partition"]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]

FAULTS: tuple[Kind, ...] = "break", "crash", "pause", "partition"  # The other kinds only change the order.
TIMER, INPUT = "(timer)", "(input)"


class Point(NamedTuple):
    """The nth tuple of a relation on one link, or a node's nth timer or input.

    Unlike a time, it still names the same moment once an unrelated deviation has been removed.
    """

    sender: str
    receiver: str
    name: str
    nth: int


class Deviation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """It begins `after_s` after its point, and is over `seconds` later.

    A delay or a break is of the point's link, and a late timer is the point itself. The others strike `nodes`.
    """

    kind: Kind
    at: Point
    seconds: Seconds
    nodes: tuple[str, ...] = ()
    after_s: Seconds = 0.0


class Schedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Every deviation is over at `horizon_s`, and the run goes on for at least `calm_s` after the last."""

    seed: int
    horizon_s: Seconds = 0.0
    calm_s: Seconds = 0.0
    deviations: tuple[Deviation, ...] = ()

    def having(self, *deviations: Deviation) -> "Schedule":
        return msgspec.structs.replace(self, deviations=deviations)
