"""One HTTP response, whole or in pieces."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import trio

Send: TypeAlias = Callable[[Any], Awaitable[None]]

_PIECE_BYTES = 2**16


class Reply:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.request = trio.CancelScope()  # All the work for it.
        self.content_type = b"application/json"
        self.unsent = bytearray()
        self.sent_bytes = 0
        self.has_begun = False

    async def whole(self, body: bytes, status: int = 200) -> None:
        self.content_type = b"application/json"
        await self._begin(status, (b"content-length", b"%d" % len(body)))
        await self._write(body, is_last=True)

    async def flush_if_full(self) -> None:
        if len(self.unsent) >= _PIECE_BYTES:
            await self.flush()

    async def flush(self, *, is_last: bool = False) -> None:
        if not self.has_begun:
            await self._begin(200, (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no"))
        data, self.unsent = bytes(self.unsent), bytearray()
        self.sent_bytes += len(data)
        await self._write(data, is_last=is_last)

    async def _begin(self, status: int, *headers: tuple[bytes, bytes]) -> None:
        self.has_begun = True
        every = [(b"content-type", self.content_type), *headers]
        await self._send({"type": "http.response.start", "status": status, "headers": every})

    async def _write(self, data: bytes, *, is_last: bool) -> None:
        for at in range(0, max(len(data), 1), _PIECE_BYTES):
            more = not is_last or at + _PIECE_BYTES < len(data)
            await self._send({"type": "http.response.body", "body": data[at : at + _PIECE_BYTES], "more_body": more})
