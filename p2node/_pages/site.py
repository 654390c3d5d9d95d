"""The ASGI application: which request gets which answer."""

import ipaddress
import json
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import trio

from p2node._network.log import Problems
from p2node._pages import rendering
from p2node._pages.health import health_of
from p2node._pages.metrics import metrics_text
from p2node._pages.readings import QUESTIONS, Reading, Readings
from p2node._pages.status import status_page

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


def _is_this_machine(header: str, own_name: str) -> bool:
    try:
        name = urlsplit(f"//{header}").hostname or ""
        return name in ("localhost", own_name.lower()) or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class Site:
    def __init__(self, readings: Readings, loopback_name: str | None, problems: Problems) -> None:
        """On loopback it answers only to this machine's names. Any web site could point its own at 127.0.0.1."""
        self._loopback_name, self._problems = loopback_name, problems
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

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        while scope["type"] == "lifespan":
            await send({"type": f"{(await receive())['type']}.complete"})
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        host = dict(scope["headers"]).get(b"host", b"localhost").decode("latin-1")  # Browsers always send one.
        response = await self._answer(scope["method"], host, scope["path"])
        body = response.text.encode(errors="replace")
        headers = self._headers | {"content-type": f"{response.kind}; charset=utf-8", "content-length": str(len(body))}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": response.status, "headers": encoded})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, method: str, host: str, path: str) -> _Response:
        if self._loopback_name and not _is_this_machine(host, self._loopback_name):
            return _Response(421, "This page is on loopback, so ask for it as localhost or 127.0.0.1.\n")
        if method not in ("GET", "HEAD"):
            return _Response(405, "This page is read-only.\n")
        if path not in self._resources:
            return _Response(404, f"There is no such page. There are {', '.join(self._resources)}.\n")
        try:
            return await self._resources[path].get()
        except Exception as error:  # A fault of the page is no reason to stop the node.
            self._problems.say(f"the status page failed at {path}: {type(error).__name__}: {error}")
            return _Response(500, "The page failed. The node's log says why.\n")
