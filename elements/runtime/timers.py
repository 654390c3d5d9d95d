"""A node's timers: `periodic`, `sys::after` and the runtime's own. Each firing is a step."""

import math
from collections.abc import Hashable
from functools import partial
from heapq import heapify, heappop, heappush
from typing import Any

_MAX_DEAD = 64  # Beyond as many as are alive.


class Timers:
    """Most are timeouts that are soon cancelled, so a timer enters the heap only once the deadline has come."""

    __slots__ = "_count", "_heap", "_recent", "_sorted", "deadline"

    def __init__(self) -> None:
        self.deadline = math.inf  # No timer is due sooner.
        # Each entry is [deadline, number, key, action, arguments]. One that is reset or cancelled is cut to two items.
        self._heap: list[list[Any]] = []
        self._sorted: dict[Hashable, list[Any]] = {}  # Those in the heap.
        self._recent: dict[Hashable, list[Any]] = {}  # The others.
        self._count = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recent or key in self._sorted

    def set(self, key: Hashable, deadline: float, action: Any, arguments: tuple[Any, ...] = ()) -> bool:
        """Return whether that brought the deadline nearer."""
        if key in self._sorted:
            self._remove(key)
        self._count += 1
        self._recent[key] = [deadline, self._count, key, action, arguments]
        if deadline < self.deadline:
            self.deadline = deadline
            return True
        return False

    def cancel(self, key: Hashable) -> None:
        if self._recent.pop(key, None) is None and key in self._sorted:
            self._remove(key)

    def _remove(self, key: Hashable) -> None:
        del self._sorted.pop(key)[2:]
        if len(self._heap) > 2 * len(self._sorted) + _MAX_DEAD:
            self._heap = list(self._sorted.values())
            heapify(self._heap)

    def sort(self) -> None:
        """Make the deadline exact."""
        heap = self._heap
        while self._recent:
            key, entry = self._recent.popitem()
            self._sorted[key] = entry
            heappush(heap, entry)
        while heap and len(heap[0]) == 2:
            heappop(heap)
        self.deadline = heap[0][0] if heap else math.inf

    def pop(self) -> Any:
        """The action of the timer that is due at `deadline`, which must be exact."""
        _, _, key, action, arguments = self._heap[0]
        self._remove(key)
        self.sort()
        return partial(action, *arguments) if arguments else action
