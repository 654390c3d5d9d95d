"""Runs schedules on all cores until one fails. Some start afresh, and most go on from a rare state."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from p2node._exploring.corpus import Corpus
from p2node._exploring.improviser import Faults, Improviser, log_uniform
from p2node._exploring.schedule import Schedule
from p2node._exploring.trial import Outcome, Trial
from p2node._exploring.workers import Workers
from p2node._garbage import rare_collections
from p2node._terminal import counted

# A task is planned from the results of all but the last so many. That the number is fixed, and not the cores', is what
# makes a search the same on every machine.
_TASKS_AHEAD = 32
_POINTS_PER_TASK = 50  # Short runs go several to a task.
_SAMPLES_PER_RUN = 200
_FRESH_SHARE = 0.25
_POLL_S = 0.1
_NOUNS = {"congestion": "congested spell", "late": "late timer", "break": "broken link"}


@dataclass
class Coverage:
    """How much a search has seen. `unmet` names each `sometimes` that held in no run."""

    runs: int = 0
    seconds: float = 0.0
    states: int = 0
    last_new_run: int = 0  # The last that reached a new state.
    cut_short: int = 0
    deviations: Counter[str] = field(default_factory=Counter)
    unmet: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        tried = [
            f"{count:,} {'crashes' if kind == 'crash' and count > 1 else _NOUNS.get(kind, kind) + 's' * (count > 1)}"
            for kind, count in self.deviations.most_common()
        ]
        lines = [
            f"No failure in {counted(self.runs, 'run')} ({self.seconds:.1f} s). That is no proof: other runs may fail.",
            f"They had {', '.join(tried) or 'no fault or delay'}.",
        ]
        if self.states:
            lines += [f"They reached {counted(self.states, 'state')} of tables, the last in run {self.last_new_run:,}."]
        if self.cut_short:
            lines += [f"{counted(self.cut_short, 'run')} ended early, at an OperationalError that was not caught."]
        return "\n".join([*lines, *(f"sometimes {name} never held." for name in self.unmet)])


class _Plan(NamedTuple):
    schedule: Schedule
    start: int  # The position from which to improvise.
    reach: int  # Over how many points.
    seed: int  # The improviser's.


class Search:
    def __init__(self, trial: Trial, seed: int, faults: Faults) -> None:
        self._began = time.monotonic()
        self._trial, self._faults, self._random = trial, faults, Random(f"{seed} search")
        self._corpus = Corpus()
        self._plain = trial.survey(seed)
        self.coverage = Coverage(unmet=self._plain.unmet)

    def run(self, seconds: float, runs: float, jobs: int, on_progress: Callable[[Coverage], None]) -> Outcome | None:
        """Return the first run that fails."""
        if self._note(self._plain):
            return self._plain
        planned, per_task = 1, max(1, _POINTS_PER_TASK // max(self._plain.points, 15))
        with closing(Workers(self._perform, min(jobs, _TASKS_AHEAD))) as workers:
            while self.coverage.runs < runs and self.coverage.seconds < seconds:
                while len(workers) < _TASKS_AHEAD and planned < runs:
                    plans = [self._plan() for _ in range(math.ceil(min(per_task, runs - planned)))]
                    workers.give(plans)
                    planned += len(plans)
                for outcome in workers.take(_POLL_S) or ():
                    if self._note(outcome):
                        return outcome
                self.coverage.seconds = time.monotonic() - self._began
                on_progress(self.coverage)
        return None

    def _note(self, outcome: Outcome) -> bool:
        coverage = self.coverage
        coverage.runs += 1
        coverage.seconds = time.monotonic() - self._began
        coverage.cut_short += outcome.is_cut_short
        coverage.deviations.update(each.kind for each in outcome.schedule.deviations)
        coverage.unmet = [name for name in coverage.unmet if name in outcome.unmet]
        self._corpus.add(outcome)
        if len(self._corpus) > coverage.states:
            coverage.states, coverage.last_new_run = len(self._corpus), coverage.runs
        return outcome.verdict is not None

    def _plan(self) -> _Plan:
        random, points = self._random, self._plain.points
        reach = round(log_uniform(random, 4, 4 * points))
        if random.random() < _FRESH_SHARE or not (way := self._corpus.choose(random)):
            start = random.choice((0, random.randrange(max(points, 1))))
            reach = min(reach, max(points - start, 1))
            return _Plan(
                replace(self._plain.schedule, seed=random.getrandbits(31)), start, reach, random.getrandbits(64)
            )
        deviations = list(way.schedule.deviations)
        if deviations and random.random() < 0.3:  # One that still lasts may be in the way, or end too soon.
            place = random.randrange(len(deviations))
            if deviations[place].kind != "late":
                seconds = round(deviations[place].seconds * log_uniform(random, 0.05, 20), 6)
                deviations[place] = replace(deviations[place], seconds=seconds)
        start = way.position
        if random.random() < 0.6:  # What turns a rare state into a failure may have to come before it.
            reach = min(start, round(log_uniform(random, 12, 4 * points))) + 4
            start -= reach - 4
        reach = min(reach, max(way.points - start, 1))
        return _Plan(way.schedule.having(*deviations), start, reach, random.getrandbits(64))

    def _perform(self, plans: list[_Plan]) -> list[Outcome]:
        points, names, outcomes = self._plain.points, self._plain.names, []
        with rare_collections():
            for schedule, start, reach, seed in plans:
                improviser = Improviser(Random(seed), self._faults, schedule.deviations, reach, names)
                outcomes.append(self._trial.run(schedule, improviser, start, 1 + points // _SAMPLES_PER_RUN))
        return outcomes
