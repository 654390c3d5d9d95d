"""One run of a scenario, with its verdict and the states that it reached."""

import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elements.program import Program
from elements.values import Row
from p2node._errors import OperationalError
from p2node._exploring.deviating import Applied, DeviatingSimulation
from p2node._exploring.improviser import Improviser, Moment
from p2node._exploring.schedule import Deviation, Point, Schedule
from p2node._exploring.states import State, States
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.host import Host

STOPPED = "a node stopped"
_SHORTEST_HOP_S = 0.001


class Verdict(NamedTuple):
    name: str  # Shrinking keeps it, so as not to slip from one bug to another.
    text: str
    time: float


@dataclass
class Outcome:
    schedule: Schedule  # With only the deviations that took effect.
    applied: list[Applied]
    verdict: Verdict | None
    points: int
    names: list[str]  # Of the points.
    states: dict[State, int]  # The position at which each was first seen.
    unmet: list[str]
    is_cut_short: bool  # A fault made a client's call raise, and the scenario did not catch it.


def missed_deviations(schedule: Schedule, applied: list[Applied]) -> str | None:
    """A run that passes without them says little about a mend."""
    missed = len(schedule.deviations) - len(applied)
    return f"{missed} of the {len(schedule.deviations)} saved faults and delays never struck" if missed > 0 else None


class SearchingSimulation(DeviatingSimulation):
    """It adds the improviser's deviations from position `start`, and samples the tables at every `stride` points."""

    _improviser: Improviser | None = None
    _start_position = _stride = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._states = States()
        self._sampled = "", -1.0
        self._actions_s: list[float] = []
        self._waited_until_s: float | None = None
        self._chooses_horizon = True

    def allow_faults(self, seconds: float) -> None:
        super().allow_faults(seconds)
        self._chooses_horizon = False

    def run(self, seconds: float = math.inf, until: Callable[[], object] | None = None) -> bool:
        holds = super().run(seconds, until)
        self._waited_until_s = self.now
        return holds

    def fair_schedule(self) -> Schedule:
        """For a scenario that has just run. Queries after its last wait are its checks, and must find calm."""
        if not self._chooses_horizon:
            return Schedule(self._seed, 0.0, max(0.0, self.now - self._horizon_s))
        end_s = self.now if self._waited_until_s is None else self._waited_until_s
        horizon_s = (max((time for time in self._actions_s if time < end_s), default=0.0) + end_s) / 2
        return Schedule(self._seed, horizon_s, end_s - horizon_s)

    def _addressed(self, name: str, fields: Row, at: str | None) -> tuple[Host, Row]:
        self._actions_s.append(self.now)
        return super()._addressed(name, fields, at)

    def _dial(self, address: str, client: str | None = None) -> Any:
        self._actions_s.append(self.now)
        return super()._dial(address, client)

    def _fault(self, text: str, address: str = "") -> None:
        self._actions_s.append(self.now)
        super()._fault(text, address)

    def _deviations_at(self, point: Point) -> Iterable[Deviation]:
        if self._stride and self._position % self._stride == 0 and self._sampled != (point.sender, self.now):
            self._sampled = point.sender, self.now
            self._states.sample(self._host(point.sender), self._position)
        yield from super()._deviations_at(point)
        if self._improviser and self._position >= self._start_position:
            for kind in self._improviser.kinds_at(point):
                yield self._improviser.deviation(kind, point, self._moment())

    def _moment(self) -> Moment:
        network, left_s = self._network, self._horizon_s - self.now
        timers_s = [host.node.deadline - host.now for host in network.hosts.values() if host.node]
        hop_s = max(network.least_s + network.spread_s, _SHORTEST_HOP_S)
        return Moment(list(network.hosts), hop_s, [each for each in timers_s if 0 <= each < left_s], left_s)


@dataclass
class Trial:
    scenario: Callable[[Any], object]
    make: Callable[[Schedule], SearchingSimulation]
    _programs: dict[object, Program] = field(default_factory=dict)  # Compiled once for all runs.

    def survey(self, seed: int) -> Outcome:
        """A run with no deviation. An error that is no verdict is the scenario's own, and is raised."""
        sim = self._simulation(Schedule(seed))
        if (outcome := self._judge(sim, (AssertionError,))).verdict:
            return outcome
        return self.run(sim.fair_schedule())

    def run(self, schedule: Schedule, improviser: Improviser | None = None, start: int = 0, stride: int = 0) -> Outcome:
        sim = self._simulation(schedule)
        sim._improviser, sim._start_position, sim._stride = improviser, start, stride
        return self._judge(sim, (BaseException,))  # pytest.fail raises no Exception.

    def _simulation(self, schedule: Schedule) -> SearchingSimulation:
        sim = self.make(schedule)
        sim._programs = self._programs
        return sim

    def _judge(self, sim: SearchingSimulation, failures: tuple[type[BaseException], ...]) -> Outcome:
        verdict, is_cut_short = None, False
        try:
            try:
                self.scenario(sim)
            except OperationalError:
                if not (is_cut_short := bool(sim.applied)):
                    raise
            sim.settle()
            if not (is_cut_short or sim.stopped):
                sim._finish()
        except PropertyBroken as error:
            verdict = _verdict(sim, error)
        except KeyboardInterrupt:
            raise
        except failures as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            name = f"{type(error).__name__} at {place.filename}:{place.lineno}"
            verdict = Verdict(name, f"{name}: {error}".rstrip(": "), sim.now)
        for broken in sim._checker.broken[:1]:  # Also if the scenario has caught it among other errors.
            verdict = _verdict(sim, broken)
        for stop in sim.stopped[:1]:  # What went wrong after that is only its effect.
            verdict = Verdict(STOPPED, f"{stop.node} stopped: {stop.message}", stop.time)
        applied = [each for each in sim.applied if not verdict or each.time <= verdict.time]
        schedule = sim._schedule.having(*(each.deviation for each in sorted(applied, key=lambda each: each.position)))
        names, states = sorted({name for _, _, name in sim._counts}), sim._states.positions
        return Outcome(schedule, applied, verdict, sim._position, names, states, sim.unmet, is_cut_short)


def _verdict(sim: SearchingSimulation, broken: PropertyBroken) -> Verdict:
    why = sim._recorder.lineage.why_in_brief(broken) if sim._recorder.lineage else []
    return Verdict(broken.name, "\n".join([str(broken), *why]), broken.time)
