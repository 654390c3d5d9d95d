"""Keys as bytes that are equal exactly when SQLite takes the keys for equal.

The encoding is frozen: the hash of it decides where every stored row lies. Each value is a tag and a body.

    n                      NULL
    i, 8 bytes             an integer, or a real that equals one
    r, 8 bytes             any other real
    t, 4 bytes, UTF-8      text, with its length, as its collation sees it
    b, 4 bytes, bytes      a blob, with its length
"""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from operator import itemgetter
from struct import Struct
from typing import Any

import apsw
from mmh3 import hash64

from dbops.model.brief import briefly, budget_for
from dbops.model.caches import cache_if_short
from dbops.model.records import MANY, planes_of, records_of
from dbops.model.schema import HIDDEN_KEY, Column, Table

TABLE_BYTES = 4  # A lock's key starts with its table's id.
_HIDDEN = (Column(-1, HIDDEN_KEY, "INTEGER"),)
_INTEGER, _REAL, _LENGTH = Struct(">cq").pack, Struct(">cd").pack, Struct(">cI").pack
_SHORT_INTEGER = re.compile(r"-?[0-9]{1,18}")
_MAYBE_NUMBER = re.compile(r"\s*[-+.0-9][-+.0-9eE]*\s*(\0.*)?", re.DOTALL)
_IDLE_CALCULATORS: list[apsw.Connection] = []


def with_affinity(value: Any, affinity: str) -> Any:
    """What a parameter or a literal becomes when it is compared with a column of this affinity."""
    if isinstance(value, str):
        if affinity in ("TEXT", "BLOB") or not _MAYBE_NUMBER.fullmatch(value):
            return value
        if _SHORT_INTEGER.fullmatch(value):
            return int(value)
        return _ask_sqlite("SELECT iif(CAST(?1 AS NUMERIC) = ?1, CAST(?1 AS NUMERIC), ?1)", value)
    if isinstance(value, int):
        return f"{value:d}" if affinity == "TEXT" else value
    if isinstance(value, float):
        if value != value:  # SQLite binds NaN as NULL.
            return None
        return _ask_sqlite("SELECT CAST(? AS TEXT)", value) if affinity == "TEXT" else value
    return value


def calculate(query: str, values: Sequence[Any] = (), *, is_brief: bool = False) -> list[Any]:
    """For questions that involve no table. Any thread may ask, and each needs a connection of its own."""
    try:
        connection = _IDLE_CALCULATORS.pop()
    except IndexError:
        connection = apsw.Connection(":memory:", statementcachesize=0)
    try:
        with briefly(connection, budget_for(query)) if is_brief else nullcontext():
            return connection.execute(query, values).fetchall()
    finally:
        _IDLE_CALCULATORS.append(connection)


@cache_if_short(256)
def _ask_sqlite(query: str, value: str | bytes | float) -> Any:
    """Python rounds differently between reals and text."""
    return calculate(query, (value,))[0][0]


def as_summed(value: str | bytes) -> Any:
    return _ask_sqlite("SELECT sum(?)", value)


def collated(value: str, collation: str) -> bytes:
    """Bytes that compare as the collation compares the text."""
    text = value.encode(errors="surrogateescape")
    if collation == "NOCASE":  # Past a NUL, this collation compares only lengths.
        return text.partition(b"\0")[0].lower().ljust(len(text), b"\0")
    return text.rstrip(b" ") if collation == "RTRIM" else text


def encode_value(value: Any, collation: str) -> bytes:
    """For a value that has its column's affinity already."""
    if isinstance(value, int):
        return _INTEGER(b"i", value)
    if isinstance(value, str):
        text = collated(value, collation)
        return _LENGTH(b"t", len(text)) + text
    if isinstance(value, float):
        return _INTEGER(b"i", int(value)) if value.is_integer() and -(2**63) <= value < 2**63 else _REAL(b"r", value)
    if value is None:
        return b"n"
    blob = bytes(value)
    return _LENGTH(b"b", len(blob)) + blob


def _encode(table: Table, positions: tuple[int, ...], values: Sequence[Any]) -> bytes:
    encoded = b""
    for column, value in zip([table.columns[position] for position in positions] or _HIDDEN, values, strict=False):
        encoded += encode_value(with_affinity(value, column.affinity), column.collation)
    return encoded


def encode_rows(table: Table, positions: tuple[int, ...], rows: Sequence[Sequence[Any]]) -> list[bytes]:
    """These columns of each stored row, or with no positions its hidden key."""
    if not positions or (table.has_integer_key and positions == table.key):
        position = positions[0] if positions else -1
        if len(rows) < MANY:
            return [_INTEGER(b"i", row[position]) for row in rows]
        return records_of(planes_of(Struct(f">{len(rows)}q").pack(*map(itemgetter(position), rows)), 8), b"i")
    return encode_columns(rows, positions, [table.columns[position].collation for position in positions])


def encode_columns(rows: Sequence[Sequence[Any]], places: Sequence[int], collations: Sequence[str]) -> list[bytes]:
    columns = [
        [_INTEGER(b"i", value) if type(value := row[at]) is int else encode_value(value, collation) for row in rows]
        for at, collation in zip(places, collations, strict=True)
    ]
    return columns[0] if len(columns) == 1 else list(map(b"".join, zip(*columns, strict=True)))


def lock_key(table: Table, values: Sequence[Any]) -> bytes:
    """`values` are the first of `table.key`, or the hidden key, with any affinities. It locks all that start so."""
    return lock_prefix(table) + _encode(table, table.key, values)


def lock_keys(table: Table, whole_keys: Sequence[Sequence[Any]]) -> list[bytes]:
    """The `lock_key` of each, a column at a time."""
    columns = [[lock_prefix(table)] * len(whole_keys)]
    for at, column in enumerate([table.columns[position] for position in table.key] or _HIDDEN):
        keeps_integers = column.affinity != "TEXT"
        columns.append(
            [
                _INTEGER(b"i", value)
                if type(value := key[at]) is int and keeps_integers
                else encode_value(with_affinity(value, column.affinity), column.collation)
                for key in whole_keys
            ]
        )
    return list(map(b"".join, zip(*columns, strict=True)))


def lock_prefix(table: Table) -> bytes:
    """All of the table's rows in a fragment."""
    return table.id.to_bytes(TABLE_BYTES)


def widened(key: bytes) -> bytes:
    """The `lock_prefix` of the table that a lock's key is in."""
    return key[:TABLE_BYTES]


def partition_key(table: Table, values: Sequence[Any]) -> bytes:
    """`values` are those of `table.partition`, as for lock_key."""
    return _encode(table, table.partition, values)


def partition_hash(table: Table, values: Sequence[Any]) -> int:
    return hash64(partition_key(table, values), signed=False)[0]
