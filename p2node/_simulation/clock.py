"""Virtual time."""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, TypeAlias

_Call: TypeAlias = tuple[Callable[..., None], tuple[Any, ...]]


class Clock:
    """Things that are due together happen in the order in which they were arranged."""

    def __init__(self) -> None:
        self.now = 0.0
        self._times: list[float] = []  # A heap. Bare numbers compare several times faster than tuples.
        self._first: dict[float, _Call] = {}
        self._others: dict[float, deque[_Call]] = {}

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        call = action, arguments
        if self._first.setdefault(time, call) is call:
            heappush(self._times, time)
        elif time in self._others:
            self._others[time].append(call)
        else:
            self._others[time] = deque([call])

    def run(self, end: float, until: Callable[[], object] | None = None) -> bool:
        """Run to `end`, or to the first moment at which `until()` holds. Return whether it does."""
        times, first, others = self._times, self._first, self._others
        if until and until():
            return True
        while times and (now := times[0]) <= end:
            action, arguments = first.pop(now)
            if now in others:
                first[now] = others[now].popleft()
                if not others[now]:
                    del others[now]
            else:
                heappop(times)
            self.now = now
            action(*arguments)
            if until and until():
                return True
        if end < float("inf"):
            self.now = max(end, self.now)
        return bool(until and until())
