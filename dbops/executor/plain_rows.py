"""The rows of a load, which SQLite would store just as they came. They are checked a column at a time instead.

Anything that it might convert, compute or refuse is left to SQLite, so no error comes from here.
"""

import re
from array import array
from collections.abc import Sequence
from itertools import chain
from math import isnan
from operator import add
from struct import pack
from typing import Any

from dbops.executor.key_makers import KeyMaker
from dbops.executor.row_images import Images, Outcome
from dbops.model.errors import MAX_ROW_BYTES
from dbops.model.schema import Table, fold
from dbops.planner.analysis import Statement
from dbops.storage.changes import Row
from dbops.syntax import mirrors, rowids
from dbops.syntax.statement import parse
from dbops.txn.edits import lock_keys_of

_INSERT = r"(?:insert|insert or abort) into \S+ (?:\( (?P<names>[^()]*) \) )?values \( \?(?P<more>(?: , \?)*) \)"
_RULES = "check", "strict", "conflict", "unique", "as"
_NULL = type(None)
_KEPT = {"INTEGER": {int}, "NUMERIC": {int}, "REAL": {float}, "TEXT": {str, bytes}, "BLOB": {int, float, str, bytes}}
_MINUS_ZERO = pack("d", -0.0)


class PlainInsert:
    """An INSERT of a parameter for each column, in order, into a table that has no rule but NOT NULL and its key."""

    def __init__(self, table: Table, gives_rowid: bool) -> None:
        self._table, self._gives_rowid = table, gives_rowid
        with mirrors.database([table.sql]) as connection:
            query = 'SELECT cid FROM pragma_table_info(?) WHERE "notnull" OR pk'
            self._required = {at for (at,) in connection.execute(query, (table.name,))}

    def outcome(self, rows: Sequence[Any], maker: KeyMaker | None) -> tuple[Outcome, Images] | None:
        """As if it had run for each of these sets of parameters in an empty table."""
        table, width = self._table, len(self._table.columns) + self._gives_rowid
        if set(map(type, rows)) != {tuple} or set(map(len, rows)) != {width}:
            return None
        values = tuple(chain.from_iterable(rows))
        sizes = [
            _most_bytes(values[at::width], column.affinity, at in self._required)
            for at, column in enumerate(table.columns)
        ]
        if self._gives_rowid:
            sizes.append(_most_bytes(values[width - 1 :: width], "INTEGER", is_required=True))
        if sum(sizes) >= MAX_ROW_BYTES:
            return None
        if maker and not (table.key or self._gives_rowid):
            rows = list(map(add, rows, zip(keys := maker.make(len(rows)))))
            last_key: int | None = keys[-1]
        elif maker:
            given = values[table.key[0] if table.key else width - 1 :: width]
            if len(set(given)) < len(rows) or -1 in given:  # A key that is left out reads as that.
                return None
            maker.give(max(given))
            last_key = given[-1]
        elif len(set(lock_keys_of(table, rows))) < len(rows):
            return None
        else:
            last_key = rowids.hashed(*[rows[-1][at] for at in table.key]) if rowids.rowid_names(table) else None
        return Outcome(len(rows), last_key, last_changed=1), Images((), rows)


def plain_insert(statement: Statement) -> PlainInsert | None:
    """If it is one."""
    table, words = statement.target, statement.parsed.words
    assert table
    if any(word in parse(table.sql).mentions for word in _RULES) or statement.names_node:
        return None
    if not all(_is_on_columns(sql) for _, sql in table.indexes):
        return None
    outline = " ".join("name" if word.kind == "quoted" else word.key for word in words)
    if not (match := re.fullmatch(_INSERT, outline)):
        return None
    columns = [fold(column.name) for column in table.columns]
    names = [fold(word.name) for word in words if word.depth and word.kind in ("quoted", "bare")] or columns
    gives_rowid = not table.key and names[len(columns) :] == rowids.rowid_names(table)[:1]
    if names[: len(names) - gives_rowid] != columns or match["more"].count("?") + 1 != len(names):
        return None
    return PlainInsert(table, gives_rowid)


def _is_on_columns(index: str) -> bool:
    """And is not unique, so that it can refuse no row."""
    terms = [word.key if word.kind == "sign" else "name" for word in parse(index).words if word.depth]
    return {"where", "unique"}.isdisjoint(parse(index).mentions) and set(terms[1::2]) <= {","} and terms[-1] == "name"


def _most_bytes(column: Row, affinity: str, is_required: bool) -> int:
    """That a value takes in a row. It is the limit of a row if SQLite would not keep them all as they are."""
    kinds = set(map(type, column))
    if not kinds - {_NULL} <= _KEPT[affinity] or (is_required and _NULL in kinds):
        return MAX_ROW_BYTES
    longest = 0
    for kind in kinds - {_NULL}:
        own = column if len(kinds) == 1 else list(filter(kind.__instancecheck__, column))
        if kind in (str, bytes):
            longest = max(longest, 4 * max(map(len, own)))
        elif max(own) >= 2**63 if kind is int else isnan(sum(own)) or _MINUS_ZERO in array("d", own).tobytes():
            return MAX_ROW_BYTES
    return longest + 18
