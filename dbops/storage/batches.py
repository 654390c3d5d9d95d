"""Cutting a stream of rows into batches that are worth a message and fit in one, and handing a batch to SQLite."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import chain, islice
from operator import iadd
from typing import Any, TypeAlias

import apsw
import msgpack

from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.packing import listed, unpack

BATCH_BYTES = 256 * 2**10
PIECE_ROWS = 500  # As objects, so many stay in the processor's cache while one pass after another goes over them.
_VALUES_AT_ONCE = 512

PackedRows: TypeAlias = tuple[Sequence[Any], bytes]  # Some rows, and the same as a batch.


class Batcher:
    """Each row is measured before the next is read, since any of them may be huge."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows, self._packer = iter(rows), msgpack.Packer()
        self._held: list[Any] = []  # A row that did not fit the last batch.
        self._pieces: list[bytes] = []
        self.is_done = False

    def take(self, most_rows: int | None = None) -> list[Any]:
        """The next batch, which is empty only at the end."""
        batch, size, pack = list[Any](), 0, self._packer.pack
        pieces = self._pieces = []
        held, self._held = self._held, []
        for row in islice(chain(held, self._rows), most_rows):
            size += len(piece := pack(row))
            if size > BATCH_BYTES:
                if len(piece) > MAX_ROW_BYTES:
                    raise SqlError(f"a row is over the limit of {MAX_ROW_BYTES >> 20} MiB", "DataError")
                if batch:
                    self._held = [row]
                    return batch
            batch.append(row)
            pieces.append(piece)
        self.is_done = len(batch) != most_rows
        return batch

    def packed(self) -> Iterator[bytes]:
        while not self.is_done and self.take():
            yield self.last_packed()

    def with_rows(self, most_rows: int | None = None) -> Iterator[PackedRows]:
        while not self.is_done and (rows := self.take(most_rows)):
            yield rows, self.last_packed()

    def last_packed(self) -> bytes:
        """The batch that was just taken."""
        return listed(self._pieces)


def packed_batches(rows: Iterable[Any]) -> Iterator[bytes]:
    return Batcher(rows).packed()


def joined(batches: Iterable[bytes], most_bytes: int) -> Iterator[list[Any]]:
    """Their rows, as many batches at a time as fit."""
    rows, size_bytes = list[Any](), 0
    for batch in batches:
        if rows and size_bytes + len(batch) > most_bytes:
            yield rows
            rows, size_bytes = [], 0
        rows += unpack(batch)
        size_bytes += len(batch)
    if rows:
        yield rows


def execute_rows(connection: apsw.Connection, sql: str, rows: Iterable[Sequence[Any]]) -> None:
    """As `executemany`, but about twice as quick: the statement's last `VALUES (?, ?, ...)` takes many rows at once."""
    rest = iter(rows)
    some = list(islice(rest, 1))
    width = len(some[0]) if some else 0
    count = _VALUES_AT_ONCE // max(width, 1)
    some += islice(rest, max(count - 1, 0))

    def joined_rows() -> Iterator[list[Any]]:
        while len(some) == count:
            yield reduce(iadd, some, [])
            some[:] = islice(rest, count)

    if 1 < count == len(some) and (repeated := _repeated(sql, width, count)):
        connection.executemany(repeated, joined_rows())
    connection.executemany(sql, chain(some, rest))


@lru_cache(maxsize=1024)
def _repeated(sql: str, width: int, count: int) -> str | None:
    row = marks(width)
    before, found, after = sql.rpartition(f"VALUES {row}")
    return f"{before}VALUES {', '.join([row] * count)}{after}" if found and '"' not in after else None


def marks(width: int) -> str:
    return f"({', '.join('?' * width)})"
