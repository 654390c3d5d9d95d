"""The ASGI application. Its server has checked each request's origin, size and token."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import trio
from msgspec.json import encode

from elements.errors import Error
from elements.version import VERSION
from p2node._keys.layout import Holder
from p2node._libsql import cursor, events
from p2node._libsql.batons import Streams
from p2node._libsql.errors import HranaError, described, status_of
from p2node._libsql.pipeline import Pipeline
from p2node._libsql.reply import Reply, Send
from p2node._libsql.requests import Body, CursorBody, EventsBody, PipelineBody, parse_body, parse_events_query
from p2node._libsql.stream import aside
from p2node._network.driver import Driver
from p2node._network.gate import Gate
from p2node._network.ticks import tick

Receive: TypeAlias = Callable[[], Awaitable[Any]]


class _Vigil:
    """Cancels a request if its client hangs up."""

    def __init__(self) -> None:
        self._listening, self._ended = trio.CancelScope(), trio.Event()

    async def keep(self, receive: Receive, request: trio.CancelScope) -> None:
        try:
            with self._listening:
                while (await receive())["type"] != "http.disconnect":
                    pass
                request.cancel()
        finally:
            self._ended.set()

    async def end(self) -> None:
        """It reads the connection, so it must be over before the server reads the next request there."""
        self._listening.cancel()
        with trio.CancelScope(shield=True):
            await self._ended.wait()


class _Exchange:
    """One request and its reply."""

    def __init__(self, scope: Any, receive: Receive, send: Send) -> None:
        self.scope, self.receive = scope, receive
        self.holder: Holder | None = scope.get("p2node.holder")
        self.reply = Reply(send)
        self.vigil: _Vigil | None = None


class Application:
    def __init__(self, driver: Driver, gate: Gate) -> None:
        self._driver, self._gate, self._streams = driver, gate, Streams(driver)
        self._unwatched: set[_Exchange] = set()  # Their bodies have been read.
        self._has_work = trio.Event()
        self._routes: dict[str, dict[str, Callable[[_Exchange], Awaitable[None]]]] = {
            **{path: {"GET": self._greet} for path in ("/v2", "/v3", "/health", "/version")},
            **{path: {"POST": self._pipeline} for path in ("/v2/pipeline", "/v3/pipeline")},
            "/v3/cursor": {"POST": self._cursor},
            "/v3/events": {"GET": self._events, "POST": self._events},
        }

    async def run(self) -> None:
        """Ends what clients have abandoned. Only a request that lasts gets a task to listen for its client's going."""
        async with trio.open_nursery() as nursery:
            while True:
                if not self._streams:
                    self._has_work = trio.Event()
                    await self._has_work.wait()
                await tick(2)
                self._streams.expire()
                while self._unwatched:
                    exchange = self._unwatched.pop()
                    exchange.vigil = _Vigil()
                    nursery.start_soon(exchange.vigil.keep, exchange.receive, exchange.reply.request)

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        self._driver.share_loop()
        try:
            with exchange.reply.request:
                await self._route(scope)(exchange)
        except Error as error:
            await exchange.reply.whole(encode(described(error)), status_of(error))
        finally:
            self._unwatched.discard(exchange)
            if exchange.vigil:
                await exchange.vigil.end()

    def _route(self, scope: Any) -> Callable[[_Exchange], Awaitable[None]]:
        if not (methods := self._routes.get(scope["path"])):
            raise HranaError("no such path; this port serves libSQL's protocol, as at /v3/pipeline", "NOT_FOUND", 404)
        if scope["method"] not in methods:
            raise HranaError(f"this path takes only {' and '.join(methods)}", "METHOD_NOT_ALLOWED", 405)
        return methods[scope["method"]]

    async def _read(self, exchange: _Exchange, kind: type[Body]) -> Body:
        pieces, has_more = [], True
        while has_more:
            message = await exchange.receive()
            if message["type"] != "http.request":
                raise HranaError("the request's body was cut short", "PROTOCOL_ERROR")
            pieces.append(message.get("body", b""))
            has_more = message.get("more_body", False)
        data = b"".join(pieces)
        body = await aside(len(data), partial(parse_body, kind, data))
        self._watch(exchange)
        return body

    def _watch(self, exchange: _Exchange) -> None:
        self._unwatched.add(exchange)
        self._has_work.set()

    async def _greet(self, exchange: _Exchange) -> None:
        await exchange.reply.whole(encode({"server": "p2node", "version": VERSION}))

    async def _pipeline(self, exchange: _Exchange) -> None:
        streams, body = self._streams, await self._read(exchange, PipelineBody)
        lease, answer = await streams.acquire(body.baton, exchange.holder), b""
        try:
            results = await Pipeline(streams, lease.stream).run(body.requests)
            answer = encode({"baton": streams.next_baton(lease), "base_url": None, "results": results})
            del body, results  # The reader may be slow.
            with lease.stream.delivering(len(answer), exchange.reply.request):
                await exchange.reply.whole(answer)
        finally:
            streams.release(lease, goes_on=bool(answer))

    async def _cursor(self, exchange: _Exchange) -> None:
        streams, body = self._streams, await self._read(exchange, CursorBody)
        lease = await streams.acquire(body.baton, exchange.holder)
        stream = lease.stream
        # A client may hang up on a query whose rows it does not need, and go on with the stream.
        may_go_on = len(body.batch.steps) == 1 and not stream.in_transaction
        try:
            await cursor.Cursor(stream, exchange.reply).run(streams.next_baton(lease), body.batch)
        except BaseException:
            streams.release(lease, goes_on=may_go_on and exchange.reply.has_begun)
            raise
        streams.release(lease, goes_on=True)
        await exchange.reply.flush(is_last=True)

    async def _events(self, exchange: _Exchange) -> None:
        if exchange.scope["method"] == "POST":
            body = await self._read(exchange, EventsBody)
        else:
            body = parse_events_query(exchange.scope["query_string"])
            self._watch(exchange)
        lease = await self._streams.acquire(None, exchange.holder)
        try:
            await events.relay(lease.stream, body, exchange.reply, partial(self._check_rights, exchange))
        finally:
            self._streams.release(lease, goes_on=False)

    def _check_rights(self, exchange: _Exchange) -> None:
        """A watch outlasts the server's look at its token."""
        if exchange.holder and exchange.holder.name in self._gate.revoked():
            raise HranaError(f"the tokens of {exchange.holder.name} have been revoked", "UNAUTHORIZED", 401)
        if (exchange.scope.get("p2node.expires_at") or math.inf) <= time.time():
            raise HranaError("the token has expired", "UNAUTHORIZED", 401)
