"""A snapshot's chunks on their way. They share a link with reads, so they travel in pieces that suit its speed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dbops.model.catalog import Group
from dbops.storage import copies, layout
from dbops.storage.usage import Usage
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row

_LEAST_BYTES = 32 * 2**10
_QUICK_S, _SLOW_S = 0.015, 0.05  # What a piece's bytes add to its round trip.
_KEPT_S = 60


class Place(NamedTuple):
    """Where a copy stands. The receiver hands it back unread when it asks for the next piece."""

    position: bytes | None = None
    offset: int = 0  # Within the chunk there.
    size_bytes: int = _LEAST_BYTES
    sent_at: float | None = None
    fastest_s: float = math.inf

    def paced(self, now: float) -> "Place":
        if self.sent_at is None:
            return self._replace(sent_at=now)
        took_s, size_bytes = now - self.sent_at, self.size_bytes
        fastest_s = min(self.fastest_s, took_s)
        if took_s < 1.25 * fastest_s + _QUICK_S:
            size_bytes = min(2 * size_bytes, copies.CHUNK_BYTES)
        elif took_s > 1.5 * fastest_s + _SLOW_S:
            size_bytes = max(size_bytes // 2, _LEAST_BYTES)
        return self._replace(size_bytes=size_bytes, sent_at=now, fastest_s=fastest_s)


@element
class ReadChunk:
    """readChunk(@N, G, To, Tag, Place) -> chunk(@To, G, Tag, [Offset, Data, EndsChunk], NextPlace)

    Most chunks are one piece. One that ends in a large row is kept until all of it has been asked for.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kept: dict[int, tuple[bytes, bytes | None, float]] = {}  # By tag: a chunk, the next position, its time.

    def __call__(self, event: Fact) -> Iterator[Row]:
        _, group, to, tag, asked = event.fields
        now = self._context.now
        place = Place(*asked or ()).paced(now)
        self._kept = {each: kept for each, kept in self._kept.items() if now < kept[2] + _KEPT_S}
        if tag in self._kept:
            offset, (chunk, position, _) = place.offset, self._kept.pop(tag)
        else:  # If it was dropped halfway, it starts again, since its rows may have changed.
            offset = 0
            chunk, position = copies.read_chunk(self._context.read(), group, place.position, place.size_bytes)
        if len(chunk) - offset <= 1.25 * place.size_bytes:
            yield to, group, tag, (offset, chunk[offset:], True), position and tuple(place._replace(position=position))
        else:
            self._kept[tag], end = (chunk, position, now), offset + place.size_bytes
            yield to, group, tag, (offset, chunk[offset:end], False), tuple(place._replace(offset=end))


@element
class InstallSnapshot:
    """beginInstall(@N, G), saveChunk(@N, G, Piece), finishInstall(@N, G), retireReplica(@N, G)

    The saved rows take the place of the group's own at the end. Retiring drops both.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._partial: dict[Group, bytearray] = {}  # The start of the chunk that each group is getting.

    def __call__(self, event: Fact) -> None:
        store, group = self._context.write(), event.fields[1]
        so_far = self._partial.pop(group, bytearray())
        match event.name, event.fields[2:]:
            case "beginInstall", _:
                copies.abandon(store, group)
            case "saveChunk", [[offset, data, ends_chunk]]:
                so_far[offset:] = data
                if ends_chunk:
                    copies.receive(store, group, bytes(so_far))
                else:
                    self._partial[group] = so_far
            case "finishInstall", _:
                copies.finish(store, group)
                self._context.shared(Usage).pop(group, None)
            case "retireReplica", _:
                copies.abandon(store, group)
                layout.drop_group(store, group)
                self._context.shared(Usage).pop(group, None)
