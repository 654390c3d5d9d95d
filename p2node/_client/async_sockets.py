"""A client's connection over TCP, under trio."""

import socket
from typing import TYPE_CHECKING

import trio

from elements.codec import Encoder
from elements.errors import CodecError
from elements.values import Fact
from p2node._addresses import split_address
from p2node._client.sockets import read_tuple, read_welcome
from p2node._errors import OperationalError, ProgrammingError, Unavailable
from p2node._wire import READ_BYTES, Frames, ProtocolError, Tunnel, describe, frame, greeting

if TYPE_CHECKING:
    from p2node._keys.tls import Keys


class AsyncChannel:
    """Sending never waits, so a task can be cancelled at any point without leaving half a frame behind."""

    def __init__(self, connected: socket.socket, frames: Frames, node: str, address: str, cluster_id: str) -> None:
        self.node, self.address, self.cluster_id = node, address, cluster_id
        self.unsent = bytearray()
        self._socket, self._frames, self._encoder = connected, frames, Encoder()
        self._draining = trio.Lock()
        connected.setblocking(False)

    @classmethod
    async def dial(cls, node: str, timeout_s: float, keys: "Keys | None") -> "AsyncChannel":
        frames, unsent = Frames(keys.tunnel() if keys else Tunnel()), greeting("client")
        try:
            with trio.fail_after(timeout_s):
                stream = await trio.open_tcp_stream(*split_address(node))
                with stream.socket:
                    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
                    while True:
                        await stream.send_all(frames.tunnel.seal(unsent))
                        unsent = b""
                        frames.feed(bytes(await stream.receive_some()))
                        for value in frames:
                            welcome = read_welcome(value)
                            return cls(socket.socket(fileno=stream.socket.detach()), frames, *welcome)
        except trio.TooSlowError:
            cause = "timed out"
        except (OSError, ProtocolError, trio.BrokenResourceError) as error:
            reason = error.__cause__ if isinstance(error.__cause__, Exception) else error
            cause = describe(reason.exceptions[0] if isinstance(reason, ExceptionGroup) else reason)
            cause = cause.rpartition("): ")[2]  # trio repeats the address.
        raise Unavailable(f"cannot reach a node at {node}: {cause}")

    def send(self, fact: Fact) -> None:
        """Raises OperationalError only if the node cannot have got the whole tuple. The rest is for `drain`."""
        try:
            self.unsent += self._frames.tunnel.seal(frame(self._encoder, (fact.name, fact.fields)))
        except CodecError as error:
            raise ProgrammingError(f"cannot send {fact.name}: {error}") from None
        self._push()

    def _push(self) -> None:
        try:
            del self.unsent[: self._socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise self._broken(error) from None

    async def drain(self) -> None:
        async with self._draining:
            while self.unsent:
                try:
                    await trio.lowlevel.wait_writable(self._socket)
                except trio.ClosedResourceError:
                    return
                self._push()

    async def wait_readable(self) -> None:
        try:  # noqa: SIM105, since this is the hot path.
            await trio.lowlevel.wait_readable(self._socket)
        except trio.ClosedResourceError:
            pass

    def receive(self) -> list[Fact]:
        """What has arrived, without waiting."""
        try:
            self._frames.feed(self._socket.recv(READ_BYTES))
            return [read_tuple(value) for value in self._frames]
        except BlockingIOError:
            return []
        except (OSError, ProtocolError) as error:
            raise self._broken(error) from None

    async def say_goodbye(self) -> None:
        """Closing with replies unread would reset the connection, and the node could lose the last tuples sent."""
        await self.drain()
        self._socket.shutdown(socket.SHUT_WR)
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.receive()

    def abort(self) -> None:
        self.unsent.clear()
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    def _broken(self, error: Exception) -> OperationalError:
        return OperationalError(f"lost the connection to {self.node}: {describe(error)}")
