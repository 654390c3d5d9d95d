"""The elements that change the store: applying entries, and keeping the stored tables as the catalog says."""

from collections.abc import Iterator
from typing import Any

import apsw

from dbops.model.catalog import Group, read_catalog
from dbops.model.schema import Schema
from dbops.storage import changes, indexing, layout, patches, slices, staging
from dbops.storage.overlays import Overlays
from dbops.storage.pacing import Traffic
from dbops.storage.patches import Patch
from dbops.storage.usage import Usage
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row

_TAPPED_BYTES = 2 * 2**20


@element
def Durability(context: Context, event: Fact) -> Iterator[Row]:
    """boot(@N) -> keepsData(@N, IsDurable)"""
    yield context.address, context.is_durable


@element
def ApplyChanges(context: Context, event: Fact) -> None:
    """store(@N, G, [Changes, Beside])
    saveSlice(@N, G, Txn, Number, Slice), settleSlice(@N, G, Txn, Number, IsCommitted, Portion),
    closeOverlay(@N, G, Txn)
    """
    store, group = context.write(deferred=True), event.fields[1]
    layout.remember(store)
    match event.name, event.fields[2:]:
        case "store", [[data, beside]]:
            _apply(context, group, data, beside)
        case "saveSlice", [txn, number, piece]:
            staging.save(store, group, txn, number, staging.Slice(*piece))
        case "settleSlice", [txn, number, is_committed, [portion, portions]]:
            if is_committed and (piece := staging.read(store, group, txn, number)):  # A snapshot may be ahead of it.
                _apply(context, group, patches.portion_of(piece.changes, portion, portions), None)
            if portion == portions:
                staging.delete(store, group, txn, number)
        case "closeOverlay", [txn]:
            context.shared(Overlays).close(store, group, txn)


def _apply(context: Context, group: Group, data: bytes, beside: object) -> None:
    store, usage, written = context.write(deferred=True), context.shared(Usage), 0
    used, listed = usage[group], patches.read(data)
    if used.tap and not any(isinstance(change, Patch) for change in listed):
        used.tap.add(data)
    elif used.tap:
        _tap_patch(store, group, used.tap, *listed)
    for change in listed:
        old_count, new_count = patches.apply(store, group, change)
        if (table_id := layout.read_layout(change.layout).table_id) not in usage.weightless:
            written += max(old_count, new_count)
            used.count(table_id, None if patches.clears(change) else new_count - old_count)
    if beside is None:
        used.rows_written.add(written, context.now)
    else:
        used.places_read.clear()


def _tap_patch(store: apsw.Connection, group: Group, tap: Any, patch: Any) -> None:
    """A patch is the only change of its slice. Standing queries need its images, or else must read all again."""
    if images := patches.as_images(store, group, patch, _TAPPED_BYTES):
        tap.add(changes.pack_changes([images]))
    else:
        tap.skip()


@element
def InheritRows(context: Context, event: Fact) -> None:
    """inheritRows(@N, Lost, Heir, Catalog). A survivor that missed a move has rows that others now hold."""
    _, lost, heir, data = event.fields
    layout.move_group(context.write(), lost, heir)
    staging.settle_all(context.write(), heir)
    slices.drop_strays(context.write(), heir, read_catalog(data))


@element
class TidyTables:
    """tidy(@N, Catalog) -> untidy(@N, Pause), if there is more to do. It makes the stored tables match the schema."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._schema: Schema | None = None
        self._lacking: list[tuple[layout.Stored, bytes]] = []
        self._looked_at = None  # The store's own schema version then. A copy or an old entry may bring any layout.

    def __call__(self, event: Fact) -> Iterator[Row]:
        context, schema = self._context, read_catalog(event.fields[1]).schema
        looked_at, self._looked_at = self._looked_at, None  # If this call fails, the next starts afresh.
        if schema is not self._schema:
            context.shared(Overlays).drop_unused(context.write(deferred=True))
            context.shared(Usage).follow(schema, context.read())
        if schema is not self._schema or looked_at != context.read().pragma("schema_version"):
            store = context.write(deferred=True)
            layout.drop_tables_except(store, schema.by_id, schema.next_table_id)
            self._lacking = indexing.lacking_indexes(store, schema)
        if self._lacking and indexing.advance(context.write(), *self._lacking[-1]):
            self._lacking.pop()
        if trash := layout.in_trash(context.read()):
            indexing.empty_trash(context.write(), trash[0])
        self._schema, self._looked_at = schema, context.read().pragma("schema_version")
        if self._lacking or trash:
            yield context.address, context.shared(Traffic).pause_s(context.now)
