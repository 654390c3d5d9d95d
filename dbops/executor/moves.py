"""Moving a border between fragments, as an ordinary transaction.

It deletes a slice from one fragment, inserts it into the next, and gives both a new span. So a crash of any party
leaves all of that done or none, and no reader sees a row twice or not at all. A *spare* fragment has no span: shifting
rows into one splits the donor, and shifting all of a fragment's rows away makes it one.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from dbops.cluster.pace import BUSY_BYTES, Pace
from dbops.model.catalog import Catalog, SpanChange
from dbops.model.needs import EXCLUSIVE, WHOLE, WRITING, Attempt, Commit, Fetch, Lock, Part, Read, Refresh, Steps
from dbops.model.packing import unpack
from dbops.model.requests import request
from dbops.storage.changes import Change, pack_changes
from dbops.storage.layout import layout_of
from dbops.storage.pacing import Traffic
from dbops.storage.slices import Cut, Slice
from dbops.txn.requests import NewSpan, part_for

_EXCLUSIVE, _WRITING = (Lock(WHOLE, EXCLUSIVE),), (Lock(WHOLE, WRITING),)


class Moved(NamedTuple):
    rows: int = 0
    is_partial: bool = False
    is_blocked: bool = False
    is_void: bool = False  # The move no longer fits the table, and nothing was done.


_VOID = Moved(is_void=True)


def _is_current(attempt: Attempt, number: int, span_epoch: int, *others: int) -> Steps[bool]:
    """False if the fragment has changed since the move was planned. If the catalog lags, its leader will refuse."""
    asked_at = attempt.clock()
    yield Refresh()  # In an older catalog, the receiver may not yet be a spare or a neighbour.
    attempt.shared(Pace).note_round_trip(attempt.clock() - asked_at)
    fragments = attempt.catalog.fragments
    return all(each in fragments for each in (number, *others)) and fragments[number].span_epoch <= span_epoch


def _part(catalog: Catalog, number: int, changes: list[Change], spans: list[SpanChange]) -> Part:
    return part_for(number, _WRITING, NewSpan(pack_changes(changes), (catalog.fragments[number].span_epoch + 1, spans)))


@request("db::shift", "balancing: moving rows between fragments")
def shift(
    attempt: Attempt, donor: int, span_epoch: int, receiver: int, rows: int | None, at: bytes | None
) -> Steps[Moved]:
    """Move about so many rows, or those on one side of `at`, or with neither all, as far as one slice goes."""
    if not (yield from _is_current(attempt, donor, span_epoch, receiver)):
        return _VOID
    catalog = attempt.catalog
    giving, taking = catalog.fragments[donor], catalog.fragments[receiver]
    tables = {table.id: table for table in catalog.schema.tables if table.family == giving.family}
    order = catalog.fragments_of(next(iter(tables.values())))
    if giving.start is None or (receiver in order and abs(order.index(receiver) - order.index(donor)) != 1):
        return _VOID
    if at is not None and (at <= giving.start or catalog.fragment_at(next(iter(tables.values())), at) != donor):
        return _VOID
    is_upper = taking.start > giving.start if taking.start is not None else True if at is None else None
    schema = replace(catalog.schema, tables=tuple(tables.values()), views=())
    batches: list[bytes] = []
    pace = attempt.shared(Pace)
    most_bytes = pace.slice_bytes(donor, receiver, attempt.clock())
    if attempt.shared(Traffic).is_busy(attempt.clock()):
        most_bytes = min(most_bytes, BUSY_BYTES)
    wanted = Slice(schema.to_plain(), is_upper, rows, at, most_bytes)
    yield Fetch([Read(donor, _EXCLUSIVE, wanted, batches.append)], False)
    cut = Cut(*unpack(batches.pop())[1])
    if cut.is_blocked and cut.at is None:
        yield Commit(())
        return Moved(is_blocked=True)

    moved: dict[int, list[Any]] = {}
    for table_id, batch in map(unpack, batches):
        moved.setdefault(table_id, []).extend(unpack(batch))
    starts: tuple[bytes | None, bytes | None]
    if cut.at is None:
        starts = None, giving.start if taking.start is None else min(giving.start, taking.start)
    elif cut.is_upper:
        starts = giving.start, cut.at
    else:
        starts = cut.at, giving.start if taking.start is None else taking.start
    spans = [
        SpanChange(donor, giving.span_epoch + 1, starts[0]),
        SpanChange(receiver, taking.span_epoch + 1, starts[1]),
    ]
    out = [Change(layout_of(tables[table_id]), some, ()) for table_id, some in moved.items()]
    into = [Change(layout, (), some) for layout, some, _ in out]
    locked_at = attempt.clock()
    yield Commit([_part(catalog, donor, out, spans), _part(catalog, receiver, into, spans)])
    if cut.is_partial:
        pace.note_slice(donor, receiver, sum(map(len, batches)), attempt.clock() - locked_at, attempt.clock())
    return Moved(sum(map(len, moved.values())), cut.is_partial, cut.is_blocked)


@request("db::retire", "balancing: removing an unused fragment")
def retire(attempt: Attempt, spare: int) -> Steps[Moved]:
    """Through the spare's own log, so that a shift into it which is still under way cannot commit afterwards."""
    fragment = attempt.catalog.fragments.get(spare)
    if fragment and fragment.start is None:
        yield Commit([_part(attempt.catalog, spare, [], [SpanChange(spare, fragment.span_epoch + 1, None, True)])])
    return Moved()
