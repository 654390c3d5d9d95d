"""Clocks, and rounds in which the sides of a comparison take turns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

from p2node._bench.harness.command import progress

_Side = TypeVar("_Side")
_T = TypeVar("_T")


def timed(work: Callable[[], _T], clock: Callable[[], float] = perf_counter) -> tuple[float, _T]:
    started = clock()
    result = work()
    return clock() - started, result


@contextmanager
def lap(times_ms: list[float], clock: Callable[[], float] = perf_counter) -> Iterator[None]:
    started = clock()
    yield
    times_ms.append(1000 * (clock() - started))


def take_turns(title: str, rounds: int, sides: Sequence[_Side], run: Callable[[_Side], _T]) -> list[list[_T]]:
    """Each side's results. Every other round goes backwards, so that a machine that drifts favours no side."""
    results: list[list[_T]] = [[] for _ in sides]
    for number in range(rounds):
        progress(f"{title}: round {number + 1} of {rounds}")
        for side, its_results in list(zip(sides, results, strict=True))[:: -1 if number % 2 else 1]:
            its_results.append(run(side))
    return results
