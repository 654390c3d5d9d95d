"""What `rowid` means in each kind of table.

with an INTEGER PRIMARY KEY   that key
without a primary key         its hidden key
with any other key            a hash of that key, so nothing is stored or counted for it
WITHOUT ROWID                 nothing
"""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise, takewhile
from typing import Any

import apsw

from dbops.model.errors import SqlError
from dbops.model.keys import encode_value
from dbops.model.schema import Schema, Table, View, fold, quote
from dbops.syntax import mirrors
from dbops.syntax.statement import parse
from dbops.syntax.triggers import outline, read_trigger
from dbops.syntax.words import Word, find_phrase

NAMES = "rowid", "_rowid_", "oid"
HASH = "_p2_rowid"  # The SQL name of `hashed`.

_BEFORE_OPERAND = ("returning", "and", "or", "not", "is", "case", "when", "then", "else", "between", "like", "glob")
_COMPARISONS = "=", "==", "!=", "<>", "<", "<=", ">", ">=", "is", "in"
_BETWEEN_TERMS = {",", ";", "and", "or", "case", "when", "then", "else", "end", "begin"}
_BETWEEN_TERMS |= {"select", "from", "on", "where", "having", "by", "set", "values", "limit"}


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
        before = words[first - 1]
        is_operand = before.key in _BEFORE_OPERAND or (before.kind == "sign" and before.key != ")")
        if is_operand and words[at].text[0] != "'" and fold(words[at].name) in names:
            sql = sql[: words[first].start] + hash_of(key_names(table)) + sql[words[at].end :]
    return sql


def _outside_subqueries(words: Sequence[Word], start: int) -> Iterator[int]:
    inner = None  # The depth of the subquery that it is in.
    for at in range(start, len(words)):
        if inner is not None and words[at].depth < inner:
            inner = None
        if inner is None and words[at].key in ("select", "with"):
            inner = words[at].depth
        if inner is None:
            yield at


def leaves_out_key(words: Sequence[Word], table: Table) -> bool:
    """Whether this INSERT ... SELECT lists columns, and the INTEGER PRIMARY KEY is not among them."""
    head = list(takewhile(lambda word: word.key not in ("select", "with"), words[find_phrase(words, "into") :]))
    listed = {fold(word.name) for word in head if word.depth}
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


def in_trigger(sql: str, table: Table | View) -> str:
    """A trigger on the table, for scratch, where a row's rowid is not its hash once it is new or has a new key.

    There `new.rowid` becomes the hash, unless it is compared with a rowid of the table: scratch's own then tell rows
    apart just as SQLite's do. `WHERE rowid = new.rowid` compares the keys, so that no other row is fetched.
    """
    if not (isinstance(table, Table) and is_hashed(table) and may_name_rowid(table, parse(sql).mentions)):
        return sql
    words, names, trigger = parse(sql).words, rowid_names(table), read_trigger(sql)
    is_after = parse(trigger.head).has(f"after {trigger.event.lower()}")
    if trigger.event == "INSERT" and not is_after:  # The row has no rowid yet.
        return sql
    stored = key_names(table, "new." if is_after and trigger.event != "DELETE" else "old.")
    for at in reversed(range(len(words) - 2)):
        row = fold(words[at].name)
        if row in ("new", "old") and words[at + 1].key == "." and fold(words[at + 2].name) in names:
            first, last, text = at, at + 2, hash_of(key_names(table, f"{row}."))
            if _meets_rowid(words, at, table):
                text = sql[words[first].start : words[last].end]
            for start, end in (at - 2, at + 2), (at - 4, at + 2), (at, at + 4), (at, at + 6):
                other = words[start : at - 1] if start < at else words[at + 4 : end + 1]
                if _is_own_rowid(words, start, end, other, table):
                    own = key_names(table, "".join(word.text for word in other[:-1]))
                    first, last, text = start, end, " AND ".join(map(" = ".join, zip(own, stored, strict=True)))
            sql = sql[: words[first].start] + text + sql[words[last].end :]
    return sql


