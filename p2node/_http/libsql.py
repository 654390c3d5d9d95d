"""The port of --libsql: who may ask, and when. The protocol itself is in `p2node._libsql`."""

import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import trio

from elements.errors import Error
from p2node._addresses import split_address
from p2node._http.asgi import Application, Refusal, Scope, header
from p2node._http.browsers import Hosts, check_origin
from p2node._http.connection import Site
from p2node._http.port import Port
from p2node._keys.tls import in_words
from p2node._network import log
from p2node._network.driver import Driver
from p2node._network.gate import Gate
from p2node._network.server import DRAIN_S
from p2node._network.settings import Settings
from p2node._wire import Rejected

MAX_CONNECTIONS = 1024
MAX_BODY_BYTES = 16 << 20
_WATCH_PATH = "/v3/events"  # Its answers have no end, so it looks after their rights itself.
_STREAM_PATHS = "/pipeline", "/cursor"  # A node that stops lets transactions end, and refuses only new streams.
_FROM_PROXIES = {b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"}
_TOKENS = "--tls with keys from p2node keygen, so that requests need tokens"
_HTTPS = "--libsql-cert and --libsql-key, so that tokens and data travel by HTTPS"


def _https(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if not certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        cause = in_words(error) if isinstance(error, ssl.SSLError) else error.strerror
        raise Error(
            f"cannot serve HTTPS with {certificate} and {key or 'the key in it'}: {cause}; --libsql-cert and "
            "--libsql-key need a certificate and its key, in PEM and without a password"
        ) from None
    return context


def _why_only_loopback(settings: Settings) -> str:
    missing = [need for need, given in ((_TOKENS, settings.tls), (_HTTPS, settings.libsql_cert)) if not given]
    if settings.insecure or not missing:
        return ""
    return f"beyond loopback, --libsql needs {', and '.join(missing)}. Or pass --insecure if you trust the network"


class LibsqlPort:
    _driver: Driver

    def __init__(self, address: str, settings: Settings, gate: Gate) -> None:
        """Raises Error if the settings are not safe, or it cannot listen."""
        self._gate, self._tokens = gate, None
        self._is_private = not (settings.tls or settings.insecure)
        if self._is_private and settings.allowed_hosts:
            raise Error(
                f"with --allow-host, whoever reaches the proxy has full control through --libsql. Pass {_TOKENS}, "
                "or --insecure if you trust them all"
            )
        if settings.tls:
            from p2node._keys.tokens import Verifier

            self._tokens = Verifier(Path(settings.tls))
        https = _https(settings.libsql_cert, settings.libsql_key)
        port = self._port = Port(address, "--libsql", https, only_loopback=_why_only_loopback(settings))
        names = [port.host, *settings.allowed_hosts]
        if not port.is_loopback:
            names += [socket.gethostname(), split_address(settings.advertise or settings.listen)[0]]
        # A web page has no token, so a public port that asks for one can go by any name.
        self._hosts = Hosts(names, is_loopback=port.is_loopback) if port.is_loopback or not self._tokens else None
        self._application: Application | None = None
        self._is_draining = False
        self._running = 0
        warning = "" if port.is_loopback or self._tokens else "; anyone who can reach it has full control"
        log.say(f"libSQL at {port.url}{warning}")

    async def serve(self) -> None:
        await self._port.serve(Site("the libSQL port", self._admit, MAX_CONNECTIONS, MAX_BODY_BYTES, log.Problems()))

    def open(self, driver: Driver, application: Application) -> None:
        """Until now, every request was refused."""
        self._driver, self._application = driver, application

    async def drain(self, clients: Callable[[], Awaitable[None]]) -> None:
        """Wind the node's clients down, streams among them, and then let the last answers leave."""
        self._is_draining = True
        with trio.move_on_after(DRAIN_S):
            await clients()
            while self._running:
                await trio.sleep(0.01)

    def _admit(self, scope: Scope) -> Application:
        if self._hosts:
            self._hosts.check(scope)
        check_origin(scope)
        if self._is_private and any(name in _FROM_PROXIES for name, _ in scope["headers"]):
            raise Refusal(403, f"a node behind a proxy needs {_TOKENS}, or --insecure")
        scope["p2node.holder"], scope["p2node.expires_at"] = None, None
        if self._tokens:
            scheme, _, token = (header(scope, b"authorization") or "").partition(" ")
            if scheme.lower() != "bearer":
                raise Refusal(401, "this node needs a bearer token, from p2node keygen DIR --token NAME")
            try:
                scope["p2node.holder"], scope["p2node.expires_at"] = self._tokens.verify(token.strip())
            except Rejected as error:
                raise Refusal(401, str(error)) from None
        self._check(scope)
        return self._answer

    def _check(self, scope: Scope) -> None:
        """For what can change while a body arrives."""
        if self._is_draining and not scope["path"].endswith(_STREAM_PATHS):
            raise Refusal(503, "this node is stopping")
        if not self._application or not self._driver.ready.is_set():
            raise Refusal(503, "this node is still joining its cluster")
        if holder := scope["p2node.holder"]:
            if not self._driver.rows("db::revoked"):
                raise Refusal(503, "this node has yet to hear which names are revoked")
            if holder.name in self._gate.revoked():
                raise Refusal(401, f"the tokens of {holder.name} have been revoked")
            if scope["p2node.expires_at"] <= time.time():
                raise Refusal(401, "the token has expired")

    async def _answer(self, scope: Scope, receive: Any, send: Any) -> None:
        self._check(scope)
        assert self._application
        if scope["path"] == _WATCH_PATH:
            await self._application(scope, receive, send)
            return
        with self._gate.until_revoked(scope["p2node.holder"]):
            self._running += 1
            try:
                await self._application(scope, receive, send)
            finally:
                self._running -= 1
            return
        raise Refusal(401, "the token was revoked while the request ran, which may have had an effect")
