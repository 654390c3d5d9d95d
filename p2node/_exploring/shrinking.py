"""Reduces a failing run to the deviations that it needs, by delta debugging, and tells its story."""

from collections.abc import Iterator
from itertools import combinations

from msgspec.structs import replace

from p2node._exploring.schedule import FAULTS, Deviation
from p2node._exploring.trial import Outcome, Trial
from p2node._terminal import counted

_MOST_POINTS = 400_000  # In all the runs of one shrinking. A limit in seconds would make the result vary.
_BRIEF_S = 0.001


def _simpler(deviations: tuple[Deviation, ...]) -> Iterator[tuple[Deviation, ...]]:
    """The boldest first."""
    size = len(deviations)
    while size:
        for first in reversed(range(0, len(deviations), size)):
            yield deviations[:first] + deviations[first + size :]
        size //= 2
    if len(deviations) <= 12:  # One may only make up for another.
        for pair in combinations(range(len(deviations)), 2):
            yield tuple(each for place, each in enumerate(deviations) if place not in pair)
    for place, each in enumerate(deviations):
        milder = [replace(each, kind="delay")] if each.kind == "break" else []
        milder += [replace(each, seconds=round(each.seconds / by, 6)) for by in (16, 2) if each.seconds / by > _BRIEF_S]
        for other in milder:
            yield *deviations[:place], other, *deviations[place + 1 :]


def shrink(trial: Trial, failed: Outcome) -> Iterator[Outcome]:
    """Yield ever simpler runs that fail in the same way."""
    tried, points = {failed.schedule}, 0
    while True:
        for deviations in _simpler(failed.schedule.deviations):
            if (schedule := failed.schedule.having(*deviations)) in tried:
                continue
            tried.add(schedule)
            outcome = trial.run(schedule)
            if outcome.verdict and failed.verdict and outcome.verdict.name == failed.verdict.name:
                failed = outcome
                yield failed
                break
            if (points := points + outcome.points) > _MOST_POINTS:
                return
        else:
            return


def story(failed: Outcome, runs: int) -> str:
    """All but the verdict."""
    faults = sum(each.deviation.kind in FAULTS for each in failed.applied)
    counts = [(faults, "fault"), (len(failed.applied) - faults, "delay")]
    needs = " and ".join(counted(*each) for each in counts if each[0])
    heading = f"Run {runs:,} failed. It needs {f'{needs}:' if needs else 'no fault or delay.'}"
    return "\n".join([heading, *(f"{each.time:10.4f}  {each.text}" for each in failed.applied)])