def with_last_hashes(sql: str, subject: Table | View, schema: Schema) -> str:
    """Likewise for a trigger's last_insert_rowid(), where the latest insert was into a table with hashes."""
    if "last_insert_rowid" not in parse(sql).mentions:
        return sql
    words, trigger = parse(sql).words, read_trigger(sql)
    inserts = [(0, schema.table(subject.name))] * parse(trigger.head).has("after insert")
    for statement in trigger.statements:
        if (write := outline(statement)).kind == "INSERT":
            inserts.append((statement[-1].end, schema.table(write.target)))
    numbered = [(end, table) for end, table in inserts if table and rowid_names(table)]
    for at in reversed(range(len(words) - 2)):
        if words[at].key == "last_insert_rowid" and words[at + 1].key == "(":
            table = next((table for end, table in reversed(numbered) if end < words[at].start), None)
            if table and is_hashed(table) and not _meets_rowid(words, at, table):
                row = f"{quote(table.name)} WHERE {rowid_names(table)[0]} = last_insert_rowid()"
                text = f"ifnull((SELECT {hash_of(key_names(table))} FROM {row}), last_insert_rowid())"
                sql = sql[: words[at].start] + text + sql[words[at + 2].end :]
    return sql


def _meets_rowid(words: Sequence[Word], at: int, table: Table) -> bool:
    return any(_is_rowid_of(words, other, table) for other in _compared_with(words, at))


def _compared_with(words: Sequence[Word], at: int) -> list[int]:
    """The places of the words on the other side of the comparison that has this word, if there is one."""
    depth = words[at].depth

    def is_in_term(place: int) -> bool:
        word = words[place]
        return word.depth > depth or (word.depth == depth and word.key not in _BETWEEN_TERMS)

    for side in range(at - 1, -1, -1), range(at + 1, len(words)):
        places = list(takewhile(is_in_term, side))
        for number, place in enumerate(places):
            if words[place].depth == depth and words[place].key in _COMPARISONS:
                return places[number + 1 :]
    start = _opening(words, at)
    is_listed = depth and words[start - 1].key == "in" and words[start + 1].key not in ("select", "with")
    return _compared_with(words, start) if is_listed else []


def _opening(words: Sequence[Word], at: int) -> int:
    """The parenthesis around this word, or else the start of its statement."""
    depth = words[at].depth
    return next((place for place in range(at, 0, -1) if words[place].depth < depth or words[place].key == ";"), 0)


def _is_rowid_of(words: Sequence[Word], at: int, table: Table) -> bool:
    if words[at].text[0] == "'" or fold(words[at].name) not in rowid_names(table):
        return False
    names, name = [fold(word.name) for word in words], fold(table.name)
    if words[at - 1].key != ".":
        return _first_source(words, at) == name
    ends = [place for place, word in enumerate(words) if word.key == ";"]
    own = names[max([0, *(end for end in ends if end < at)]) : min(end for end in ends if end > at)]
    aliased = pairwise(each for each in own if each != "as")
    return names[at - 2] in ("new", "old", name) or (name, names[at - 2]) in aliased


def _first_source(words: Sequence[Word], at: int) -> str:
    """The first table of the innermost query or write around this word, which is the one that a bare `rowid` names."""
    start, depth = _opening(words, at), words[at].depth
    inside = takewhile(lambda word: word.depth >= depth and word.key != ";", words[start + 1 :])
    source: Sequence[Word] = ()
    level = [word for word in inside if word.depth == depth]
    for place, word in enumerate(level):
        if word.key in ("select", "update", "delete") and word.start < words[at].start:
            source = level[place:]
    keys = [word.key for word in source]
    if keys[:1] == ["update"]:
        return fold(source[3 if keys[1] == "or" else 1].name)
    if "from" in keys:
        first = keys.index("from") + 1
        return fold(source[first + 2 * (keys[first + 1 : first + 2] == ["."])].name)
    return _first_source(words, start) if depth else ""


def _is_own_rowid(words: Sequence[Word], start: int, end: int, other: Sequence[Word], table: Table) -> bool:
    """Whether these words are a whole equality that opens a WHERE on the table alone, and `other` is its rowid."""
    if start < 1 or end + 1 >= len(words) or words[start - 1].key != "where":
        return False
    keys = [fold(word.name) for word in other]
    is_rowid = keys[-1] in rowid_names(table) and keys[:-1] in ([], [fold(table.name), "."])
    is_equality = {"=", "=="} & {word.key for word in words[start : end + 1]}
    if not (is_rowid and is_equality and words[end + 1].key in ("and", "or", ")", ";")):
        return False
    depth = words[start].depth
    at = next(at for at in range(start, 0, -1) if words[at].depth == depth and words[at].key in ("update", "from"))
    at += 3 if words[at + 1].key == "or" else 1
    return fold(words[at].name) == fold(table.name) and (at == start - 2 or words[at + 1].key == "set")
