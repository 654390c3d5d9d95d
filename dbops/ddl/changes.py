"""CREATE, DROP and ALTER. SQLite runs the statement on an empty copy of the schema, and the result is read back.

No change of the schema touches a row: stored columns go by id, and what would need the rows is refused.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise

import apsw

from dbops.ddl.indexes import reconciled
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Restart, Steps
from dbops.model.schema import LOCAL, NEVER, Schema, Table, View, fold, quote
from dbops.model.system_tables import COLUMNS
from dbops.syntax import mirrors
from dbops.syntax.definitions import added_default, describe, finished, rowid_name
from dbops.syntax.schema_clock import refuse_clock
from dbops.syntax.statement import Parsed, parse
from dbops.syntax.table_options import cut_placement, place, read_settings, with_settings
from dbops.syntax.words import Word
from elements.state.sqlite import prepare

_REFUSED = {
    ("create", "temp"): "CREATE TEMP is not supported",
    ("create", "temporary"): "CREATE TEMPORARY is not supported",
    ("create", "trigger"): "triggers are not supported",
    ("drop", "trigger"): "triggers are not supported",
    ("create", "virtual"): "virtual tables are not supported",
}
_REFUSED_FUNCTIONS = ("last_insert_rowid", "changes", "total_changes", "load_extension")
# Views may name _node, and SQLite checks every view at an ALTER TABLE. The constraint's name marks it for removal.
_NODE_COLUMN = "_node TEXT CONSTRAINT p2_node NULL"
_MAX_STORED_COLUMNS = 2000  # SQLite's limit. A stored table keeps dropped columns, and may have a hidden key.


def rehearsed(schema: Schema, sql: str) -> Schema:
    """What the statement would make of the schema, or its error, found without a cluster."""
    refuse_by_name((parsed := parse(sql)).words)
    return _reconciled(schema, parsed)


def new_draft(attempt: Attempt) -> str:
    return f"_p2_draft_{attempt.random.getrandbits(60):x}"


def planned(attempt: Attempt, parsed: Parsed, draft: str) -> Steps[Schema]:
    schema = attempt.catalog.schema
    if _depends_on_build(schema, parsed):
        yield Restart("stale")  # It waits, since the build may yet fail.
    return _reconciled(schema, parsed, draft, attempt.now + attempt.timeout_s)


def _depends_on_build(schema: Schema, parsed: Parsed) -> bool:
    """Whether it may want the name of an unfinished index, or an equal index."""
    if parsed.verb == "DROP":
        return False
    words = parsed.words
    if parsed.creates in ("index", "unique index"):
        table = next((schema.table(after.name) for word, after in pairwise(words) if word.key == "on"), None)
        if table and any(index.draft for index in table.lookups):
            return True
    unfinished = _index_names(schema) - _index_names(finished(schema))
    return any(fold(word.name) in unfinished for word in words if not word.depth)


def _index_names(schema: Schema) -> set[str]:
    return {fold(name) for table in schema.tables for name, _ in table.indexes}


def _reconciled(schema: Schema, parsed: Parsed, draft: str = "", lapses_at: float = 0) -> Schema:
    with as_sql_errors():
        return reconciled(schema, _changed(schema, parsed), draft, lapses_at)


def refuse_by_name(words: list[Word]) -> None:
    outside = [word.key for word in words if not word.depth]
    for start, message in _REFUSED.items():
        if tuple(outside[:2]) == start:
            raise SqlError(message, "NotSupportedError")
    if outside[:1] not in (["create"], ["drop"], ["alter"]):
        raise SqlError("only CREATE, DROP and ALTER change the schema", "NotSupportedError")
    refuse_clock(words)
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        is_call = after.key == "(" and word.depth and before.key != "references"
        if is_call and fold(word.name) in _REFUSED_FUNCTIONS:
            raise SqlError(f"{fold(word.name)}() is not supported", "NotSupportedError")


def _changed(schema: Schema, parsed: Parsed) -> Schema:
    sql, words = parsed.sql, parsed.words
    if parsed.creates == "table":
        return create_table(schema, parsed)
    if parsed.verb == "ALTER" and len(words) > 3 and words[1].key == "table":
        return _alter_table(schema, sql, words)
    with _empty_copy(schema) as connection:
        _execute(connection, sql[: words[-1].end])
        return _read_back(connection, schema)


def _empty_copy(schema: Schema) -> AbstractContextManager[apsw.Connection]:
    tables = [sql for table in schema.declared for sql in mirrors.exact(table, names_node=False)]
    return mirrors.database([*mirrors.SYSTEM_TABLES, *tables, *(view.sql for view in schema.views)])


def _execute(connection: apsw.Connection, sql: str) -> None:
    before = _reserved_objects(connection)
    connection.execute(prepare(connection, sql).sql)
    if _reserved_objects(connection) != before:
        raise SqlError("names that start with p2_ or _p2_ are reserved")
    if connection.execute("SELECT 1 FROM sqlite_temp_master").fetchall():
        raise SqlError("TEMP tables and views are not supported", "NotSupportedError")


def _reserved_objects(connection: apsw.Connection) -> list[tuple[str, ...]]:
    objects = connection.execute("SELECT name, tbl_name, sql FROM sqlite_master")
    return [row for row in objects if any(fold(name).startswith(("p2_", "_p2_")) for name in row[:2])]


def _read_back(connection: apsw.Connection, schema: Schema) -> Schema:
    """Drop the tables that are gone, and take all the texts from the copy, since a rename rewrites other objects."""
    texts, views, granted = {}, [], {view.name: view.grants for view in schema.views}
    indexes: dict[str, list[tuple[str, str]]] = {}
    query = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL ORDER BY rowid"
    for kind, name, table_name, sql in connection.execute(query):
        if kind == "table":
            texts[name] = sql.replace(f", {_NODE_COLUMN}", "")
        elif kind == "index":
            indexes.setdefault(table_name, []).append((name, sql))
        else:
            views.append(View(name, sql, granted.get(name, ())))
    tables = [
        table._replace(sql=texts[table.name], indexes=tuple(indexes.get(table.name, ())))
        for table in schema.declared
        if table.name in texts
    ]
    return replace(schema, tables=tuple(tables), views=tuple(views))


def _new_table(connection: apsw.Connection, schema: Schema) -> tuple[str, str] | None:
    """The name and text of the copy's table that the schema does not have under that name."""
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_sequence'"
    found = [(name, sql) for name, sql in connection.execute(query) if name not in COLUMNS and not schema.table(name)]
    return found[0] if found else None


