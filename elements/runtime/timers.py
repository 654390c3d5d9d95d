"""A node's timers: `periodic`, `sys::after` and the runtime's own. Each firing is a step."""

import math
from collections.abc import Hashable
from functools import partial
from heapq import heapify, heappop, heappush
from typing import Any

_MAX_DEAD = 64  # Beyond as many as are alive.


class Timers:
    __slots__ = "_count", "_current", "_heap", "deadline"

    def __init__(self) -> None:
        self.deadline = math.inf
        # Each entry is [deadline, number, key, action, arguments]. One that is reset or cancelled is cut to two items.
        self._heap: list[list[Any]] = []
        self._current: dict[Hashable, list[Any]] = {}
        self._count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._current

    def set(self, key: Hashable, deadline: float, action: Any, arguments: tuple[Any, ...] = ()) -> None:
        if key in self._current:
            self.cancel(key)
        self._count += 1
        entry = self._current[key] = [deadline, self._count, key, action, arguments]
        heappush(self._heap, entry)
        if deadline < self.deadline:
            self.deadline = deadline

    def cancel(self, key: Hashable) -> None:
        if entry := self._current.pop(key, None):
            del entry[2:]
            heap = self._heap
            if entry is heap[0]:
                while heap and len(heap[0]) == 2:
                    heappop(heap)
                self.deadline = heap[0][0] if heap else math.inf
            elif len(heap) > 2 * len(self._current) + _MAX_DEAD:
                heap[:] = self._current.values()
                heapify(heap)

    def pop(self) -> Any:
        """The action of the timer that is due at `deadline`."""
        _, _, key, action, arguments = self._heap[0]
        self.cancel(key)
        return partial(action, *arguments) if arguments else action
