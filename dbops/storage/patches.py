"""Patches: changes of many rows that carry no more than it takes to apply them. Slices hold them, so this is a stored
format.

A patch has no old rows, and an update has only the columns that it sets. Its rows are one packed batch, which goes
unread from where it is made to where it is applied.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import apsw

from dbops.model.catalog import Group
from dbops.model.packing import items_of, length, pack, part_of, unpack
from dbops.storage import changes, layout
from dbops.storage.batches import execute_rows, marks
from dbops.storage.changes import Change, Row, own_shape
from dbops.storage.layout import Overlaid, read_layout

INSERT, UPDATE, DELETE, CLEAR = range(4)

_KEYS_AT_ONCE = 256


class Patch(NamedTuple):
    layout: bytes
    action: int
    places: Sequence[int] = ()  # Of the columns that its rows have. In an update or a delete, the key's come first.
    rows: bytes = pack(())
    is_run: bool = False  # An insert of a new index's entries, in any order. One that is there already stays.

    @property
    def names(self) -> list[str]:
        columns = read_layout(self.layout).columns
        return [columns[at].name for at in self.places]


def read(data: bytes) -> list[Change | Patch]:
    return [Change(*each) if len(each) == len(Change._fields) else Patch(*each) for each in unpack(data)]


def clears(change: Change | Patch) -> bool:
    return isinstance(change, Patch) and change.action == CLEAR


def portion_of(data: bytes, number: int, count: int) -> bytes:
    """Of a slice's changes, counted from 1. Only a patch's rows can be divided, and anything else is in the last."""
    if count > 1 and length(data) == 1 and length(data[1:2]) == len(Patch._fields):
        patch = Patch(*unpack(data)[0])
        if total := length(patch.rows):
            rows = part_of(patch.rows, total * (number - 1) // count, total * number // count)
            return changes.pack_changes([patch._replace(rows=rows)])
    return data if number == count else changes.pack_changes(())


def apply(connection: apsw.Connection, group: Group, change: Change | Patch) -> tuple[int, int]:
    """Returns how many rows it takes out and puts in. For a CLEAR, that is not known.

    As with row images, a log can be replayed over a state that is newer: if an update then makes up a row that is
    gone, the deletion is yet to be replayed.
    """
    if isinstance(change, Change):
        changes.put_rows(connection, group, change.layout, change.new_rows, change.old_rows)
        return len(change.old_rows), len(change.new_rows)
    table_id, count = read_layout(change.layout).table_id, length(change.rows)
    if change.action == CLEAR:
        if stored := layout.find(connection, group, table_id):
            layout.drop(connection, stored)
        layout.ensure(connection, group, change.layout)
    elif change.is_run:  # Unlike a REPLACE this cannot abort, so SQLite keeps no journal for each statement.
        into = f"{layout.ensure(connection, group, change.layout)} ({', '.join(change.names)})"
        insert = f"INSERT OR IGNORE INTO {into} VALUES {marks(len(change.places))}"
        execute_rows(connection, insert, sorted(unpack(change.rows)))
    elif change.action == INSERT:
        changes.replace_rows(connection, group, change.layout, items_of(change.rows))
    elif change.action == DELETE:
        changes.delete_keys(connection, group, change.layout, unpack(change.rows))
    else:
        _update(connection, group, change)
    return count * (change.action != INSERT), count * (change.action != DELETE)


def _update(connection: apsw.Connection, group: Group, patch: Patch) -> None:
    found, names = read_layout(patch.layout), patch.names
    stored = layout.Stored(layout.ensure(connection, group, patch.layout), patch.layout)
    settings = ", ".join(f"{name} = excluded.{name}" for name in names[len(found.key) :])
    for table in filter(None, [stored, layout.find(connection, layout.twin_of(stored), found.table_id)]):
        insert = f"INSERT INTO {table.name} ({', '.join(names)}) VALUES {marks(len(names))}"
        execute_rows(connection, f"{insert} ON CONFLICT DO UPDATE SET {settings}", items_of(patch.rows))


def guesses_of(inserting: bytes) -> bytes:
    """That the keys of the one patch in these changes are free."""
    patch = Patch(*unpack(inserting)[0])
    found, rows = read_layout(patch.layout), unpack(patch.rows)
    return changes.pack_guesses([changes.guess_for(found, rows)])


def keys_in(patch: Patch) -> Sequence[Row]:
    """Of an update or a delete."""
    rows, width = unpack(patch.rows), len(read_layout(patch.layout).key)
    return rows if patch.action == DELETE else list(map(itemgetter(slice(width)), rows))


@lru_cache(maxsize=256)
def at_keys(rows: str, packed_layout: bytes, count: int) -> str:
    """A query of those of these whole rows that have one of so many keys."""
    return f"SELECT * FROM ({rows}) WHERE {changes.among_keys(packed_layout, count)}"


def as_images(connection: apsw.Connection, seen: Group | Overlaid, patch: Patch, most_bytes: int) -> Change | None:
    """Of a patch that has yet to be applied. None if those would take more room, or if it is a CLEAR."""
    room = most_bytes - len(patch.rows)
    if patch.action == CLEAR or room < 0:
        return None
    if patch.action == INSERT:
        return Change(patch.layout, (), unpack(patch.rows))
    key, keys, old_rows = read_layout(patch.layout).key, keys_in(patch), []
    source, step = layout.source(connection, seen, own_shape(patch.layout)), max(_KEYS_AT_ONCE // len(key), 1)
    for some in (keys[at : at + step] for at in range(0, len(keys), step)):
        values = [value for each in some for value in each]
        with closing(connection.execute(at_keys(source, patch.layout, len(some)), values)) as cursor:
            for row in cursor:
                old_rows.append(row)
                if (room := room - len(pack(row))) < 0:
                    return None
    if patch.action == DELETE:
        return Change(patch.layout, old_rows, ())
    updates = {row[: len(key)]: row for row in unpack(patch.rows)}

    def updated(old: Row) -> list[Any]:
        values = dict(zip(patch.places, updates.get(tuple([old[at] for at in key]), ()), strict=False))
        return [values.get(at, value) for at, value in enumerate(old)]

    return Change(patch.layout, old_rows, list(map(updated, old_rows)))
