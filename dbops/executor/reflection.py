"""The reflection elements. They take table, fields and operators from a scan that the request carries, so that one
rule file runs any query on any schema.
"""

from collections.abc import Iterator

import apsw

from dbops.executor.executions import Executions
from dbops.executor.pieces import Stream, at_once, opened, pieces_of
from dbops.model.brief import LINEAR, budget_for
from dbops.storage.pacing import Traffic
from dbops.storage.scans import Visit, stoppable
from dbops.storage.usage import Usage
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact


@element
def ServeScan(context: Context, event: Fact) -> Iterator[Fact]:
    """scan(@N, G, Txn, Gateway, Tag, Version, Scans) -> scanned(@N, G, Gateway, Tag, [Found, Pieces, Stream])

    A scan is [Slot, Request, IsSmall, CachedVersion, Position]. Small ones are answered in Pieces, if they prove to be
    so. Otherwise `scanned` comes once the snapshot is pinned, and Stream is the [Source, Sender] of the batches.
    """
    node, group, txn, gateway, tag, version, listed = event.fields
    wanted = [scan for scan in listed if scan[3] is None or scan[3] != version]
    visit = Visit(context, group, txn, gateway, all(scan[2] for scan in wanted))
    readers = opened(visit, wanted)
    yield from visit.notices
    usage = context.shared(Usage)
    used, pieces = usage[group], None
    if visit.is_load:
        used.reads.add(1, context.now)
        used.places_read.extend([(context.now, scan[4]) for scan in listed if scan[4] is not None])
    if visit.is_small:
        context.shared(Traffic).append(context.now)
        pieces = at_once(context.read(), readers, min([budget_for(scan[1]) for scan in wanted], default=LINEAR))
    found = node, version, usage.rows(group, context.read()) if pieces is None and visit.is_load else used.rows
    if pieces is None and all(isinstance(reader, list) for _, reader in readers):
        pieces = list(pieces_of(context.read(), readers))
    if pieces is not None:
        yield Fact("scanned", (node, group, gateway, tag, (found, pieces, None)))
        return
    stream = Stream(visit, wanted[0][0], group)
    scanned = Fact("scanned", (node, group, gateway, tag, (found, (), stream.about)))

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        if visit.is_consistent:
            yield scanned
        with stoppable(snapshot, stream.is_ended):
            yield from stream.batches(pieces_of(snapshot, readers))

    context.background(work, is_urgent=visit.is_small)
    yield from [stream.held] if visit.is_consistent else [stream.held, scanned]


@element
def ScanPinned(context: Context, event: Fact) -> Iterator[Fact]:
    """rescan(@N, Txn, Pinning, Gateway, G, Slot, Request) -> a stream from the snapshot of the execution Pinning"""
    node, txn, pinning, gateway, group, slot, request = event.fields
    visit, execution = Visit(context, group, txn, gateway), context.shared(Executions).get((*txn, pinning))
    readers, stream = opened(visit, [(slot, request)]), Stream(visit, slot, group)
    lost = [Fact("snapshotLost", (gateway, txn, node))]

    def work(snapshot: apsw.Connection | None) -> Iterator[Fact]:
        yield from lost if snapshot is None else stream.batches(pieces_of(snapshot, readers))

    if execution and execution.snapshot:
        context.background(work, execution.snapshot)
        yield stream.held
    else:
        yield Fact("executionLost", (gateway, txn, pinning, node))
