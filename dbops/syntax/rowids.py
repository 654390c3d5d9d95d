"""What `rowid` means in each kind of table.

with an INTEGER PRIMARY KEY   that key
without a primary key         its hidden key
with any other key            a hash of that key, so nothing is stored or counted for it
WITHOUT ROWID                 nothing
"""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import takewhile
from typing import Any

import apsw

from dbops.model.errors import SqlError
from dbops.model.keys import encode_value
from dbops.model.schema import Table, fold, quote
from dbops.syntax import mirrors
from dbops.syntax.statement import parse
from dbops.syntax.words import Word, find_phrase

NAMES = "rowid", "_rowid_", "oid"
HASH = "_p2_rowid"  # The SQL name of `hashed`.

_BEFORE_OPERAND = {"returning", "and", "or", "not", "is", "case", "when", "then", "else", "between", "like", "glob"}
_BEFORE_OPERAND |= {"select", "distinct", "all", "where", "on", "by", "having"}


def hashed(*key: Any) -> int:
    """It is frozen, since users store rowids. Nobody can choose keys that share one, as they could with MurmurHash."""
    digest = blake2b(b"".join([encode_value(value, "BINARY") for value in key]), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def _install(connection: apsw.Connection) -> None:
    connection.create_scalar_function(HASH, hashed, deterministic=True)


apsw.connection_hooks.append(_install)


@lru_cache(maxsize=1024)
def _is_without_rowid(sql: str) -> bool:
    return find_phrase([word for word in parse(sql).words if not word.depth], "without", "rowid") is not None


def rowid_names(table: Table) -> list[str]:
    """Those that no column hides."""
    taken = {fold(column.name) for column in table.columns}
    return [] if _is_without_rowid(table.sql) else [name for name in NAMES if name not in taken]


def rowid_column(table: Table) -> str:
    """As SQL, for a table whose rowids are counted."""
    return quote(table.columns[table.key[0]].name) if table.key else rowid_names(table)[0]


def may_name_rowid(table: Table, mentions: Collection[str]) -> bool:
    return any(name in mentions for name in NAMES) and any(name in mentions for name in rowid_names(table))


def is_counted(table: Table) -> bool:
    """Whether its rowids come from a counter."""
    return table.has_integer_key or not table.key


def is_hashed(table: Table) -> bool:
    return not is_counted(table) and not _is_without_rowid(table.sql)


def has_autoincrement(table: Table) -> bool:
    return table.has_integer_key and parse(table.sql).has("autoincrement")


def last_in_sequence(connection: apsw.Connection, table: Table) -> int:
    """The largest key that SQLite has seen inserted there, even if its row is gone again."""
    return connection.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", (table.name,)).get or 0


def of_row(table: Table, row: Sequence[Any]) -> int | None:
    """Of a stored row."""
    return of_key(table, [row[at] for at in table.key or (-1,)])


def of_key(table: Table, key: Sequence[Any]) -> int | None:
    """Of the row with this primary or hidden key."""
    if is_counted(table):
        return int(key[0])
    return hashed(*key) if is_hashed(table) else None


def hash_of(key: Sequence[str]) -> str:
    """As SQL, with a rowid's affinity."""
    return f"CAST({HASH}({', '.join(key)}) AS INTEGER)"


def key_names(table: Table, prefix: str = "") -> list[str]:
    return [prefix + quote(table.columns[at].name) for at in table.key]


def insert_with_rowid(table: Table, places: Sequence[int]) -> str:
    """Into a copy of the table, of rows with these visible columns. Its key is among them, as -1 if hidden."""
    visible, marks = mirrors.visible_columns(table, names_node=True), {at: f"?{n}" for n, at in enumerate(places, 1)}
    key = [marks[at] for at in table.key or [-1]]
    values = {quote(visible[at].name): mark for at, mark in marks.items() if at >= 0}
    values[rowid_names(table)[0]] = key[0] if is_counted(table) else hash_of(key)
    return f"INSERT INTO {quote(table.name)} ({', '.join(values)}) VALUES ({', '.join(values.values())})"


def with_hashes_returned(sql: str, table: Table) -> str:
    """A write whose RETURNING computes the rowid. SQLite itself would number a new row in its own way."""
    words, names = parse(sql).words, rowid_names(table)
    start = next((at for at, word in enumerate(words) if word.key == "returning" and not word.depth), len(words))
    for at in reversed(list(_outside_subqueries(words, start + 1))):
        first = at - 2 * (words[at - 1].key == ".")
        if is_operand(words, first) and words[at].text[0] != "'" and fold(words[at].name) in names:
            sql = sql[: words[first].start] + hash_of(key_names(table)) + sql[words[at].end :]
    return sql


def is_operand(words: Sequence[Word], at: int) -> bool:
    """Whether the name here is a value, and not an alias."""
    before = words[at - 1]
    return before.key in _BEFORE_OPERAND or (before.kind == "sign" and before.key != ")")


def _outside_subqueries(words: Sequence[Word], start: int) -> Iterator[int]:
    inner = None  # The depth of the subquery that it is in.
    for at in range(start, len(words)):
        if inner is not None and words[at].depth < inner:
            inner = None
        if inner is None and words[at].key in ("select", "with"):
            inner = words[at].depth
        if inner is None:
            yield at


def listed_columns(words: Sequence[Word]) -> list[str]:
    """Of an INSERT ... SELECT, folded."""
    head = takewhile(lambda word: word.key not in ("select", "with"), words[find_phrase(words, "into") :])
    return [fold(word.name) for word in head if word.depth and word.kind != "sign"]


def leaves_out_key(words: Sequence[Word], table: Table) -> bool:
    """Whether this INSERT ... SELECT lists columns, and the INTEGER PRIMARY KEY is not among them."""
    listed = set(listed_columns(words))
    key = [fold(table.columns[at].name) for at in table.key]
    return table.has_integer_key and bool(listed) and listed.isdisjoint([*key, *rowid_names(table)])


def sets_hidden_keys(sql: str, table: Table, assigned: Collection[str]) -> bool:
    """`assigned`: the columns that it updates, folded. Refuses to set a rowid that is a hash."""
    if table.has_integer_key or not (any(name in assigned for name in rowid_names(table)) or _lists_rowid(sql, table)):
        return False
    if table.key:
        raise SqlError(f"the rowid of {table.name} follows from its key, and cannot be set", "NotSupportedError")
    return True


def _lists_rowid(sql: str, table: Table) -> bool:
    """Whether this statement or trigger has an INSERT into the table with the rowid among its columns."""
    if not may_name_rowid(table, parse(sql).mentions):
        return False
    words = parse(sql).words
    for at in (at for at, word in enumerate(words) if word.key == "into"):
        at += 3 if words[at + 2].key == "." else 1
        start = at + (3 if words[at + 1].key == "as" else 1)
        if fold(words[at].name) == fold(table.name) and words[start].key == "(":
            listed = takewhile(lambda word: word.key != ")", words[start:])
            if any(fold(word.name) in rowid_names(table) for word in listed):
                return True
    return False
