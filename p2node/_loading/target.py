"""The table that a file goes into: one that exists, or one that is made for it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from p2node._client.connection import Connection
from p2node._loading.conversion import Column, Type, type_for
from p2node._loading.names import matched, quoted
from p2node._loading.pandas_metadata import UNNAMED_INDEX
from p2node._loading.reader import Reader, find_column
from p2node._loading.records import InputError, Note
from p2node._loading.several import settle_among
from p2node._terminal import counted


class Target(NamedTuple):
    name: str
    key: Sequence[str] = ()
    placement: str = ""  # What follows the columns in CREATE TABLE.


class Plan(NamedTuple):
    columns: list[Column]
    create: str | None  # None if the table exists.
    insert: str


def declared_columns(db: Connection, target: Target) -> dict[str, Type]:
    """The type that each column declares. There are none if the table does not exist."""
    return {name: type_for(kind) for _, name, kind, *_ in db.execute(f"PRAGMA table_info({quoted(target.name)})")}


def make_plan(
    db: Connection,
    target: Target,
    declared: Mapping[str, Type],
    reader: Reader,
    note: Note,
    shared: Sequence[Column] = (),
) -> Plan:
    """A new table gets the `shared` columns, if several files go into it."""
    table = quoted(target.name)
    if declared:
        if target.key or target.placement:
            note(f"{target.name} exists, so --key and --placement have no effect.")
        matches = _match(reader, list(declared), target.name)
        if absent := [name for name in declared if name not in matches.values()]:
            note(f"the file has no column for {', '.join(absent)}, so new rows get the default.")
        reader.adopt({ours: declared[theirs] for ours, theirs in matches.items()})
        columns, create, names = reader.settle(), None, list(matches.values())
    else:
        names = settle_among(reader, shared)
        columns = list(shared) or reader.columns
        if (count := reader.rows_before_pause) is not None:
            note(f"the input is slow, so the types come from {counted(count, 'row')}. To choose them, give --type.")
        if absent := [column.name for column in columns if column.name not in names]:
            note(f"the file has no column for {', '.join(absent)}, so its rows get NULL.")
        key = [find_column(name, columns, "--key") for name in target.key]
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
    matches = matched(ours if reader.has_names else list(reader.partitions), theirs)
    if unknown := [name for name, match in matches.items() if match not in theirs]:
        advice = "Rename the file's columns with --columns, give --no-header if it has no header"
        if all(name in reader.partitions or name == UNNAMED_INDEX for name in unknown):
            advice = "Give --only-cells to leave out what comes from folders' names or pandas' range index"
        raise InputError(
            f"{table} has no column {', '.join(unknown)}. It has {', '.join(theirs)}. {advice}, "
            "or give another --table."
        )
    if not reader.has_names:
        ours = [name for name in ours if name not in matches]
        theirs = [name for name in theirs if name not in matches.values()]
        if len(ours) != len(theirs):
            counts = f"the file has {counted(len(ours), 'column')}, and {table} has {len(theirs)}"
            if matches:
                raise InputError(f"{counts} besides those that folders give. Give --columns, or --only-cells.")
            raise InputError(f"{counts}. Name them with --columns.")
        return dict(zip(ours, theirs, strict=True)) | matches
    return matches
