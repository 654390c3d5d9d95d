"""The elements that change the store: applying entries, and keeping the stored tables as the catalog says."""

from collections.abc import Iterator

from dbops.model.catalog import read_catalog
from dbops.model.schema import NEVER, Schema
from dbops.storage import changes, indexing, layout, slices
from dbops.storage.usage import Usage
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row


@element
def Durability(context: Context, event: Fact) -> Iterator[Row]:
    """boot(@N) -> keepsData(@N, IsDurable)"""
    yield context.address, context.is_durable


@element
def ApplyChanges(context: Context, event: Fact) -> None:
    """store(@N, G, [Changes, Span])"""
    _, group, (data, span) = event.fields
    usage = context.shared(Usage)
    old_count, new_count = changes.apply(context.write(deferred=True), group, data, usage.weightless)
    used = usage[group]
    if used.tap:
        used.tap.add(data)
    if used.rows is not None:
        used.rows += new_count - old_count
    if span is None:
        used.rows_written.add(max(old_count, new_count), context.now)
    else:
        used.places_read.clear()


@element
def InheritRows(context: Context, event: Fact) -> None:
    """inheritRows(@N, Lost, Heir, Catalog). A survivor that missed a move has rows that others now hold."""
    _, lost, heir, data = event.fields
    layout.move_group(context.write(), lost, heir)
    slices.drop_strays(context.write(), heir, read_catalog(data))


@element
class TidyTables:
    """tidy(@N, Catalog) -> untidy(@N), if there is more to do. It makes the stored tables match the schema."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._schema: Schema | None = None
        self._lacking: list[tuple[layout.Stored, bytes]] = []
        self._looked_at = None  # The store's own schema version then. A copy or an old entry may bring any layout.

    def __call__(self, event: Fact) -> Iterator[Row]:
        context, schema = self._context, read_catalog(event.fields[1]).schema
        looked_at, self._looked_at = self._looked_at, None  # If this call fails, the next starts afresh.
        if schema is not self._schema:
            usage = context.shared(Usage)
            usage.weightless = frozenset([table.id for table in schema.tables if table.lapses_at == NEVER])
            for used in usage.values():
                used.rows = None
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
            yield (context.address,)
