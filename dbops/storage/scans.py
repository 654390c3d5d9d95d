"""The reflection elements' work: running, at the data, a query that arrives in a tuple.

A scan is a query over one group's stored tables, and over inputs: rows from elsewhere, in temporary tables.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import apsw

from dbops.model.catalog import Group
from dbops.model.errors import MAX_ROW_BYTES, SqlError, as_sql_error
from dbops.model.packing import pack, unpack
from dbops.storage import samples, slices
from dbops.storage.batches import packed_batches
from dbops.storage.layout import Shape, source
from elements.codec import MAX_FRAME_BYTES
from elements.state.sqlite import ERRORS, is_damage, temporary

# Kinds of scan that have another as their next field.
SHARE = "share"  # And an address. Any other node finds no rows.
MAPPED = "mapped"  # And an operator with its arguments, for storage.operators.


class Input(NamedTuple):
    slot: int
    setup: Sequence[str]  # Makes its table, and then any indexes.
    insert: str
    name: str
    carried: Sequence[bytes] = ()  # Its rows, if they travel with the scan.


class Scan(NamedTuple):
    shapes: Sequence[Shape]  # The query knows each by its `table_name`.
    query: str
    value_sets: Sequence[Sequence[Any]] = ((),)  # The query runs once with each.
    inputs: Sequence[Input] = ()
    is_one_batch: bool = False


def table_name(number: int) -> str:
    return f"_p2_table_{number}"


def scan(connection: apsw.Connection, group: Group, packed: bytes, address: str) -> Iterator[bytes]:
    fields = unpack(packed)
    if fields[0] == slices.KIND:
        yield from slices.cut_slice(connection, group, slices.Wanted(*fields))
    elif fields[0] == samples.KIND:
        yield from samples.take(connection, group, samples.Wanted(*fields))
    elif fields[0] in (SHARE, MAPPED):
        if fields[0] == MAPPED or fields[2] == address:
            yield from scan(connection, group, fields[1], address)
    else:
        wanted = Scan(*fields)
        with guarded(connection), loaded(connection, wanted.inputs), closing(connection.cursor()) as cursor:
            batches = packed_batches(rows_of(cursor, group, wanted, address))
            yield from _as_one(batches) if wanted.is_one_batch else batches


def merge(merge: bytes, batches: Sequence[bytes]) -> bytes:
    """`merge` is a packed Scan with one input."""
    wanted = Scan(*unpack(merge))
    with closing(temporary()) as private, guarded(private), loaded(private, wanted.inputs, lambda _: batches):
        return next(_as_one(packed_batches(rows_of(private.cursor(), 0, wanted, ""))), pack([]))


def rows_of(cursor: apsw.Cursor, group: Group, scan: Scan, address: str) -> Iterator[Any]:
    sql = sql_of(cursor.connection, group, scan.shapes, scan.query, address)
    return chain.from_iterable(cursor.execute(sql, values) for values in scan.value_sets)


def sql_of(connection: apsw.Connection, group: Group, shapes: Sequence[Shape], query: str, address: str) -> str:
    return _over(tuple([source(connection, group, shape, address) for shape in shapes]), query)


@lru_cache(maxsize=256)
def _over(sources: tuple[str, ...], query: str) -> str:
    tables = ", ".join(f"{table_name(at)} AS NOT MATERIALIZED ({rows})" for at, rows in enumerate(sources))
    return f"{'WITH ' * bool(tables)}{tables} SELECT * FROM ({query})"


@contextmanager
def guarded(connection: apsw.Connection) -> Iterator[None]:
    # One expression could otherwise make a gigabyte for each row.
    usual_limit = connection.limit(apsw.SQLITE_LIMIT_LENGTH)
    connection.limit(apsw.SQLITE_LIMIT_LENGTH, min(usual_limit, MAX_FRAME_BYTES))
    try:
        yield
    except ERRORS as error:
        raise (error if is_damage(error) else as_sql_error(error)) from None
    finally:
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, usual_limit)


@contextmanager
def stoppable(connection: apsw.Connection, must_stop: Callable[[], bool]) -> Iterator[None]:
    """A query may work for long between two rows. It asks seldom, since each time it takes the GIL."""
    connection.set_progress_handler(must_stop, 1_000_000)
    try:
        yield
    finally:
        connection.set_progress_handler(None)


@contextmanager
def loaded(
    connection: apsw.Connection,
    inputs: Iterable[Sequence[Any]],
    batches: Callable[[Input], Iterable[bytes]] = lambda each: each.carried,
) -> Iterator[None]:
    listed = [Input(*each) for each in inputs]
    try:
        for each in listed:
            load(connection, each, batches(each))
        yield
    finally:
        for each in listed:
            with suppress(apsw.Error):  # After an interrupt, the connection has no further use.
                connection.execute(f"DROP TABLE temp.{each.name}")


def load(connection: apsw.Connection, wanted: Input, batches: Iterable[bytes]) -> None:
    connection.execute(wanted.setup[0])
    for batch in batches:
        connection.executemany(wanted.insert, unpack(batch))
    for statement in wanted.setup[1:]:
        connection.execute(statement)


def _as_one(batches: Iterable[bytes]) -> Iterator[bytes]:
    kept, size = [], 0
    for batch in batches:
        kept.append(batch)
        if (size := size + len(batch)) > MAX_ROW_BYTES:
            limit = f"the limit of {MAX_ROW_BYTES >> 20} MiB; use the strategy rehash or distributed"
            raise SqlError(f"the groups to combine on the way are over {limit}", "OperationalError")
    if kept:
        yield kept[0] if len(kept) == 1 else pack([row for batch in kept for row in unpack(batch)])
