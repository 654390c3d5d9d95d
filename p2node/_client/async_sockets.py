"""A client's connection over TCP, under trio."""

import socket
from typing import TYPE_CHECKING, Self

import trio

from elements.values import Fact
from p2node._client.alarm import Alarm
from p2node._client.sockets import SocketChannel, read_tuple
from p2node._errors import Unavailable
from p2node._wire import READ_BYTES, ProtocolError

if TYPE_CHECKING:
    from p2node._keys.tls import Keys


class AsyncChannel(SocketChannel):
    """Sending never waits, so a task can be cancelled at any point without leaving half a frame behind."""

    now = staticmethod(trio.current_time)

    def __init__(self, node: str, timeout_s: float, keys: "Keys | None") -> None:
        super().__init__(node, timeout_s, keys)
        self.unsent = bytearray()  # For `drain`.
        self._draining = trio.Lock()
        self._alarm = Alarm(self._socket)

    @classmethod
    async def open(cls, node: str, timeout_s: float, keys: "Keys | None") -> Self:
        """It connects and greets as the blocking client does, in a thread that waits for no other."""
        with trio.move_on_after(timeout_s):
            own = trio.CapacityLimiter(1)
            return await trio.to_thread.run_sync(cls, node, timeout_s, keys, abandon_on_cancel=True, limiter=own)
        raise Unavailable(f"cannot reach a node at {node}: timed out")

    async def another(self, node: str, timeout_s: float) -> Self:
        return await self.open(node, timeout_s, self.keys)

    def __del__(self) -> None:
        if hasattr(self, "unsent"):  # Nobody else has one whose opening was cancelled.
            self._socket.close()

    def _put(self, data: bytes) -> None:
        self.unsent += self._tunnel.seal(data)
        self._push()

    def _push(self) -> None:
        try:
            del self.unsent[: self._socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise self._lost(error) from None

    async def drain(self) -> None:
        async with self._draining:
            while self.unsent:
                try:
                    await trio.lowlevel.wait_writable(self._socket)
                except trio.ClosedResourceError:
                    return
                self._push()

    async def wait_readable(self, deadline: float) -> None:
        if deadline < self._alarm.rings_at:
            self._alarm.set(deadline)
        try:  # noqa: SIM105, since this is the hot path.
            await trio.lowlevel.wait_readable(self._socket)
        except trio.ClosedResourceError:
            pass

    def arrived(self) -> list[Fact]:
        try:
            self._frames.feed(self._socket.recv(READ_BYTES))
            return list(map(read_tuple, self._frames))
        except BlockingIOError:
            return []
        except (OSError, ProtocolError) as error:
            raise self._lost(error) from None

    async def say_goodbye(self) -> None:
        """Closing with replies unread would reset the connection, and the node could lose the last tuples sent."""
        self._alarm.stop()
        await self.drain()
        self._socket.shutdown(socket.SHUT_WR)
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.arrived()

    def abort(self) -> None:
        self.unsent.clear()
        self._alarm.stop()
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()
