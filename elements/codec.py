"""Values as msgpack. This is a wire and disk format: changing it needs a new version of both.

Lists are arrays, a tuple value is the one-entry map {name: fields}, an ID is extension 1 (20 bytes, big-endian),
and an integer beyond 64 bits is extension 2 (two's complement, big-endian).
"""

from typing import Any

import msgpack

from elements.errors import CodecError
from elements.values import ID, Fact, Record, Row, Value

MAX_FRAME_BYTES = 32 * 2**20
MAX_INTEGER_BITS = 4096
_ID, _BIG_INTEGER = 1, 2
_AS_LONG_AS_AN_ID = bytes(21)


def _to_msgpack(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return [*value]
    if kind is ID:
        return tuple.__new__(msgpack.ExtType, (_ID, value.to_bytes(20)))  # ExtType's own checks are slow.
    if isinstance(value, Fact):
        return {value.name: [*value.fields]}
    if isinstance(value, Record):
        return list(value)
    if kind is int and value.bit_length() <= MAX_INTEGER_BITS:
        return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    raise TypeError(f"integer over the limit of {MAX_INTEGER_BITS} bits" if kind is int else f"a {kind.__name__}")


def _from_extension(code: int, data: bytes) -> int:
    if code == _ID and len(data) == 20:
        return int.__new__(ID, int.from_bytes(data))
    if code == _BIG_INTEGER and len(data) <= MAX_INTEGER_BITS // 8 + 1:
        return int.from_bytes(data, signed=True)
    raise ValueError(f"unknown extension {code}")


def _from_map(pairs: list[tuple[Any, Any]]) -> Fact:
    ((name, fields),) = pairs
    if type(name) is not str or type(fields) is not tuple:
        raise ValueError("a map that is not a tuple value")
    return Fact(name, fields)


class Encoder:
    """Reuses its buffer, which makes small values several times cheaper. Not for sharing between threads."""

    def __init__(self, *, has_ids: bool = True) -> None:
        # Strict types, or a small ID would come back as a plain integer. They cost a call for each list.
        self._pack = msgpack.Packer(default=_to_msgpack, strict_types=has_ids).pack
        self._pack_alike = msgpack.Packer(default=_to_same_size, strict_types=True).pack

    def size(self, name: str, row: Row) -> int:
        """The length of `encode((name, row))`, with less work."""
        try:
            return len(self._pack_alike([name, [*row]]))
        except (TypeError, ValueError, OverflowError, RecursionError):
            return len(self.encode((name, row)))

    def encode(self, value: Value) -> bytes:
        data: bytes
        try:
            try:
                data = self._pack([*value] if type(value) is tuple else value)
            except UnicodeEncodeError:  # Allowing for a lone surrogate makes every string slower.
                data = msgpack.packb(value, default=_to_msgpack, strict_types=True, unicode_errors="surrogatepass")
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise CodecError(f"cannot encode: {error}") from None
        return data


def _to_same_size(value: Any) -> Any:
    return [*value] if type(value) is tuple else _AS_LONG_AS_AN_ID if type(value) is ID else _to_msgpack(value)


def encode(value: Value) -> bytes:
    return Encoder().encode(value)


def decode(data: bytes | bytearray | memoryview) -> Value:
    try:
        return msgpack.unpackb(
            data,
            use_list=False,
            ext_hook=_from_extension,
            object_pairs_hook=_from_map,
            unicode_errors="surrogatepass",
            timestamp=2,  # msgpack decodes its own timestamp extension unasked; make it a plain integer.
        )
    except (ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException) as error:
        raise CodecError(f"cannot decode: {error or type(error).__name__}") from None
