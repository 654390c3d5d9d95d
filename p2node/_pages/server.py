"""The port of --http. Hypercorn speaks the protocol, and this keeps its connections from harming the node.

`hypercorn.trio.serve` takes any number of connections, for any time, and ends at an exception in one of them. So the
port is accepted here, and each connection is relayed to a `serve` of its own.
"""

import ipaddress
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress

import trio
from hypercorn.config import Config
from hypercorn.trio import serve

from elements.errors import Error
from p2node._addresses import join_address, split_address
from p2node._network import descriptors, log
from p2node._network.driver import Driver
from p2node._pages.readings import Readings
from p2node._pages.site import Site
from p2node._wire import describe

MAX_CONNECTIONS = 64
CONNECTION_S = 15.0  # Each carries one request.
_ACCEPT_PAUSE_S = 0.1


async def serve_pages(
    address: str, driver: Callable[[], Driver | None], task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """`driver` gives None while the node waits to join. Raises Error, before it has started, if it cannot listen."""
    with _listen(address) as listener:
        bound_host, port, *_ = listener.getsockname()
        host, is_loopback = split_address(address)[0], ipaddress.ip_address(bound_host).is_loopback
        warning = "" if is_loopback else "; anyone who can reach it sees table names and running statements"
        log.say(f"status page at http://{join_address(host, port)}/{warning}")
        async with trio.open_nursery() as nursery:
            problems = log.Problems()
            server = _Server(Site(Readings(nursery, driver), host if is_loopback else None, problems), problems)
            task_status.started()
            await server.accept(nursery, trio.SocketListener(listener))


def _listen(address: str) -> trio.socket.SocketType:
    try:
        choices = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        family, *_, place = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        return trio.socket.from_stdlib_socket(socket.create_server(place, family=family, backlog=socket.SOMAXCONN))
    except OSError as error:
        cause = describe(error).partition(" (while")[0]
        raise Error(f"cannot serve the status page on {address}: {cause}; choose another address with --http") from None


async def _turn_away(stream: trio.SocketStream) -> None:
    body = f"this node is {descriptors.shortage()}\n"
    head = f"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: {len(body)}"
    with suppress(trio.BrokenResourceError), trio.move_on_after(_ACCEPT_PAUSE_S):
        await stream.receive_some()  # Closing with the request unread would reset the connection.
        await stream.send_all(f"{head}\r\n\r\n{body}".encode())


class _Server:
    def __init__(self, site: Site, problems: log.Problems) -> None:
        self._site, self._problems = site, problems
        self._room = trio.Semaphore(MAX_CONNECTIONS)

    async def accept(self, nursery: trio.Nursery, listener: trio.SocketListener) -> None:
        while True:
            await self._room.acquire()
            try:
                await self._admit(nursery, await listener.accept())
            except OSError as error:
                self._room.release()
                self._problems.say(f"the status page cannot accept a connection: {describe(error)}")
                await trio.sleep(_ACCEPT_PAUSE_S)

    async def _admit(self, nursery: trio.Nursery, visitor: trio.SocketStream) -> None:
        with ExitStack() as sockets:
            sockets.enter_context(visitor.socket)
            private, relay = (sockets.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
            if descriptors.is_reserved(max(visitor.socket.fileno(), relay.fileno())):
                await _turn_away(visitor)  # One at a time, so that the reserve stays free.
                self._room.release()
                return
            with tempfile.TemporaryDirectory() as folder:  # Once the name is gone, nobody else can connect.
                private.bind(f"{folder}/http")
                private.listen()
                relay.connect(f"{folder}/http")
            sockets.pop_all()
        nursery.start_soon(self._serve, visitor, private, trio.SocketStream(trio.socket.from_stdlib_socket(relay)))

    async def _serve(self, visitor: trio.SocketStream, private: socket.socket, relay: trio.SocketStream) -> None:
        config = Config()
        config.bind = [f"fd://{private.detach()}"]
        config.errorlog, config.include_server_header, config.keep_alive_max_requests = None, False, 1
        # The site reports its own faults, so an exception comes from what the visitor sent.
        with visitor.socket, relay.socket, suppress(Exception), trio.move_on_after(CONNECTION_S):
            async with trio.open_nursery() as nursery:
                with relay.socket:  # Hypercorn shields its writes, so only closing this ends one that nobody reads.
                    await nursery.start(serve, self._site, config)
                    nursery.start_soon(_copy, visitor, relay)
                    await _copy(relay, visitor)
                nursery.cancel_scope.cancel()
        self._room.release()


async def _copy(source: trio.SocketStream, target: trio.SocketStream) -> None:
    with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        try:
            async for data in source:
                await target.send_all(data)
        finally:
            await target.send_eof()
