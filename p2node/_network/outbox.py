"""The bounded queue of frames that wait for one connection."""

import socket
from collections.abc import Awaitable, Callable

import trio

from p2node._network.tcp import Wire
from p2node._wire import ProtocolError, Tunnel, describe

HIGH_WATER_BYTES = 4 * 2**20
MAX_QUEUE_BYTES = 128 * 2**20
_OVERFLOW = f"its queue is over the limit of {MAX_QUEUE_BYTES:,} bytes"
_STALL_S = 60.0  # Jobs wait for a congested queue while they pin a snapshot, so that must end.


class Outbox:
    """Once it has failed it stays failed, and drops what it is given: nothing is ever sent after a gap."""

    def __init__(self, *, is_peers: bool = False) -> None:
        """A peer's queue that overflows sends what it holds before it fails, or rules would resend that for ever."""
        self.is_peers, self._is_full = is_peers, False
        self.failure = ""
        self.has_dropped = False
        self._queue = bytearray()
        self._sealed_bytes = 0  # So many, at the front of the queue, have been through the tunnel.
        self._tunnel = Tunnel()
        self._socket: socket.socket | None = None
        self._serving = trio.CancelScope()
        self._blocked = trio.Event()  # While it is set, the writer task does the sending.
        self._relieved = trio.lowlevel.ParkingLot()

    @property
    def is_empty(self) -> bool:
        return not self._queue

    @property
    def held_bytes(self) -> int:
        return len(self._queue)

    @property
    def is_congested(self) -> bool:
        return len(self._queue) > HIGH_WATER_BYTES

    def write(self, data: bytes) -> None:
        if self.failure or self._is_full:
            self.has_dropped = True
            return
        self._queue += data
        self._is_full = len(self._queue) > MAX_QUEUE_BYTES
        if self._is_full and not self.is_peers:
            self.fail(_OVERFLOW)

    def push(self) -> bool:
        """Send what the socket takes now, and leave the rest to the writer task. Return whether that was all."""
        if self._socket and not self._blocked.is_set():
            self._send(self._socket)
            if self._queue:
                self._blocked.set()
        return not self._queue

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        self.has_dropped |= bool(self._queue)
        self._queue.clear()
        self._socket = None
        self._serving.cancel()
        self._relieved.unpark_all()

    async def wait_for_room(self) -> None:
        while self.is_congested:
            await self._relieved.park()

    async def serve(self, wire: Wire, read: Callable[[], Awaitable[None]]) -> None:
        """Send on this connection while `read` runs, until either fails. `failure` then says why."""
        with self._serving:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write_the_rest, wire.socket)
                self._socket, self._tunnel = None if self.failure else wire.socket, wire.frames.tunnel
                self.push()
                try:
                    await read()
                except (OSError, ProtocolError) as error:
                    self.fail(describe(error))

    async def _write_the_rest(self, connected: socket.socket) -> None:
        while True:
            await self._blocked.wait()
            while self._queue:
                with trio.move_on_after(_STALL_S) as stall:
                    await trio.lowlevel.wait_writable(connected)
                    self._send(connected)
                if stall.cancelled_caught and (self.is_congested or self._is_full):
                    self.fail(f"it has read nothing for {_STALL_S:g} s")
            self._blocked = trio.Event()

    def _send(self, connected: socket.socket) -> None:
        queue = self._queue
        try:
            if self._tunnel.holder and len(queue) > self._sealed_bytes:
                queue[self._sealed_bytes :] = self._tunnel.seal(queue[self._sealed_bytes :])
                self._sealed_bytes = len(queue)
            sent_bytes = connected.send(queue) if queue else 0
        except BlockingIOError:
            return
        except OSError as error:
            self.fail(describe(error))
            return
        del queue[:sent_bytes]
        self._sealed_bytes = len(queue)
        if self._is_full and not queue:
            self.fail(_OVERFLOW)
        if self._relieved and not self.is_congested:
            self._relieved.unpark_all()
