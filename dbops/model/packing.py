"""SQL values as opaque bytes. Rules take 1 and 1.0 for the same, and would pay for every field that they could see."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgpack


def pack(plain: Any) -> bytes:
    """Nested lists, tuples and dicts of null, 64-bit integers, floats, text and blobs."""
    data: bytes = msgpack.packb(plain)
    return data


def pack_each(plains: Iterable[Any]) -> list[bytes]:
    return list(map(msgpack.Packer().pack, plains))


def _header(count: int) -> bytes:
    header: bytes = msgpack.Packer().pack_array_header(count)
    return header


def listed(items: Sequence[bytes]) -> bytes:
    """The packed list of these, which are packed."""
    return _header(len(items)) + b"".join(items)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False)


def length(data: bytes) -> int:
    """Of a packed list, which is not read."""
    return int.from_bytes(data[1:3] if data[0] == 0xDC else data[1:5]) if data[0] >= 0xDC else data[0] & 0x0F


def items_of(data: bytes) -> Iterator[Any]:
    """Of a packed list. Each is read only when it is asked for."""
    reader = msgpack.Unpacker(use_list=False, max_buffer_size=len(data))
    reader.feed(data)
    reader.read_array_header()
    items: Iterator[Any] = reader
    return items


def part_of(data: bytes, start: int, end: int) -> bytes:
    """Of a packed list, as one. No item is read."""
    reader, offsets = msgpack.Unpacker(max_buffer_size=len(data)), []
    reader.feed(data)
    reader.read_array_header()
    for count in start, end - start:
        for _ in range(count):
            reader.skip()
        offsets.append(reader.tell())
    return _header(end - start) + data[slice(*offsets)]


def concatenated(lists: Sequence[bytes]) -> bytes:
    """Packed lists as one, without reading them."""
    header = _header(sum(map(length, lists)))
    return b"".join([header, *(each[1 if each[0] < 0xDC else 3 if each[0] == 0xDC else 5 :] for each in lists)])
