"""`p2node.explore`, and what it shares with the command."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from elements.suggestions import did_you_mean
from p2node._cores import cores
from p2node._errors import ProgrammingError
from p2node._exploring.improviser import Faults
from p2node._exploring.saved import SavedRun, read_run
from p2node._exploring.schedule import FAULTS
from p2node._exploring.search import Coverage, Search
from p2node._exploring.shrinking import shrink, story
from p2node._exploring.trial import Outcome, SearchingSimulation, Trial, missed_deviations

DEFAULT_SECONDS = 30


class Counterexample(AssertionError):
    """A run that fails. `name` is the broken property's, and `story` has a line for each fault and delay."""

    def __init__(self, text: str, name: str = "", story: Iterable[str] = ()) -> None:
        super().__init__(text)
        self.name, self.story = name, list(story)


def parse_faults(choice: int | str | Iterable[str] | None) -> Faults:
    """Kinds, the most in one run, or both, as in "crash,pause,2"."""
    if choice is None:
        return Faults()
    words = str(choice).replace(",", " ").split() if isinstance(choice, int | str) else list(map(str, choice))
    for word in words:
        if not word.isdecimal() and word not in (*FAULTS, "all", "none"):
            hint = did_you_mean(word, FAULTS) or f"Give a number, none, or some of {', '.join(FAULTS)}."
            raise ProgrammingError(f"{word!r} is not a kind of fault. {hint}")
    numbers = [int(word) for word in words if word.isdecimal()]
    is_all = "all" in words or 0 < len(numbers) == len(words)
    return Faults(tuple(kind for kind in FAULTS if is_all or kind in words), min(numbers, default=Faults().most))


def limits(seconds: float | None, runs: int | None) -> tuple[float, float]:
    return seconds or (math.inf if runs else DEFAULT_SECONDS), runs or math.inf


def explore(
    scenario: Callable[[Any], object],
    *,
    seed: int = 1,
    seconds: float | None = None,
    runs: int | None = None,
    faults: int | str | Iterable[str] | None = None,
    jobs: int | None = None,
    save: str | os.PathLike[str] | None = None,
    replay: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Coverage:
    """Call `scenario` with one new Simulation after another, each with other faults and delays, on all cores.

    Raises Counterexample, shrunk, if a property breaks, a node stops or the scenario raises. `replay` runs only what
    `save` wrote, in this process. The `options` are Simulation's.
    """
    __tracebackhide__ = True  # For pytest.
    if not callable(scenario):
        raise ProgrammingError(f"a scenario is a function that takes a Simulation, not {scenario!r}")
    for name, value, kind in ("seconds", seconds, int | float), ("runs", runs, int), ("jobs", jobs, int):
        if value is not None and not (isinstance(value, kind) and value > 0):
            raise ProgrammingError(f"{name} is a {'whole ' * (kind is int)}number above 0, not {value!r}")
    trial = Trial(scenario, partial(SearchingSimulation, **options))
    explaining = Trial(scenario, partial(SearchingSimulation, **options | {"lineage": True}))
    failed: Outcome | None
    if replay:
        if (saved := read_run(replay)).setup:
            raise ProgrammingError(f"the command saved that run: repeat it with p2node sim --replay {replay}")
        failed = explaining.run(saved.schedule)
        coverage = Coverage(runs=1, cut_short=failed.is_cut_short, unmet=failed.unmet)
        if not failed.verdict and (missed := missed_deviations(saved.schedule, failed.applied)):
            warnings.warn(missed, stacklevel=2)  # A test that passes prints nothing else.
        coverage.deviations.update(each.kind for each in failed.schedule.deviations)
    else:
        search = Search(trial, seed, parse_faults(faults))
        failed, coverage = search.run(*limits(seconds, runs), jobs or cores(), lambda _: None), search.coverage
        if failed:
            *_, failed = failed, *shrink(trial, failed)
            if (explained := explaining.run(failed.schedule)).verdict:
                failed = explained
    if not (failed and failed.verdict):
        return coverage
    if save:
        SavedRun("p2node run 1", failed.verdict.name, failed.schedule).write(save)
    text = f"{story(failed, coverage.runs)}\n{failed.verdict.text}"
    raise Counterexample(text, failed.verdict.name, [each.text for each in failed.applied])
