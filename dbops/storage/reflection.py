"""The reflection elements. They take table, fields and operators from a scan that the request carries, so that one
rule file runs any query on any schema.

Long scans give a stream of produced(@N, Gateway, Txn, Source, Stream, Number, Piece, IsLast). A Piece is
[Slot, Rows], null, or the [null, Kind, Message] of an error.
"""

import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from dbops.placement.catalog import OWN_ROWS, Group
from dbops.sql.errors import described
from dbops.stages import tasks
from dbops.stages.shares import Shares
from dbops.storage import scans
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.outflow import Cancelled
from dbops.storage.packing import pack, unpack
from dbops.storage.usage import Usage
from dbops.watches import taps
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import ID, Fact, Row

PIN = "pin"  # In place of a scan, with the number of a job: hold a snapshot for that job's tasks.

_PIN_START, _TASK_START, _UPDATE_START = pack(PIN), pack(tasks.KIND), pack("update")
_TAP_START = pack(taps.KIND)
_INLINE_MERGE_BYTES = 32_000
_STEP_BUDGET = 25_000  # In instructions of SQLite's virtual machine.


def _pieces(
    connection: sqlite3.Connection, group: Group, wanted: Iterable[Row], address: str
) -> Generator[Row, None, None]:
    try:
        for slot, scan, *_ in wanted:
            for rows in scans.scan(connection, group, scan, address):
                yield slot, rows
    except Exception as error:
        yield None, *described(error)


