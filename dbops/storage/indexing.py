"""Gives stored tables the indexes inside the fragments that the schema asks for, a chunk of rows at a time.

CREATE INDEX would sort a whole table in one step, and could run out of memory or temporary space. Instead the rows are
copied into a twin that has the index from the start, and that takes the table's place once it has them all. Until then
triggers keep the twin up to date, and queries do without the index.
"""

from collections.abc import Sequence
from typing import Any

import apsw

from dbops.sql.schema import Schema
from dbops.storage import layout
from dbops.storage.changes import put_rows
from dbops.storage.copies import CHUNK_BYTES, rows_after
from dbops.storage.layout import Stored, read_layout
from dbops.storage.packing import pack


class Indexing:
    def __init__(self) -> None:
        self._reached: dict[Stored, Sequence[Any]] = {}  # The last key in each twin. After a restart it starts again.

    def advance(self, connection: apsw.Connection, stored: Stored, wanted: bytes) -> bool:
        """Copy one chunk of a table that lacks an index of the layout `wanted`. Returns whether that was the last."""
        twin = layout.find(connection, layout.twin_of(stored), read_layout(wanted).table_id)
        reached, self._reached = self._reached, {}  # If this chunk is undone, so may the twin be.
        if twin is None or twin.layout != wanted:
            twin, reached = _new_twin(connection, stored, wanted), {}
        rows, room = [], CHUNK_BYTES
        for row in rows_after(connection, stored, reached.get(twin, ())):
            rows.append(row)
            if (room := room - len(pack(row))) <= 0:
                break
        put_rows(connection, layout.twin_of(stored), stored.layout, rows)
        if room > 0:
            layout.replace_by_twin(connection, stored)
        else:
            self._reached = {twin: [rows[-1][at] for at in read_layout(stored.layout).key]}
        return room > 0


def lacking_indexes(connection: apsw.Connection, schema: Schema) -> list[tuple[Stored, bytes]]:
    """Drops the indexes that are no longer wanted. Returns the tables that lack one, with the layouts to give them."""
    found = []
    for stored in layout.tables_in_use(connection):
        has = read_layout(stored.layout)
        if (table := schema.by_id.get(has.table_id)) is None:
            continue
        wanted = layout.layout_of(table)
        if has.indexes != (indexes := read_layout(wanted).indexes):
            stored = layout.alter(connection, stored, wanted, [each for each in indexes if each in has.indexes])
        if read_layout(stored.layout).indexes != indexes:
            found.append((stored, pack(read_layout(stored.layout)._replace(indexes=indexes))))
        else:
            layout.drop_group(connection, layout.twin_of(stored))
    return found


def _new_twin(connection: apsw.Connection, stored: Stored, wanted: bytes) -> Stored:
    layout.drop_group(connection, layout.twin_of(stored))
    twin, found = layout.ensure(connection, layout.twin_of(stored), wanted), read_layout(wanted)
    new = ", ".join(f"new.{column.name}" for column in found.columns)
    key, old_key = ", ".join(found.key_names), ", ".join(f"old.{name}" for name in found.key_names)
    connection.execute(
        f"CREATE TRIGGER {twin}_insert AFTER INSERT ON {stored.name} BEGIN REPLACE INTO {twin} VALUES ({new}); END;"
        f"CREATE TRIGGER {twin}_delete AFTER DELETE ON {stored.name} "
        f"BEGIN DELETE FROM {twin} WHERE ({key}) = ({old_key}); END"
    )
    return Stored(twin, wanted)
