"""The port of --http: which request gets which answer."""

import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import trio

from p2node._http.asgi import Application, Scope
from p2node._http.browsers import Hosts, check_origin
from p2node._http.connection import Site
from p2node._http.port import Port
from p2node._network import log
from p2node._network.driver import Driver
from p2node._pages import rendering
from p2node._pages.health import health_of
from p2node._pages.metrics import metrics_text
from p2node._pages.readings import QUESTIONS, Reading, Readings
from p2node._pages.status import status_page

MAX_CONNECTIONS = 64
_MAX_BODY_BYTES = 4096  # No page reads one.
_KEPT_S = 1.0  # Rendering takes the node's own time, so a crowd shares that too.


class _Response(NamedTuple):
    status: int
    text: str
    kind: str = "text/plain"


def _page(reading: Reading) -> _Response:
    return _Response(200, status_page(reading), "text/html")


def _metrics(reading: Reading) -> _Response:
    return _Response(200, metrics_text(reading), "text/plain; version=0.0.4")


def _health(reading: Reading) -> _Response:
    health = health_of(reading)
    return _Response(200 if health.can_serve else 503, json.dumps(health._asdict()) + "\n", "application/json")


class _Resource:
    def __init__(self, readings: Readings, tables: Collection[str], render: Callable[[Reading], _Response]) -> None:
        self._readings, self._tables, self._render = readings, tables, render
        self._making, self._made_at = trio.Lock(), -math.inf

    async def get(self) -> _Response:
        async with self._making:
            if trio.current_time() > self._made_at + _KEPT_S:
                self._response = self._render(await self._readings.read(self._tables))
                self._made_at = trio.current_time()
            return self._response


class Pages:
    def __init__(self, readings: Readings, hosts: Hosts | None) -> None:
        self._hosts = hosts
        self._resources = {
            "/": _Resource(readings, QUESTIONS, _page),
            "/metrics": _Resource(readings, QUESTIONS, _metrics),
            "/health": _Resource(readings, ["p2_nodes"], _health),
        }
        self._headers = {
            "allow": "GET, HEAD",
            "cache-control": "no-store",
            "content-security-policy": f"{rendering.policy('status')}; connect-src 'self'; frame-ancestors 'none'",
            "cross-origin-resource-policy": "same-origin",
            "x-content-type-options": "nosniff",
        }

    def admit(self, scope: Scope) -> Application:
        if self._hosts:
            self._hosts.check(scope)
        check_origin(scope, allows_links=True)
        return self._respond

    async def _respond(self, scope: Scope, _receive: Any, send: Any) -> None:
        response = await self._answer(scope["method"], scope["path"])
        body = response.text.encode(errors="replace")
        headers = self._headers | {"content-type": f"{response.kind}; charset=utf-8", "content-length": str(len(body))}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": response.status, "headers": encoded})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, method: str, path: str) -> _Response:
        if method not in ("GET", "HEAD"):
            return _Response(405, "This page is read-only.\n")
        if path not in self._resources:
            return _Response(404, f"There is no such page. There are {', '.join(self._resources)}.\n")
        return await self._resources[path].get()


async def serve_pages(
    address: str,
    allowed_hosts: Sequence[str],
    driver: Callable[[], Driver | None],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """`driver` gives None while the node waits to join. Raises Error, before it has started, if it cannot listen."""
    port = Port(address, "--http")
    warning = "" if port.is_loopback else "; anyone who can reach it sees table names and running statements"
    log.say(f"status page at {port.url}{warning}")
    hosts = Hosts([port.host, *allowed_hosts], is_loopback=True) if port.is_loopback else None
    async with trio.open_nursery() as nursery:
        pages = Pages(Readings(nursery, driver), hosts)
        task_status.started()
        await port.serve(Site("the status page", pages.admit, MAX_CONNECTIONS, _MAX_BODY_BYTES, log.Problems()))
