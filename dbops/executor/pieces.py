"""A scan's answer, in pieces. A Piece is [Slot, Rows], null, or the [null, Kind, Message] of an error.

Long scans give a stream of produced(@N, Gateway, Txn, Source, Stream, Number, Piece, IsLast).
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

import apsw

from dbops.executor.outflow import Cancelled
from dbops.model.brief import Budget, briefly
from dbops.model.errors import SqlError, described
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.scans import Reader, Visit, read_request
from elements.state.sqlite import ERRORS
from elements.values import Fact, Row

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
        yield None, *described(error)


def at_once(connection: apsw.Connection, readers: Readers, budget: Budget) -> list[Row] | None:
    """None if that would make the step too long, or fails."""
    found: list[Row] = []
    with briefly(connection, budget), closing(pieces_of(connection, readers)) as pieces:
        for piece in pieces:
            if piece[0] is None or sum(len(each[-1]) for each in found) > BATCH_BYTES:
                return None
            found.append(piece)
    return found


def produced(pieces: Iterator[Row], first: Row | None, header: Row, cancelled: Cancelled) -> Iterator[Fact]:
    """Looks one piece ahead, so that the last batch says so itself and a short stream is one message."""
    number, piece = 0, first
    for following in pieces:
        if header[2] in cancelled.attempts:
            return
        yield Fact("produced", (*header, number, piece, False))
        number, piece = number + 1, following
    yield Fact("produced", (*header, number, piece, True))
