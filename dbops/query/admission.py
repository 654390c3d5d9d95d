"""Whether a node takes on one more statement. Under overload a quick refusal serves everyone better than a queue."""

from itertools import islice

from elements.values import Row

MAX_STATEMENTS = 2000
_QUEUE = 64  # So many statements,
_DELAY_S = 0.5  # each waiting for this long,
_BUSY_PER_S = 25  # while this many end in a second. A node that merely waits for a lost fragment is not overloaded.


class Admission:
    def __init__(self) -> None:
        self._since: dict[Row, float] = {}  # Of each attempt that is at work, the oldest first.
        self._second = self._ended = self._ended_before = 0

    def note(self, txn: Row, now: float, *, is_active: bool) -> None:
        if is_active:
            self._since.setdefault(txn, now)
        elif self._since.pop(txn, None) is not None:
            self._count(now)
            self._ended += 1

    def _count(self, now: float) -> None:
        if int(now) != self._second:
            self._ended_before = self._ended if int(now) == self._second + 1 else 0
            self._second, self._ended = int(now), 0

    def refusal(self, open_count: int, now: float) -> str | None:
        if open_count > MAX_STATEMENTS:
            return f"this node is overloaded: it is at its limit of {MAX_STATEMENTS} statements at once"
        if len(self._since) <= _QUEUE:
            return None
        self._count(now)
        is_behind = now - next(islice(self._since.values(), _QUEUE, None)) > _DELAY_S
        if is_behind and max(self._ended, self._ended_before) >= _BUSY_PER_S:
            return f"this node is overloaded: over {_QUEUE} statements have waited for {_DELAY_S} s; try again later"
        return None
