"""At a fragment's leader: its latest changes, kept while a standing query reads them, and the request for them."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import apsw

from dbops.model.brief import budget_for
from dbops.model.catalog import OWN_ROWS
from dbops.model.packing import pack, unpack
from dbops.storage.batches import packed_batches
from dbops.storage.layout import read_layout
from dbops.storage.scans import Reader, Scan, Visit, guarded, request_kind
from dbops.storage.usage import Usage
from dbops.watches.feeds import Feed, Sieve
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import ID, Fact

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

    def skip(self) -> None:
        """There was a change that it cannot keep."""
        self._changes.clear()
        self._count, self._size_bytes = self._count + 1, 0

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


class Header(NamedTuple):
    place: Place
    is_reset: bool  # All its rows follow, and not just changes.
    has_changed: bool


@request_kind("changes")
class Changes(NamedTuple):
    """It is answered with [source, null, Header], and then with batches of [source, feed, [[key, row or null]]]."""

    key: bytes  # Of the standing query.
    feeds: Sequence[Feed | None]  # None for a use that has no rows here.
    places: Sequence[Place]  # Where it stands in this group's tap, or in those of each member's own rows.
    tables: Sequence[int]  # The ids of those whose changes matter.
    is_exact: bool  # Or else its rows came from a snapshot, which may have been ahead of its place in the tap.

    def open(self, visit: Visit) -> Reader | list[bytes]:
        """The changes are picked within the step. Many are filtered later."""
        context, group, address, key = visit.context, visit.group, visit.context.address, ID(int.from_bytes(self.key))
        used, source = context.shared(Usage)[group], address if group == OWN_ROWS else group
        used.tap = used.tap or Tap(context.random.getrandbits(62))
        place, changes = used.tap.since((visit.gateway, key), self.places)
        visit.notices.append(Fact("tapped", (address, group, visit.gateway, key)))
        visit.is_load = visit.is_consistent = False  # So the cut's locks go at once; see `is_exact`.

        def answer(sieve: Sieve | None, connection: apsw.Connection) -> Iterator[bytes]:
            edits = [
                one for each in changes or () for one in unpack(each) if read_layout(one[0]).table_id in self.tables
            ]
            yield pack((source, None, Header(place, changes is None, bool(edits))))
            for number, feed in [(at, Feed(Scan(*each[0]), each[1])) for at, each in enumerate(self.feeds) if each]:
                with guarded(connection):
                    if changes is None:
                        rows = feed.rows(connection, group, address)
                    else:
                        rows = feed.changed(edits, address, sieve := sieve or Sieve(), is_exact=self.is_exact)
                    yield from (pack((source, number, batch)) for batch in packed_batches(rows))

        if not any(self.feeds) if changes is None else sum(map(len, changes)) < budget_for(pack(self)).value_bytes:
            return list(answer(context.shared(Sieve), context.read()))  # The node's own sieve is for steps only.
        return partial(answer, None)


@element
def CloseTap(context: Context, event: Fact) -> None:
    """closeTap(@N, G, Owner, Key)"""
    _, group, owner, key = event.fields
    if (used := context.shared(Usage).get(group)) and used.tap and used.tap.leave((owner, key)):
        used.tap = None
