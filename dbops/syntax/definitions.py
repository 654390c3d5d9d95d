"""What SQLite makes of a table's definition."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

from dbops.model.errors import SqlError
from dbops.model.schema import ROWID_NAMES, Column, Index, Schema, Table, fold, quote
from dbops.syntax import mirrors
from dbops.syntax.formulas import computed_index
from dbops.syntax.statement import parse
from dbops.syntax.words import find_phrase

_AFFINITY_BY_PART = (
    *(("int", "INTEGER"), ("char", "TEXT"), ("clob", "TEXT"), ("text", "TEXT"), ("blob", "BLOB")),
    *(("real", "REAL"), ("floa", "REAL"), ("doub", "REAL")),
)


def describe(table_id: int, name: str, sql: str) -> Table:
    """The table that this CREATE TABLE makes, with no placement yet."""
    with mirrors.database([sql]) as connection:
        query = 'SELECT name, type, pk, hidden, "notnull" FROM pragma_table_xinfo(?)'
        declared = list(connection.execute(query, (name,)))
        indexes = dict(connection.execute("SELECT origin, name FROM pragma_index_list(?)", (name,)))
        # Only an index reveals collations.
        connection.execute(f"CREATE INDEX p2_all ON {quote(name)} ({', '.join(quote(row[0]) for row in declared)})")
        query = "SELECT cid, upper(coll) FROM pragma_index_xinfo(?) WHERE key"
        collations = dict(connection.execute(query, ("p2_all",)))
        key_collations = list(connection.execute(query, (indexes.get("pk"),)))
    is_strict = _is_strict(sql)
    columns = [
        Column(position, column, affinity_named(fold(kind), is_strict), collations[position], generated=bool(hidden))
        for position, (column, kind, _, hidden, _) in enumerate(declared)
    ]
    for position, collation in key_collations:
        if collation != collations[position]:
            raise SqlError(
                f"COLLATE inside PRIMARY KEY (...) is not supported; put it on the column {columns[position].name}",
                "NotSupportedError",
            )
    key = tuple([position for _, position in sorted((row[2], at) for at, row in enumerate(declared) if row[2])])
    # Drizzle's migrator leaves NULL in a SERIAL key, as SQLite allows. A hidden key and a unique index do the same.
    if [(fold(declared[at][1]), declared[at][4]) for at in key] == [("serial", 0)]:
        key = ()
    return Table(
        *(table_id, name, sql, tuple(columns), key),
        next_column_id=len(columns),
        has_integer_key=bool(key) and "pk" not in indexes,
    )


def declared_key(table: Table) -> tuple[int, ...]:
    """The columns of its PRIMARY KEY, even if its rows are stored under a hidden one."""
    if table.key:
        return table.key
    with mirrors.database([table.sql]) as connection:
        return tuple(
            [at for (at,) in connection.execute("SELECT cid FROM pragma_table_xinfo(?) WHERE pk", (table.name,))]
        )


def declared_indexes(table: Table) -> Iterator[tuple[str, Index]]:
    with mirrors.database(mirrors.exact(table, names_node=False)) as connection:
        query = 'SELECT name, "unique", partial FROM pragma_index_list(?) WHERE origin != ? ORDER BY seq DESC'
        for name, is_unique, is_partial in list(connection.execute(query, (table.name, "pk" if table.key else ""))):
            columns = list(connection.execute("SELECT cid, upper(coll) FROM pragma_index_xinfo(?) WHERE key", (name,)))
            if not is_partial and all(at >= 0 for at, _ in columns):
                ids = tuple([table.columns[at].id for at, _ in columns])
                yield name, Index(ids, tuple([collation for _, collation in columns]), bool(is_unique))
            else:
                yield name, computed_index(table, name, bool(is_unique), columns)


@lru_cache(maxsize=4)
def finished(schema: Schema) -> Schema:
    """As users see it: with no index that is still being built."""
    return without_indexes(schema, lambda index: bool(index.draft))


def without_indexes(schema: Schema, is_gone: Callable[[Index], bool]) -> Schema:
    tables, entries = [], set[int]()
    for table in schema.tables:
        if gone := {index.meaning: index.table_ids for index in table.lookups if is_gone(index)}:
            names = {name for name, index in declared_indexes(table) if index.meaning in gone}
            table = table._replace(
                indexes=tuple([each for each in table.indexes if each[0] not in names]),
                lookups=tuple([index for index in table.lookups if index.meaning not in gone]),
            )
            entries.update(*gone.values())
        tables.append(table)
    kept = tuple([each for each in tables if each.id not in entries])
    return schema if kept == schema.tables else replace(schema, tables=kept)


def rowid_name(table: Table) -> str | None:
    """One that no column hides."""
    taken = {fold(column.name) for column in table.columns}
    return next((name for name in ROWID_NAMES if name not in taken), None)


def affinity_named(declared_type: str, is_strict: bool = False) -> str:
    if not declared_type or (is_strict and declared_type == "any"):
        return "BLOB"
    return next((affinity for part, affinity in _AFFINITY_BY_PART if part in declared_type), "NUMERIC")


def _is_strict(sql: str) -> bool:
    outside = [word.key for word in parse(sql).words if not word.depth]
    return "strict" in outside[outside.index(")") :]


def with_autoincrement(table: Table) -> str:
    """Its CREATE TABLE, changed so that sqlite_sequence decides where generated keys start."""
    words = parse(table.sql).words
    position = find_phrase(words, "primary", "key")
    if position is None or not table.has_integer_key or find_phrase(words, "autoincrement") is not None:
        return table.sql
    position += 2
    if words[position].key == "(":
        position = next(at for at in range(position + 1, len(words)) if words[at].depth == words[position].depth)
    else:
        position += words[position].key == "asc"
        position += 3 * (words[position].key == "on")
    cut = words[position - 1].end
    return f"{table.sql[:cut]} AUTOINCREMENT{table.sql[cut:]}"
