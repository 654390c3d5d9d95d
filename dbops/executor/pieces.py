"""A scan's answer, in pieces. A Piece is [Slot, Rows], null, or the [null, Kind, Message] of an error.

Long scans give a stream of produced(@N, Gateway, Txn, Source, Stream, Number, Piece, IsLast).
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing

import apsw

from dbops.executor.outflow import Cancelled
from dbops.model.brief import LINEAR, briefly, budget_for
from dbops.model.catalog import Group
from dbops.model.errors import described
from dbops.storage import scans
from dbops.storage.batches import BATCH_BYTES
from elements.values import Fact, Row


def pieces_of(
    connection: apsw.Connection, group: Group, wanted: Iterable[Row], address: str
) -> Generator[Row, None, None]:
    try:
        for slot, scan, *_ in wanted:
            for rows in scans.scan(connection, group, scan, address):
                yield slot, rows
    except Exception as error:
        yield None, *described(error)


def at_once(connection: apsw.Connection, group: Group, wanted: Sequence[Row], address: str) -> list[Row] | None:
    """None if that would make the step too long, or fails."""
    found: list[Row] = []
    budget = min([budget_for(scan[1]) for scan in wanted], default=LINEAR)
    with briefly(connection, budget), closing(pieces_of(connection, group, wanted, address)) as pieces:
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
