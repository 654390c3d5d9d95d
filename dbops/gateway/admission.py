"""Whether a node takes on one more statement. Under overload a quick refusal serves everyone better than a queue.

A burst is taken whole. Only when statements end late does the node keep to as many as it can finish in time, since
each further one would hold locks and slow the rest. One that waits for a lost fragment does not end, so is not late.
"""

from dataclasses import dataclass

from elements.values import Row

MAX_STATEMENTS = 2000
_ALWAYS_TAKEN = 24  # At work together, which is enough to fill the batches.
_DELAY_S = 0.5  # A statement that takes longer is late.
_LATE_SHARE, _LEAST_LATE = 0.25, 4  # Of those that end within a second, for the node to be behind.
_WARY_S = 2  # How long it counts as behind after that.


@dataclass
class _Second:
    start: int
    ended: int = 0
    late: int = 0


class Admission:
    def __init__(self) -> None:
        self._since: dict[Row, float] = {}  # Of each attempt that is at work.
        self._present = self._previous = _Second(0)
        self._behind_until = 0.0

    def note(self, txn: Row, now: float, *, is_active: bool, is_cut_short: bool) -> None:
        if is_active:
            self._since.setdefault(txn, now)
        elif (since := self._since.pop(txn, None)) is not None and not is_cut_short:
            second = self._second(now)
            second.ended += 1
            second.late += now - since > _DELAY_S
            if second.late >= max(_LEAST_LATE, _LATE_SHARE * second.ended):
                self._behind_until = now + _WARY_S

    def note_short(self, count: int, now: float) -> None:
        """So many more have taken the short path, and count as ended in time until they leave it."""
        self._second(now).ended += count

    def is_behind(self, now: float) -> bool:
        return now < self._behind_until

    def _second(self, now: float) -> _Second:
        if int(now) != self._present.start:
            self._previous = self._present if int(now) == self._present.start + 1 else _Second(int(now) - 1)
            self._present = _Second(int(now))
        return self._present

    def refusal(self, open_count: int, now: float) -> str | None:
        if open_count > MAX_STATEMENTS:
            return f"this node is overloaded: it is at its limit of {MAX_STATEMENTS} statements at once"
        if not self.is_behind(now):
            return None
        per_second = max(self._second(now).ended, self._previous.ended)
        if len(self._since) < max(_ALWAYS_TAKEN, per_second * _DELAY_S):
            return None
        return f"this node is overloaded: its statements are taking over {_DELAY_S} s; try again later"
