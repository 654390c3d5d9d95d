"""The lists that go down and up the tree of a wave (waves.olg)."""

import zlib
from typing import Any

from dbops.model.packing import pack, unpack
from elements.registry import function
from elements.values import Row

_DEFLATED_BYTES = range(100, 2**17)  # Less would gain nothing, and more would take too long for a step.
_ZLIB_HEADER = b"\x78"  # No packed list starts so.


@function
def f_ownFirst(parts: Row, address: str) -> list[Row]:
    """The others are sorted, so that waves to the same nodes use the same links."""
    work = dict(parts)
    return [(address, work.pop(address, None)), *sorted(work.items())]


@function
def f_deal(items: Row, hands: int) -> list[Row]:
    """The items in up to so many lists of about equal length."""
    return [items[hand::hands] for hand in range(min(hands, len(items)))]


@function
def f_compact(items: Row) -> bytes:
    """The parts of a wave are much alike, so each takes only a few bytes."""
    packed = pack(items)
    return min(packed, zlib.compress(packed), key=len) if len(packed) in _DEFLATED_BYTES else packed


@function
def f_expand(data: bytes) -> Any:
    return unpack(zlib.decompressobj().decompress(data, _DEFLATED_BYTES.stop) if data[:1] == _ZLIB_HEADER else data)


@function
def f_byNode(pairs: Row) -> list[Row]:
    """Each address of these pairs, with all that it is paired with."""
    by_node: dict[str, list[Any]] = {}
    for address, item in pairs:
        by_node.setdefault(address, []).append(item)
    return list(by_node.items())
