"""The reflection elements. They take table, fields and operators from a scan that the request carries, so that one
rule file runs any query on any schema.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import apsw

from dbops.executor.executions import Executions
from dbops.executor.outflow import Cancelled
from dbops.executor.pieces import at_once, opened, pieces_of, produced
from dbops.model.brief import LINEAR, budget_for
from dbops.storage import samples, scans, slices
from dbops.storage.scans import Visit
from dbops.storage.usage import Usage
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact


class _Old:
    def __init__(self, run: Any, wanted: Any, *fields: Any) -> None:
        self._run, self._wanted = run, wanted("", *fields)

    def open(self, visit: Visit) -> Any:
        return lambda connection: self._run(connection, visit.group, self._wanted)


if hasattr(samples, "KIND"):
    scans._KINDS.setdefault("sample", partial(_Old, samples.take, samples.Wanted))
if hasattr(slices, "KIND"):
    scans._KINDS.setdefault("slice", partial(_Old, slices.cut_slice, slices.Wanted))


@element
def ScanGroup(context: Context, event: Fact) -> Iterator[Fact]:
    """scan(@N, G, Txn, Gateway, Tag, Version, Scans) -> scanned(@N, G, Gateway, Tag, [Found, Pieces, Stream])

    A scan is [Slot, Scan, IsSmall, CachedVersion, Position]. Small ones are answered in Pieces, if they prove to be so.
    Otherwise `scanned` comes once the snapshot is pinned, and Stream is the [Source, Sender] of the batches.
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
        pieces = at_once(context.read(), readers, min([budget_for(scan[1]) for scan in wanted], default=LINEAR))
    found = node, version, usage.rows(group, context.read()) if pieces is None and visit.is_load else used.rows
    if pieces is None and all(isinstance(reader, list) for _, reader in readers):
        pieces = list(pieces_of(context.read(), readers))
    if pieces is not None:
        yield Fact("scanned", (node, group, gateway, tag, (found, pieces, None)))
        return
    source, stream, cancelled = (wanted[0][0], group), context.random.getrandbits(32), context.shared(Cancelled)

    def work(snapshot: apsw.Connection) -> Iterator[Fact]:
        yield Fact("scanned", (node, group, gateway, tag, (found, (), (source, node))))
        pieces = pieces_of(snapshot, readers)
        yield from visit.through(produced(pieces, next(pieces, None), (node, gateway, txn, source, stream), cancelled))

    context.background(cancelled.stopping(txn, work), is_urgent=visit.is_small)
    yield Fact("streamOpened", (node, gateway, txn, stream))


@element
def ScanPinned(context: Context, event: Fact) -> Iterator[Fact]:
    """rescan(@N, Gateway, Job, G, Slot, Scan) -> a stream from the snapshot that the job holds"""
    node, gateway, job, group, slot, scan = event.fields
    share, cancelled = context.shared(Executions).get(job), context.shared(Cancelled)
    readers = opened(Visit(context, group, job[:-1], gateway), [(slot, scan)])
    header = node, gateway, job[:-1], (slot, group), context.random.getrandbits(32)

    def work(snapshot: apsw.Connection | None) -> Iterator[Fact]:
        if snapshot is None:
            yield Fact("shareLost", (gateway, job))
            return
        pieces = pieces_of(snapshot, readers)
        yield from produced(pieces, next(pieces, None), header, cancelled)

    if share and share.snapshot:
        context.background(work, share.snapshot)
        yield Fact("streamOpened", (*header[:3], header[4]))
    else:
        yield from work(None)
