"""Where rows lie in the store: one SQLite table for each table and group, clustered by primary key.

A stored table is made at its first write and gains a column when a change first names it, so a schema change touches
no fragment. Its columns are named by id and have the user's affinity and collation, but no constraints. The table
`stored_tables` lists them all. Being in the store, that list follows every rollback and every snapshot.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import apsw

from dbops.model.catalog import Group
from dbops.model.packing import pack, unpack
from dbops.model.schema import HIDDEN_KEY, Table, quote
from dbops.storage.times import seconds_of

Shape: TypeAlias = bytes  # What a scan carries about a table: its id, the columns that it reads, and their names.

HIDDEN = -1  # In place of a column's id or position: the hidden key.
GONE = -3  # In place of an id: the column that marks a deleted row in an overlay.
SLICES = -1  # In place of a table's id: the group's provisional changes.
OVERLAY = "overlay"  # With a number, the owner of one.
BY_TIME = -1  # In place of an index's collation: the time in the column.
_TRASH = "trash"  # The owner of tables that are being emptied. In place of its id, each has its negated number.
_FEW_PAGES = 256
_ADDRESS = -2  # In place of an id: the node's address.
_AFFINITIES = ("INTEGER", "REAL", "NUMERIC", "TEXT", "BLOB")
_COLLATIONS = ("BINARY", "NOCASE", "RTRIM")
_DIRECTORY = """CREATE TABLE IF NOT EXISTS stored_tables (
    number INTEGER PRIMARY KEY, owner NOT NULL, table_id INTEGER NOT NULL, layout BLOB NOT NULL,
    UNIQUE (owner, table_id))"""


class StoredColumn(NamedTuple):
    id: int
    affinity: int  # A position in _AFFINITIES.
    collation: int  # A position in _COLLATIONS.
    default: Any

    @property
    def name(self) -> str:
        return "hidden" if self.id == HIDDEN else "gone" if self.id == GONE else f"c{self.id:d}"


class Layout(NamedTuple):
    """A table without its names. Every change carries it packed, so this is a stored format."""

    table_id: int
    columns: tuple[StoredColumn, ...]  # With the hidden key, if there is one.
    key: tuple[int, ...]  # Positions in `columns`.
    has_integer_key: bool
    indexes: tuple[tuple[tuple[int, int], ...], ...] = ()  # Those inside the fragments: ids of columns, and collations.

    @property
    def key_names(self) -> list[str]:
        return [self.columns[position].name for position in self.key]


class Stored(NamedTuple):
    name: str
    layout: bytes

    @property
    def number(self) -> int:
        return int(self.name.removeprefix("rows_"))


class Overlaid(NamedTuple):
    """A group as a transaction sees it that has changed these tables there: see `overlays`."""

    group: Group
    owner: str
    table_ids: frozenset[int]
    cleared: frozenset[int] = frozenset()  # Those of them of which it has deleted all stored rows.


def layout_of(table: Table) -> bytes:
    columns = [
        StoredColumn(column.id, _AFFINITIES.index(column.affinity), _COLLATIONS.index(column.collation), column.default)
        for column in table.columns
    ]
    inside = [index for index in table.lookups if not (index.name or index.entries)]
    indexes = dict.fromkeys(
        tuple(zip(each.columns, map(_COLLATIONS.index, each.collations), strict=True)) for each in inside
    )
    if table.ttl_column is not None:
        indexes[((table.ttl_column, BY_TIME),)] = None
    if table.key:
        return pack(Layout(table.id, tuple(columns), table.key, table.has_integer_key, tuple(indexes)))
    return pack(Layout(table.id, (*columns, StoredColumn(HIDDEN, 0, 0, None)), (len(columns),), True, tuple(indexes)))


@lru_cache(maxsize=1024)
def read_layout(layout: bytes) -> Layout:
    table_id, columns, *rest = unpack(layout)
    return Layout(table_id, tuple([StoredColumn(*column) for column in columns]), *rest)


def column_name(position: int) -> str:
    return HIDDEN_KEY if position == HIDDEN else f"p{position}"


def shape_of(table: Table, positions: Sequence[int] | None = None, names: Sequence[str] | None = None) -> Shape:
    """By default, whole rows under the user's names. The position after the last column is the node's address."""
    columns = read_layout(layout_of(table)).columns
    if positions is None:
        return pack((table.id, columns, [*(column.name for column in table.columns), HIDDEN_KEY][: len(columns)]))
    address = StoredColumn(_ADDRESS, 0, 0, None)
    picked = [address if at == len(table.columns) else columns[at] for at in positions]
    return pack((table.id, picked, names or list(map(column_name, positions))))


def source(connection: apsw.Connection, group: Group | Overlaid, shape: Shape, address: str = "") -> str:
    """A SELECT of the group's rows."""
    table_id = table_id_of(shape)
    if not isinstance(group, Overlaid):
        return _source(find(connection, group, table_id), shape, address)
    stored = None if table_id in group.cleared else find(connection, group.group, table_id)
    if table_id not in group.table_ids or (overlay := find(connection, group.owner, table_id)) is None:
        return _source(stored, shape, address)
    changed = f"{_source(overlay, shape, address)} WHERE gone IS NULL"
    if stored is None:
        return changed
    # SQLite takes a query's conditions and order into both halves, so each can use its indexes.
    return f"{_source(stored, shape, address)} WHERE {unchanged_in(stored, overlay)} UNION ALL {changed}"


