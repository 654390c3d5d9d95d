"""The answer to a group's requests, in pieces. A piece is [Slot, Rows], where Rows may be an error's [Kind, Message].

A short answer is a list of pieces, and a long one a stream of batches.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

import apsw

from dbops.executor.executions import Executions
from dbops.model.brief import Budget, briefly
from dbops.model.errors import SqlError, described
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.scans import Reader, Visit, read_request
from elements.state.sqlite import ERRORS
from elements.values import Fact, Row, Value

Readers: TypeAlias = Sequence[tuple[int, Reader | list[bytes]]]  # Each with its slot.


def opened(visit: Visit, requests: Sequence[Row]) -> Readers:
    """The one dispatch. Each of `requests` starts with a slot and a packed request."""
    try:
        return [(each[0], read_request(each[1]).open(visit)) for each in requests]
    except (SqlError, *ERRORS) as error:  # It fails the statement, as it would have in a reader.
        return [(0, partial(_fail, error))]


def _fail(error: Exception, _: apsw.Connection) -> list[bytes]:
    raise error


def pieces_of(connection: apsw.Connection, readers: Readers) -> Generator[Any, None, None]:
    try:
        for slot, reader in readers:
            for rows in reader if isinstance(reader, list) else reader(connection):
                yield rows if isinstance(rows, Fact) else (slot, rows)
    except Exception as error:
        yield 0, described(error)


def at_once(connection: apsw.Connection, readers: Readers, budget: Budget) -> list[Row] | None:
    """None if that would make the step too long, or fails."""
    found: list[Row] = []
    with briefly(connection, budget), closing(pieces_of(connection, readers)) as pieces:
        for piece in pieces:
            if isinstance(piece[1], tuple) or sum(len(each[-1]) for each in found) > BATCH_BYTES:
                return None
            found.append(piece)
    return found


class Stream:
    """An execution with one site, which sends a visit's pieces to the gateway. It has the number of its first slot."""

    def __init__(self, visit: Visit, number: int, origin: Value) -> None:
        context = visit.context
        self._through, self._origin = visit.through, (origin, context.random.getrandbits(32))
        self._header = context.address, visit.gateway, visit.txn, number
        self.is_ended = partial(context.shared(Executions).ended.__contains__, (*visit.txn, number))
        self.held = Fact("held", (context.address, visit.txn, number, visit.gateway, True))
        self.about = (number, origin), context.address  # What tells the gateway to expect it.

    def batches(self, pieces: Iterator[Row]) -> Iterator[Fact]:
        return self._through(self._numbered(pieces))

    def _numbered(self, pieces: Iterator[Row]) -> Iterator[Fact]:
        """Looks one piece ahead, so that the last batch says so itself and a short stream is one message."""
        number, piece = 0, next(pieces, (0, b""))
        while not self.is_ended():
            following = next(pieces, None)
            yield Fact("produced", (*self._header, piece[0], self._origin, (number, following is None), piece[1]))
            if following is None:
                return
            number, piece = number + 1, following
