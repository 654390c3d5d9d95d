"""How a large write gives way to the other statements on a node: by shorter steps, with longer pauses between them."""

from collections import deque
from collections.abc import Iterator

from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row

SHORT_BYTES = 16 * 2**10  # A larger write is itself bulk work.
_LATELY_S = 0.5
_REQUESTS = 6  # So many within that time are more than the writer's own.
_PAUSE_S, _TURN_S, _LONGEST_PAUSE_S = 0.001, 0.015, 1.0
_BUSY_PORTIONS = 4


class Traffic(deque[float]):
    """When a node last got its short requests."""

    def __init__(self) -> None:
        super().__init__(maxlen=_REQUESTS)
        self._last_turn = 0.0

    def is_busy(self, now: float) -> bool:
        return len(self) == _REQUESTS and now - self[0] < _LATELY_S

    def pause_s(self, now: float) -> float:
        """On a busy node all bulk work takes turns, or one fragment's steps would fill another's pauses."""
        if not self.is_busy(now):
            return _PAUSE_S
        self._last_turn = min(max(now, self._last_turn) + _TURN_S, now + _LONGEST_PAUSE_S)
        return self._last_turn - now


@element
def PaceSettling(context: Context, event: Fact) -> Iterator[Row]:
    """toPortion(@N, G, Txn, Settled, Done) -> portioned(@N, G, Txn, Settled, Portion, Pause)

    Done is the portion that was just applied, or null. The first slice is applied whole, since only its absence shows
    that a commit has begun: see `staging.settle_all`.
    """
    *about, settled, done = event.fields
    traffic = context.shared(Traffic)
    number, count = done or (0, _BUSY_PORTIONS if settled and traffic.is_busy(context.now) else 1)
    yield *about, settled, (number + 1, count), traffic.pause_s(context.now)
