"""Gives stored tables the indexes inside the fragments that the schema asks for, a chunk of rows at a time.

CREATE INDEX would sort a whole table in one step, and could run out of memory or temporary space. Instead the rows are
copied into a twin that has the index from the start, and that takes the table's place once it has them all. Until then
triggers keep the twin up to date, and queries do without the index.
"""

import apsw

from dbops.model.packing import pack, unpack
from dbops.model.schema import Schema
from dbops.storage import copies, layout
from dbops.storage.batches import marks
from dbops.storage.changes import Row
from dbops.storage.layout import Stored, read_layout

_CHUNK_ROWS = 4000
# In the store, so that it is undone together with its chunk, and a build goes on after a restart.
_PROGRESS = "CREATE TABLE IF NOT EXISTS twin_progress (twin TEXT PRIMARY KEY, last_key BLOB NOT NULL)"


def advance(connection: apsw.Connection, stored: Stored, wanted: bytes) -> bool:
    """Copy one chunk of a table that lacks an index of the layout `wanted`. Returns whether that was the last."""
    twin = layout.find(connection, layout.twin_of(stored), read_layout(wanted).table_id)
    if twin is None or twin.layout != wanted:
        twin = _new_twin(connection, stored, wanted)
    reached = connection.execute("DELETE FROM twin_progress WHERE twin = ? RETURNING last_key", (twin.name,)).get
    where, values, last_key = _chunk_after(connection, stored, unpack(reached), copies.CHUNK_BYTES)
    names = ", ".join(column.name for column in read_layout(stored.layout).columns)
    connection.execute(f"REPLACE INTO {twin.name} ({names}) SELECT {names} FROM {stored.name} WHERE {where}", values)
    if last_key is None:
        layout.replace_by_twin(connection, stored)
    else:
        connection.execute("INSERT INTO twin_progress VALUES (?, ?)", (twin.name, pack(last_key)))
    return last_key is None


def empty_trash(connection: apsw.Connection, stored: Stored) -> None:
    """Delete one chunk of a table that was too large to drop in one step."""
    where, values, last_key = _chunk_after(connection, stored, (), 4 * copies.CHUNK_BYTES)  # It writes none.
    if last_key is None:
        layout.destroy(connection, stored)
    else:
        connection.execute(f"DELETE FROM {stored.name} WHERE {where}", values)


def _chunk_after(connection: apsw.Connection, stored: Stored, reached: Row, room: int) -> tuple[str, Row, Row | None]:
    """A condition for the next rows, its parameters, and their last key unless the table ends. No row is fetched."""
    found = read_layout(stored.layout)
    key, given = ", ".join(found.key_names), marks(len(found.key))
    after = f"({key}) > {given}" if reached else "1"
    rest, names = f"FROM {stored.name} WHERE {after} ORDER BY {key}", [column.name for column in found.columns]
    sizes = ", ".join(f"octet_length({name}) AS {name}_size" for name in names)  # That does not read a long value.
    sums = f"SELECT {', '.join(f'total({name}_size)' for name in names)} FROM (SELECT {sizes} {rest} LIMIT ?)"
    count = _CHUNK_ROWS
    while count > 1:
        (totals,) = connection.execute(sums, (*reached, count))
        if sum(totals) <= room:
            break
        count = max(int(count * 0.9 * room / sum(totals)), 1)
    for last_key in connection.execute(f"SELECT {key} {rest} LIMIT 1 OFFSET ?", (*reached, count - 1)).fetchall():
        return f"{after} AND ({key}) <= {given}", (*reached, *last_key), last_key
    return after, reached, None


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
    connection.execute(f"{_PROGRESS}; REPLACE INTO twin_progress VALUES (?, ?)", (twin, pack(())))
    return Stored(twin, wanted)
