"""Outflow: holds a scan's batches until their gateway has room, so that rows never crowd heartbeats off a link.

In:  produced (a batch), received (the gateway has one), cancelStreams, resetStreams.
Out: batch, and streamClosed after the last of a stream.
"""

import sqlite3
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from elements.codec import decode, encode
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value

WINDOW = 4  # Batches under way to one gateway, from all streams together.
SMALL_BYTES = 4096  # A stream that is one batch of this size needs no credit, and so no acknowledgement.
_MAX_REMEMBERED = 4096


class Cancelled:
    """The attempts that want no more rows. Scans look at it from their threads."""

    def __init__(self) -> None:
        self.attempts: dict[Value, None] = {}

    def add(self, txn: Value) -> None:
        self.attempts[txn] = None
        if len(self.attempts) > _MAX_REMEMBERED:
            del self.attempts[next(iter(self.attempts))]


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
    def _file(self) -> sqlite3.Connection:
        """A temporary file, so that a scan ends and lets go of its snapshot however slow its reader is."""
        file = sqlite3.connect("", isolation_level=None)
        file.execute("PRAGMA journal_mode = OFF")
        file.execute("CREATE TABLE batches (batch BLOB)")
        return file

    def __call__(self, event: Fact) -> Iterator[Fact]:
        gateway = event.fields[1]
        line = self._lines.setdefault(gateway, _Line())
        if event.name == "produced":
            yield from self._take(line, event.fields[1:])
        elif event.name == "received":
            line.under_way = max(line.under_way - 1, 0)
        else:
            doomed = [event.fields[2]] if event.name == "cancelStreams" else [txn for txn, _ in line.waiting]
            line.under_way *= event.name == "cancelStreams"
            for txn in doomed:
                self._cancelled.add(txn)
        while line.waiting and (line.under_way < WINDOW or line.waiting[0][0] in self._cancelled.attempts):
            txn, place = line.waiting.popleft()
            ((data,),) = self._file.execute("DELETE FROM batches WHERE rowid = ? RETURNING batch", (place,)).fetchall()
            if txn not in self._cancelled.attempts:
                line.under_way += 1
                yield from self._send(decode(data), takes_credit=True)
        if not line.under_way and not line.waiting:
            del self._lines[gateway]

    def _take(self, line: _Line, batch: Row) -> Iterator[Fact]:
        gateway, txn, _, _, number, piece, is_last = batch
        if txn in self._cancelled.attempts:
            return
        if gateway == self._address or (is_last and not number and (not piece or len(piece[-1]) <= SMALL_BYTES)):
            yield from self._send(batch, takes_credit=False)
        elif line.under_way < WINDOW and not line.waiting:
            line.under_way += 1
            yield from self._send(batch, takes_credit=True)
        else:
            line.waiting.append(
                (txn, self._file.execute("INSERT INTO batches VALUES (?)", (encode(batch),)).lastrowid or 0)
            )

    def _send(self, batch: Row, *, takes_credit: bool) -> Iterator[Fact]:
        gateway, txn, _, stream, _, _, is_last = batch
        yield Fact("batch", (*batch, self._address if takes_credit else None))
        if is_last:
            yield Fact("streamClosed", (self._address, gateway, txn, stream))
