"""A member's part in a survey of LOCAL tables: scanning its own rows, and merging answers on their way up the tree."""

from collections.abc import Iterator, Sequence

import apsw

from dbops.executor import tasks
from dbops.executor.operators import through_operator
from dbops.executor.outflow import Cancelled
from dbops.executor.pieces import pieces_of, produced
from dbops.model.catalog import OWN_ROWS
from dbops.model.errors import described
from dbops.model.packing import pack
from dbops.storage import scans
from dbops.watches.tapping import Tapping, is_for_tap
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row

_TASK_START = pack(tasks.KIND)
_INLINE_MERGE_BYTES = 32_000


@element
def ScanOwn(context: Context, event: Fact) -> Iterator[Fact]:
    """scanOwn(@N, Ticket, Gateway, Txn, Slot, Scan, Merge) -> answer(@N, Ticket, [Pieces, Streams])

    With a Merge the rows are the answer's one piece. Without, they stream, and the answer names their [Source, Sender].
    If the scan is a stage's task, the rows go to other sites, and the piece is its report.
    """
    node, ticket, gateway, txn, slot, scan, merge = event.fields
    source, stream = (slot, context.node_id), context.random.getrandbits(32)
    cancelled = context.shared(Cancelled)

    tapping = Tapping(context, OWN_ROWS, slot, scan, gateway) if is_for_tap(scan) else None
    if tapping:
        yield tapping.notice

    def perform(snapshot: apsw.Connection) -> Iterator[Fact]:
        task, sites = tasks.Task.read(scan), [tasks.Site(0, OWN_ROWS, stream)]
        try:
            for output in tasks.perform(snapshot, task, sites, lambda wanted, _: wanted.carried, node):
                if isinstance(output, tasks.Parcel):
                    yield Fact("parcelled", (node, output.address, (*txn, task.snapshot), *output[1:]))
                else:
                    yield Fact("answer", (node, ticket, ([(slot, pack(output))], ()) if output.rows else None))
        except Exception as error:
            yield Fact("answer", (node, ticket, ([(None, *described(error))], ())))

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        pieces = tapping.pieces(snapshot) if tapping else pieces_of(snapshot, OWN_ROWS, [(slot, scan)], node)
        if merge is not None:
            yield Fact("answer", (node, ticket, (_merged(merge, list(pieces)), ())))
        elif first := next(pieces, None):
            yield Fact("streamOpened", (node, gateway, txn, stream))
            yield from through_operator(scan, produced(pieces, first, (node, gateway, txn, source, stream), cancelled))
            yield Fact("answer", (node, ticket, ((), ((source, node),))))
        else:
            yield Fact("answer", (node, ticket, None))

    context.background(cancelled.stopping(txn, perform if scan.startswith(_TASK_START, 1) else work))


def _merged(merge: bytes | None, pieces: Sequence[Row]) -> Sequence[Row]:
    errors = [piece for piece in pieces if piece[0] is None]
    if errors or merge is None or len(pieces) < 2:
        return errors[:1] or pieces
    try:
        return [(pieces[0][0], scans.merge(merge, [rows for _, rows in pieces]))]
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
