"""CheckWrite: a participant's last look at a write, under its locks. What passes cannot fail when it is applied."""

from bisect import bisect_right
from collections.abc import Iterator

from dbops.executor import keyed_updates
from dbops.executor.executions import Executions
from dbops.model.catalog import Group
from dbops.model.packing import concatenated
from dbops.storage import changes, patches, staging
from dbops.storage.changes import Change, pack_changes
from dbops.storage.overlays import Overlays
from dbops.storage.pacing import SHORT_BYTES, SLICE_TURNS, Traffic
from dbops.storage.patches import Patch
from dbops.storage.staging import Slice
from dbops.storage.usage import Usage
from dbops.txn.requests import (
    KeyedUpdates,
    NewSpan,
    Replacements,
    RowImages,
    SentSlice,
    Slicing,
    SpooledSlice,
    TrimmedSlice,
    WithCommand,
    Write,
    read_write,
)
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row


@element
def CheckWrite(context: Context, event: Fact) -> Iterator[Fact]:
    """checkWrite(@N, G, Txn, Write, Tag) -> writeChecked(@N, G, Txn, Changes, Tag), with null if it collides.

    A slice that passes gives sliceChecked(@N, G, Txn, Number, Slice, Tag, Pause) instead, and overlay(@N, G, Txn).
    """
    node, group, txn, fact, tag = event.fields
    context.shared(Usage)[group].writes.add(1, context.now)
    write, traffic = read_write(fact), context.shared(Traffic)
    if isinstance(write, Slicing) and (piece := _to_stage(context, group, txn, write)):
        yield Fact("overlay", (node, group, txn))
        traffic.writers.append(txn)
        pause_s = traffic.pause_s(context.now, SLICE_TURNS)
        yield Fact("sliceChecked", (node, group, txn, write.number, tuple(piece), tag, pause_s))
        return
    is_large = isinstance(write, NewSpan) or (isinstance(write, RowImages) and len(write.changes) > SHORT_BYTES)
    if not (is_large or txn in traffic.writers):
        traffic.append(context.now)
    data = _to_log(context, group, txn, write)
    beside = write.span if isinstance(write, NewSpan) else write.command if isinstance(write, WithCommand) else None
    yield Fact("writeChecked", (node, group, txn, data and (data, beside), tag))


def _to_log(context: Context, group: Group, txn: Row, write: Write | None) -> bytes | None:
    match write:
        case RowImages(data, guesses):
            return None if guesses and _collides(context, group, txn, guesses) else data
        case Replacements(data):
            return changes.with_old_rows(context.read(), group, data)
        case NewSpan(data):
            return data
        case WithCommand(inner):
            return _to_log(context, group, txn, read_write(inner)) if inner else pack_changes([])
        case KeyedUpdates(updates, beside):
            if (computed := keyed_updates.computed(context, group, updates)) is None:
                return None
            if not beside:
                return pack_changes(computed)
            others = _to_log(context, group, txn, read_write(beside))
            return others and concatenated([others, pack_changes(computed)])
    return None


def _collides(context: Context, group: Group, txn: Row, guesses: bytes) -> bool:
    return changes.any_present(context.read(), context.shared(Overlays).seen_by(group, txn), guesses)


def _to_stage(context: Context, group: Group, txn: Row, write: Slicing) -> Slice | None:
    """It brings the overlay up to date too."""
    overlays = context.shared(Overlays)
    match write:
        case SentSlice(_, statements, data, guesses, is_overlaid):
            if guesses and _collides(context, group, txn, guesses):
                return None
            if is_overlaid:
                overlays.put(context.write(deferred=True), group, txn, patches.read(data))
            return Slice(statements, data)
        case SpooledSlice(_, statement, execution, place):
            if held := context.shared(Executions).get((*txn, execution)):
                return Slice([statement], *held.slices[group].batches([place]))
        case TrimmedSlice(number, mark, is_replayed, is_undone):
            if piece := staging.read(context.read(), group, txn, number):
                count, listed = bisect_right(piece.statements, mark), patches.read(piece.changes)
                if is_replayed or is_undone:
                    changed = listed[:count] if is_replayed else map(_undoing, reversed(listed[count:]))
                    overlays.put(context.write(deferred=True), group, txn, changed)
                return Slice(piece.statements[:count], pack_changes(listed[:count]))
    return None


def _undoing(change: Change | Patch) -> Change:
    assert isinstance(change, Change)
    return Change(change.layout, change.new_rows, change.old_rows)
