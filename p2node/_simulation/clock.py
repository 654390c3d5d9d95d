"""Virtual time."""

import heapq
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._count = 0  # Breaks ties, so that things due together happen in the order they were arranged.

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        self._count += 1
        heapq.heappush(self._agenda, (time, self._count, action, arguments))

    def run(self, end: float, until: Callable[[], object] | None = None) -> bool:
        """Run to `end`, or to the first moment at which `until()` holds. Return whether it does."""
        agenda, pop = self._agenda, heapq.heappop
        if until and until():
            return True
        while agenda and agenda[0][0] <= end:
            self.now, _, action, arguments = pop(agenda)
            action(*arguments)
            if until and until():
                return True
        if end < float("inf"):
            self.now = max(end, self.now)
        return bool(until and until())
