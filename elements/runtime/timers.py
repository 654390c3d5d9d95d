"""A node's timers: `periodic`, `sys::after` and the runtime's own. Each firing is a step."""

import heapq
import math
from collections.abc import Hashable
from typing import Any


class Timers:
    def __init__(self) -> None:
        self.deadline = math.inf
        self._heap: list[tuple[float, int, Hashable, Any]] = []
        self._current: dict[Hashable, int] = {}  # Entries of the heap with another number were reset or cancelled.
        self._count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._current

    def set(self, key: Hashable, deadline: float, action: Any) -> None:
        was_set = key in self._current
        self._count += 1
        self._current[key] = self._count
        heapq.heappush(self._heap, (deadline, self._count, key, action))
        if was_set:
            self._tidy()
        elif deadline < self.deadline:
            self.deadline = deadline

    def cancel(self, key: Hashable) -> None:
        if self._current.pop(key, None):
            self._tidy()

    def pop(self) -> Any:
        """The action of the timer that is due at `deadline`."""
        _, _, key, action = heapq.heappop(self._heap)
        del self._current[key]
        self._tidy()
        return action

    def _tidy(self) -> None:
        heap, current = self._heap, self._current
        if len(heap) > 2 * len(current) + 64:
            heap[:] = sorted(entry for entry in heap if current.get(entry[2]) == entry[1])
        while heap and current.get(heap[0][2]) != heap[0][1]:
            heapq.heappop(heap)
        self.deadline = heap[0][0] if heap else math.inf
