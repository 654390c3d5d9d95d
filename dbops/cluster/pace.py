"""How many bytes a slice may have. Reads wait while one commits, so its size follows the speed of the links."""

from collections import deque

LEAST_BYTES, MOST_BYTES = 32 * 2**10, 4 * 2**20
BUSY_BYTES = 128 * 2**10  # While the node has other requests. Each copy applies a slice in one step.
_TRANSFER_S = 0.15  # What a slice's bytes may add to its commit.
_ROUND_TRIPS = 7  # Even an empty commit takes over half as many, so smaller slices would gain little.
_GROWTH = 4
_MEMORY_S = 30  # After that, the fragments may well be on other nodes.


class Pace:
    """A move starts with a small slice, as TCP starts with a small window."""

    def __init__(self) -> None:
        self._round_trips_s: deque[float] = deque(maxlen=8)
        self._sizes: dict[tuple[int, int], tuple[int, float]] = {}  # By donor and receiver: bytes, and until when.

    def note_round_trip(self, seconds: float) -> None:
        self._round_trips_s.append(seconds)

    def slice_bytes(self, donor: int, receiver: int, now: float) -> int:
        self._sizes = {pair: size for pair, size in self._sizes.items() if size[1] > now}
        return self._sizes.get((donor, receiver), (LEAST_BYTES,))[0]

    def note_slice(self, donor: int, receiver: int, size_bytes: int, commit_s: float, now: float) -> None:
        allowed_s = _TRANSFER_S + _ROUND_TRIPS * min(self._round_trips_s)
        fitting = int(size_bytes * allowed_s / max(commit_s, allowed_s / _GROWTH))
        self._sizes[donor, receiver] = min(max(fitting, LEAST_BYTES), MOST_BYTES), now + _MEMORY_S
