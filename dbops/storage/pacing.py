"""How a large write gives way to the other statements on a node: by shorter steps, with longer pauses between them."""

from collections import deque
from collections.abc import Iterator

from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row

SHORT_BYTES = 16 * 2**10  # A larger write is itself bulk work.
_LATELY_S = 0.5
_REQUESTS = 6  # So many within that time are more than the writer's own.
_LULL_S = 2.0  # Clients that are held up ask less often. So once the node is busy, as many within this time will do.
_BRIEFLY_S = 0.03  # Requests with no bulk work between them may be the writer's own, which stop while it waits.
_PAUSE_S, _TURN_S, _LONGEST_PAUSE_S = 0.001, 0.02, 1.0
_BUSY_PORTIONS, _SLICES = 8, 16
SLICE_TURNS = 3  # What logging or applying a whole slice counts as.


class Traffic:
    """Whether a node has short requests, and whose turn it is among its bulk work."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_REQUESTS)
        self._busy_until = self._next_turn = 0.0
        self._has_bulk = self._had_bulk = False  # Since the last request, and just before it.
        self.writers: deque[Row] = deque(maxlen=_SLICES)  # Of the latest slices. Their commits are not short requests.

    def append(self, now: float) -> None:
        self._times.append(now)
        if len(self._times) == _REQUESTS and now - self._times[0] < (_LULL_S if now < self._busy_until else _LATELY_S):
            # One request amid bulk work may be the writer's next, which waits for its rows to be in place.
            are_others = self._has_bulk and (self._had_bulk or now + _BRIEFLY_S < self._busy_until)
            self._busy_until = max(self._busy_until, now + (_LATELY_S if are_others else _BRIEFLY_S))
        self._has_bulk, self._had_bulk = False, self._has_bulk

    def extend(self, now: float, count: int) -> None:
        for _ in range(min(count, _REQUESTS)):
            self.append(now)

    def is_busy(self, now: float) -> bool:
        """Only bulk work asks."""
        self._has_bulk = True
        return now < self._busy_until

    def pause_s(self, now: float, turns: int = 1) -> float:
        """On a busy node all bulk work takes turns, or one fragment's steps would fill another's pauses.

        A turn is mostly rest: a read crosses several nodes, and must not meet a step of bulk work at each.
        """
        if not self.is_busy(now):
            return _PAUSE_S
        start = min(max(now + _PAUSE_S, self._next_turn), now + _LONGEST_PAUSE_S)
        self._next_turn = start + turns * _TURN_S
        return start - now


@element
def PaceSettling(context: Context, event: Fact) -> Iterator[Row]:
    """toPortion(@N, G, Txn, Settled, Done) -> portioned(@N, G, Txn, Settled, Portion, Pause)

    Done is the portion that was just applied, or null. The first slice is applied whole, since only its absence shows
    that a commit has begun: see `staging.settle_all`.
    """
    *about, settled, done = event.fields
    traffic = context.shared(Traffic)
    number, count = done or (0, _BUSY_PORTIONS if settled and traffic.is_busy(context.now) else 1)
    yield *about, settled, (number + 1, count), traffic.pause_s(context.now, SLICE_TURNS if count == 1 else 1)
