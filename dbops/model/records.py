"""Many short byte strings of one length, made without a step of Python for each."""

from collections.abc import Sequence
from struct import Struct

MANY = 64  # Fewer are made more quickly one by one.


def planes_of(data: bytes, width: int) -> list[bytes]:
    """Of records that stand in a row. A plane has the same byte of each."""
    return [data[at::width] for at in range(width)]


def records_of(planes: Sequence[bytes], prefix: bytes = b"", suffix: bytes = b"") -> list[bytes]:
    blank, count = prefix + bytes(len(planes)) + suffix, len(planes[0])
    data = bytearray(blank * count)
    for at, plane in enumerate(planes, len(prefix)):
        data[at :: len(blank)] = plane
    return list(Struct(f"{len(blank)}s" * count).unpack(data))
