"""A file's rows in batches that are worth a statement each."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgpack

from p2node._client.parameters import PackedSets

_BATCH_ROWS, _BATCH_BYTES = 20_000, 2**21


class Batch(NamedTuple):
    rows: list[Any]
    pieces: list[bytes]  # Each row, packed.

    @property
    def packed(self) -> PackedSets:
        return PackedSets(b"".join([msgpack.Packer().pack_array_header(len(self.pieces)), *self.pieces]))


def batches_of(rows: Iterable[Any]) -> Iterator[Batch]:
    """Each row is measured before the next is read, since any of them may be huge."""
    some, pieces, size_bytes, pack = list[Any](), list[bytes](), 0, msgpack.Packer().pack
    for row in rows:
        size_bytes += len(piece := pack(row))
        if some and (size_bytes > _BATCH_BYTES or len(some) == _BATCH_ROWS):
            yield Batch(some, pieces)
            some, pieces, size_bytes = [], [], len(piece)
        some.append(row)
        pieces.append(piece)
    if some:
        yield Batch(some, pieces)
