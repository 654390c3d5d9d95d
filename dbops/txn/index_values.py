"""What rows have in the terms of an index. Those of a computed index run a user's SQL, so never as a log is applied."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any

import apsw

from dbops.model.errors import MAX_ROW_BYTES
from dbops.model.schema import Index, Table, fold, quote
from dbops.storage.changes import Row
from dbops.syntax import mirrors
from dbops.syntax.ambient import DATE_FUNCTIONS
from elements.state.sqlite import rollback

_PLACE = "_p2_place"


def held(table: Table, index: Index, rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Sequence[Any]]]:
    """Those of these stored rows that the index holds, and for each of its terms their values."""
    if not (index.name and rows):
        return rows, [list(map(itemgetter(at), rows)) for at in table.places(index)]
    places, *values = list(zip(*_evaluator(table, index).run(rows), strict=True)) or [()]
    return [rows[at] for at in places], values


def evaluable(table: Table, index: Index, rows: Sequence[Row]) -> Sequence[Row]:
    """Those on which no term fails. A write may come up with others, which a CHECK then keeps out of the table."""
    with suppress(apsw.SQLError):
        held(table, index, rows)
        return rows
    halves = (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if len(rows) > 1 else ()
    return [row for half in halves for row in evaluable(table, index, half)]


def reads_dates(index: Index) -> bool:
    words = [piece for formula in (*index.terms, index.condition) for piece in formula if isinstance(piece, str)]
    return any(fold(word).strip('"`[]') in DATE_FUNCTIONS for word in words)


class _Evaluator:
    """Any thread may use it, and each gets a database of its own."""

    def __init__(self, table: Table, index: Index) -> None:
        self._places, self._idle = table.places(index), list[apsw.Connection]()
        columns = [table.columns[at] for at in self._places]
        terms, where = ", ".join(table.terms(index)), f"WHERE {table.condition(index) or 1}"
        self._setup = [mirrors.create_loose("t", [table.columns[0]._replace(name=_PLACE, affinity="BLOB"), *columns])]
        if reads_dates(index):  # Only in an index does SQLite refuse a 'now' that a row brings.
            self._setup.append(f"CREATE INDEX {quote('_p2_' + index.name)} ON t ({terms}) {where}")
        self._insert = mirrors.insert_into("t", [_PLACE, *(column.name for column in columns)])
        self._select = f"SELECT {_PLACE}, {terms} FROM t NOT INDEXED {where}"
        pairs = [f"typeof({x}), iif(typeof({x}) = 'text', CAST({x} AS BLOB), {x})" for x in table.terms(index)]
        self._select_bytes = f"SELECT {_PLACE}, {', '.join(pairs)} FROM t NOT INDEXED {where}"

    def run(self, rows: Sequence[Row]) -> list[Any]:
        """For each row that the index holds, its place among these and its values."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = apsw.Connection(":memory:")
            connection.limit(apsw.SQLITE_LIMIT_LENGTH, MAX_ROW_BYTES)
            connection.execute("; ".join(self._setup))
        try:
            connection.execute("BEGIN")
            columns = [map(itemgetter(at), rows) for at in self._places]
            connection.executemany(self._insert, zip(range(len(rows)), *columns, strict=True))
            with suppress(UnicodeDecodeError), closing(connection.execute(self._select)) as cursor:
                return cursor.fetchall()
            found: list[Any] = connection.execute(self._select_bytes).fetchall()
            return [(row[0], *map(_escaped, row[1::2], row[2::2])) for row in found]
        finally:
            rollback(connection)
            connection.release_memory()
            self._idle.append(connection)


def _escaped(kind: str, value: Any) -> Any:
    """A term can make text that is not UTF-8, out of a blob."""
    return value.decode(errors="surrogateescape") if kind == "text" else value


_evaluator = lru_cache(maxsize=64)(_Evaluator)
