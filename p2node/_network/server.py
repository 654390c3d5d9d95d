"""The node's one port. It greets whoever connects, and takes in the tuples of peers."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress

import trio

from p2node._network.clients import ClientSession
from p2node._network.driver import Driver
from p2node._network.log import Problems
from p2node._network.requests import Requests
from p2node._network.tcp import HANDSHAKE_TIMEOUT_S, Wire
from p2node._wire import Member, ProtocolError, Rejected, describe, has_types

MAX_CONNECTIONS = 4096
_PATIENCE_S = 2.0  # How long a caller is kept waiting for the node to start.
_ACCEPT_PAUSE_S = 0.1


class Server:
    _driver: Driver
    _requests: Requests

    def __init__(self, me: Callable[[], Member], problems: Problems) -> None:
        self._me, self._problems = me, problems
        self._opened = trio.Event()
        self._room = trio.Semaphore(MAX_CONNECTIONS)
        self._readers: dict[tuple[str, str], trio.CancelScope] = {}  # By peer, and the name it knows this node by.

    def open(self, driver: Driver, requests: Requests) -> None:
        """Until now, only probes were answered."""
        self._driver, self._requests = driver, requests
        self._opened.set()

    async def accept(self, listener: socket.socket) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    connected, (host, *_) = listener.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:
                    self._problems.say(f"cannot accept a connection: {describe(error)}")
                    await trio.sleep(_ACCEPT_PAUSE_S)
                    continue
                await self._room.acquire()
                nursery.start_soon(self._serve, connected, host)

    async def _serve(self, connected: socket.socket, host: str) -> None:
        with connected, suppress(OSError), closing(Wire(connected)) as wire:
            try:
                await self._greet(wire)
            except Rejected as error:
                self._problems.say(f"refused a connection from {host}: {error}")
                wire.greet("rejected", str(error))
            except ProtocolError as error:
                self._problems.say(f"closed a connection from {host}: {error}")
        self._room.release()

    async def _greet(self, wire: Wire) -> None:
        with trio.move_on_after(HANDSHAKE_TIMEOUT_S) as handshake:
            kind, fields = await wire.read_greeting()
        if handshake.cancelled_caught:
            raise ProtocolError(f"no greeting within the limit of {HANDSHAKE_TIMEOUT_S:g} s")
        if kind == "client":
            if await self._await_opening(wire):
                await ClientSession(self._driver, self._requests, wire).run()
            return
        if kind not in ("peer", "probe") or not has_types(fields, tuple, str):
            raise ProtocolError("a malformed greeting")
        peer = Member.parse(fields[0])
        if kind == "probe" or await self._await_opening(wire):
            self._me().check(peer)
            wire.greet("member", *self._me())
            if kind == "peer":
                await self._serve_peer(wire, peer, fields[1])

    async def _await_opening(self, wire: Wire) -> bool:
        with trio.move_on_after(_PATIENCE_S):
            await self._opened.wait()
            return True
        wire.greet("busy", "it is still waiting to join a cluster")
        return False

    async def _serve_peer(self, wire: Wire, peer: Member, dialled: str) -> None:
        driver, key = self._driver, (peer.address, dialled)
        driver.links.heard_from(peer)
        if earlier := self._readers.get(key):  # What is left in it must not arrive after the new one's tuples.
            earlier.cancel()
            driver.reset_link(peer.address)
        reader = self._readers[key] = trio.CancelScope()
        with reader, suppress(OSError):
            await self._read_peer(wire, peer.address, reader)
        if not reader.cancel_called:
            del self._readers[key]
            driver.reset_link(peer.address)

    async def _read_peer(self, wire: Wire, peer: str, reader: trio.CancelScope) -> None:
        """Return when the connection ends."""
        driver, node = self._driver, self._driver.node
        while not reader.cancel_called:
            try:
                for value in wire.frames:
                    if has_types(value, str, tuple):
                        driver.step(node.receive, *value, peer)
                    elif has_types(value, str, tuple, str):
                        driver.forward(*value)
                    else:
                        raise ProtocolError("a frame that is not a tuple")
            except (ProtocolError, RecursionError) as error:
                self._problems.say(f"closed the connection from {peer}: {error}")
                return
            await driver.flush_together()
            try:
                await wire.fill()
            except ProtocolError:
                return
