"""Rows that SQLite would store just as they came, as most of a load's are. They are checked a column at a time.

Anything that it might convert, compute or refuse is left to SQLite, so no error comes from here.
"""

from array import array
from collections.abc import Sequence
from math import isnan
from operator import add, itemgetter
from struct import pack
from types import NoneType
from typing import Any

from dbops.executor.key_makers import KeyMaker
from dbops.executor.narrowing import has_expressions
from dbops.executor.row_images import Images, Outcome
from dbops.model.errors import MAX_ROW_BYTES
from dbops.model.schema import Table, fold
from dbops.planner.analysis import Statement
from dbops.storage.changes import Row
from dbops.syntax import mirrors, rowids
from dbops.syntax.plain import is_plain_index, parameter_row
from dbops.syntax.statement import parse
from dbops.txn.edits import lock_keys_of

# By affinity, the types whose values it leaves as they are.
_KEPT: dict[str, set[type]] = {"INTEGER": {int, bytes}, "NUMERIC": {int, bytes}, "REAL": {float, bytes}}
_KEPT |= {"TEXT": {str, bytes}, "BLOB": {int, float, str, bytes}}
_ROWS_AT_ONCE = 500  # So many stay in the processor's cache.
_MINUS_ZERO = pack("d", -0.0)


def kept_types(table: Table) -> list[set[type]] | None:
    """For each column, the types of the values that SQLite would neither convert nor refuse."""
    if has_expressions(table):
        return None
    with mirrors.database([table.sql]) as connection:
        is_strict = connection.execute("SELECT strict FROM pragma_table_list(?)", (table.name,)).get
        declared = list(connection.execute('SELECT type, "notnull" FROM pragma_table_info(?)', (table.name,)))
    found: list[set[type]] = []
    for at, (column, (name, is_required)) in enumerate(zip(table.columns, declared, strict=True)):
        kept = _KEPT[column.affinity]
        if (is_strict and name.upper() != "ANY") or (table.has_integer_key and at in table.key):
            kept = {bytes} if column.affinity == "BLOB" else kept - {bytes}
        found.append({*kept} if is_required or at in table.key else {*kept, NoneType})
    return found


class PlainInsert:
    """An INSERT of a parameter for each column, in order, into a table with no rule but types, NOT NULL and a key."""

    def __init__(self, table: Table, types: list[set[type]], gives_rowid: bool) -> None:
        self._table, self._gives_rowid = table, gives_rowid
        self._types: list[set[type]] = [*types, {int}] if gives_rowid else types

    def outcome(self, rows: Sequence[Any], maker: KeyMaker | None) -> tuple[Outcome, Images] | None:
        """As if it had run for each of these sets of parameters in an empty table."""
        table, width = self._table, len(self._types)
        if set(map(type, rows)) != {tuple} or set(map(len, rows)) != {width}:
            return None
        for at in range(0, len(rows), _ROWS_AT_ONCE):
            if sum(map(_most_bytes, zip(*rows[at : at + _ROWS_AT_ONCE], strict=True), self._types)) >= MAX_ROW_BYTES:
                return None
        if maker and not (table.key or self._gives_rowid):
            rows = list(map(add, rows, zip(keys := maker.make(len(rows)))))
            last_key: int | None = keys[-1]
        elif maker:
            given = list(map(itemgetter(table.key[0] if table.key else -1), rows))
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
    table = statement.target
    assert table
    if {"unique", "conflict"} & parse(table.sql).mentions.keys() or statement.names_node:
        return None
    if not all(is_plain_index(parse(sql)) for _, sql in table.indexes):
        return None
    if not (row := parameter_row(statement.parsed)):
        return None
    columns = [fold(column.name) for column in table.columns]
    names = row.names or columns
    gives_rowid = not table.key and names[len(columns) :] == rowids.rowid_names(table)[:1]
    if names[: len(names) - gives_rowid] != columns or row.width != len(names):
        return None
    return PlainInsert(table, types, gives_rowid) if (types := kept_types(table)) else None


def _most_bytes(column: Row, kept: set[type]) -> int:
    """That a value takes in a row. It is the limit of a row if SQLite would not keep them all as they are."""
    kinds = set(map(type, column))
    if not kinds <= kept:
        return MAX_ROW_BYTES
    longest = 0
    for kind in kinds - {NoneType}:
        own = column if len(kinds) == 1 else list(filter(kind.__instancecheck__, column))
        if kind in (str, bytes):
            longest = max(longest, 4 * max(map(len, own)))
        elif max(own) >= 2**63 if kind is int else isnan(sum(own)) or _MINUS_ZERO in array("d", own).tobytes():
            return MAX_ROW_BYTES
    return longest + 18
