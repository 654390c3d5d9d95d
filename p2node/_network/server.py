"""The node's one port. It greets whoever connects, and takes in the tuples of peers."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import trio

from p2node._network import descriptors
from p2node._network.clients import Busy, Client, ClientSession, check_admission
from p2node._network.driver import Driver
from p2node._network.gate import Gate
from p2node._network.log import Problems
from p2node._network.member import Member
from p2node._network.outbox import HIGH_WATER_BYTES
from p2node._network.requests import Requests
from p2node._network.tcp import HANDSHAKE_TIMEOUT_S, Wire
from p2node._wire import ProtocolError, Rejected, describe, has_types, is_tuple

MAX_CONNECTIONS = 8192  # With peers, and callers that have yet to say who they are.
_PATIENCE_S = 2.0  # How long a caller is kept waiting for the node to start.
_ACCEPT_PAUSE_S = 0.1
_GRACE_S = 0.1  # How long a caller may hold a reserved descriptor while others wait for one.
DRAIN_S = 5.0


class Server:
    _driver: Driver
    _requests: Requests

    def __init__(self, me: Callable[[], Member], gate: Gate, problems: Problems) -> None:
        self._me, self._gate, self._problems = me, gate, problems
        self._opened = trio.Event()
        self._connections = 0
        self._sessions: set[Client] = set()  # The driver's, once there is one.
        self._readers: dict[tuple[str, str], trio.CancelScope] = {}  # By peer, and the name it knows this node by.
        self._in_reserve: dict[
            socket.socket, tuple[trio.CancelScope, float]
        ] = {}  # Not known as peers, and since when.
        self._spare = descriptors.Spare()
        self.is_draining = False

    def open(self, driver: Driver, requests: Requests) -> None:
        """Until now, only probes were answered."""
        self._driver, self._requests, self._sessions = driver, requests, driver.sessions
        driver.is_draining = self.is_draining
        self._opened.set()

    async def accept(self, listener: socket.socket) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                self._spare.take()
                await trio.lowlevel.wait_readable(listener)
                await self._make_room()
                try:
                    connected, host, is_reserved = self._accept(listener)
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:
                    self._problems.say(f"cannot accept a connection: {describe(error)}")
                    await trio.sleep(_ACCEPT_PAUSE_S)
                    continue
                if self._connections < MAX_CONNECTIONS:
                    self._connections += 1
                    visit = trio.CancelScope()
                    if is_reserved:
                        self._in_reserve[connected] = visit, trio.current_time()
                    nursery.start_soon(self._serve, connected, host, visit)
                else:
                    self._problems.say(f"closed a connection: the node is at its limit of {MAX_CONNECTIONS:,}")
                    connected.close()

    def _accept(self, listener: socket.socket) -> tuple[socket.socket, str, bool]:
        """Also returns whether the connection's descriptor is one that no client may keep."""
        try:
            connected, (host, *_) = listener.accept()
            return connected, host, descriptors.is_reserved(connected.fileno())
        except OSError as error:
            if not (descriptors.is_shortage(error) and self._spare.give_up()):
                raise
        connected, (host, *_) = listener.accept()
        return connected, host, True

    async def _make_room(self) -> None:
        """The next caller may be a peer, so those that hold the reserve without proving to be one make way."""
        while len(self._in_reserve) > descriptors.limit() // 16:
            visit, since = next(iter(self._in_reserve.values()))
            if trio.current_time() - since > _GRACE_S:
                self._problems.say(f"closed a connection: this node is {descriptors.shortage()}")
                visit.cancel()
            await trio.sleep(_GRACE_S / 50)

    def shed(self, cause: str) -> None:
        """Close the connections of clients that hold up many bytes, unread or half sent. One may go on."""
        for session in sorted(self._sessions, key=lambda each: each.held_bytes)[:-1]:
            if session.held_bytes > HIGH_WATER_BYTES // 4:
                session.cut_off(cause)

    async def drain(self) -> None:
        """Let the clients' statements end, and send the clients on to other nodes."""
        self.is_draining = True
        if self._opened.is_set():
            self._driver.is_draining = True
        with trio.move_on_after(DRAIN_S):
            while self._sessions:
                self._driver.flush()  # Requests that wait for a batch are in no table yet.
                busy = {client for _, _, client, *_ in self._driver.rows("db::statement")}
                busy.update(each[0][0] for *_, statements in self._driver.rows("db::flight") for each in statements)
                for session in list(self._sessions):
                    session.wind_down(is_busy=session.address in busy)
                self._driver.flush()
                await trio.sleep(0.01)

    async def _serve(self, connected: socket.socket, host: str, visit: trio.CancelScope) -> None:
        with visit, connected, suppress(OSError), closing(Wire(connected)) as wire:
            try:
                await self._greet(wire)
            except Rejected as error:
                self._problems.say(f"refused a connection from {host}: {error}")
                await wire.turn_away("rejected", str(error))
            except Busy as error:
                await wire.turn_away("busy", str(error))
            except ProtocolError as error:
                self._problems.say(f"closed a connection from {host}: {error}")
        self._connections -= 1
        self._in_reserve.pop(connected, None)
        self._spare.take()

    async def _greet(self, wire: Wire) -> None:
        with trio.move_on_after(HANDSHAKE_TIMEOUT_S) as handshake:
            wire.frames.tunnel = self._gate.incoming(await wire.first_byte())
            kind, fields = await wire.read_greeting()
        if handshake.cancelled_caught:
            raise ProtocolError(f"no greeting within the limit of {HANDSHAKE_TIMEOUT_S:g} s")
        if kind != "probe":
            await self._await_opening()
        holder = wire.frames.tunnel.holder
        self._gate.check(holder, as_node=kind != "client")
        if kind == "client":
            await self._serve_client(wire)
            return
        if kind not in ("peer", "probe") or not has_types(fields, tuple, str):
            raise ProtocolError("a malformed greeting")
        peer = Member.parse(fields[0])
        self._me().check(peer)
        wire.greet("member", *self._me())
        if kind == "peer":
            self._in_reserve.pop(wire.socket, None)
            await self._serve_peer(wire, peer, fields[1])

    async def _await_opening(self) -> None:
        with trio.move_on_after(_PATIENCE_S):
            await self._opened.wait()
            return
        raise Busy("it is still waiting to join a cluster")

    async def _serve_client(self, wire: Wire) -> None:
        check_admission(self._driver, wire.frames.tunnel.holder)
        if wire.socket in self._in_reserve:
            self._problems.say(f"refused a client: this node is {descriptors.shortage()}")
            raise Busy(f"it is {descriptors.shortage()}")
        session = ClientSession(self._driver, self._requests, wire)
        self._sessions.add(session)
        with self._gate.until_revoked(wire.frames.tunnel.holder):
            await session.run()
        self._sessions.remove(session)
        session.end()

    async def _serve_peer(self, wire: Wire, peer: Member, dialled: str) -> None:
        driver, key = self._driver, (peer.address, dialled)
        driver.links.heard_from(peer)
        if earlier := self._readers.get(key):  # What is left in it must not arrive after the new one's tuples.
            earlier.cancel()
            driver.reset_link(peer.address)
        reader = self._readers[key] = trio.CancelScope()
        with reader, self._gate.until_revoked(wire.frames.tunnel.holder), suppress(OSError, ProtocolError):
            await driver.poller.serve(wire, partial(self._take_from_peer, wire, peer.address))
        if not reader.cancel_called:
            del self._readers[key]
            driver.reset_link(peer.address)

    def _take_from_peer(self, wire: Wire, peer: str) -> None:
        driver, receive = self._driver, self._driver.node.receive
        try:
            for value in wire.frames:
                if is_tuple(value):
                    driver.step(receive, value[0], value[1], peer)
                elif has_types(value, str, tuple, str):
                    driver.forward(*value)
                else:
                    raise ProtocolError("a frame that is not a tuple")
        except (ProtocolError, RecursionError) as error:
            self._problems.say(f"closed the connection from {peer}: {error}")
            raise ProtocolError(str(error)) from None
        if wire.report_progress():
            driver.hear_bulk(peer)
