"""CREATE, DROP and ALTER. SQLite runs the statement on an empty copy of the schema, and the result is read back."""

from dataclasses import replace
from itertools import pairwise

from dbops.ddl.columns import addition
from dbops.ddl.copies import NODE_COLUMN, EmptyCopy
from dbops.ddl.indexes import reconciled
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Options, Restart, Steps
from dbops.model.schema import LOCAL, NEVER, Schema, Table, fold, quote
from dbops.syntax.definitions import describe, finished, rowid_name
from dbops.syntax.foreign_keys import refuse_local
from dbops.syntax.schema_clock import refuse_clock
from dbops.syntax.statement import Parsed, parse
from dbops.syntax.table_options import FORMERLY, cut_placement, place, read_settings, with_settings
from dbops.syntax.words import Word

_REFUSED = {
    ("create", "temp"): "CREATE TEMP is not supported",
    ("create", "temporary"): "CREATE TEMPORARY is not supported",
    ("create", "virtual"): "virtual tables are not supported",
}
_MAX_STORED_COLUMNS = 2000  # SQLite's limit. A stored table keeps dropped columns, and may have a hidden key.


def rehearsed(schema: Schema, sql: str) -> Schema:
    """What the statement would make of the schema, or its error, found without a cluster."""
    refuse_by_name((parsed := parse(sql)).words)
    return _reconciled(schema, parsed, Options(foreign_keys=False))


def planned(attempt: Attempt, parsed: Parsed, draft: str = "") -> Steps[Schema]:
    """With the name of a `draft`, a new index that needs the rows is one."""
    schema = attempt.catalog.schema
    if _depends_on_build(schema, parsed):
        yield Restart("stale")  # It waits, since the build may yet fail.
    return _reconciled(schema, parsed, attempt.options, draft)


def _depends_on_build(schema: Schema, parsed: Parsed) -> bool:
    """Whether it may want the name of an unfinished index, or an equal index."""
    if parsed.verb == "DROP" or finished(schema) is schema:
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


def _reconciled(schema: Schema, parsed: Parsed, options: Options, draft: str = "") -> Schema:
    with as_sql_errors():
        new = reconciled(schema, _changed(schema, parsed, options), draft)
    if options.foreign_keys and any(table.placement == LOCAL for table in new.tables):
        refuse_local(schema, new)
    return new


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
        if is_call and fold(word.name) == "load_extension":
            raise SqlError("load_extension() is not supported", "NotSupportedError")


def _changed(schema: Schema, parsed: Parsed, options: Options) -> Schema:
    words = parsed.words
    if parsed.creates == "table":
        return _create_table(schema, parsed)
    if parsed.verb == "ALTER" and len(words) > 3 and words[1].key == "table":
        return _alter_table(schema, parsed, options)
    with EmptyCopy(schema, parsed) as copy:
        copy.execute(parsed.sql[: words[-1].end])
        return copy.read_back(schema)


def _create_table(schema: Schema, parsed: Parsed) -> Schema:
    sql, placement = cut_placement(parsed.sql, parsed.words)
    with EmptyCopy(schema, parsed) as copy:
        copy.execute(sql)
        created = copy.new_table()
    if created is None:
        return schema
    if FORMERLY in placement.options:
        return schema.with_table(_respelt(schema.table(str(placement.options[FORMERLY])), *created))
    table = place(schema, describe(schema.next_table_id, *created), placement)
    _check_column_names(table)
    return replace(schema, tables=(*schema.tables, table), next_table_id=table.id + 1)


def _respelt(table: Table | None, name: str, sql: str) -> Table:
    is_bare = table and table.lapses_at is None and not (table.indexes or table.triggers)
    if table and is_bare and _without_name(table.sql, table.name) == _without_name(sql, name):
        return table._replace(name=name, sql=sql)
    raise SqlError(f"{FORMERLY} must name a table without indexes or triggers, whose text differs only in its name")


def _without_name(sql: str, name: str) -> list[str]:
    """The words after a CREATE TABLE's name, but for those by which the table refers to itself."""
    words = parse(sql).words[2:]
    return [
        word.text
        for before, word, after in zip(words, words[1:], [*words[2:], words[0]], strict=False)
        if fold(word.name) != fold(name) or not (before.key == "references" or after.key == ".")
    ]


def _check_column_names(table: Table) -> None:
    for column in table.columns:
        if fold(column.name).startswith("_p2_") or (fold(column.name) == "_node" and table.placement == LOCAL):
            raise SqlError(f"the column name {column.name} is reserved")
    if not table.key and not rowid_name(table):
        raise SqlError("a table with columns named rowid, _rowid_ and oid needs a primary key")


def _alter_table(schema: Schema, parsed: Parsed, options: Options) -> Schema:
    words = parsed.words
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
    is_addition = keys[:1] == ("add",)
    with EmptyCopy(schema, parsed, None if is_addition else table) as copy:
        if not is_addition and any("_node" in fold(sql) for sql in [*(v.sql for v in schema.views), *schema.triggers]):
            for each in copy.tables:
                if each.placement == LOCAL:
                    copy.connection.execute(f"ALTER TABLE {quote(each.name)} ADD COLUMN {NODE_COLUMN}")
        copy.connection.pragma("foreign_keys", options.foreign_keys)
        copy.connection.pragma("legacy_alter_table", options.legacy_alter_table)
        copy.execute(parsed.sql[: words[-1].end])
        assert table is not None  # SQLite found it, and it is not a system table.
        if new := copy.new_table():
            return copy.read_back(schema.with_table(table._replace(name=new[0])))
        schema = copy.read_back(schema)
    if is_addition:
        table = _with_new_column(schema.by_id[table.id], addition(table, parsed, options.foreign_keys).default)
    else:
        table = _with_altered_columns(schema.by_id[table.id])
    _check_column_names(table)
    return schema.with_table(table)


def _with_new_column(table: Table, default: object) -> Table:
    """`table` has its new text, and still its old columns."""
    if table.next_column_id + 1 >= _MAX_STORED_COLUMNS:
        limit = f"a table is at the limit of {_MAX_STORED_COLUMNS - 1:,} columns, dropped ones included"
        raise SqlError(limit, "OperationalError")
    added = describe(table.id, table.name, table.sql).columns[-1]._replace(id=table.next_column_id, default=default)
    return table._replace(columns=(*table.columns, added), next_column_id=added.id + 1)


def _with_altered_columns(table: Table) -> Table:
    """Likewise."""
    columns = describe(table.id, table.name, table.sql).columns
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
