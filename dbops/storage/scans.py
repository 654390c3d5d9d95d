"""What a statement asks of a group, and running it where the rows are.

A request is a typed value. Its class is registered with `@request_kind`, by whichever layer offers it, and the node
that holds the group calls its `open`. The usual kind is a Scan: a query over the group's stored tables, and over
inputs, which are rows from elsewhere in temporary tables.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import apsw

from dbops.model.catalog import Group
from dbops.model.errors import as_sql_error
from dbops.model.packing import pack, unpack
from dbops.storage.batches import execute_rows, packed_batches
from dbops.storage.layout import Overlaid, Shape, source
from dbops.storage.overlays import Overlays
from elements.codec import MAX_FRAME_BYTES
from elements.runtime.stages import Context
from elements.state.sql_functions import stopping
from elements.state.sqlite import ERRORS, is_damage
from elements.values import Fact, Row

# Gives packed batches of rows. It may be called within the step, and again in a background job, so it must not use the
# context. In a job it may also give tuples for the rules.
Reader: TypeAlias = Callable[[apsw.Connection], Iterable[bytes | Fact]]


@dataclass(slots=True)
class Visit:
    """An attempt's requests to one group, where they are served. `open` may change the fields with defaults."""

    context: Context
    group: Group
    txn: Row
    gateway: str
    is_small: bool = False  # Its readers get a try within the step.
    is_load: bool = True  # The balancer counts it as a read.
    is_consistent: bool = True  # Its locks last until its background job has a snapshot.
    is_streamed: bool = True  # Or else, in a survey, its batches go up the tree with the answer.
    notices: list[Fact] = field(default_factory=list)  # For the rules, in this step.
    through: Callable[[Iterator[Fact]], Iterator[Fact]] = iter  # What its stream of batches passes through.

    @property
    def seen(self) -> Group | Overlaid:
        """The group with the transaction's own changes."""
        return self.context.shared(Overlays).seen_by(self.group, self.txn)


class Request(Protocol):
    def open(self, visit: Visit) -> Reader | list[bytes]:
        """Within the step. Returns how to read the answer, or its batches if they are known already."""


_Kind = TypeVar("_Kind", bound=type[Request])
_KINDS: dict[str, Callable[..., Request]] = {}
_NAMES: dict[type, str] = {}


def request_kind(name: str) -> Callable[[_Kind], _Kind]:
    """Registers a NamedTuple of plain values, which travels under this name."""

    def register(kind: _Kind) -> _Kind:
        _KINDS[name], _NAMES[kind] = kind, name
        return kind

    return register


def pack_request(request: Any) -> bytes:
    return pack((_NAMES[type(request)], *request))


def read_request(data: bytes) -> Request:
    name, *fields = unpack(data)
    return _KINDS[name](*fields)


class Input(NamedTuple):
    slot: int
    setup: Sequence[str]  # Makes its table, and then any indexes.
    insert: str
    name: str
    carried: Sequence[bytes] = ()  # Its rows, if they travel with the scan.


@request_kind("")  # Every keyed read is one, so its name is the shortest.
class Scan(NamedTuple):
    shapes: Sequence[Shape]  # The query knows each by its `table_name`.
    query: str
    value_sets: Sequence[Sequence[Any]] = ((),)  # The query runs once with each.
    inputs: Sequence[Input] = ()

    def open(self, visit: Visit) -> Reader:
        return partial(self.batches, group=visit.seen, address=visit.context.address)

    def batches(self, connection: apsw.Connection, group: Group | Overlaid, address: str) -> Iterator[bytes]:
        with guarded(connection), loaded(connection, self.inputs):
            sql, cursor = sql_of(connection, group, self.shapes, self.query, address), connection.cursor()
            try:
                yield from packed_batches(cursor.executemany(sql, self.value_sets))
            finally:
                cursor.close(force=True)  # Or it would complain of the sets that are left, if the reader stops early.


@request_kind("share")
class ShareOf(NamedTuple):
    """A scan in which any node but this one finds no rows."""

    scan: Scan
    address: str

    def open(self, visit: Visit) -> Reader | list[bytes]:
        return Scan(*self.scan).open(visit) if self.address == visit.context.address else []


def table_name(number: int) -> str:
    return f"_p2_table_{number}"


def rows_of(cursor: apsw.Cursor, group: Group | Overlaid, scan: Scan, address: str) -> Iterator[Any]:
    sql = sql_of(cursor.connection, group, scan.shapes, scan.query, address)
    return chain.from_iterable(cursor.execute(sql, values) for values in scan.value_sets)


def sql_of(
    connection: apsw.Connection, group: Group | Overlaid, shapes: Sequence[Shape], query: str, address: str
) -> str:
    return _over(tuple([source(connection, group, shape, address) for shape in shapes]), query)


@lru_cache(maxsize=256)
def _over(sources: tuple[str, ...], query: str) -> str:
    tables = ", ".join(f"{table_name(at)} AS NOT MATERIALIZED ({rows})" for at, rows in enumerate(sources))
    # If SQLite merged a query with a LIMIT into this one, it would no longer take its order into an overlay's halves.
    return f"{'WITH ' * bool(tables)}{tables} SELECT * FROM ({query}){' LIMIT -1' * (' LIMIT ' in query)}"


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
        with stopping(must_stop):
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
        execute_rows(connection, wanted.insert, unpack(batch))
    for statement in wanted.setup[1:]:
        connection.execute(statement)
