"""Finding expired rows in this node's store, through the index on their time."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from dbops.model.catalog import Group, read_catalog
from dbops.model.packing import pack
from dbops.model.positions import groups_of
from dbops.planner.consequences import may_have_consequences
from dbops.storage import layout
from dbops.storage.times import seconds_of
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row

_MAX_ROWS, _MAX_BYTES = 2000, 2**20  # For one transaction.


class _Bookmarks(dict[tuple[Group, int], Row]):
    """Where a sweep goes on, so that rows which a trigger or a foreign key keeps do not hide those behind them."""


@function
def f_mortalTables(catalog: bytes) -> list[int]:
    return [table.id for table in read_catalog(catalog).schema.published if table.ttl is not None]


@function
def f_groupsOf(data: bytes, table_id: int) -> Sequence[Group]:
    catalog = read_catalog(data)
    table = catalog.schema.by_id.get(table_id)
    return groups_of(catalog, table) if table else ()


@element
def FindExpired(context: Context, event: Fact) -> Iterator[Row]:
    """findExpired(@N, G, Table, Catalog) -> overdue(@N, G, Table, Keys, HasMore), the oldest first, if any"""
    node, group, table_id, catalog = event.fields
    table = (schema := read_catalog(catalog).schema).by_id.get(table_id)
    if not table or table.ttl is None or not (stored := layout.find(context.read(), group, table_id)):
        return
    found = layout.read_layout(stored.layout)
    if ((table.ttl_column, layout.BY_TIME),) not in found.indexes:
        return  # It is being built.
    time = seconds_of(f"c{table.ttl_column}")
    bookmarks: _Bookmarks = context.shared(_Bookmarks)
    order, after = ", ".join([time, *found.key_names]), bookmarks.pop((group, table_id), ())
    resumed = f" AND {time} >= ?2 AND ({order}) > (?2{', ?' * len(found.key)})" * bool(after)
    query = f"SELECT *, {time} FROM {stored.name} WHERE {time} <= ?{resumed} ORDER BY {order}"
    keys: list[Row] = []
    size_bytes, has_more = 0, False
    with closing(context.read().execute(query, (context.system_time - table.ttl, *after))) as cursor:
        for row in cursor:
            size_bytes += len(pack(row))
            if has_more := bool(keys) and (len(keys) == _MAX_ROWS or size_bytes > _MAX_BYTES):
                break
            keys.append(tuple([row[at] for at in found.key]))
            after = row[-1], *keys[-1]
    if has_more and may_have_consequences(schema, table):
        bookmarks[group, table_id] = after
    if keys:
        yield node, group, table_id, pack(keys), has_more
