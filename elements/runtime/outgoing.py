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

    __slots__ = "_bytes", "_first", "_items", "commit", "depth", "link"

    def __init__(self, first: Send, link: Value, commit: int) -> None:
        self._first, self.link, self.commit = first, link, commit
        self._items: list[Value] | None = None  # A lone tuple is neither copied nor measured.
        self._bytes = 0
        self.depth = 0  # So many batches of this node have led to it, each in the step of the one before.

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
        self.waiting: dict[int, list[Send]] = {}  # By the number of the commit that must be on disk first.
        self._waiting_links: dict[Value, int] = {}
        self._remote: list[_Parcel] = []
        self._open_here: dict[Value, _Parcel] = {}
        self._open: dict[Value, dict[Value, _Parcel]] = {}  # By link, then by all but the last field.

    def add(self, sends: Iterable[Send], program: Program, commit: int, depth: int) -> None:
        """The steps that derived these saw nothing later than the commit with this number."""
        address, batched, early = self._address, program.batched, program.early
        for send in sends:
            link, name, row, _ = send
            if link == address:
                self._add_local(send, commit, depth)
                continue
            if type(link) is str and "/" in link and (peer := link.partition("/")[0]) != address:
                link = peer  # Tuples for another node's client go through that node.
            awaited = 0 if name in early else commit
            if batched.get(name) == len(row) and type(row[-1]) is tuple:
                batches, key = self._open.setdefault(link, {}), (name, row[:-1])
                batch = batches.get(key)
                if batch and batch.commit == awaited and batch.join(row[-1], self._encoder):
                    continue
                parcel = batches[key] = _Parcel(send, link, awaited)
            else:
                self._open.pop(link, None)  # What comes later must not overtake this.
                parcel = _Parcel(send, link, awaited)
            self._remote.append(parcel)

    def _add_local(self, send: Send, commit: int, depth: int) -> None:
        _, name, row, _ = send
        if name == AFTER_SYNC:
            self.waiting.setdefault(commit, []).append(send)
            return
        batch = self._open_here.get(key := (name, row[:-1]))
        if batch and batch.join(row[-1], self._encoder):
            batch.depth = min(batch.depth, depth)
        else:
            batch = self._open_here[key] = _Parcel(send, None, 0)
            batch.depth = depth
            self.local.append((key, batch))

    def take_local(self) -> tuple[Send, int]:
        """The next, and its depth."""
        key, parcel = self.local.popleft()
        if self._open_here.get(key) is parcel:
            del self._open_here[key]
        return parcel.close(), parcel.depth

    def take_remote(self, ready: list[Send], synced: int) -> None:
        """Add those that may leave now to `ready`. The others wait, and so does all that follows them on a link."""
        links = self._waiting_links
        for parcel in self._remote:
            commit = max(parcel.commit, links.get(parcel.link, 0)) if links else parcel.commit
            if commit > synced:
                links[parcel.link] = commit
                self.waiting.setdefault(commit, []).append(parcel.close())
            else:
                ready.append(parcel.close())
        self._remote.clear()
        self._open.clear()

    def take_waiting(self, ready: list[Send], synced: int) -> None:
        """So many commits are on disk."""
        while self.waiting and (commit := min(self.waiting)) <= synced:
            for send in self.waiting.pop(commit):
                if send[0] == self._address:
                    self.local.append((None, _Parcel(send, None, 0)))
                else:
                    ready.append(send)
            self._waiting_links = {link: last for link, last in self._waiting_links.items() if last > synced}
