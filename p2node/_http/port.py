"""A listening port. It keeps the number of its connections from harming the node."""

import ipaddress
import ssl

import trio

from p2node._addresses import join_address, split_address
from p2node._http.asgi import Refusal
from p2node._http.connection import Connection, Site, turn_away
from p2node._network import descriptors, tcp
from p2node._wire import describe

_GRACE_S = 0.5  # A connection that has been silent for longer makes way for a new one.
_PATIENCE_S = 2.0  # How long new connections wait at a full port, before they are refused.
_PAUSE_S = 0.1


class Port:
    def __init__(
        self, address: str, option: str, https: ssl.SSLContext | None = None, *, only_loopback: str = ""
    ) -> None:
        """Raises Error if it cannot listen. `only_loopback` is the reason to refuse any other address."""
        self._listener, self._https = tcp.listen(address, option, only_loopback=only_loopback), https
        bound_host, number, *_ = self._listener.getsockname()
        self.host, self.is_loopback = split_address(address)[0], ipaddress.ip_address(bound_host).is_loopback
        self.url = f"{'https' if https else 'http'}://{join_address(self.host, number)}/"
        self._connections: set[Connection] = set()

    async def serve(self, site: Site) -> None:
        with self._listener:
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listener))
            async with trio.open_nursery() as nursery:
                await self._accept(nursery, listener, site)

    async def _accept(self, nursery: trio.Nursery, listener: trio.SocketListener, site: Site) -> None:
        patience_s = _PATIENCE_S
        while True:
            try:
                plain = await listener.accept()
            except OSError as error:
                site.problems.say(f"{site.name} cannot accept a connection: {describe(error)}")
                await trio.sleep(_PAUSE_S)
                continue
            stream: trio.abc.Stream = plain
            if self._https:
                stream = trio.SSLStream(plain, self._https, server_side=True, https_compatible=True)
            try:
                if cause := await self._make_room(site, plain.socket.fileno(), patience_s):
                    site.problems.say(f"{site.name} refused a connection: this node is {cause}")
                    await turn_away(stream, Refusal(503, f"this node is {cause}"), _PAUSE_S)  # One at a time.
                    plain.socket.close()
                else:
                    self._connections.add(connection := Connection(stream, site))
                    nursery.start_soon(self._serve, connection, plain.socket)
            except trio.Cancelled:
                plain.socket.close()
                raise
            patience_s = 0 if cause else _PATIENCE_S  # Those behind one that was refused have waited too.

    async def _make_room(self, site: Site, descriptor: int, patience_s: float) -> str | None:
        """Return why there is none."""
        if descriptors.is_reserved(descriptor):
            self._close_a_silent_one()  # For the next.
            return descriptors.shortage()
        most, deadline = min(site.max_connections, descriptors.limit() // 4), trio.current_time() + patience_s
        while len(self._connections) >= most and not self._close_a_silent_one():
            if trio.current_time() >= deadline:
                return f"at its limit of {most:,} HTTP connections"
            await trio.sleep(_PAUSE_S / 10)
        return None

    def _close_a_silent_one(self) -> bool:
        oldest = min(self._connections, key=lambda each: each.silent_since, default=None)
        if not oldest or oldest.silent_since > trio.current_time() - _GRACE_S:
            return False
        self._connections.remove(oldest)
        oldest.scope.cancel()
        return True

    async def _serve(self, connection: Connection, connected: trio.socket.SocketType) -> None:
        with connected:
            await connection.serve()
        self._connections.discard(connection)
