"""One connection. Hypercorn speaks HTTP/1.1 and ASGI, and this moves its bytes, within limits of time and size.

Hypercorn's own `TCPServer` waits for ever on a client that stops reading, and switches tasks a dozen times for each
request. Here the connection's one task reads a whole request, runs the application, and writes the answer.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState

from p2node._http.asgi import Admit, Application, Refusal, Scope, header
from p2node._network.log import Problems

IDLE_S = 650.0  # Load balancers keep theirs for up to 600 s, and must be the ones to close.
REQUEST_S = 15.0  # For a request to arrive, and a second more for each slice of its body.
STALL_S = 30.0  # For the client to take a slice of the answer.
MAX_BODIES = 8  # So many of the largest size fit in a port's memory at once.
_SLICE_BYTES = 64 << 10
_LINGER_S = 2.0
_GONE = trio.BrokenResourceError, trio.ClosedResourceError

_CONFIG = Config()
_CONFIG.errorlog, _CONFIG.include_server_header, _CONFIG.keep_alive_max_requests = None, False, 2**63

_Send = Callable[[Any], Awaitable[None]]


@dataclass
class Site:
    """What the connections of one port share."""

    name: str
    admit: Admit
    max_connections: int
    max_body_bytes: int
    problems: Problems
    held_bytes: int = 0  # In the bodies of requests.


class _Finished(Exception):
    """Keeps hypercorn from going on to a further request."""


class _Protocol(H11Protocol):
    async def _check_protocol(self, event: Any) -> None:
        """An offer of HTTP/2 is ignored: its many streams would each need the limits of a connection."""


class Connection:
    def __init__(self, stream: trio.abc.Stream, site: Site) -> None:
        self._stream, self._site = stream, site
        self.scope = trio.CancelScope()
        self._listener = trio.Lock()  # Held while the application waits for the client to go.
        self.silent_since = trio.current_time()  # Infinite while it is the client that waits.
        self._deadline = self.silent_since + REQUEST_S
        self._is_idle = self._is_closing = self._has_answered = False
        self._body, self._unsent, self._early = bytearray(), bytearray(), b""
        is_secure, unused = isinstance(stream, trio.SSLStream), cast(Any, None)
        self._protocol = _Protocol(
            unused, _CONFIG, WorkerContext(None), cast(Any, self), ConnectionState({}), is_secure, None, None, self._on
        )

    async def serve(self) -> None:
        # The application's faults are reported where it runs, so an exception here comes from what the client sent.
        with self.scope, suppress(Exception):
            try:
                while not self._is_closing and (data := await self._read()):
                    await self._protocol.handle(RawData(data))
                    await self._flush()
            except _Finished:
                await self._flush()
            except Refusal as refusal:
                self._drop_body()
                await turn_away(self._stream, refusal, _LINGER_S)
            with trio.move_on_after(_LINGER_S):
                await self._stream.aclose()
        self._drop_body()

    async def _read(self) -> bytes:
        data, self._early = self._early, b""
        if not data:
            with trio.move_on_at(self._deadline):
                data = bytes(await self._stream.receive_some(_SLICE_BYTES))
        self.silent_since = trio.current_time()
        if self._is_idle:
            self._is_idle, self._deadline = False, self.silent_since + REQUEST_S
        return data

    async def _on(self, event: Event) -> None:
        if isinstance(event, RawData):
            self._unsent += event.data
        elif isinstance(event, Closed):
            self._is_closing = True

    async def _flush(self) -> None:
        """Cancels the application if the client has gone, or does not read."""
        unsent, self._unsent = memoryview(self._unsent), bytearray()
        try:
            while unsent:
                with trio.fail_after(STALL_S):
                    await self._stream.send_all(unsent[:_SLICE_BYTES])
                unsent = unsent[_SLICE_BYTES:]
        except (*_GONE, trio.TooSlowError, trio.Cancelled):  # Nothing can follow a part of an answer.
            self.scope.cancel()
            await trio.lowlevel.checkpoint()

    async def spawn_app(self, _app: object, _config: Config, scope: Scope, send: _Send) -> _Send:
        """Hypercorn calls this with the head of a request, and gives the rest to the function that it returns."""
        if scope["type"] != "http":
            raise Refusal(400, "this port has no WebSockets; use an http:// or https:// address")
        application = self._site.admit(scope)
        self._check_size(int(header(scope, b"content-length") or 0))
        if self._is_idle:  # It was sent before the last was answered.
            self._is_idle, self._deadline = False, trio.current_time() + REQUEST_S
        return partial(self._take, application, scope, send)

    def _check_size(self, size: int) -> None:
        if size > self._site.max_body_bytes:
            raise Refusal(413, f"the request's body is over the limit of {self._site.max_body_bytes:,} bytes")

    async def _take(self, application: Application, scope: Scope, send: _Send, message: dict[str, Any]) -> None:
        if message["type"] != "http.request":
            return
        if not message["more_body"]:
            await self._run(application, scope, send)
            return
        if self._body:
            await trio.lowlevel.checkpoint()  # One read may hold thousands of tiny chunks.
        site, size = self._site, len(message["body"])
        self._check_size(len(self._body) + size)
        if len(self._body) + size > _SLICE_BYTES and site.held_bytes + size > MAX_BODIES * site.max_body_bytes:
            raise Refusal(503, "this node holds too many large requests; try again")
        self._body += message["body"]
        site.held_bytes += size
        self._deadline += size / _SLICE_BYTES

    def _drop_body(self) -> None:
        self._site.held_bytes -= len(self._body)
        self._body = bytearray()

    async def _run(self, application: Application, scope: Scope, send: _Send) -> None:
        self.silent_since, self._has_answered = math.inf, False
        unread = [{"type": "http.request", "body": bytes(self._body), "more_body": False}]
        lookouts: list[trio.CancelScope] = []
        is_over = False

        async def receive() -> dict[str, Any]:
            if unread:
                return unread.pop()
            async with self._listener:
                if not is_over:
                    with trio.CancelScope() as lookout:
                        lookouts[:] = [lookout]
                        await self._await_departure()
            return {"type": "http.disconnect"}

        try:
            await application(scope, receive, partial(self._send, send))
        except Refusal:
            if not self._has_answered:
                raise
        except Exception as error:  # No reason to stop the node. The query string may hold a user's values.
            self._site.problems.say(f"{self._site.name} failed at {scope['path']}: {error!r}")
            if not self._has_answered:
                raise Refusal(500, "the request failed, and may have had an effect; the node's log says why") from None
        finally:
            is_over = True
            for lookout in lookouts:
                lookout.cancel()
        if self._listener.locked():  # A task that the application left behind must not read the next request.
            async with self._listener:
                pass
        await send(None)  # If the answer is not whole, this closes the connection.
        if self._is_closing:
            raise _Finished
        self._drop_body()
        self.silent_since = trio.current_time()
        self._is_idle, self._deadline = True, self.silent_since + IDLE_S

    async def _send(self, send: _Send, message: dict[str, Any]) -> None:
        await send(message)
        self._has_answered = True
        if not any(name == b"content-length" for name, _ in message.get("headers", ())):  # Else the body is at hand.
            await self._flush()

    async def _await_departure(self) -> None:
        with suppress(*_GONE):
            while len(self._early) < _SLICE_BYTES:
                if not (data := await self._stream.receive_some(_SLICE_BYTES)):
                    break
                self._early += data
            else:
                await trio.sleep_forever()  # Further requests can wait in the system's buffer.


async def turn_away(stream: trio.abc.Stream, refusal: Refusal, patience_s: float) -> None:
    with suppress(*_GONE), trio.move_on_after(patience_s):
        await stream.send_all(refusal.response())
        async for _ in stream:  # Closing with the request unread would reset the connection, and lose the answer.
            pass
