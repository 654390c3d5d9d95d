"""A copy's chunks on their way. They share a link with reads, so they travel in pieces that suit its speed."""

import math
from typing import NamedTuple

import apsw

from dbops.model.catalog import Group
from dbops.storage import copies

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


class Piece(NamedTuple):
    offset: int
    data: bytes
    ends_chunk: bool


class Sender:
    """Most chunks are one piece. One that ends in a large row is kept until all of it has been asked for."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[bytes, bytes | None, float]] = {}  # By tag: a chunk, the next position, its time.

    def read(
        self, connection: apsw.Connection, group: Group, tag: int, place: Place, now: float
    ) -> tuple[Piece, Place | None]:
        place = place.paced(now)
        self._kept = {each: kept for each, kept in self._kept.items() if now < kept[2] + _KEPT_S}
        if tag in self._kept:
            offset, (chunk, position, _) = place.offset, self._kept.pop(tag)
        else:  # If it was dropped halfway, it starts again, since its rows may have changed.
            offset, (chunk, position) = 0, copies.read_chunk(connection, group, place.position, place.size_bytes)
        if len(chunk) - offset <= 1.25 * place.size_bytes:
            return Piece(offset, chunk[offset:], True), place._replace(position=position) if position else None
        self._kept[tag], end = (chunk, position, now), offset + place.size_bytes
        return Piece(offset, chunk[offset:end], False), place._replace(offset=end)


class Receiver(dict[Group, bytearray]):
    """The start of the chunk that each group is getting."""

    def take(self, group: Group, piece: Piece) -> bytes | None:
        """The chunk, if this piece completes it."""
        so_far = self.pop(group, bytearray())
        so_far[piece.offset :] = piece.data
        if piece.ends_chunk:
            return bytes(so_far)
        self[group] = so_far
        return None
