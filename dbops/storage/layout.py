"""Where rows lie in the store: one SQLite table for each table and group, clustered by primary key.

A stored table is made at its first write and gains a column when a change first names it, so a schema change touches
no fragment. Its columns are named by id and have the user's affinity and collation, but no constraints. The table
`stored_tables` lists them all. Being in the store, that list follows every rollback and every snapshot.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import apsw

from dbops.placement.catalog import Group
from dbops.sql.schema import HIDDEN_KEY, Table, quote
from dbops.storage.packing import pack, unpack
from dbops.storage.times import seconds_of

Shape: TypeAlias = bytes  # What a scan carries about a table: its id, the columns that it reads, and their names.

HIDDEN = -1  # In place of a column's id or position: the hidden key.
BY_TIME = -1  # In place of an index's collation: the time in the column.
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
        return "hidden" if self.id == HIDDEN else f"c{self.id:d}"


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


def layout_of(table: Table) -> bytes:
    columns = [
        StoredColumn(column.id, _AFFINITIES.index(column.affinity), _COLLATIONS.index(column.collation), column.default)
        for column in table.columns
    ]
    inside = [index for index in table.lookups if index.columns and not index.entries]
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


def source(connection: apsw.Connection, group: Group, shape: Shape, address: str = "") -> str:
    """A SELECT of the group's rows."""
    return _source(find(connection, group, table_id_of(shape)), shape, address)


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


def find(connection: apsw.Connection, group: Group, table_id: int) -> Stored | None:
    query = "SELECT 'rows_' || number, layout FROM stored_tables WHERE owner = ? AND table_id = ?"
    found = _directory(connection, query, (group, table_id))
    return Stored(*found[0]) if found else None


def tables_of(connection: apsw.Connection, group: Group) -> dict[int, Stored]:
    """By table id, in ascending order."""
    query = "SELECT table_id, 'rows_' || number, layout FROM stored_tables WHERE owner = ? ORDER BY table_id"
    return {table_id: Stored(*stored) for table_id, *stored in _directory(connection, query, (group,))}


def ensure(connection: apsw.Connection, group: Group, layout: bytes) -> str:
    """Return the name of a stored table that has at least these columns and indexes."""
    stored = find(connection, group, read_layout(layout).table_id)
    if stored is None:
        return _create(connection, group, layout)
    if stored.layout != layout and (wider := _united(stored.layout, layout)) != stored.layout:
        _alter(connection, stored, read_layout(wider))
    return stored.name


@lru_cache(maxsize=1024)
def _united(stored: bytes, wanted: bytes) -> bytes:
    old, new = read_layout(stored), read_layout(wanted)
    missing = tuple([column for column in new.columns if all(column.id != each.id for each in old.columns)])
    return pack(old._replace(columns=old.columns + missing, indexes=tuple(dict.fromkeys(old.indexes + new.indexes))))


def match_indexes(connection: apsw.Connection, table: Table) -> None:
    """Give each of the table's stored tables exactly the indexes that it should have."""
    wanted = layout_of(table)
    query = "SELECT 'rows_' || number, layout FROM stored_tables WHERE table_id = ?"
    for stored in [Stored(*row) for row in _directory(connection, query, (table.id,))]:
        if read_layout(stored.layout).indexes != (indexes := read_layout(wanted).indexes):
            _alter(connection, stored, read_layout(_united(stored.layout, wanted))._replace(indexes=indexes))


def _alter(connection: apsw.Connection, stored: Stored, new: Layout) -> None:
    old = read_layout(stored.layout)
    for column in new.columns[len(old.columns) :]:
        connection.execute(f"ALTER TABLE {stored.name} ADD COLUMN {_definition(column)}")
    _index(connection, stored.name, old.indexes, new.indexes)
    query = "UPDATE stored_tables SET layout = ? WHERE number = ?"
    connection.execute(query, (pack(new), int(stored.name.removeprefix("rows_"))))


def _index(connection: apsw.Connection, table: str, old: Sequence[Any], new: Sequence[Any]) -> None:
    for index in dict.fromkeys([*old, *new]):
        name = "_".join([table, *(f"{column:d}x{collation:d}" for column, collation in index)]).replace("-", "t")
        if index not in new:
            connection.execute(f"DROP INDEX {name}")
        elif index not in old:
            columns = ", ".join(
                seconds_of(f"c{column:d}") if order == BY_TIME else f"c{column:d} COLLATE {_COLLATIONS[order]}"
                for column, order in index
            )
            connection.execute(f"CREATE INDEX {name} ON {table} ({columns})")


def _create(connection: apsw.Connection, group: Group, layout: bytes) -> str:
    wanted = read_layout(layout)
    connection.execute(_DIRECTORY)
    connection.execute("INSERT INTO stored_tables VALUES (NULL, ?, ?, ?)", (group, wanted.table_id, layout))
    name = f"rows_{connection.last_insert_rowid()}"
    body = f"{', '.join(map(_definition, wanted.columns))}, PRIMARY KEY ({', '.join(wanted.key_names)})"
    connection.execute(f"CREATE TABLE {name} ({body}){'' if wanted.has_integer_key else ' WITHOUT ROWID'}")
    _index(connection, name, (), wanted.indexes)
    return name


def count_rows(connection: apsw.Connection, group: Group) -> dict[int, int]:
    return {
        table_id: connection.execute(f"SELECT count(*) FROM {stored.name}").get
        for table_id, stored in tables_of(connection, group).items()
    }


def move_group(connection: apsw.Connection, old: Group, new: Group) -> None:
    """The tables of `old` take the place of those of `new`. No row moves."""
    drop_group(connection, new)
    _directory(connection, "UPDATE stored_tables SET owner = ? WHERE owner = ?", (new, old))


def drop_group(connection: apsw.Connection, group: Group) -> None:
    for (number,) in _directory(connection, "SELECT number FROM stored_tables WHERE owner = ?", (group,)):
        _drop(connection, number)


def drop_tables_except(connection: apsw.Connection, table_ids: Collection[int], below: int) -> None:
    """Ids from `below` on are spared: they belong to a schema that the caller has not heard of yet."""
    query = "SELECT number, table_id FROM stored_tables WHERE table_id < ?"
    for number, table_id in _directory(connection, query, (below,)):
        if table_id not in table_ids:
            _drop(connection, number)


def _drop(connection: apsw.Connection, number: int) -> None:
    connection.execute(f"DROP TABLE rows_{number}")
    connection.execute("DELETE FROM stored_tables WHERE number = ?", (number,))