def _at_once(connection: sqlite3.Connection, group: Group, wanted: Iterable[Row], address: str) -> list[Row] | None:
    """None if that would make the step too long."""
    checks = iter(range(5))  # SQLite counts on from a statement's earlier runs, so the first may come at once.
    connection.set_progress_handler(lambda: next(checks, None) is None, _STEP_BUDGET // 5)
    found: list[Row] = []
    try:
        with closing(_pieces(connection, group, wanted, address)) as pieces:
            for piece in pieces:
                if piece[-1] == "interrupted" or sum(len(each[-1]) for each in found) > BATCH_BYTES:
                    return None
                found.append(piece)
    finally:
        connection.set_progress_handler(None, 0)
    return found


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
    """scan(@N, G, Txn, Gateway, Tag, Version, Scans) -> scanned(@N, G, Gateway, Tag, [Found, Pieces, Stream])

    A scan is [Slot, Scan, IsSmall, CachedVersion, Position]. Small ones are answered in Pieces, if they prove to be so.
    Otherwise `scanned` comes once the snapshot is pinned, and Stream is the [Source, Sender] of the batches.
    """
    node, group, txn, gateway, tag, version, listed = event.fields
    usage = context.shared(Usage)
    used = usage[group]
    if listed and listed[0][1].startswith(_TAP_START, 1):
        yield from _scan_tap(context, event)
        return
    used.reads.add(1, context.now)
    used.places_read.extend([(context.now, scan[4]) for scan in listed if scan[4] is not None])
    wanted = [scan for scan in listed if scan[3] is None or scan[3] != version]
    is_small = all(scan[2] for scan in wanted)
    if is_small and (pieces := _at_once(context.read(), group, wanted, node)) is not None:
        yield Fact("scanned", (node, group, gateway, tag, ((node, version, used.rows), pieces, None)))
        return
    found = node, version, usage.rows(group, context.read())
    if wanted[0][1].startswith(_PIN_START, 1):
        yield Fact("pinned", (node, job := (*txn, unpack(wanted[0][1])[1])))
        share = context.shared(Shares)[job]
        if share.snapshot:  # The groups that it was pinned for are still locked, so the later one serves all.
            context.release(share.snapshot)
        share.snapshot = context.pin()
        yield Fact("scanned", (node, group, gateway, tag, (found, (), None)))
        return
    source, stream = (wanted[0][0], group), context.random.getrandbits(32)

    def work(snapshot: sqlite3.Connection) -> Iterator[Fact]:
        yield Fact("scanned", (node, group, gateway, tag, (found, (), (source, node))))
        pieces = updated(snapshot) if updated else _pieces(snapshot, group, wanted, node)
        yield from _stream(pieces, next(pieces, None), (node, gateway, txn, source, stream), cancelled)

    cancelled, updated = context.shared(Cancelled), None
    if wanted[0][1].startswith(_UPDATE_START, 1):
        yield Fact("pinned", (node, job := (*txn, unpack(wanted[0][1])[1])))
        updated = partial(_updated, group, wanted[0], node, stream, context.shared(Shares)[job].changes)
    context.background(work, is_urgent=is_small)
    yield Fact("streamOpened", (node, gateway, txn, stream))


class _Tapping:
    """A stream's request for one group's changes. They are picked within the step. Many are filtered later."""

    def __init__(self, context: Context, group: Group, slot: int, scan: bytes, owner: str) -> None:
        self._group, self._slot, self._wanted, self._address = group, slot, taps.Wanted(*unpack(scan)), context.address
        used = context.shared(Usage)[group]
        used.tap = used.tap or taps.Tap(context.random.getrandbits(62))
        used.tap.read_at = context.now
        self._place, self._changes = used.tap.since(self._wanted.taps)
        self.notice = Fact("tapped", (self._address, group, owner, ID(int.from_bytes(self._wanted.stream))))
        self.is_small = (
            not any(self._wanted.feeds) if self._changes is None else sum(map(len, self._changes)) < _INLINE_MERGE_BYTES
        )

    def pieces(self, connection: sqlite3.Connection) -> Iterator[Row]:
        try:
            for batch in taps.answer(connection, self._group, self._wanted, self._place, self._changes, self._address):
                yield self._slot, batch
        except Exception as error:
            yield None, *described(error)


def _scan_tap(context: Context, event: Fact) -> Iterator[Fact]:
    node, group, txn, gateway, tag, version, ((slot, scan, *_),) = event.fields
    tapping, found = _Tapping(context, group, slot, scan, gateway), (node, version, None)
    yield tapping.notice
    if tapping.is_small:
        yield Fact("scanned", (node, group, gateway, tag, (found, list(tapping.pieces(context.read())), None)))
        return
    source, stream, cancelled = (slot, group), context.random.getrandbits(32), context.shared(Cancelled)

    def work(snapshot: sqlite3.Connection) -> Iterator[Fact]:
        pieces = tapping.pieces(snapshot)
        yield from _stream(pieces, next(pieces, None), (node, gateway, txn, source, stream), cancelled)

    context.background(work)
    yield Fact("scanned", (node, group, gateway, tag, (found, (), (source, node))))
    yield Fact("streamOpened", (node, gateway, txn, stream))


def _updated(
    group: Group, scan: Row, address: str, seed: int, kept: dict[Any, Any], snapshot: sqlite3.Connection
) -> Iterator[Row]:
    from dbops.sql import updates  # An idle node does not need the planner in memory.

    try:
        update = updates.Update(*unpack(scan[1]))
        yield scan[0], pack(list(updates.in_background(snapshot, group, update, address, seed, kept)))
    except Exception as error:
        yield None, *described(error)


@element
def ScanPinned(context: Context, event: Fact) -> Iterator[Fact]:
    """rescan(@N, Gateway, Job, G, Slot, Scan) -> a stream from the snapshot that the job holds"""
    node, gateway, job, group, slot, scan = event.fields
    share, cancelled = context.shared(Shares).get(job), context.shared(Cancelled)
    header = node, gateway, job[:-1], (slot, group), context.random.getrandbits(32)

    def work(snapshot: sqlite3.Connection | None) -> Iterator[Fact]:
        if snapshot is None:
            yield Fact("shareLost", (gateway, job))
            return
        pieces = _pieces(snapshot, group, [(slot, scan)], node)
        yield from _stream(pieces, next(pieces, None), header, cancelled)

    if share and share.snapshot:
        context.background(work, share.snapshot)
        yield Fact("streamOpened", (*header[:3], header[4]))
    else:
        yield from work(None)


@element
def ScanOwn(context: Context, event: Fact) -> Iterator[Fact]:
    """scanOwn(@N, Ticket, Gateway, Txn, Slot, Scan, Merge) -> answer(@N, Ticket, [Pieces, Streams])

    With a Merge the rows are the answer's one piece. Without, they stream, and the answer names their [Source, Sender].
    If the scan is a stage's task, the rows go to other sites, and the piece is its report.
    """
    node, ticket, gateway, txn, slot, scan, merge = event.fields
    source, stream = (slot, context.node_id), context.random.getrandbits(32)
    cancelled = context.shared(Cancelled)

    tapping = _Tapping(context, OWN_ROWS, slot, scan, gateway) if scan.startswith(_TAP_START, 1) else None
    if tapping:
        yield tapping.notice

    def perform(snapshot: sqlite3.Connection) -> Iterator[Fact]:
        task, sites = tasks.Task.read(scan), [tasks.Site(0, OWN_ROWS, stream)]
        try:
            for output in tasks.perform(snapshot, task, sites, lambda wanted, _: wanted.carried, node):
                if isinstance(output, tasks.Parcel):
                    yield Fact("parcelled", (node, output.address, (*txn, task.snapshot), *output[1:]))
                else:
                    yield Fact("answer", (node, ticket, ([(slot, pack(output))], ()) if output.rows else None))
        except Exception as error:
            yield Fact("answer", (node, ticket, ([(None, *described(error))], ())))

    def work(snapshot: sqlite3.Connection) -> Iterator[Fact]:
        pieces = tapping.pieces(snapshot) if tapping else _pieces(snapshot, OWN_ROWS, [(slot, scan)], node)
        if merge is not None:
            yield Fact("answer", (node, ticket, (_merged(merge, list(pieces)), ())))
        elif first := next(pieces, None):
            yield Fact("streamOpened", (node, gateway, txn, stream))
            yield from _stream(pieces, first, (node, gateway, txn, source, stream), cancelled)
            yield Fact("answer", (node, ticket, ((), ((source, node),))))
        else:
            yield Fact("answer", (node, ticket, None))

    context.background(perform if scan.startswith(_TASK_START, 1) else work)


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
