"""A file's rows in batches that are worth a statement each. They are read and packed many at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from dbops.model.packing import concatenated, pack

_BATCH_ROWS, _BATCH_BYTES = 20_000, 2**21
_ROWS_AT_ONCE = 500
_MOST_BYTES_AT_ONCE = 4 * _BATCH_BYTES


class Batch(NamedTuple):
    rows: list[Any]
    packed: bytes


def batches_of(rows: Iterable[Any], widest_bytes: int) -> Iterator[Batch]:
    """No row has more text and blobs than `widest_bytes`, which tells how many it may read before it measures them."""
    rest, step = iter(rows), min(_MOST_BYTES_AT_ONCE // (widest_bytes + 1) or 1, _ROWS_AT_ONCE)
    parts, count, size_bytes = list[Batch](), 0, 0
    while some := list(islice(rest, step)):
        for part in _fitting(some):
            if parts and (size_bytes + len(part.packed) > _BATCH_BYTES or count + len(part.rows) > _BATCH_ROWS):
                yield _joined(parts)
                parts, count, size_bytes = [], 0, 0
            parts.append(part)
            count, size_bytes = count + len(part.rows), size_bytes + len(part.packed)
    if parts:
        yield _joined(parts)


def _fitting(rows: list[Any]) -> list[Batch]:
    if len(packed := pack(rows)) <= _BATCH_BYTES or len(rows) == 1:
        return [Batch(rows, packed)]
    return _fitting(rows[: len(rows) // 2]) + _fitting(rows[len(rows) // 2 :])


def _joined(parts: list[Batch]) -> Batch:
    return Batch(list(chain.from_iterable(part.rows for part in parts)), concatenated([part.packed for part in parts]))
