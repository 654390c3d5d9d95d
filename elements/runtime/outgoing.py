"""The tuples that steps have left for later. They are joined into batches, and wait for the sync if they must."""

from collections import deque
from collections.abc import Iterable

from elements.codec import Encoder
from elements.errors import CodecError
from elements.program import AFTER_SYNC, Program
from elements.runtime.effects import Send
from elements.values import Row, Value

MAX_BATCH_ITEMS = 256
MAX_BATCH_BYTES = 2**18


class _Parcel:
    """One tuple, or the batch that it has begun."""

    __slots__ = "_bytes", "_first", "_items", "link", "needs_sync"

    def __init__(self, first: Send, link: Value, needs_sync: bool) -> None:
        self._first, self.link, self.needs_sync = first, link, needs_sync
        self._items: list[Value] | None = None  # A lone tuple is neither copied nor measured.
        self._bytes = 0

    def join(self, items: Row, encoder: Encoder) -> bool:
        """Returns whether there was room."""
        try:
            if self._items is None:
                self._bytes = len(encoder.encode(self._first[2]))
                self._items = list(self._first[2][-1])
            size = self._bytes + len(encoder.encode(items))
        except CodecError:  # It must not take others with it when it is dropped.
            return False
        if size > MAX_BATCH_BYTES or len(self._items) + len(items) > MAX_BATCH_ITEMS:
            return False
        self._items += items
        self._bytes = size
        return True

    def close(self) -> Send:
        if self._items is None:
            return self._first
        destination, name, row, rule = self._first
        return destination, name, (*row[:-1], tuple(self._items)), rule


class Outgoing:
    """Outlives a change of program, and a step that is undone."""

    def __init__(self, address: str) -> None:
        self._address, self._encoder = address, Encoder()
        self.local: deque[tuple[Value, _Parcel]] = deque()  # For steps of this node, each with what it is open to.
        self.waiting: list[Send] = []  # For the sync.
        self._waiting_links: set[Value] = set()
        self._remote: list[_Parcel] = []
        self._open_here: dict[Value, _Parcel] = {}
        self._open: dict[Value, dict[Value, _Parcel]] = {}  # By link, then by all but the last field.

    def add(self, sends: Iterable[Send], program: Program, *, is_synced: bool) -> None:
        """`is_synced` says that the steps which derived these saw nothing that is not on disk."""
        address, batched, early = self._address, program.batched, program.early
        for send in sends:
            link, name, row, _ = send
            if link == address:
                self._add_local(send, is_synced)
                continue
            if type(link) is str and "/" in link and (peer := link.partition("/")[0]) != address:
                link = peer  # Tuples for another node's client go through that node.
            needs_sync = not is_synced and name not in early
            if batched.get(name) == len(row) and type(row[-1]) is tuple:
                batches, key = self._open.setdefault(link, {}), (name, row[:-1])
                batch = batches.get(key)
                if batch and batch.needs_sync == needs_sync and batch.join(row[-1], self._encoder):
                    continue
                parcel = batches[key] = _Parcel(send, link, needs_sync)
            else:
                self._open.pop(link, None)  # What comes later must not overtake this.
                parcel = _Parcel(send, link, needs_sync)
            self._remote.append(parcel)

    def _add_local(self, send: Send, is_synced: bool) -> None:
        _, name, row, _ = send
        if name == AFTER_SYNC:
            if is_synced:
                self.local.append((None, _Parcel(send, None, False)))
            else:
                self.waiting.append(send)
            return
        batch = self._open_here.get(key := (name, row[:-1]))
        if not (batch and batch.join(row[-1], self._encoder)):
            batch = self._open_here[key] = _Parcel(send, None, False)
            self.local.append((key, batch))

    def take_local(self) -> Send:
        key, parcel = self.local.popleft()
        if self._open_here.get(key) is parcel:
            del self._open_here[key]
        return parcel.close()

    def take_remote(self, ready: list[Send]) -> None:
        """Add those that may leave now to `ready`. The others wait, and so does all that follows them on a link."""
        for parcel in self._remote:
            if parcel.needs_sync or parcel.link in self._waiting_links:
                self._waiting_links.add(parcel.link)
                self.waiting.append(parcel.close())
            else:
                ready.append(parcel.close())
        self._remote.clear()
        self._open.clear()

    def take_waiting(self, ready: list[Send]) -> None:
        """The store has been synced."""
        for send in self.waiting:
            if send[0] == self._address:
                self._add_local(send, True)
            else:
                ready.append(send)
        self.waiting.clear()
        self._waiting_links.clear()
