"""Posts JSON on a kept connection, to etcd and to p2node alike.

The client is written out, since `http.client` spends several times as long on a reply as p2node's own client does.
"""

import json
import re
import socket
from typing import Any, Self

import trio

from p2node import Error
from p2node._addresses import split_address
from p2node._bench.harness.command import require

TIMEOUT_S = 30.0
_READ_BYTES = 65536
_LENGTH = re.compile(rb"\r\nContent-Length: (\d+)", re.IGNORECASE)
_HEAD = "POST {} HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n"


def _request(address: str, path: str, value: object) -> bytes:
    body = json.dumps(value).encode()
    return _HEAD.format(path, address, len(body)).encode() + body


def _answer(reply: bytearray, more: bytes | bytearray) -> Any:
    """Adds to the reply, and returns its value once it is whole."""
    require(more, "the HTTP server closed the connection")
    reply += more
    head, is_whole, body = reply.partition(b"\r\n\r\n")
    if not is_whole:
        return None
    if not (length := _LENGTH.search(head)) or not head.startswith(b"HTTP/1.1 200"):
        raise Error(f"the HTTP server answered {bytes(reply[:500])!r}")
    return None if len(body) < int(length[1]) else json.loads(body)


class HttpClient:
    def __init__(self, address: str) -> None:
        self._address, self._socket = address, socket.create_connection(split_address(address), TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.close = self._socket.close

    def post(self, path: str, value: object) -> Any:
        self._socket.sendall(_request(self._address, path, value))
        reply = bytearray()
        while (answer := _answer(reply, self._socket.recv(_READ_BYTES))) is None:
            pass
        return answer


class AsyncHttpClient:
    def __init__(self, address: str, stream: trio.SocketStream) -> None:
        self._address, self._stream, self.aclose = address, stream, stream.aclose

    @classmethod
    async def dial(cls, address: str) -> Self:
        return cls(address, await trio.open_tcp_stream(*split_address(address)))

    async def post(self, path: str, value: object) -> Any:
        await self._stream.send_all(_request(self._address, path, value))
        reply = bytearray()
        while (answer := _answer(reply, await self._stream.receive_some(_READ_BYTES))) is None:
            pass
        return answer
