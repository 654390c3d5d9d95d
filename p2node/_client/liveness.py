"""Whether the node is still there. A watch can be quiet for ever, and a frozen node keeps its connections open."""

import math

_PING_EVERY_S = 2.0


class Liveness:
    """Of one connection. It asks only while a watch is polled, and one ping at a time, so nothing piles up."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._period_s = timeout_s, min(timeout_s / 2, _PING_EVERY_S)
        self.alive_at = -math.inf  # The node was there at this time or later.
        self.has_spoken = False  # Since the last look. Its pong may be behind other tuples.
        self._asked_at: float | None = None
        self._quiet_since = -math.inf

    @property
    def is_in_doubt(self) -> bool:
        """Nobody has asked for longer than the timeout, so that no news means nothing until the pong comes."""
        return self._asked_at is not None and self._asked_at - self.alive_at > self._timeout_s

    def look(self, now: float) -> bool:
        """Returns whether to send a ping."""
        is_due = self._asked_at is None and now >= self.alive_at + self._period_s
        if is_due:
            self._asked_at = now
        if is_due or self.has_spoken:
            self._quiet_since, self.has_spoken = now, False
        return is_due

    def take_pong(self) -> None:
        if self._asked_at is not None:
            self.alive_at, self._asked_at = max(self.alive_at, self._asked_at), None

    def is_lost(self, now: float) -> bool:
        return self._asked_at is not None and now >= self._quiet_since + self._timeout_s

    def next_look(self, now: float) -> float:
        if self._asked_at is None:
            return self.alive_at + self._period_s
        return min(now + self._period_s, self._quiet_since + self._timeout_s)
