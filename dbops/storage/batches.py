"""Cutting a stream of rows into batches that are worth a message and fit in one."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgpack

from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.packing import unpack

BATCH_BYTES = 256 * 2**10


class Batcher:
    """Each row is measured before the next is read, since any of them may be huge."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows, self._packer = iter(rows), msgpack.Packer()
        self._held: list[Any] = []  # A row that did not fit the last batch.
        self._pieces: list[bytes] = []
        self.is_done = False

    def take(self) -> list[Any]:
        """The next batch, which is empty only at the end."""
        batch, size, pack = list[Any](), 0, self._packer.pack
        pieces = self._pieces = []
        held, self._held = self._held, []
        for row in chain(held, self._rows):
            size += len(piece := pack(row))
            if size > BATCH_BYTES:
                if len(piece) > MAX_ROW_BYTES:
                    raise SqlError(f"a row is over the limit of {MAX_ROW_BYTES >> 20} MiB", "DataError")
                if batch:
                    self._held = [row]
                    return batch
            batch.append(row)
            pieces.append(piece)
        self.is_done = True
        return batch

    def packed(self) -> Iterator[bytes]:
        while not self.is_done and self.take():
            yield self.last_packed()

    def last_packed(self) -> bytes:
        """The batch that was just taken."""
        return b"".join([self._packer.pack_array_header(len(self._pieces)), *self._pieces])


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