@as_sql_errors()
def create_table(schema: Schema, parsed: Parsed) -> Schema:
    sql, placement = cut_placement(parsed.sql, parsed.words)
    with _empty_copy(schema) as connection:
        _execute(connection, sql)
        created = _new_table(connection, schema)
    if created is None:
        return schema
    table = place(schema, describe(schema.next_table_id, *created), placement)
    _check_column_names(table)
    return replace(schema, tables=(*schema.tables, table), next_table_id=table.id + 1)


def _check_column_names(table: Table) -> None:
    for column in table.columns:
        if fold(column.name).startswith("_p2_") or (fold(column.name) == "_node" and table.placement == LOCAL):
            raise SqlError(f"the column name {column.name} is reserved")
    if not table.key and not rowid_name(table):
        raise SqlError("a table with columns named rowid, _rowid_ and oid needs a primary key")


def _alter_table(schema: Schema, sql: str, words: list[Word]) -> Schema:
    name, *action = words[4:] if words[3].key == "." and len(words) > 4 else words[2:]
    table = schema.table(name.name)
    if action and action[0].key == "set":
        if table is None or table.lapses_at == NEVER:
            raise SqlError(f"no such table: {name.name}", "OperationalError")
        return replace(schema, tables=with_settings(schema, table, read_settings(action[1:])))
    keys = tuple([word.key for word in action[:2]])
    if keys[:1] == ("alter",) or keys in (("add", "constraint"), ("add", "check"), ("drop", "constraint")):
        what = "ALTER COLUMN" if keys[0] == "alter" else " ".join(keys).upper()
        raise SqlError(f"ALTER TABLE ... {what} is not supported; copy the rows into a new table", "NotSupportedError")
    with _empty_copy(schema) as connection:
        if action and action[0].key != "add" and any("_node" in fold(view.sql) for view in schema.views):
            for each in schema.tables:
                if each.placement == LOCAL:
                    connection.execute(f"ALTER TABLE {quote(each.name)} ADD COLUMN {_NODE_COLUMN}")
        _execute(connection, sql[: words[-1].end])
        assert table is not None  # SQLite found it, and it is not a system table.
        if new := _new_table(connection, schema):
            return _read_back(connection, schema.with_table(table._replace(name=new[0])))
        schema = _read_back(connection, schema)
    table = next(each for each in schema.tables if each.id == table.id)
    table = _with_altered_columns(table, sql, action)
    _check_column_names(table)
    return schema.with_table(table)


def _with_altered_columns(table: Table, sql: str, action: list[Word]) -> Table:
    """`table` has its new text, and still its old columns."""
    columns = describe(table.id, table.name, table.sql).columns
    if action[0].key == "add":
        if table.next_column_id + 1 >= _MAX_STORED_COLUMNS:
            limit = f"a table is at the limit of {_MAX_STORED_COLUMNS - 1:,} columns, dropped ones included"
            raise SqlError(limit, "OperationalError")
        first = action[2 if action[1].key == "column" else 1]
        default = added_default(table, sql[first.start : action[-1].end])
        added = columns[-1]._replace(id=table.next_column_id, default=default)
        return table._replace(columns=(*table.columns, added), next_column_id=added.id + 1)
    if len(columns) == len(table.columns):
        renamed = [old._replace(name=new.name) for old, new in zip(table.columns, columns, strict=True)]
        return table._replace(columns=tuple(renamed))
    names = {column.name for column in columns}
    gone = next(position for position, column in enumerate(table.columns) if column.name not in names)
    if gone in table.partition:
        raise SqlError(f"cannot drop the column {table.columns[gone].name}: the table is partitioned by it")
    if table.columns[gone].id == table.ttl_column:
        raise SqlError(
            f"cannot drop the column {table.columns[gone].name}: it is the ttl_column; first SET (ttl = NULL)"
        )
    return table._replace(
        columns=table.columns[:gone] + table.columns[gone + 1 :],
        key=tuple([position - (position > gone) for position in table.key]),
        partition=tuple([position - (position > gone) for position in table.partition]),
    )
