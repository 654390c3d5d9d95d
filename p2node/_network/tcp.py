"""Plain non-blocking sockets. Trio's own would switch tasks at every call, even one that need not wait."""

import ipaddress
import math
import os
import socket

import trio

from elements.errors import Error
from elements.runtime.node import LINK_BUSY_S
from elements.values import Row, Value
from p2node._addresses import split_address
from p2node._network.gate import Gate
from p2node._network.member import Member
from p2node._wire import PROGRESS, READ_BYTES, Frames, ProtocolError, Tunnel, describe, greeting, parse_greeting

HANDSHAKE_TIMEOUT_S = 5.0
_LINGER_S = 0.25
# What Linux calls TCP_KEEPIDLE is TCP_KEEPALIVE on macOS.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_UNACKNOWLEDGED_MS = 25_000


def listen(address: str, option: str, *, only_loopback: str) -> socket.socket:
    """`only_loopback` is the reason to refuse any other address, or is empty."""
    try:
        choices = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        family, *_, place = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        if only_loopback and not ipaddress.ip_address(place[0]).is_loopback:
            raise Error(f"refusing to listen on {address}: {only_loopback}")
        listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = describe(error).partition(" (while")[0]
        raise Error(f"cannot listen on {address}: {cause}; choose another address with {option}") from None
    listener.setblocking(False)
    return listener


class Wire:
    """One connection."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket, self.frames = connected, Frames(Tunnel())
        self._reported_at = -math.inf
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    async def fill(self) -> None:
        """Wait for more bytes, and add them to `frames`."""
        await trio.lowlevel.wait_readable(self.socket)
        self.read()

    def read(self) -> None:
        try:
            data = self.socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        self.frames.feed(data)

    def report_progress(self) -> bool:
        """If a frame has come only in part, tell its sender now and then, and return whether that was done.

        The sender cannot see it for itself, since buffers on the way may hold seconds of what it has written.
        """
        if not self.frames.held_bytes or trio.current_time() < self._reported_at + LINK_BUSY_S:
            return False
        self._reported_at = trio.current_time()
        self._write(PROGRESS)
        return True

    async def first_byte(self) -> int:
        await trio.lowlevel.wait_readable(self.socket)
        if not (data := self.socket.recv(1, socket.MSG_PEEK)):
            raise ConnectionError("it left without a word")
        return data[0]

    def greet(self, kind: str, *fields: Value) -> None:
        self._write(greeting(kind, *fields))

    async def read_greeting(self) -> tuple[str, Row]:
        while True:
            for value in self.frames:
                return parse_greeting(value)
            await self.fill()
            self._write(b"")

    def _write(self, data: bytes) -> None:
        if sealed := self.frames.tunnel.seal(data):
            self.socket.sendall(sealed)  # So little always fits the buffer.

    async def turn_away(self, kind: str, reason: str) -> None:
        """Closing with bytes unread would reset the connection, and the reason could be lost."""
        self.greet(kind, reason)
        self.socket.shutdown(socket.SHUT_WR)
        with trio.move_on_after(_LINGER_S):
            await trio.lowlevel.wait_readable(self.socket)
            while self.socket.recv(READ_BYTES):
                await trio.lowlevel.wait_readable(self.socket)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()


async def dial(address: str, kind: str, me: Member, gate: Gate) -> tuple[Wire, Member]:
    """Connect to a node and exchange greetings. Raises OSError or ProtocolError."""
    with trio.move_on_after(HANDSHAKE_TIMEOUT_S):
        wire = await _connect(address)
        try:
            wire.frames.tunnel = gate.outgoing()
            wire.greet(kind, tuple(me), address)
            answer, fields = await wire.read_greeting()
            if answer != "member":
                raise ProtocolError("a malformed greeting")
            other = Member.parse(fields)
            gate.check(wire.frames.tunnel.holder, as_node=True)
            me.check(other)
        except BaseException:
            wire.close()
            raise
        return wire, other
    raise ProtocolError(f"no answer within the limit of {HANDSHAKE_TIMEOUT_S:g} s")


async def _connect(address: str) -> Wire:
    failure = OSError("the host has no address")
    for family, kind, _, _, place in await trio.socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM):
        try:
            with trio.socket.socket(family, kind) as attempt:
                if hasattr(socket, "TCP_USER_TIMEOUT"):  # Keepalive covers only an idle connection.
                    attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
                await attempt.connect(place)
                return Wire(socket.socket(fileno=attempt.detach()))
        except OSError as error:
            failure = OSError(os.strerror(error.errno)) if error.errno else error
    raise failure
