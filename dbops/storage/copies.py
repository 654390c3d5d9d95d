"""Copying a whole group in chunks, while it is being written.

The copy is fuzzy: each row is as it was at some time during the copy. Replaying the log from where it stood before
the first chunk makes it exact. Chunks go to staging tables, so the receiver keeps its old rows until the end.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import apsw

from dbops.model.catalog import Group
from dbops.model.packing import pack, unpack
from dbops.storage.changes import put_rows
from dbops.storage.layout import SLICES, Stored, drop_group, move_group, read_layout, tables_of

CHUNK_BYTES = 256 * 2**10


def read_chunk(
    connection: apsw.Connection, group: Group, position: bytes | None, size_bytes: int = 0
) -> tuple[bytes, bytes | None]:
    """The rows after `position`, or from the start, and the position after them, or None if they are the last."""
    first_table_id, last_key = unpack(position) if position else (SLICES, ())
    pieces, room = list[tuple[bytes, list[Any]]](), size_bytes or CHUNK_BYTES
    for table_id, stored in tables_of(connection, group).items():
        if table_id >= first_table_id:
            rows, reached = chunk_after(connection, stored, last_key if table_id == first_table_id else (), room)
            pieces.append((stored.layout, rows))
            if reached is not None:
                return pack(pieces), pack((table_id, reached))
            room -= len(pack(rows))
    return pack(pieces), None


def chunk_after(
    connection: apsw.Connection, stored: Stored, last_key: Sequence[Any], room_bytes: int | None = None
) -> tuple[list[Any], Sequence[Any] | None]:
    """The next rows in key order, and the last one's key, or None if the table ends before the room does."""
    rows, room = [], CHUNK_BYTES if room_bytes is None else room_bytes
    with closing(_rows_after(connection, stored, last_key)) as cursor:
        for row in cursor:
            rows.append(row)
            if (room := room - len(pack(row))) <= 0:
                return rows, [row[at] for at in read_layout(stored.layout).key]
    return rows, None


def _rows_after(connection: apsw.Connection, stored: Stored, last_key: Sequence[Any]) -> apsw.Cursor:
    layout = read_layout(stored.layout)
    columns, key = ", ".join(column.name for column in layout.columns), ", ".join(layout.key_names)
    where = f"WHERE ({key}) > ({', '.join('?' * len(last_key))})" if last_key else ""
    return connection.execute(f"SELECT {columns} FROM {stored.name} {where} ORDER BY {key}", last_key)


def _staging(group: Group) -> Group:
    return f"staging {group}"


def receive(connection: apsw.Connection, group: Group, chunk: bytes) -> None:
    for layout, rows in unpack(chunk):
        put_rows(connection, _staging(group), layout, rows)


def finish(connection: apsw.Connection, group: Group) -> None:
    move_group(connection, _staging(group), group)


def abandon(connection: apsw.Connection, group: Group) -> None:
    drop_group(connection, _staging(group))