@lru_cache(maxsize=1024)
def unchanged_in(stored: Stored, overlay: Stored) -> str:
    """The condition that a stored row is neither replaced nor deleted."""
    is_same = " AND ".join(f"{name} = {stored.name}.{name}" for name in read_layout(stored.layout).key_names)
    return f"NOT EXISTS (SELECT 1 FROM {overlay.name} WHERE {is_same})"


@lru_cache(maxsize=1024)
def table_id_of(shape: Shape) -> int:
    table_id: int = unpack(shape)[0]
    return table_id


@lru_cache(maxsize=4096)
def _source(stored: Stored | None, shape: Shape, address: str) -> str:
    _, columns, names = unpack(shape)
    present = {column.id for column in read_layout(stored.layout).columns} if stored else set()
    results = []
    for column, name in zip([StoredColumn(*column) for column in columns], names, strict=True):
        value = _literal(address) if column.id == _ADDRESS else column.name if column.id in present else _absent(column)
        results.append(f"{value} AS {quote(name)}")
    return f"SELECT {', '.join(results)} FROM {stored.name if stored else '(SELECT 1) WHERE 0'}"


def _absent(column: StoredColumn) -> str:
    # A CAST of the default could change it. A subquery has its first row's value and its last SELECT's affinity.
    value = f"(SELECT {_literal(column.default)} UNION ALL SELECT CAST(NULL AS {_AFFINITIES[column.affinity]}))"
    return f"{value} COLLATE {_COLLATIONS[column.collation]}"


def _literal(value: Any) -> str:
    """A DEFAULT cannot be a parameter."""
    if value is None:
        return "NULL"
    if isinstance(value, str):
        return f"(CAST(x'{value.encode().hex()}' AS TEXT))"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, float):
        # Without the CAST, a default of 1.0 in an untyped column reads as 1.
        return f"(CAST('{repr(value) if math.isfinite(value) else '9e999' if value > 0 else '-9e999'}' AS REAL))"
    return f"{value:d}"


def _definition(column: StoredColumn) -> str:
    default = "" if column.default is None else f" DEFAULT {_literal(column.default)}"
    return f"{column.name} {_AFFINITIES[column.affinity]} COLLATE {_COLLATIONS[column.collation]}{default}"


def _directory(connection: apsw.Connection, query: str, parameters: tuple[Any, ...]) -> list[Any]:
    try:
        return connection.execute(query, parameters).fetchall()
    except apsw.SQLError as error:
        if str(error) != "no such table: stored_tables":
            raise
        return []


class _Found(dict[tuple[Group, int], Stored]):
    """What `find` has found in a store. It keeps nothing from a change until the commit, since that may be undone."""

    is_settled = False

    def settle(self) -> bool:
        self.is_settled = True
        return False  # For a commit hook: go on.


_FOUND: WeakKeyDictionary[apsw.Connection, _Found] = WeakKeyDictionary()


