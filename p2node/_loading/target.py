"""The table that a file goes into: one that exists, or one that is made for it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from p2node._client.connection import Connection
from p2node._loading.conversion import Column, Type
from p2node._loading.names import find_name, quoted
from p2node._loading.reader import Reader
from p2node._loading.records import InputError, Note, counted


class Target(NamedTuple):
    name: str
    key: Sequence[str] = ()
    placement: str = ""  # What follows the columns in CREATE TABLE.


class Plan(NamedTuple):
    columns: list[Column]
    create: str | None  # None if the table exists.
    insert: str


def make_plan(db: Connection, target: Target, reader: Reader, note: Note) -> Plan:
    table = quoted(target.name)
    declared = {name: kind for _, name, kind, *_ in db.execute(f"PRAGMA table_info({table})")}
    if declared:
        if target.key or target.placement:
            note(f"{target.name} exists, so --key and --placement have no effect.")
        matches = _match(reader, list(declared), target.name)
        if absent := [name for name in declared if name not in matches.values()]:
            note(f"the file has no column for {', '.join(absent)}, so new rows get the default.")
        reader.adopt({ours: kind for ours, theirs in matches.items() if (kind := _type_for(declared[theirs]))})
        columns, create, names = reader.settle(), None, list(matches.values())
    else:
        columns = reader.settle()
        if (count := reader.rows_before_pause) is not None:
            note(f"the input is slow, so the types come from {counted(count, 'row')}. To choose them, give --type.")
        names = [column.name for column in columns]
        key = [reader.find_column(name, "--key") for name in target.key]
        parts = [_definition(column, key) for column in columns]
        if key:
            parts.append(f"PRIMARY KEY ({', '.join(map(quoted, key))})")
        create = f"CREATE TABLE {table} ({', '.join(parts)}) {target.placement}".rstrip()
    insert = f"INSERT INTO {table} ({', '.join(map(quoted, names))}) VALUES ({', '.join('?' * len(names))})"
    return Plan(columns, create, insert)


def _definition(column: Column, key: list[str]) -> str:
    # An INTEGER PRIMARY KEY would make up a key for an empty cell. With INT, that is an error.
    declaration = "INT" if key == [column.name] and column.type is Type.INTEGER else column.type.declaration
    return f"{quoted(column.name)} {declaration}".rstrip()


def _match(reader: Reader, theirs: list[str], table: str) -> dict[str, str]:
    """The table's column for each of the file's."""
    ours = [column.name for column in reader.columns]
    if not reader.has_names:
        if len(ours) != len(theirs):
            raise InputError(
                f"the file has {counted(len(ours), 'column')}, and {table} has {len(theirs)}. Name them with --columns."
            )
        return dict(zip(ours, theirs, strict=True))
    matches: dict[str, str] = {}
    for name in sorted(ours, key=lambda name: name not in theirs):  # Exact names go first.
        if found := find_name(name, [other for other in theirs if other not in matches.values()]):
            matches[name] = found
    if unknown := [name for name in ours if name not in matches]:
        raise InputError(
            f"{table} has no column {', '.join(unknown)}. It has {', '.join(theirs)}. "
            "Rename the file's columns with --columns, give --no-header if it has no header, or give another --table."
        )
    return {name: matches[name] for name in ours}


def _type_for(declaration: str) -> Type | None:
    """By SQLite's rules of affinity. None for a column that stores any value as it is."""
    for pattern, kind in (
        ("INT", Type.INTEGER),
        ("CHAR|CLOB|TEXT", Type.TEXT),
        ("BLOB|^(ANY)?$", None),
        ("REAL|FLOA|DOUB", Type.REAL),
        ("^(NUM|DEC)", Type.INTEGER),  # Its affinity treats numbers the same.
    ):
        if re.search(pattern, declaration.upper()):
            return kind
    return Type.NUMERIC
