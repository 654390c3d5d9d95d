"""The reflection elements. They take table, fields and operators from a scan that the request carries, so that one
rule file runs any query on any schema.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import apsw

from dbops.executor.operators import through_operator
from dbops.executor.outflow import Cancelled
from dbops.executor.pieces import at_once, pieces_of, produced
from dbops.executor.shares import Shares
from dbops.model.catalog import Group
from dbops.model.errors import described
from dbops.model.packing import pack, unpack
from dbops.storage.usage import Usage
from dbops.watches.tapping import is_for_tap, scan_tap
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row

PIN = "pin"  # In place of a scan, with the number of a job: hold a snapshot for that job's tasks.

_PIN_START, _UPDATE_START = pack(PIN), pack("update")


@element
def ScanGroup(context: Context, event: Fact) -> Iterator[Fact]:
    """scan(@N, G, Txn, Gateway, Tag, Version, Scans) -> scanned(@N, G, Gateway, Tag, [Found, Pieces, Stream])

    A scan is [Slot, Scan, IsSmall, CachedVersion, Position]. Small ones are answered in Pieces, if they prove to be so.
    Otherwise `scanned` comes once the snapshot is pinned, and Stream is the [Source, Sender] of the batches.
    """
    node, group, txn, gateway, tag, version, listed = event.fields
    usage = context.shared(Usage)
    used = usage[group]
    if listed and is_for_tap(listed[0][1]):
        yield from scan_tap(context, event)
        return
    used.reads.add(1, context.now)
    used.places_read.extend([(context.now, scan[4]) for scan in listed if scan[4] is not None])
    wanted = [scan for scan in listed if scan[3] is None or scan[3] != version]
    is_small = all(scan[2] for scan in wanted)
    if is_small and (pieces := at_once(context.read(), group, wanted, node)) is not None:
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

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        yield Fact("scanned", (node, group, gateway, tag, (found, (), (source, node))))
        pieces = updated(snapshot) if updated else pieces_of(snapshot, group, wanted, node)
        batches = produced(pieces, next(pieces, None), (node, gateway, txn, source, stream), cancelled)
        yield from through_operator(wanted[0][1], batches)

    cancelled, updated = context.shared(Cancelled), None
    if wanted[0][1].startswith(_UPDATE_START, 1):
        yield Fact("pinned", (node, job := (*txn, unpack(wanted[0][1])[1])))
        updated = partial(_updated, group, wanted[0], node, stream, context.shared(Shares)[job].changes)
    context.background(cancelled.stopping(txn, work), is_urgent=is_small)
    yield Fact("streamOpened", (node, gateway, txn, stream))


def _updated(
    group: Group, scan: Row, address: str, seed: int, kept: dict[Any, Any], snapshot: apsw.Connection
) -> Iterator[Row]:
    from dbops.executor import updates  # An idle node does not need the planner in memory.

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

    def work(snapshot: apsw.Connection | None) -> Iterator[Fact]:
        if snapshot is None:
            yield Fact("shareLost", (gateway, job))
            return
        pieces = pieces_of(snapshot, group, [(slot, scan)], node)
        yield from produced(pieces, next(pieces, None), header, cancelled)

    if share and share.snapshot:
        context.background(work, share.snapshot)
        yield Fact("streamOpened", (*header[:3], header[4]))
    else:
        yield from work(None)