def remember(connection: apsw.Connection) -> None:
    """Lets `find` keep its answers. Only for the store's own connection, through which every change passes."""
    if connection not in _FOUND:
        found = _FOUND[connection] = _Found()
        found.is_settled = not connection.in_transaction
        connection.set_commit_hook(found.settle, id=_Found)


def _change_directory(connection: apsw.Connection, sql: str, parameters: tuple[Any, ...]) -> None:
    if (found := _FOUND.get(connection)) is not None:
        found.clear()
        found.is_settled = False
    _directory(connection, sql, parameters)


def find(connection: apsw.Connection, group: Group, table_id: int) -> Stored | None:
    found = _FOUND.get(connection)
    if found and (stored := found.get((group, table_id))):
        return stored
    query = "SELECT 'rows_' || number, layout FROM stored_tables WHERE owner = ? AND table_id = ?"
    if not (rows := _directory(connection, query, (group, table_id))):
        return None
    stored = Stored(*rows[0])
    if found is not None and found.is_settled:
        found[group, table_id] = stored
    return stored


def tables_of(connection: apsw.Connection, group: Group) -> dict[int, Stored]:
    """By table id, in ascending order."""
    query = "SELECT table_id, 'rows_' || number, layout FROM stored_tables WHERE owner = ? ORDER BY table_id"
    return {table_id: Stored(*stored) for table_id, *stored in _directory(connection, query, (group,))}


def tables_in_use(connection: apsw.Connection) -> list[Stored]:
    is_used = f"owner NOT LIKE 'twin %' AND owner NOT LIKE '{OVERLAY} %' AND table_id >= 0"
    query = f"SELECT 'rows_' || number, layout FROM stored_tables WHERE {is_used}"
    return [Stored(*row) for row in _directory(connection, query, ())]


def overlays(connection: apsw.Connection) -> list[tuple[str, Stored]]:
    """Each with its owner."""
    query = f"SELECT owner, 'rows_' || number, layout FROM stored_tables WHERE owner LIKE '{OVERLAY} %'"
    return [(owner, Stored(*stored)) for owner, *stored in _directory(connection, query, ())]


def twin_of(stored: Stored) -> Group:
    """The owner of the table that is being filled to take its place: see `indexing`."""
    return f"twin of {stored.name}"


def ensure(connection: apsw.Connection, group: Group, layout: bytes) -> str:
    """Return the name of a stored table that has at least these columns. Only a new one gets the indexes at once."""
    stored = find(connection, group, read_layout(layout).table_id)
    if stored is None:
        return _create(connection, group, layout)
    if stored.layout != layout and _widened(stored.layout, layout) != stored.layout:
        alter(connection, stored, layout, read_layout(stored.layout).indexes)
    return stored.name


@lru_cache(maxsize=1024)
def _widened(stored: bytes, wanted: bytes) -> bytes:
    old, present = read_layout(stored), {column.id for column in read_layout(stored).columns}
    missing = tuple([column for column in read_layout(wanted).columns if column.id not in present])
    return pack(old._replace(columns=old.columns + missing))


def alter(connection: apsw.Connection, stored: Stored, wanted: bytes, kept_indexes: Sequence[Any]) -> Stored:
    """Add the columns of `wanted` that it lacks, and drop its other indexes. Neither touches the rows."""
    old, new = read_layout(stored.layout), read_layout(_widened(stored.layout, wanted))
    for column in new.columns[len(old.columns) :]:
        drop_group(connection, twin_of(stored))
        connection.execute(f"ALTER TABLE {stored.name} ADD COLUMN {_definition(column)}")
    _index(connection, stored.name, old.indexes, kept_indexes)
    stored = stored._replace(layout=pack(new._replace(indexes=tuple(kept_indexes))))
    query = "UPDATE stored_tables SET layout = ? WHERE number = ?"
    _change_directory(connection, query, (stored.layout, stored.number))
    return stored


def rebuild_time_indexes(connection: apsw.Connection) -> None:
    """For a new format, whose expression for the time may differ."""
    for name, layout in _directory(connection, "SELECT 'rows_' || number, layout FROM stored_tables", ()):
        by_time = [index for index in read_layout(layout).indexes if index[0][1] == BY_TIME]
        _index(connection, name, by_time, ())
        _index(connection, name, (), by_time)


