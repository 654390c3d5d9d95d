"""Virtual time."""

from bisect import insort
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from operator import itemgetter
from typing import Any, TypeAlias

_Call: TypeAlias = tuple[float, Callable[..., None], tuple[Any, ...]]

_TO_SLOT = 2.0**42  # Adding it rounds a time to about a millisecond.
_time = itemgetter(0)


class Clock:
    """Things that are due together happen in the order in which they were arranged.

    It is a calendar queue: sorting the calls of each slot when its time comes is cheaper than a heap of them all.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._slot = 0.0
        self._due: deque[_Call] = deque()  # Those up to that slot, in order.
        self._later: dict[float, list[_Call]] = {}
        self._slots: list[float] = []  # A heap of its keys.

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        slot = time + _TO_SLOT
        if calls := self._later.get(slot):
            calls.append((time, action, arguments))
        elif slot > self._slot:
            self._later[slot] = [(time, action, arguments)]
            heappush(self._slots, slot)
        elif self._due and time < self._due[-1][0]:
            insort(self._due, (time, action, arguments), key=_time)
        else:
            self._due.append((time, action, arguments))

    def run(self, end: float, until: Callable[[], object] | None = None) -> bool:
        """Run to `end`, or to the first moment at which `until()` holds. Return whether it does."""
        due, slots = self._due, self._slots
        if until and until():
            return True
        while True:
            if not due:
                if not slots or slots[0] > end + _TO_SLOT:
                    break
                self._slot = heappop(slots)
                due += sorted(self._later.pop(self._slot), key=_time)
            if due[0][0] > end:
                break
            self.now, action, arguments = due.popleft()
            action(*arguments)
            if until and until():
                return True
        if end < float("inf"):
            self.now = max(end, self.now)
        return bool(until and until())
