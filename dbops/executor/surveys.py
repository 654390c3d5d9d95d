"""A member's part in a survey of LOCAL tables: scanning its own rows, and merging answers on their way up the tree."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import apsw

from dbops.executor.outflow import Cancelled
from dbops.executor.pieces import opened, pieces_of, produced
from dbops.model.catalog import OWN_ROWS
from dbops.model.errors import MAX_ROW_BYTES, described
from dbops.model.packing import pack, unpack
from dbops.storage.batches import packed_batches
from dbops.storage.scans import Scan, Visit, guarded, loaded, read_request, rows_of
from elements.registry import element
from elements.runtime.stages import Context
from elements.state.sqlite import temporary
from elements.values import Fact, Row

_INLINE_MERGE_BYTES = 32_000
_LIMIT = f"the limit of {MAX_ROW_BYTES >> 20} MiB; use the strategy rehash or distributed"
_TOO_LARGE = None, "OperationalError", f"the groups to combine on the way are over {_LIMIT}"


@element
def ScanOwn(context: Context, event: Fact) -> Iterator[Fact]:
    """scanOwn(@N, Ticket, Gateway, Txn, Slot, Scan, Merge) -> answer(@N, Ticket, [Pieces, Streams])

    With a Merge the rows are the answer's one piece. Without, they stream, and the answer names their [Source, Sender].
    If the scan is a stage's task, the rows go to other sites, and the piece is its report.
    """
    node, ticket, gateway, txn, slot, scan, merge = event.fields
    source, stream = (slot, context.node_id), context.random.getrandbits(32)
    cancelled = context.shared(Cancelled)

    visit = Visit(context, OWN_ROWS, txn, gateway, is_streamed=merge is None)
    readers = opened(visit, [(slot, scan)])
    yield from visit.notices

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        pieces = pieces_of(snapshot, readers)
        if not visit.is_streamed:
            kept: list[Row] = []
            for piece in pieces:
                if isinstance(piece, Fact):
                    yield piece
                    continue
                kept.append(piece)
                if sum(len(each[-1]) for each in kept) > MAX_ROW_BYTES:
                    kept = [_TOO_LARGE]
                    break
            yield Fact("answer", (node, ticket, (_merged(merge, kept), ()) if kept else None))
        elif first := next(pieces, None):
            yield Fact("streamOpened", (node, gateway, txn, stream))
            yield from visit.through(produced(pieces, first, (node, gateway, txn, source, stream), cancelled))
            yield Fact("answer", (node, ticket, ((), ((source, node),))))
        else:
            yield Fact("answer", (node, ticket, None))

    context.background(cancelled.stopping(txn, work))


def _merged(merge: bytes | None, pieces: Sequence[Row]) -> Sequence[Row]:
    errors = [piece for piece in pieces if piece[0] is None]
    if errors or merge is None or len(pieces) < 2:
        return errors[:1] or pieces
    scan = read_request(merge)
    assert isinstance(scan, Scan)
    try:
        with (
            closing(temporary()) as private,
            guarded(private),
            loaded(private, scan.inputs, lambda _: (rows for _, rows in pieces)),
        ):
            batches, size_bytes = [], 0
            for batch in packed_batches(rows_of(private.cursor(), 0, scan, "")):
                batches.append(batch)
                if (size_bytes := size_bytes + len(batch)) > MAX_ROW_BYTES:
                    return [_TOO_LARGE]
        return [(pieces[0][0], pack([row for batch in batches for row in unpack(batch)]))]
    except Exception as error:
        return [(None, *described(error))]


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