def replace_by_twin(connection: apsw.Connection, stored: Stored) -> None:
    owner = connection.execute("SELECT owner FROM stored_tables WHERE number = ?", (stored.number,)).get
    for twin in tables_of(connection, twin_of(stored)).values():
        _drop_triggers(connection, twin)
    _discard(connection, stored)
    _change_directory(connection, "UPDATE stored_tables SET owner = ? WHERE owner = ?", (owner, twin_of(stored)))


def _index(connection: apsw.Connection, table: str, old: Sequence[Any], new: Sequence[Any]) -> None:
    for index in dict.fromkeys([*old, *new]):
        name = "_".join([table, *(f"{column:d}x{collation:d}" for column, collation in index)]).replace("-", "t")
        if index not in new:
            connection.execute(f"DROP INDEX {name}")
        elif index not in old:
            columns = ", ".join(
                seconds_of(f"c{column:d}") if order == BY_TIME else f"c{column:d} COLLATE {_COLLATIONS[order]}"
                for column, order in dict.fromkeys(index)  # Each repeat would make every entry longer, without limit.
            )
            connection.execute(f"CREATE INDEX {name} ON {table} ({columns})")


def _create(connection: apsw.Connection, group: Group, layout: bytes) -> str:
    wanted = read_layout(layout)
    connection.execute(_DIRECTORY)
    _change_directory(connection, "INSERT INTO stored_tables VALUES (NULL, ?, ?, ?)", (group, wanted.table_id, layout))
    name = f"rows_{connection.last_insert_rowid()}"
    body = f"{', '.join(map(_definition, wanted.columns))}, PRIMARY KEY ({', '.join(wanted.key_names)})"
    connection.execute(f"CREATE TABLE {name} ({body}){'' if wanted.has_integer_key else ' WITHOUT ROWID'}")
    _index(connection, name, (), wanted.indexes)
    return name


def count_rows(connection: apsw.Connection, group: Group) -> dict[int, int]:
    return {
        table_id: connection.execute(f"SELECT count(*) FROM {stored.name}").get
        for table_id, stored in tables_of(connection, group).items()
        if table_id != SLICES
    }


def move_group(connection: apsw.Connection, old: Group, new: Group) -> None:
    """The tables of `old` take the place of those of `new`. No row moves."""
    drop_group(connection, new)
    _change_directory(connection, "UPDATE stored_tables SET owner = ? WHERE owner = ?", (new, old))


def drop_group(connection: apsw.Connection, group: Group) -> None:
    for stored in tables_of(connection, group).values():
        drop(connection, stored)


def drop_tables_except(connection: apsw.Connection, table_ids: Collection[int], below: int) -> None:
    """Ids from `below` on are spared: they belong to a schema that the caller has not heard of yet."""
    for stored in tables_in_use(connection):
        if (table_id := read_layout(stored.layout).table_id) < below and table_id not in table_ids:
            drop(connection, stored)


def drop(connection: apsw.Connection, stored: Stored) -> None:
    drop_group(connection, twin_of(stored))
    _drop_triggers(connection, stored)
    _discard(connection, stored)


def _drop_triggers(connection: apsw.Connection, twin: Stored) -> None:
    connection.execute(f"DROP TRIGGER IF EXISTS {twin.name}_insert; DROP TRIGGER IF EXISTS {twin.name}_delete")


def _discard(connection: apsw.Connection, stored: Stored) -> None:
    """DROP TABLE visits every page, so a large table goes to the trash."""
    if connection.execute(f"SELECT 1 FROM dbstat WHERE name = ? LIMIT 1 OFFSET {_FEW_PAGES}", (stored.name,)).get:
        query = "UPDATE stored_tables SET owner = ?, table_id = -number WHERE number = ?"
        _change_directory(connection, query, (_TRASH, stored.number))
    else:
        destroy(connection, stored)


def in_trash(connection: apsw.Connection) -> list[Stored]:
    return list(tables_of(connection, _TRASH).values())


def destroy(connection: apsw.Connection, stored: Stored) -> None:
    connection.execute(f"DROP TABLE {stored.name}")
    _change_directory(connection, "DELETE FROM stored_tables WHERE number = ?", (stored.number,))
