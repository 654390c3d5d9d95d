"""Records, as they travel and are stored: each packed by itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgpack

from dbops.model.errors import SqlError
from dbops.model.packing import pack, unpack

MAX_RECORD_BYTES = 8 * 2**20

Keyed: TypeAlias = tuple[tuple[Any, ...], bytes]  # The values of a record's key, and the record.


def in_pieces(
    records: Iterable[Any], most: int, most_bytes: int, size_of: Callable[[Any], int] = len
) -> Iterator[list[Any]]:
    piece, size_bytes = [], 0
    for record in records:
        piece.append(record)
        if (size_bytes := size_bytes + size_of(record)) >= most_bytes or len(piece) == most:
            yield piece
            piece, size_bytes = [], 0
    if piece:
        yield piece


def opened(packed: bytes) -> Any:
    try:
        return msgpack.unpackb(packed, strict_map_key=False)
    except TypeError:  # A dict has a tuple for a key, which has come back as a list.
        return msgpack.unpackb(packed, strict_map_key=False, object_pairs_hook=_with_tuple_keys)


def _with_tuple_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    return {unpack(pack(key)): value for key, value in pairs}


def sealed(record: Any, key: Sequence[str], step: str) -> Keyed:
    """For the step with this key and name."""
    if not isinstance(record, dict):
        if not isinstance(record, Mapping):
            raise SqlError(f"a record must be a dict, not {type(record).__name__}")
        record = dict(record)
    try:
        values, packed = tuple([record[field] for field in key]), msgpack.packb(record)
    except KeyError as error:
        fields = ", ".join(map(str, record)) or "none"
        raise SqlError(f"the step {step} has the key {error}, but a record for it has the fields {fields}") from None
    except (TypeError, ValueError, OverflowError) as error:
        kinds = "None, 64-bit numbers, text, bytes, and lists and dicts of those"
        raise SqlError(f"a record can hold only {kinds}: {error}", "DataError") from None
    for value in values:
        if value is not None and not isinstance(value, int | str | float | bytes):
            raise SqlError(f"the key of the step {step} cannot be a {type(value).__name__}", "DataError")
        if isinstance(value, int) and value >= 2**63:
            raise SqlError(f"the key of the step {step} is too large for an INTEGER", "DataError")
    if len(packed) > MAX_RECORD_BYTES:
        raise SqlError(f"a record is over the limit of {MAX_RECORD_BYTES >> 20} MiB", "DataError")
    return values, packed
