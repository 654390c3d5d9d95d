"""The node's log, on stderr."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from elements.runtime.effects import Observation
from elements.shapes import Shape, show_named
from elements.values import Fact
from p2node._terminal import printable

_PERIOD_S = 30.0
_PROBLEMS_PER_PERIOD = 30


def say(message: str) -> None:
    now = time.time()
    with suppress(OSError):  # A node outlives the reader of its log.
        sys.stderr.write(f"{time.strftime('%T', time.localtime(now))}.{int(now % 1 * 1000):03} {printable(message)}\n")


def say_observation(observation: Observation, own_address: str, shapes: Mapping[str, Shape]) -> None:
    kind, name, fields, source = observation
    try:
        text = show_named(Fact(name, fields), shapes)
    except (RecursionError, ValueError):
        text = f"{name}(too large to show)"
    say(f"{kind} {text}" if source in (None, own_address) else f"{kind} {text} from {source}")


class Problems:
    """Logs each problem once in a period, and only so many, since others can cause them at will."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._unsaid = 0
        self._period_end = 0.0

    def say(self, message: str) -> None:
        if (now := time.monotonic()) >= self._period_end:
            self.summarize()
            self._said.clear()
            self._period_end = now + _PERIOD_S
        if message in self._said or len(self._said) >= _PROBLEMS_PER_PERIOD:
            self._unsaid += 1
        else:
            self._said.add(message)
            say(message)

    def summarize(self) -> None:
        if self._unsaid:
            say(f"({self._unsaid:,} more like the above were not logged)")
        self._unsaid = 0
