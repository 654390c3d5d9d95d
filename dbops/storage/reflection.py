"""The reflection elements. They take table, fields and operators from a scan that the request carries, so that one
rule file runs any query on any schema.

Long scans give a stream of produced(@N, Gateway, Txn, Source, Stream, Number, Piece, IsLast). A Piece is
[Slot, Rows], null, or the [null, Kind, Message] of an error.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from dbops.placement.catalog import OWN_ROWS, Group
from dbops.sql.errors import SqlError
from dbops.storage import scans
from dbops.storage.outflow import Cancelled
from dbops.storage.usage import Usage
from elements.registry import element
from elements.runtime.stages import Context
from elements.state.store import is_fatal
from elements.values import Fact, Row

_INLINE_MERGE_BYTES = 32_000


def _error_piece(error: Exception) -> Row:
    """Only a fault of the store itself is the node's. Anything else fails one statement."""
    if is_fatal(error):
        raise error
    return None, error.kind if isinstance(error, SqlError) else "OperationalError", str(error)


def _pieces(connection: sqlite3.Connection, group: Group, wanted: Iterable[Row], address: str) -> Iterator[Row]:
    try:
        for slot, scan, *_ in wanted:
            for rows in scans.scan(connection, group, scan, address):
                yield slot, rows
    except Exception as error:
        yield _error_piece(error)


def _stream(pieces: Iterator[Row], first: Row | None, header: Row, cancelled: Cancelled) -> Iterator[Fact]:
    """Looks one piece ahead, so that the last batch says so itself and a short stream is one message."""
    number, piece = 0, first
    for following in pieces:
        if header[2] in cancelled.attempts:
            return
        yield Fact("produced", (*header, number, piece, False))
        number, piece = number + 1, following
    yield Fact("produced", (*header, number, piece, True))


@element
def ScanGroup(context: Context, event: Fact) -> Iterator[Fact]:
    """scan(@N, G, Txn, Gateway, Tag, Version, Scans) -> scanned(@N, G, Gateway, Tag, [Version, Pieces, Stream])

    A scan is [Slot, Scan, IsSmall, CachedVersion, Position]. Small ones are answered in Pieces. Otherwise `scanned`
    comes once the snapshot is pinned, and Stream is the [Source, Sender] of the batches.
    """
    node, group, txn, gateway, tag, version, listed = event.fields
    used = context.shared(Usage)[group]
    used.reads.add(1, context.now)
    used.places_read.extend([(context.now, scan[4]) for scan in listed if scan[4] is not None])
    wanted = [scan for scan in listed if scan[3] is None or scan[3] != version]
    if all(scan[2] for scan in wanted):
        yield Fact(
            "scanned", (node, group, gateway, tag, (version, tuple(_pieces(context.read(), group, wanted, node)), None))
        )
        return
    source, stream = (wanted[0][0], group), context.random.getrandbits(32)

    def work(snapshot: sqlite3.Connection) -> Iterator[Fact]:
        yield Fact("scanned", (node, group, gateway, tag, (version, (), (source, node))))
        pieces = _pieces(snapshot, group, wanted, node)
        yield from _stream(pieces, next(pieces, None), (node, gateway, txn, source, stream), cancelled)

    cancelled = context.shared(Cancelled)
    context.background(work)
    yield Fact("streamOpened", (node, gateway, txn, stream))


@element
def ScanOwn(context: Context, event: Fact) -> None:
    """scanOwn(@N, Ticket, Gateway, Txn, Slot, Scan, Merge) -> answer(@N, Ticket, [Pieces, Streams])

    With a Merge the rows are the answer's one piece. Without, they stream, and the answer names their [Source, Sender].
    """
    node, ticket, gateway, txn, slot, scan, merge = event.fields
    source, stream = (slot, context.node_id), context.random.getrandbits(32)
    cancelled = context.shared(Cancelled)

    def work(snapshot: sqlite3.Connection) -> Iterator[Fact]:
        pieces = _pieces(snapshot, OWN_ROWS, [(slot, scan)], node)
        if merge is not None:
            yield Fact("answer", (node, ticket, (_merged(merge, list(pieces)), ())))
        elif first := next(pieces, None):
            yield Fact("streamOpened", (node, gateway, txn, stream))
            yield from _stream(pieces, first, (node, gateway, txn, source, stream), cancelled)
            yield Fact("answer", (node, ticket, ((), ((source, node),))))
        else:
            yield Fact("answer", (node, ticket, None))

    context.background(work)


def _merged(merge: bytes | None, pieces: Sequence[Row]) -> Sequence[Row]:
    errors = [piece for piece in pieces if piece[0] is None]
    if errors or merge is None or len(pieces) < 2:
        return errors[:1] or pieces
    try:
        return [(pieces[0][0], scans.merge(merge, [rows for _, rows in pieces]))]
    except Exception as error:
        return [_error_piece(error)]


@element
def MergeAnswers(context: Context, event: Fact) -> Iterator[Row]:
    """mergeAnswers(@N, Ticket, Merge, Answers) -> combined(@N, Ticket, Answer)"""
    node, ticket, merge, answers = event.fields
    if not all(isinstance(answer, tuple) and list(map(type, answer)) == [tuple, tuple] for answer in answers):
        answers = [([(None, "OperationalError", "a user's rule answered a question that the database asked")], ())]
    pieces = [piece for answer in answers for piece in answer[0]]

    def work(snapshot: object = None) -> Iterator[Row]:
        yield node, ticket, (_merged(merge, pieces), [stream for answer in answers for stream in answer[1]])

    if sum(len(piece[-1]) for piece in pieces) <= _INLINE_MERGE_BYTES:
        yield from work()
    else:
        context.background(work)
