"""A client's connection over TCP, on a blocking socket."""

import math
import os
import select
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from elements.codec import Encoder
from elements.errors import CodecError
from elements.values import Fact, Value
from p2node._addresses import DEFAULT_ADDRESS, AddressError, split_address
from p2node._client.connection import Connection, open_connection
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.protocol import REFUSED
from p2node._client.session import Session
from p2node._errors import NotAdmitted, OperationalError, ProgrammingError, Unavailable
from p2node._wire import (
    ANSWERED,
    ITEM,
    READ_BYTES,
    Frames,
    ProtocolError,
    Rejected,
    Tunnel,
    describe,
    frame,
    greeting,
    has_types,
    parse_greeting,
)

if TYPE_CHECKING:
    from p2node._keys.tls import Keys

KeyFolder: TypeAlias = str | os.PathLike[str] | None

GOODBYE_S = 1.0
_STATEMENTS = "p2Execute", "p2Step"
_LONGEST_WAIT_S = 1e9  # Sockets refuse much more,
_LONGEST_POLL_S = 1e6  # and so does poll.


def connect(
    address: str | Sequence[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    autocommit: bool = False,
    tls: KeyFolder = None,
    detect_types: int = 0,
    **options: str,
) -> Connection:
    """Connect to the node at HOST:PORT, or to the first of several that answers within its share of `timeout`.

    The default is $P2NODE, else 127.0.0.1:10000. Raises Unavailable. A `timeout` also bounds each statement, and each
    wait for more of its rows. Without one, a statement goes on until it has made no progress for 30 seconds. `tls` is a
    folder from `p2node keygen`, by default $P2NODE_TLS. The options, such as `strategy` and `missed`, are also
    attributes of the connection.
    """
    session = Session(addresses_in(address), timeout, autocommit, **options).detecting(detect_types)
    keys = keys_in(tls)
    return open_connection(session, lambda node, share_s: SocketChannel(node, session.timeout_s, keys, share_s))


def keys_in(folder: KeyFolder) -> "Keys | None":
    if not (folder := folder or os.environ.get("P2NODE_TLS")):
        return None
    if not isinstance(folder, str | os.PathLike):
        raise ProgrammingError(f"tls must be the path of a key's folder, not {folder!r}")
    from p2node._keys.tls import Keys  # Importing ssl is slow.

    return Keys(folder)


def addresses_in(address: str | Sequence[str] | None) -> list[str]:
    """Checks them all now, rather than at a failover."""
    if address is None:
        address = os.environ.get("P2NODE") or DEFAULT_ADDRESS
    addresses = list(address) if isinstance(address, Iterable) and not isinstance(address, str) else [address]
    try:
        for each in addresses:
            split_address(each if isinstance(each, str) else repr(each))
    except AddressError as error:
        raise ProgrammingError(str(error)) from None
    return addresses


def read_welcome(value: Value) -> tuple[str, str, str]:
    """The node's address, the client's, and the cluster's ID."""
    kind, fields = parse_greeting(value)
    if kind != "welcome" or not has_types(fields, str, str, str):
        raise ProtocolError("a malformed greeting")
    return fields[0], fields[1], fields[2]


def read_tuple(value: Value) -> Fact:
    if type(value) is not tuple or len(value) != 2 or type(value[0]) is not str or type(value[1]) is not tuple:
        raise ProtocolError("a frame that is not a tuple")
    return Fact(value[0], value[1])


def _poll(poller: "select.poll", deadline: float) -> None:
    """Raises TimeoutError."""
    while (left_s := deadline - time.monotonic()) > _LONGEST_POLL_S:
        if poller.poll(1000 * _LONGEST_POLL_S):
            return
    if not poller.poll(1000 * left_s if left_s > 0 else 0):
        raise TimeoutError("timed out")


class SocketChannel:
    """It does its own waiting. A socket with a timeout would make twice the system calls."""

    node: str
    address: str
    cluster_id: str
    longest_wait_s = math.inf
    now = staticmethod(time.monotonic)

    def __init__(
        self, node: str, timeout_s: float, keys: "Keys | None" = None, connect_timeout_s: float | None = None
    ) -> None:
        self._timeout_s = min(timeout_s, _LONGEST_WAIT_S)
        self.keys, self._tunnel = keys, keys.tunnel() if keys else Tunnel()
        self._frames, self._encoder, self._sql_encoder = Frames(self._tunnel), Encoder(), Encoder(has_ids=False)
        self._failure = ""
        connect_timeout_s = min(connect_timeout_s or timeout_s, _LONGEST_WAIT_S)
        try:
            self._socket = socket.create_connection(split_address(node), connect_timeout_s)
            try:
                self._greet(connect_timeout_s)
            except BaseException:
                self._socket.close()
                raise
        except AddressError as error:
            raise ProgrammingError(str(error)) from None
        except (OSError, ProtocolError) as error:
            kind = NotAdmitted if isinstance(error, Rejected) else Unavailable
            raise kind(f"cannot reach a node at {node}: {describe(error)}") from None

    def _greet(self, timeout_s: float) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        self._socket.sendall(self._tunnel.seal(greeting("client")))
        while self.keys and not self._tunnel.holder:
            self._frames.feed(self._socket.recv(READ_BYTES))
            self._socket.sendall(self._tunnel.seal(b""))
        self._socket.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)
        self.node, self.address, self.cluster_id = read_welcome(self._read(timeout_s))

    def dial(self, node: str, timeout_s: float) -> "SocketChannel":
        return SocketChannel(node, self._timeout_s, self.keys, timeout_s)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def send(self, fact: Fact) -> None:
        name = fact.name
        self._write(name, (name, fact.fields), self._sql_encoder if name in _STATEMENTS else self._encoder)

    def receive(self, timeout_s: float) -> Fact:
        if self._failure:
            raise OperationalError(self._failure)
        try:
            return read_tuple(self._read(timeout_s))
        except (OSError, ProtocolError) as error:
            if isinstance(error, TimeoutError) and error.errno is None:  # Ours, rather than the kernel's verdict.
                raise TimeoutError(f"nothing came from {self.node} within {timeout_s:g} s") from None
            raise self._broken(error) from None

    def is_quiet(self) -> bool:
        return not (self._failure or self._frames.held_bytes or self._readable.poll(0))

    def request(self, name: str, *arguments: Value) -> Iterator[Value]:
        """Ask the node itself, rather than its rules, and yield the items of the answer."""
        self._write(name, Fact(name, arguments), self._encoder)
        while True:
            try:
                reply = self.receive(self._timeout_s)
            except TimeoutError as error:
                raise OperationalError(str(error)) from None
            if reply.name == ANSWERED:
                return
            if reply.name == REFUSED:
                raise ProgrammingError(reply.fields[1])
            if reply.name == ITEM:
                yield reply.fields[0]

    def close(self) -> None:
        # Closing with replies unread would reset the connection, and the node could lose the last tuples sent.
        deadline = time.monotonic() + GOODBYE_S
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(GOODBYE_S)
            while self._socket.recv(READ_BYTES) and time.monotonic() < deadline:
                pass

    def abort(self) -> None:
        self._socket.close()

    def _write(self, name: str, value: Value, encoder: Encoder) -> None:
        if self._failure:
            raise Unavailable(self._failure)
        try:
            data = frame(encoder, value)
        except CodecError as error:
            raise ProgrammingError(f"cannot send {name}: {error}") from None
        self._put(data)

    def _put(self, data: bytes) -> None:
        try:
            sealed = self._tunnel.seal(data)
            try:
                sent = self._socket.send(sealed)
            except BlockingIOError:
                sent = 0
            if sent < len(sealed):
                self._put_rest(memoryview(sealed)[sent:])
        except OSError as error:
            raise self._broken(error) from None
        except BaseException:  # Such as Ctrl-C. Nothing can follow half a frame.
            self._broken(ProtocolError("interrupted while sending"))
            raise

    def _put_rest(self, rest: memoryview) -> None:
        deadline = time.monotonic() + self._timeout_s
        while rest:
            _poll(self._writable, deadline)
            with suppress(BlockingIOError):
                rest = rest[self._socket.send(rest) :]

    def _read(self, timeout_s: float) -> Value:
        frames, deadline = self._frames, time.monotonic() + timeout_s
        while True:
            if frames.held_bytes:
                for value in frames:
                    return value
            if self._socket.fileno() < 0:  # Its number may be another file's by now.
                raise ProtocolError("the connection was closed")
            _poll(self._readable, deadline)
            try:  # noqa: SIM105, since this is the hot path.
                frames.feed(self._socket.recv(READ_BYTES))
            except BlockingIOError:
                pass

    def _broken(self, error: Exception) -> OperationalError:
        self._socket.close()
        self._failure = str(self._lost(error))
        return OperationalError(self._failure)

    def _lost(self, error: Exception) -> OperationalError:
        return OperationalError(f"lost the connection to {self.node}: {describe(error)}")
