"""The reflection elements' work: running, at the data, a query that arrives in a tuple.

A scan is a query over one stored table. A stage is a query over rows that it is handed and rows that it carries:
after a scan, it joins the table with a small one, and where partial aggregates meet, it combines them.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from dbops.placement.catalog import Group
from dbops.sql.errors import SqlError, as_sql_error
from dbops.storage import slices
from dbops.storage.batches import MAX_ROW_BYTES, packed_batches
from dbops.storage.layout import Shape, source
from dbops.storage.packing import pack, unpack
from elements.codec import MAX_FRAME_BYTES
from elements.state.store import is_fatal

ROWS = "_p2_rows"  # In a scan's query: the table's rows in this group, and the node's ADDRESS.
ADDRESS = "_p2_address"


class Stage(NamedTuple):
    setup: Sequence[str]  # Makes its tables, in a private database.
    insert: str  # Takes a row that it is handed.
    query: str
    values: Sequence[Any] = ()
    carry: str = ""  # Takes a row that it carries.
    carried: Sequence[bytes] = ()
    clear: str = ""  # If given, the query runs for each batch, and this forgets the batch.


class Scan(NamedTuple):
    shape: Shape
    query: str
    value_sets: Sequence[Sequence[Any]] = ((),)  # The query runs once with each.
    then: Stage | None = None
    is_one_batch: bool = False


def scan(connection: sqlite3.Connection, group: Group, scan: bytes, address: str) -> Iterator[bytes]:
    fields = unpack(scan)
    if fields[0] == slices.KIND:
        yield from slices.cut_slice(connection, group, slices.Wanted(*fields))
        return
    shape, query, value_sets, then, is_one_batch = fields
    cursor = connection.cursor()
    # One expression could otherwise make a gigabyte for each row.
    usual_limit = connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_FRAME_BYTES)
    try:
        sql = _over(source(connection, group, shape), query, address)
        rows: Iterable[Any] = chain.from_iterable(cursor.execute(sql, values) for values in value_sets)
        if then:
            rows = _staged(Stage(*then), packed_batches(rows))
        if not is_one_batch:
            yield from packed_batches(rows)
        elif batches := list(_limited(packed_batches(rows))):
            yield batches[0] if len(batches) == 1 else pack([row for batch in batches for row in unpack(batch)])
    except (sqlite3.Error, OverflowError) as error:
        # A scan only reads the store, so what is full is a temporary file.
        is_stores = is_fatal(error) and getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_FULL
        raise (error if is_stores else as_sql_error(error)) from None
    finally:
        cursor.close()
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, usual_limit)


def merge(merge: bytes, batches: Sequence[bytes]) -> bytes:
    """`merge` is a packed Stage."""
    try:
        rows = list(_staged(Stage(*unpack(merge)), batches))
    except (sqlite3.Error, OverflowError) as error:
        raise as_sql_error(error) from None
    return next(_limited([pack(rows)]))


@lru_cache(maxsize=256)
def _over(rows: str, query: str, address: str) -> str:
    rows = f"SELECT *, CAST(x'{address.encode().hex()}' AS TEXT) AS {ADDRESS} FROM ({rows})"
    return f"WITH {ROWS} AS ({rows}) SELECT * FROM ({query})"


def _staged(stage: Stage, batches: Iterable[bytes]) -> Iterator[Any]:
    with closing(sqlite3.connect("", check_same_thread=False)) as private:
        private.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        for statement in stage.setup:
            private.execute(statement)
        for batch in stage.carried:
            private.executemany(stage.carry, unpack(batch))
        for batch in batches:
            private.executemany(stage.insert, unpack(batch))
            if stage.clear:
                yield from private.execute(stage.query, stage.values)
                private.execute(stage.clear)
        if not stage.clear:
            yield from private.execute(stage.query, stage.values)


def _limited(batches: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for batch in batches:
        size += len(batch)
        if size > MAX_ROW_BYTES:
            raise SqlError(
                f"the groups to combine on the way are over the limit of {MAX_ROW_BYTES >> 20} MB", "OperationalError"
            )
        yield batch
