"""At a fragment: its latest changes, kept while a standing query reads them."""

from collections import deque
from collections.abc import Hashable, Iterable
from itertools import islice
from typing import TypeAlias

_KEPT_BYTES = 8 * 2**20
_CHANGE_BYTES = 100  # What one takes in memory besides its data.

Place: TypeAlias = tuple[int, int]  # A tap's ID, and how many changes it had seen.


class Tap:
    """Keeps the changes that one of its readers may still ask for, up to a limit."""

    def __init__(self, tap_id: int) -> None:
        self._id, self._count, self._size_bytes = tap_id, 0, 0
        self._changes: deque[bytes] = deque()
        self._readers: dict[Hashable, int] = {}  # How many changes each is known to have.

    def add(self, changes: bytes) -> None:
        self._changes.append(changes)
        self._count, self._size_bytes = self._count + 1, self._size_bytes + len(changes) + _CHANGE_BYTES
        while self._size_bytes > _KEPT_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._size_bytes -= len(self._changes.popleft()) + _CHANGE_BYTES

    def since(self, reader: Hashable, places: Iterable[Place]) -> tuple[Place, list[bytes] | None]:
        """Its place now, and the changes after the one given for it. None if it does not have them."""
        missing = self._count - dict(places).get(self._id, -len(self._changes) - 1)
        latest = list(islice(reversed(self._changes), missing))[::-1] if missing <= len(self._changes) else None
        self._readers[reader] = self._count - len(latest or ())
        for _ in range(len(self._changes) - (self._count - min(self._readers.values()))):
            self._drop_oldest()
        return (self._id, self._count), latest

    def leave(self, reader: Hashable) -> bool:
        """Returns whether it was the last."""
        self._readers.pop(reader, None)
        return not self._readers
