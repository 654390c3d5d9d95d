"""The elements' side of taps: serving a standing query's request for one group's changes, and closing a tap."""

from collections.abc import Iterator

import apsw

from dbops.executor.outflow import Cancelled
from dbops.executor.pieces import produced
from dbops.model.brief import budget_for
from dbops.model.catalog import Group
from dbops.model.errors import described
from dbops.model.packing import pack, unpack
from dbops.storage.usage import Usage
from dbops.watches import feeds, taps
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import ID, Fact, Row

_START = pack(feeds.KIND)


def is_for_tap(scan: bytes) -> bool:
    return scan.startswith(_START, 1)


class Tapping:
    """The changes are picked within the step. Many are filtered later."""

    def __init__(self, context: Context, group: Group, slot: int, scan: bytes, owner: str) -> None:
        self._group, self._slot, self._wanted, self._address = group, slot, feeds.Wanted(*unpack(scan)), context.address
        used, key = context.shared(Usage)[group], ID(int.from_bytes(self._wanted.key))
        used.tap = used.tap or taps.Tap(context.random.getrandbits(62))
        self._place, self._changes = used.tap.since((owner, key), self._wanted.taps)
        self.notice = Fact("tapped", (self._address, group, owner, key))
        is_few = self._changes is not None and sum(map(len, self._changes)) < budget_for(scan).value_bytes
        self.is_small = is_few or (self._changes is None and not any(self._wanted.feeds))

    def pieces(self, connection: apsw.Connection, sieve: feeds.Sieve | None = None) -> Iterator[Row]:
        """The node's own sieve is for use within a step."""
        asked = self._group, self._wanted, self._place, self._changes, self._address
        try:
            for batch in feeds.answer(connection, *asked, sieve or feeds.Sieve()):
                yield self._slot, batch
        except Exception as error:
            yield None, *described(error)


def scan_tap(context: Context, event: Fact) -> Iterator[Fact]:
    """As ScanGroup."""
    node, group, txn, gateway, tag, version, ((slot, scan, *_),) = event.fields
    tapping, found = Tapping(context, group, slot, scan, gateway), (node, version, None)
    yield tapping.notice
    if tapping.is_small:
        pieces = list(tapping.pieces(context.read(), context.shared(feeds.Sieve)))
        yield Fact("scanned", (node, group, gateway, tag, (found, pieces, None)))
        return
    source, stream, cancelled = (slot, group), context.random.getrandbits(32), context.shared(Cancelled)

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        pieces = tapping.pieces(snapshot)
        yield from produced(pieces, next(pieces, None), (node, gateway, txn, source, stream), cancelled)

    context.background(cancelled.stopping(txn, work))
    yield Fact("scanned", (node, group, gateway, tag, (found, (), (source, node))))
    yield Fact("streamOpened", (node, gateway, txn, stream))


@element
def CloseTap(context: Context, event: Fact) -> None:
    """closeTap(@N, G, Owner, Key)"""
    _, group, owner, key = event.fields
    if (used := context.shared(Usage).get(group)) and used.tap and used.tap.leave((owner, key)):
        used.tap = None
