"""What each PRAGMA answers, and what may be set. A setting is accepted only if it is honoured, or changes no result."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import apsw

from dbops.model.caches import cache_if_short
from dbops.model.connection_state import Pairs
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt
from dbops.model.schema import Schema, fold
from dbops.syntax import listing
from dbops.syntax.listing import Rows
from dbops.syntax.statement import IN_HEADER, Parsed, Pragma
from elements.state.sqlite import prepare

REFUSED_FUNCTIONS = {"load_extension", "fts3_tokenizer", "fts5", "rtreecheck", "sqlite_log"}

OF_SCHEMA = (*listing.OF_TABLES, *listing.OF_INDEXES, "table_list", "schema_version", *IN_HEADER)
_OF_LIBRARY = ("collation_list", "compile_options", "database_list", "function_list")
_HONOURED = ("foreign_keys", "defer_foreign_keys", "recursive_triggers", "legacy_alter_table")
# These only tune one SQLite. They read back as they were set.
_REMEMBERED = (
    *("analysis_limit", "automatic_index", "busy_timeout", "cache_size", "cache_spill", "cell_size_check"),
    *("checkpoint_fullfsync", "fullfsync", "journal_size_limit", "read_uncommitted", "reverse_unordered_selects"),
    *("temp_store", "threads", "trusted_schema", "wal_autocheckpoint"),
)
# How the nodes store data. Setting one does nothing, as when SQLite cannot make the change.
_OF_STORES = {
    **{"auto_vacuum": 0, "journal_mode": "wal", "locking_mode": "normal"},
    **{"mmap_size": 0, "page_size": 4096, "synchronous": 2},
}
# Any other value would be a promise that is not kept.
_FIXED = {
    **dict.fromkeys(("case_sensitive_like", "ignore_check_constraints", "query_only", "writable_schema"), 0),
    **{"encoding": "UTF-8", "secure_delete": 0},
}
_CHORES: dict[str, Rows] = {
    "incremental_vacuum": (),
    "optimize": (),
    "shrink_memory": (),
    "wal_checkpoint": ((0, 0, 0),),
}
_SETTINGS = frozenset([*_HONOURED, *_REMEMBERED, *_OF_STORES, *_FIXED, *IN_HEADER, "schema_version"])
ANSWERED = frozenset([*OF_SCHEMA, *_OF_LIBRARY, *_SETTINGS, *_CHORES, "foreign_key_check", "pragma_list"])
_ADVICE = dict.fromkeys(("integrity_check", "quick_check"), "; p2node verify compares the copies of each fragment")


class Answer(NamedTuple):
    names: tuple[str, ...]
    rows: Iterable[Sequence[Any]]
    state: Pairs = ()


def checked(parsed: Parsed) -> Pragma:
    """Raises SQLite's errors, and refusals."""
    with closing(apsw.Connection(":memory:")) as connection, as_sql_errors():
        connection.set_authorizer(lambda *_: apsw.SQLITE_IGNORE)  # Some take effect as they are prepared.
        prepare(connection, parsed.sql)
    pragma = parsed.pragma
    assert pragma
    if pragma.name not in ANSWERED:
        raise SqlError(f"PRAGMA {pragma.name} is not supported{_ADVICE.get(pragma.name, '')}", "NotSupportedError")
    return pragma


def is_setting(pragma: Pragma) -> bool:
    return pragma.argument is not None and pragma.name in _SETTINGS


@cache
def columns(name: str) -> tuple[str, ...]:
    with closing(apsw.Connection(":memory:")) as connection:
        return tuple(prepare(connection, f"PRAGMA {name}").names)


def rows(attempt: Attempt, schema: Schema, pragma: Pragma) -> Iterable[Sequence[Any]]:
    """For one that is no setting. `schema` is what the attempt's client may see."""
    database, name, argument = pragma
    if database is not None and fold(database) not in ("main", "temp"):
        raise apsw.SQLError(f"unknown database {apsw.format_sql_value(database)}")
    is_temp = fold(database or "") == "temp"
    if name == "foreign_key_check":
        if argument is not None and not (schema.table(argument) or schema.view(argument)):
            raise apsw.SQLError(f"no such table: {argument}")
        return () if is_temp else (row for row in attempt.orphans if fold(row[0]) == fold(argument or row[0]))
    if name == "table_list":
        return tuple([row for row in listing.table_list(schema, argument) if row[0] == fold(database or row[0])])
    if name in IN_HEADER or name == "schema_version":
        return ((0 if is_temp else getattr(attempt.catalog.schema, name.removeprefix("schema_")),),)
    if name in OF_SCHEMA:
        return () if argument is None else listing.described(schema, name, argument, database)
    if name in _HONOURED:
        return ((int(getattr(attempt.options, name)),),)
    if name in _OF_STORES or name in _FIXED:
        return (((_OF_STORES | _FIXED)[name],),)
    if name in _CHORES:
        return _CHORES[name]
    if name == "pragma_list":
        return tuple([(each,) for each in sorted(ANSWERED)])
    remembered = {"busy_timeout": int(attempt.timeout_s * 1000), **dict(attempt.options.pragmas)}
    if name in remembered:
        return ((remembered[name],),)
    with closing(apsw.Connection(":memory:")) as connection:
        found = connection.execute(f"PRAGMA {name}")
        return tuple([row for row in found if name != "function_list" or row[0] not in REFUSED_FUNCTIONS])


def answer(attempt: Attempt, schema: Schema, pragma: Pragma) -> Answer:
    name = pragma.name
    if not is_setting(pragma):
        return Answer(columns(name), rows(attempt, schema, pragma))
    names, value = _tried(name, pragma.argument)
    state: Pairs = ()
    if name in _HONOURED:
        # As in SQLite, this one does nothing in a transaction. Nor may a restricted client make orphans.
        is_ignored = name == "foreign_keys" and (attempt.written is not None or attempt.client)
        state = () if is_ignored else ((name, bool(value)),)
    elif name in _REMEMBERED:
        state = (("pragmas", tuple((dict(attempt.options.pragmas) | {name: value}).items())),)
    elif name in _OF_STORES:
        value = _OF_STORES[name]
    elif value != _FIXED.get(name):
        raise SqlError(f"PRAGMA {name} = {pragma.argument} is not supported", "NotSupportedError")
    return Answer(names, ((value,),), state)


def with_header(schema: Schema, parsed: Parsed) -> Schema:
    """After a PRAGMA that sets one of IN_HEADER."""
    database, name, argument = checked(parsed)
    if fold(database or "") == "temp":
        raise SqlError(f"setting temp.{name} is not supported", "NotSupportedError")
    return replace(schema, **{name: _tried(name, argument)[1]})


@cache_if_short(64)
def _tried(name: str, argument: str | None) -> tuple[tuple[str, ...], Any]:
    """The columns that setting it returns, and what SQLite makes of the value."""
    sql = f"PRAGMA {name} = {apsw.format_sql_value(argument)}"
    with closing(apsw.Connection(":memory:")) as connection, as_sql_errors():
        names = prepare(connection, sql).names
        connection.execute(sql).fetchall()
        query = "SELECT 'a' NOT LIKE 'A'" if name == "case_sensitive_like" else f"PRAGMA {name}"
        return tuple(names), connection.execute(query).get
