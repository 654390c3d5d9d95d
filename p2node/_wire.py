"""What travels on a connection: frames, and the greetings that open it. docs/formats.md describes the format."""

import struct
from collections.abc import Iterator

from elements.codec import MAX_FRAME_BYTES, Encoder, decode
from elements.errors import CodecError, Error
from elements.values import Row, Value, brief
from p2node._keys.layout import Holder

PROTOCOL_VERSION = 2
MAX_GREETING_BYTES = 4096
READ_BYTES = 2**16

# A node answers a client's request with any number of ITEM(Value), then ANSWERED() or a refusal.
ITEM, ANSWERED = "sys::item", "sys::answered"

_MAGIC = "p2node"
_LENGTH = struct.Struct(">I")


class ProtocolError(Error):
    """The other end does not follow the protocol, or has hung up."""


class Rejected(ProtocolError):
    """One end understood the other's greeting, and will never talk to it."""


def describe(error: Exception) -> str:
    """Why a connection failed, without an error number."""
    return getattr(error, "strerror", None) or str(error)


def frame(encoder: Encoder, value: Value) -> bytes:
    data = encoder.encode(value)
    if len(data) > MAX_FRAME_BYTES:
        raise CodecError(f"{len(data):,} bytes are over the limit of {MAX_FRAME_BYTES:,} for one tuple")
    return _LENGTH.pack(len(data)) + data


def values_in(frames: bytearray) -> Iterator[Value]:
    """For whole frames that this process has made."""
    end = 0
    while end < len(frames):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(frames, end)[0]
        yield decode(frames[start:end])


class Tunnel:
    """Stands between a connection's frames and its socket. This one changes nothing; see _keys/tls.py."""

    holder: Holder | None = None  # Of the other end's certificate.

    def seal(self, data: bytes | bytearray) -> bytes | bytearray:
        """What to send for this data, with any reply that `open` has left."""
        return data

    def open(self, data: bytes) -> bytes:
        """The data in what has arrived. Raises ProtocolError."""
        return data


class Frames:
    """Cuts the bytes of one connection into values. The first is a greeting, so a stranger gets little memory."""

    def __init__(self, tunnel: Tunnel) -> None:
        self.tunnel = tunnel
        self._buffer = bytearray()
        self._limit_bytes = MAX_GREETING_BYTES

    @property
    def held_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        if not data:
            raise ProtocolError("the connection was closed")
        self._buffer += self.tunnel.open(data)

    def __iter__(self) -> Iterator[Value]:
        """Take out each value that is complete."""
        buffer = self._buffer
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self._limit_bytes:
                raise ProtocolError(f"a frame is over the limit of {self._limit_bytes:,} bytes; is that p2node?")
            end = _LENGTH.size + length
            if len(buffer) < end:
                return
            try:
                value = decode(buffer[_LENGTH.size : end])
            except CodecError as error:
                raise ProtocolError(str(error)) from None
            del buffer[:end]
            self._limit_bytes = MAX_FRAME_BYTES
            yield value


PROGRESS = frame(Encoder(), None)  # All that comes back on a connection to a peer.


def has_types(value: Value, *types: type) -> bool:
    """Whether this is a list of exactly these types."""
    return type(value) is tuple and tuple(map(type, value)) == types


def is_tuple(value: Value) -> bool:
    """Whether a frame holds a name and its fields."""
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and type(value[1]) is tuple


def greeting(kind: str, *fields: Value) -> bytes:
    return frame(Encoder(), (_MAGIC, PROTOCOL_VERSION, kind, fields))


def parse_greeting(value: Value) -> tuple[str, Row]:
    """Return its kind and fields. Every version must keep the first two items, so that a mismatch can be named."""
    if type(value) is not tuple or not has_types(value[:2], str, int) or value[0] != _MAGIC:
        raise ProtocolError("the other end is not p2node")
    if value[1] != PROTOCOL_VERSION:
        raise Rejected(
            f"the other end speaks protocol version {brief(value[1])}, and this one {PROTOCOL_VERSION}; "
            "upgrade the older one"
        )
    if not has_types(value[2:], str, tuple):
        raise ProtocolError("a malformed greeting")
    kind, fields = value[2:]
    if kind in ("rejected", "busy") and has_types(fields, str):
        raise (Rejected if kind == "rejected" else ProtocolError)(fields[0])
    return kind, fields
