"""The port of --http. Hypercorn speaks the protocol, and this keeps its connections from harming the node."""

import ipaddress
import socket
from collections.abc import Callable
from contextlib import closing, suppress

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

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
    with closing(stream.socket), suppress(trio.BrokenResourceError), trio.move_on_after(_ACCEPT_PAUSE_S):
        await stream.receive_some()  # Closing with the request unread would reset the connection.
        await stream.send_all(f"{head}\r\n\r\n{body}".encode())


class _Server:
    """Hypercorn's own accept loop takes any number of connections, and ends at an exception in any of them."""

    def __init__(self, site: Site, problems: log.Problems) -> None:
        self._app, self._problems = ASGIWrapper(site), problems
        self._config, self._context = Config(), WorkerContext(None)
        self._config.errorlog, self._config.include_server_header = None, False
        self._config.keep_alive_max_requests = 1
        self._room = trio.Semaphore(MAX_CONNECTIONS)

    async def accept(self, nursery: trio.Nursery, listener: trio.SocketListener) -> None:
        while True:
            await self._room.acquire()
            try:
                stream = await listener.accept()
            except OSError as error:
                self._room.release()
                self._problems.say(f"the status page cannot accept a connection: {describe(error)}")
                await trio.sleep(_ACCEPT_PAUSE_S)
                continue
            if descriptors.is_reserved(stream.socket.fileno()):
                await _turn_away(stream)  # One at a time, so that the reserve stays free.
                self._room.release()
            else:
                nursery.start_soon(self._serve, stream)

    async def _serve(self, stream: trio.SocketStream) -> None:
        with trio.move_on_after(CONNECTION_S) as connection:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._speak, stream, connection)
                with closing(stream.socket):  # Hypercorn shields its writes, so only this ends one that nobody reads.
                    await trio.sleep_forever()
        self._room.release()

    async def _speak(self, stream: trio.SocketStream, connection: trio.CancelScope) -> None:
        with suppress(Exception):  # The site reports its own faults, so these come from what the other end sent.
            await TCPServer(self._app, self._config, self._context, ConnectionState({}), stream).run()  # type: ignore[arg-type]
        connection.cancel()
