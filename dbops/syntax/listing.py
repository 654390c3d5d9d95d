"""The schema as users see it, in sqlite_master and in PRAGMAs.

SQLite describes each table by itself, and its answer is kept for as long as that table's text stays the same.
"""

import re
from contextlib import closing
from functools import lru_cache
from typing import Any

import apsw

from dbops.model.caches import cache_if_short
from dbops.model.schema import Schema, Table, View, fold
from dbops.model.system_tables import COLUMNS
from dbops.syntax.definitions import finished
from dbops.syntax.mirrors import SEQUENCES
from dbops.syntax.parts import involved, table_of_index
from dbops.syntax.statement import parse

Rows = tuple[tuple[Any, ...], ...]

OF_TABLES = ("table_info", "table_xinfo", "index_list", "foreign_key_list")
OF_INDEXES = ("index_info", "index_xinfo")

_OBJECTS = "SELECT type, name, tbl_name, sql FROM sqlite_master"


@lru_cache(maxsize=4)
def master_rows(schema: Schema) -> Rows:
    schema = finished(schema)
    rows: list[tuple[Any, ...]] = []
    for table in schema.published:
        rows += _ask((table.sql,), _OBJECTS)
        rows += [("index", name, table.name, sql) for name, sql in table.indexes]
    stored = [(*row[:3], page, row[3]) for page, row in enumerate(dict.fromkeys(rows), 2)]  # One sqlite_sequence.
    objects: list[Table | View] = [*schema.published, *schema.views]
    views = [("view", view.name, view.name, 0, view.sql) for view in schema.views]
    return *stored, *views, *(("trigger", name, each.name, 0, sql) for each in objects for name, sql in each.triggers)


def described(schema: Schema, pragma: str, name: str, database: str | None) -> Rows:
    """What a PRAGMA says of the table, view or index with this name."""
    schema = finished(schema)
    owner = table_of_index(schema, name) if pragma in OF_INDEXES else name
    query = f"SELECT * FROM pragma_{pragma}(?{', ?' * (database is not None)})"
    return _ask(_declarations(schema, owner), query, name, *[database] * (database is not None))


def table_list(schema: Schema, name: str | None) -> Rows:
    names = [
        *(row[1] for row in master_rows(schema) if row[0] in ("table", "view")),
        "sqlite_master",
        "sqlite_temp_master",
    ]
    return tuple(
        [row for each in (names if name is None else [name]) for row in described(schema, "table_list", each, None)]
    )


def _declarations(schema: Schema, name: str) -> tuple[str, ...]:
    if fold(name) == SEQUENCES:  # It comes with any table that has AUTOINCREMENT.
        return tuple([each.sql for each in schema.published if parse(each.sql).has("autoincrement")][:1])
    part = involved(schema, [name])
    texts = [sql for table in part.published for sql in (table.sql, *(sql for _, sql in table.indexes))]
    views = [view.sql for view in part.views]
    text = fold(" ".join([name, *views]))
    system = [f"CREATE TABLE {each} ({', '.join(columns)})" for each, columns in COLUMNS.items() if each in text]
    return *texts, *views, *system


@cache_if_short(8192)
def _ask(declarations: tuple[str, ...], query: str, *values: Any) -> Rows:
    with closing(apsw.Connection(":memory:")) as connection:
        for sql in declarations:
            declare(connection, sql)
        return tuple(connection.execute(query, values))


def declare(connection: apsw.Connection, sql: str) -> None:
    """Run a CREATE, even in a process that lacks the plugin of a function in it. Calling that fails as usual."""
    try:
        connection.execute(sql)
    except apsw.SQLError as error:
        if not (unknown := re.match(r"no such function: (\w+)$", str(error))):
            raise

        def stand_in(*_: Any, message: str = str(error)) -> None:
            raise apsw.SQLError(message)

        connection.create_scalar_function(unknown[1], stand_in, deterministic=True)
        declare(connection, sql)
