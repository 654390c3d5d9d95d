"""What a write does to one group, as old and new row images. The log holds them, so this is a stored format."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, filterfalse
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.model.catalog import Group
from dbops.model.errors import MAX_ROW_BYTES
from dbops.model.packing import pack, unpack
from dbops.model.schema import all_equal
from dbops.storage.batches import execute_rows, marks
from dbops.storage.layout import Layout, Overlaid, Shape, Stored, ensure, find, read_layout, source, unchanged_in

Row: TypeAlias = Sequence[Any]

_PROBE_KEYS = 64  # Keys looked up by one statement. A fixed number keeps that statement prepared.
_FEW_ROWS = 32
_MAX_PARAMETERS = 32_766


class Change(NamedTuple):
    """The old rows go, then the new ones come. An update is in both."""

    layout: bytes
    old_rows: Sequence[Row]
    new_rows: Sequence[Row]


class Guess(NamedTuple):
    table_id: int
    keys: Sequence[Row]  # Or their starts, all of one length.


def pack_changes(changes: Sequence[tuple[Any, ...]]) -> bytes:
    """Each is a Change, or in a slice maybe a Patch."""
    return pack(changes)


def pack_guesses(guesses: Sequence[Guess]) -> bytes:
    return pack(guesses)


def put_rows(
    connection: apsw.Connection, group: Group, layout: bytes, rows: Sequence[Row], old_rows: Sequence[Row] = ()
) -> None:
    """Each key ends as its image says, whatever it held. So a log can be replayed over a state that is newer."""
    if old_rows and (gone := deleted_keys(layout, old_rows, rows)):
        delete_keys(connection, group, layout, gone)
        if not rows:
            return
    replace_rows(connection, group, layout, rows)


def replace_rows(connection: apsw.Connection, group: Group, layout: bytes, rows: Iterable[Row]) -> None:
    sql = _replace(ensure(connection, group, layout), layout)
    if isinstance(rows, tuple) and len(rows) < _FEW_ROWS:
        connection.executemany(sql, rows)
    else:
        execute_rows(connection, sql, rows)


def delete_keys(connection: apsw.Connection, group: Group, layout: bytes, keys: Sequence[Row]) -> None:
    condition = among_keys(layout, 1) if len(keys) > _PROBE_KEYS else all_equal(read_layout(layout).key_names)
    execute_rows(connection, f"DELETE FROM {ensure(connection, group, layout)} WHERE {condition}", keys)


def among_keys(layout: bytes, count: int) -> str:
    """The condition that a row has one of so many keys, which are parameters."""
    names = read_layout(layout).key_names
    return f"({', '.join(names)}) IN (SELECT * FROM (VALUES {', '.join([marks(len(names))] * count)}))"


def deleted_keys(layout: bytes, old_rows: Sequence[Row], new_rows: Sequence[Row]) -> list[Row]:
    key = read_layout(layout).key
    key_of = itemgetter(*key)
    gone = list(filterfalse(set(map(key_of, new_rows)).__contains__, map(key_of, old_rows)))
    return gone if len(key) > 1 else list(zip(gone))


@lru_cache(maxsize=4096)
def _replace(name: str, layout: bytes) -> str:
    names = [column.name for column in read_layout(layout).columns]
    return f"REPLACE INTO {name} ({', '.join(names)}) VALUES {marks(len(names))}"


def with_old_rows(connection: apsw.Connection, group: Group, changes: bytes) -> bytes | None:
    """These new rows of one table, together with those that they replace. None if that would be too large."""
    ((layout, _, new_rows),) = unpack(changes)
    query, key = _by_key(source(connection, group, own_shape(layout)), layout), read_layout(layout).key
    old_rows = [old for new in new_rows for old in connection.execute(query, [new[at] for at in key]).fetchall()]
    changes = pack_changes([Change(layout, old_rows, new_rows)])
    return changes if len(changes) <= MAX_ROW_BYTES else None


@lru_cache(maxsize=1024)
def own_shape(layout: bytes) -> Shape:
    table_id, columns, *_ = read_layout(layout)
    return pack((table_id, columns, [column.name for column in columns]))


@lru_cache(maxsize=1024)
def _by_key(rows: str, layout: bytes) -> str:
    return f"SELECT * FROM ({rows}) WHERE {all_equal(read_layout(layout).key_names)}"


def has_keys_of(
    connection: apsw.Connection, seen: Group | Overlaid, layout: bytes, batch: bytes, first_key: Row, last_key: Row
) -> bool:
    """Whether there is a row at the key of any in this batch. Often none even lies between its first and its last."""
    found, stored = read_layout(layout), source(connection, seen, own_shape(layout))
    if not _any_between(connection, f"({stored})", found.key_names, first_key, last_key):
        return False
    return any_present(connection, seen, pack_guesses([guess_for(found, unpack(batch))]))


def guess_for(layout: Layout, rows: Sequence[Row]) -> Guess:
    return Guess(layout.table_id, list(zip(*[map(itemgetter(at), rows) for at in layout.key], strict=True)))


def any_present(connection: apsw.Connection, seen: Group | Overlaid, guesses: bytes) -> bool:
    group, owner, changed, cleared = seen if isinstance(seen, Overlaid) else Overlaid(seen, "", frozenset())
    for table_id, keys in unpack(guesses):
        count = 1 if len(keys) < 8 else min(_PROBE_KEYS, _MAX_PARAMETERS // len(keys[0]))
        keys += keys[:1] * (-len(keys) % count)
        overlay = find(connection, owner, table_id) if table_id in changed else None
        for stored in filter(None, [None if table_id in cleared else find(connection, group, table_id), overlay]):
            if count > 1 and _lie_apart(connection, stored, keys):
                continue
            probe = _probe(stored, overlay, count, len(keys[0]))
            for start in range(0, len(keys), count):
                if connection.execute(probe, tuple(chain.from_iterable(keys[start : start + count]))).fetchall():
                    return True
    return False


def _lie_apart(connection: apsw.Connection, stored: Stored, keys: Sequence[Row]) -> bool:
    """Whether no row lies between the least and the greatest of these keys, as far as that is quick to tell."""
    found = read_layout(stored.layout)
    if not found.has_integer_key:
        return False
    first, last = (pick(map(itemgetter(0), keys)) for pick in (min, max))
    return not _any_between(connection, stored.name, found.key_names, [first], [last])


def _any_between(connection: apsw.Connection, rows: str, names: Sequence[str], first: Row, last: Row) -> bool:
    return bool(connection.execute(f"SELECT 1 FROM {rows} WHERE {between(names)} LIMIT 1", [*first, *last]).get)


def between(names: Sequence[str]) -> str:
    """The condition that these columns lie between two rows of parameters."""
    key, given = f"({', '.join(names)})", marks(len(names))
    return f"{key} >= {given} AND {key} <= {given}"


@lru_cache(maxsize=4096)
def _probe(stored: Stored, overlay: Stored | None, count: int, length: int) -> str:
    names = read_layout(stored.layout).key_names[:length]
    keys = ", ".join([f"({', '.join('?' * len(names)) or 1})"] * count)
    given = ", ".join(f"column{number + 1}" for number in range(len(names)))
    matches = f"({', '.join(names)}) = ({given})" if names else "1"
    if overlay:
        matches += f" AND {'gone IS NULL' if stored == overlay else unchanged_in(stored, overlay)}"
    return f"SELECT 1 FROM (VALUES {keys}) CROSS JOIN {stored.name} ON {matches} LIMIT 1"
