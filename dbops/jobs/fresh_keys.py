"""Hidden keys for the rows that a batch step inserts. A chunk runs at its fragment, and asks no counter.

Nodes do not agree on them. Each counts up from its clock, so keys ascend with time and seldom meet. One that does
meet another is a wrong guess like any other, and the next attempt starts further off.
"""

from dbops.model.needs import Attempt

_END = 2**53 - 2**32  # Below 2**53, a key survives JSON and floating point.
_SCATTER_BITS = 51


class FreshKeys:
    def __init__(self) -> None:
        self._next = 1
        self._scatter = 0

    def reserve(self, attempt: Attempt, count: int) -> range:
        offset = attempt.random.getrandbits(min(10 + 10 * attempt.collisions, 30))
        clock = int(attempt.now * 1e6) + offset + 1
        first = max(self._next, clock) if self._next + self._scatter + count < _END else clock
        self._next = first + count
        return range(first, self._next)

    def settle(self, reserved: range, used: int) -> None:
        """Give back what was not needed, unless another statement has reserved since."""
        end = reserved.start + used
        self._next = end if self._next == reserved.stop else max(self._next, end)

    def scatter(self, attempt: Attempt) -> int:
        """To add to keys whose order does not show, so that nodes which load one table together do not collide."""
        if not self._scatter or attempt.collisions:
            self._scatter = attempt.random.getrandbits(_SCATTER_BITS)
        return self._scatter
