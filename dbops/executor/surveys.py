"""A member's part in a survey of LOCAL tables: scanning its own rows, and merging answers on their way up the tree."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain

import apsw

from dbops.executor.pieces import Stream, opened, pieces_of
from dbops.model.catalog import OWN_ROWS
from dbops.model.errors import MAX_ROW_BYTES, described
from dbops.model.packing import pack, unpack
from dbops.storage.batches import packed_batches
from dbops.storage.scans import Scan, Visit, guarded, loaded, read_request, rows_of, stoppable
from elements.registry import element
from elements.runtime.stages import Context
from elements.state.sqlite import temporary
from elements.values import Fact, Row

_INLINE_MERGE_BYTES = 32_000
_LIMIT = f"the limit of {MAX_ROW_BYTES >> 20} MiB; use the strategy rehash or distributed"
_TOO_LARGE = 0, ("OperationalError", f"the groups to combine on the way are over {_LIMIT}")


@element
def ScanOwn(context: Context, event: Fact) -> Iterator[Fact]:
    """scanOwn(@N, Ticket, Survey) -> answer(@N, Ticket, [Pieces, Streams])

    With a Merge the rows are the answer's one piece. Without, they stream, and the answer names their [Source, Sender].
    If the request is a section's task, the rows go to other sites, and the piece is its report.
    """
    node, ticket, survey = event.fields
    gateway, txn, slot, scan, merge = survey.fields
    visit = Visit(context, OWN_ROWS, txn, gateway, is_streamed=merge is None)
    readers, stream = opened(visit, [(slot, scan)]), Stream(visit, slot, context.node_id)
    yield from visit.notices

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        pieces = pieces_of(snapshot, readers)
        answer: Row | None = None
        with stoppable(snapshot, stream.is_ended):
            if not visit.is_streamed:
                answer = (_merged(merge, kept), ()) if (kept := (yield from _kept(pieces))) else None
            elif first := next(pieces, None):
                yield from stream.batches(chain([first], pieces))
                answer = (), (stream.about,)
        yield Fact("answer", (node, ticket, answer))

    context.background(work)


def _kept(outputs: Iterator[Row | Fact]) -> Generator[Fact, None, list[Row]]:
    """Passes the tuples on, and returns the pieces."""
    pieces: list[Row] = []
    for output in outputs:
        if isinstance(output, Fact):
            yield output
        elif sum(len(rows) for _, rows in [*pieces, output]) > MAX_ROW_BYTES:
            return [_TOO_LARGE]
        else:
            pieces.append(output)
    return pieces


def _merged(merge: bytes | None, pieces: Sequence[Row]) -> Sequence[Row]:
    errors = [piece for piece in pieces if isinstance(piece[1], tuple)]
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
        return [(0, described(error))]


@element
def MergeAnswers(context: Context, event: Fact) -> Iterator[Row]:
    """mergeAnswers(@N, Ticket, Merge, Answers) -> combined(@N, Ticket, Answer)"""
    node, ticket, merge, answers = event.fields
    if not all(isinstance(answer, tuple) and list(map(type, answer)) == [tuple, tuple] for answer in answers):
        answers = [([(0, ("OperationalError", "a user's rule answered a question that the database asked"))], ())]
    pieces = [piece for answer in answers for piece in answer[0]]

    def work(snapshot: object = None) -> Iterator[Row]:
        yield node, ticket, (_merged(merge, pieces), [stream for answer in answers for stream in answer[1]])

    if sum(len(piece[-1]) for piece in pieces) <= _INLINE_MERGE_BYTES:
        yield from work()
    else:
        context.background(work)
