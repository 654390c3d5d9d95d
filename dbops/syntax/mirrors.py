"""The DDL of copies of the schema.

An exact table is as the user declared it. A loose one has only the columns, with their affinity and collation, so it
takes any part of any rows.
"""

import re
from collections.abc import Container, Iterable
from contextlib import closing

import apsw

from dbops.model.schema import LOCAL, Column, Schema, Table, fold, quote
from dbops.model.system_tables import COLUMNS
from dbops.syntax.barriers import definition

NODE = "_node"  # In a statement that names it, the last column of a LOCAL table.
SEQUENCES = "sqlite_sequence"
_SYSTEM_TABLES = {name: f"CREATE TABLE {name} ({', '.join(columns)})" for name, columns in COLUMNS.items()}
SYSTEM_TABLES = list(_SYSTEM_TABLES.values())
# Only SQLite itself may make this one.
_SYSTEM_TABLES[SEQUENCES] = "CREATE TABLE _p2_once (k INTEGER PRIMARY KEY AUTOINCREMENT); DROP TABLE _p2_once"
SYSTEM_NAMES = tuple(_SYSTEM_TABLES)


def database(statements: Iterable[str]) -> closing[apsw.Connection]:
    """An empty one in memory, in which these have run."""
    connection = apsw.Connection(":memory:")
    for statement in statements:
        connection.execute(statement)
    return closing(connection)


def gains_node(table: Table) -> bool:
    return table.placement == LOCAL and all(fold(column.name) != NODE for column in table.columns)


def visible_columns(table: Table, names_node: bool) -> tuple[Column, ...]:
    return (*table.columns, Column(-1, NODE, "TEXT")) if names_node and gains_node(table) else table.columns


def create_loose(name: str, columns: Iterable[Column]) -> str:
    body = ", ".join(f"{quote(column.name)} {column.affinity} COLLATE {quote(column.collation)}" for column in columns)
    return f"CREATE TABLE {quote(name)} ({body})"


def insert_into(name: str, columns: Iterable[str]) -> str:
    quoted = [quote(column) for column in columns]
    return f"INSERT INTO {quote(name)} ({', '.join(quoted)}) VALUES ({', '.join('?' * len(quoted))})"


def exact(table: Table, names_node: bool, address: str = "") -> list[str]:
    statements = [table.sql, *(sql for _, sql in table.indexes)]
    if names_node and gains_node(table):
        text = f"CAST(x'{address.encode().hex()}' AS TEXT)"
        statements.append(f"ALTER TABLE {quote(table.name)} ADD COLUMN {NODE} TEXT AS ({text})")
    return statements


def loose(table: Table, names_node: bool) -> list[str]:
    return [create_loose(table.name, visible_columns(table, names_node))]


def key_index(table: Table) -> list[str]:
    """Not unique: a statement may have fetched only part of the key, and a LOCAL key is unique only on its node."""
    key = ", ".join(quote(table.columns[position].name) for position in table.key)
    return [f"CREATE INDEX _p2_key_{table.id} ON {quote(table.name)} ({key})"] if key else []


def named_indexes(table: Table) -> list[str]:
    """For INDEXED BY."""
    return [re.sub(r"^CREATE UNIQUE ", "CREATE ", sql) for _, sql in table.indexes]


def views_and_system_tables(schema: Schema, names: Container[str] = _SYSTEM_TABLES) -> list[str]:
    """`names` picks the system tables."""
    views = [definition(schema, view) for view in schema.views]
    return views + [sql for name, sql in _SYSTEM_TABLES.items() if name in names]
