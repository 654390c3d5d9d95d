"""Outflow: holds rows until their receiver has room, so that they never crowd heartbeats off a link.

In:  streamOpened, produced (a scan's batch), parcelled (a stage's), received (the receiver has one), cancelStreams,
     resetStreams.
Out: batch or parcel; streamClosed after a stream's last batch, or at once if it was cancelled before it opened;
     underWay(@N, Receiver, Count) when credit is taken or given back.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import apsw

from dbops.model.errors import as_sql_error
from dbops.storage.scans import stoppable
from elements.codec import decode, encode
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Value

WINDOW = 4  # Batches under way to one gateway, from all streams together.
SMALL_BYTES = 4096  # A stream that is one batch of this size needs no credit, and so no acknowledgement.
_MAX_REMEMBERED = 4096
_SENT_AS = {"produced": "batch", "parcelled": "parcel"}
_Work: TypeAlias = Callable[[apsw.Connection], Iterator[Fact]]


class Cancelled:
    """The attempts and jobs that want no more rows. Scans look at it from their threads."""

    def __init__(self) -> None:
        self.attempts: dict[Value, None] = {}

    def add(self, txn: Value) -> None:
        self.attempts[txn] = None
        if len(self.attempts) > _MAX_REMEMBERED:
            del self.attempts[next(iter(self.attempts))]

    def stopping(self, txn: Value, work: _Work) -> _Work:
        """The same background work, but its queries are interrupted once the attempt is cancelled."""

        def watched(snapshot: apsw.Connection) -> Iterator[Fact]:
            with stoppable(snapshot, lambda: txn in self.attempts):
                yield from work(snapshot)

        return watched


@dataclass
class _Line:
    under_way: int = 0
    waiting: deque[tuple[Value, int]] = field(default_factory=deque)  # Txn, and where the batch lies in the file.


@element
class Outflow:
    def __init__(self, context: Context) -> None:
        self._address = context.address
        self._cancelled = context.shared(Cancelled)
        self._lines: dict[str, _Line] = {}

    @cached_property
    def _file(self) -> apsw.Connection:
        """A temporary file, so that a scan ends and lets go of its snapshot however slow its reader is."""
        file = apsw.Connection("")
        file.execute("PRAGMA journal_mode = MEMORY")
        file.execute("CREATE TABLE batches (batch BLOB)")
        return file

    def __call__(self, event: Fact) -> Iterator[Fact]:
        try:
            yield from self._handle(event)
        except apsw.Error as error:
            raise as_sql_error(error) from None

    def _handle(self, event: Fact) -> Iterator[Fact]:
        if event.name == "streamOpened":
            if event.fields[2] in self._cancelled.attempts:
                yield Fact("streamClosed", event.fields)
            return
        gateway = event.fields[1]
        line = self._lines.setdefault(gateway, _Line())
        before = line.under_way
        if event.name in _SENT_AS:
            yield from self._take(line, Fact(_SENT_AS[event.name], event.fields[1:]))
        elif event.name == "received":
            line.under_way = max(line.under_way - 1, 0)
        else:
            doomed = [event.fields[2]] if event.name == "cancelStreams" else [txn for txn, _ in line.waiting]
            line.under_way *= event.name == "cancelStreams"
            for txn in doomed:
                self._cancelled.add(txn)
        while line.waiting and (line.under_way < WINDOW or line.waiting[0][0] in self._cancelled.attempts):
            txn, place = line.waiting.popleft()
            data = self._file.execute("DELETE FROM batches WHERE rowid = ? RETURNING batch", (place,)).get
            if txn not in self._cancelled.attempts:
                line.under_way += 1
                yield from self._send(decode(data), takes_credit=True)
        if line.under_way != before or event.name == "received":
            yield Fact("underWay", (self._address, gateway, line.under_way))
        if not line.under_way and not line.waiting:
            del self._lines[gateway]

    def _take(self, line: _Line, message: Fact) -> Iterator[Fact]:
        receiver, txn, *_ = message.fields
        if txn in self._cancelled.attempts:
            return
        if receiver == self._address or _is_free(message, line):
            yield from self._send(message, takes_credit=False)
        elif line.under_way < WINDOW and not line.waiting:
            line.under_way += 1
            yield from self._send(message, takes_credit=True)
        else:
            place = self._file.execute("INSERT INTO batches VALUES (?) RETURNING rowid", (encode(message),)).get
            line.waiting.append((txn, place))

    def _send(self, message: Fact, *, takes_credit: bool) -> Iterator[Fact]:
        yield Fact(message.name, (*message.fields, self._address if takes_credit else None))
        if message.name == "batch" and message.fields[-1]:
            gateway, txn, _, stream, *_ = message.fields
            yield Fact("streamClosed", (self._address, gateway, txn, stream))


def _is_free(message: Fact, line: _Line) -> bool:
    """Whether it needs no credit. It must not overtake what came before it from the same query."""
    if message.name == "parcel":
        return len(message.fields[-1]) <= SMALL_BYTES and not line.waiting
    number, piece, is_last = message.fields[-3:]
    return is_last and not number and (not piece or len(piece[-1]) <= SMALL_BYTES)
