"""Starts a node, and runs it until it is told to stop or has to."""

import gc
import ipaddress
import resource
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import trio

from elements.errors import Error, Refused
from elements.runtime.node import Node
from elements.runtime.workspace import Identity
from elements.version import VERSION
from p2node._addresses import join_address, split_address
from p2node._disk import Disk, open_disk
from p2node._garbage import ALLOCATIONS_PER_COLLECTION
from p2node._network import log, memory, tcp
from p2node._network.driver import Driver
from p2node._network.gate import Gate
from p2node._network.installer import Installer
from p2node._network.joining import await_answer, find_landmark
from p2node._network.requests import Requests
from p2node._network.rulebook import Rulebook
from p2node._network.server import Server
from p2node._wire import Member

_MEET = "meet"  # Every overlay that carries the database has it.
_PATIENCE_S = 5  # After which a node that is not ready says why.
_FOLLOW_S = 0.25  # How often the driver looks at what the catalog asks of it.
_WANTED_FILES = 16_384  # The limits on connections, peers and jobs together.
_THREAD_SWITCH_S = 0.001  # A job's thread can keep a step waiting this long. Python's default is 5 ms.


@dataclass(frozen=True)
class Settings:
    listen: str
    advertise: str | None
    joins: Sequence[str]
    data: Path | None
    watches: Sequence[str]
    http: str | None
    insecure: bool
    tls: str | None
    memory_limit_bytes: int | None


def launch(rulebook: Rulebook, settings: Settings) -> None:
    """Return after SIGINT or SIGTERM. Raises Error if the node cannot start, or halts."""
    for warning in rulebook.program.warnings:
        log.say(warning)
    for name in settings.watches:
        try:
            rulebook.check_name(name, is_table=False)
        except Refused as error:
            log.say(f"warning: --watch: {error}")
    gate = _gate(settings.tls)
    settings = replace(settings, memory_limit_bytes=memory.set_limit(settings.memory_limit_bytes))
    with tcp.listen(settings.listen, beyond_loopback=settings.insecure or bool(settings.tls)) as listener:
        address = _advertised_address(settings, listener)
        with open_disk(settings.data) as disk:
            if not settings.data:
                log.say("no --data directory: nothing is kept when this node stops")
            _tune_process()
            _Process(rulebook, settings, address, disk, gate).run(listener)


def _gate(folder: str | None) -> Gate:
    if folder is None:
        return Gate(None)
    from p2node._keys.tls import Keys

    return Gate(Keys(folder))


def _advertised_address(settings: Settings, listener: socket.socket) -> str:
    bound_host, bound_port, *_ = listener.getsockname()
    if not settings.advertise and ipaddress.ip_address(bound_host).is_unspecified:
        raise Error(f"others cannot reach a node at {settings.listen}; say where they can with --advertise HOST:PORT")
    host, port = split_address(settings.advertise or settings.listen)
    return join_address(host, port or bound_port)


def _tune_process() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_WANTED_FILES if hard < 0 else min(_WANTED_FILES, hard), hard))
    sys.setswitchinterval(_THREAD_SWITCH_S)
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    gc.freeze()  # The modules and the program stay, so collections need not walk them.


async def _explain_delay(node: Node) -> None:
    await trio.sleep(_PATIENCE_S)
    if awaited := sorted(f"module {name}" if name else "the rules outside modules" for name in node.awaited_modules):
        landmark = "this node itself" if node.identity.landmark == node.identity.address else node.identity.landmark
        log.say(f"not ready yet: waiting for {' and '.join(awaited)} to derive sys::ready; the landmark is {landmark}")


class _Process:
    def __init__(self, rulebook: Rulebook, settings: Settings, address: str, disk: Disk, gate: Gate) -> None:
        self._rulebook, self._settings, self._address, self._disk = rulebook, settings, address, disk
        self._gate, self._problems = gate, log.Problems()
        self._server = Server(self._me, gate, self._problems)
        self._driver: Driver | None = None
        self._cancel: Callable[[], None] | None = None
        self._is_signalled = False

    def _me(self) -> Member:
        disk = self._disk
        return Member(self._address, disk.node_id, disk.boot_count, disk.cluster_id, VERSION, self._rulebook.modules)

    def run(self, listener: socket.socket) -> None:
        for number in signal.SIGINT, signal.SIGTERM:  # Before trio starts, which an exception must not interrupt.
            signal.signal(number, self._on_signal)
        try:
            failure = trio.run(self._serve, listener)
        finally:
            if self._driver:
                self._driver.stop()
            self._problems.summarize()
        if failure:
            raise failure

    def _on_signal(self, *_: object) -> None:
        self._is_signalled = True
        if self._cancel:
            with suppress(trio.RunFinishedError):
                self._cancel()

    def _stop(self, nursery: trio.Nursery) -> None:
        """A second signal does not wait for the clients."""

        async def drain() -> None:
            await self._server.drain()
            nursery.cancel_scope.cancel()

        if self._server.is_draining or nursery.cancel_scope.cancel_called:
            nursery.cancel_scope.cancel()
        else:
            nursery.start_soon(drain)

    async def _serve(self, listener: socket.socket) -> Error | None:
        async with trio.open_nursery() as nursery:
            self._cancel = partial(trio.lowlevel.current_trio_token().run_sync_soon, self._stop, nursery)
            if self._is_signalled:
                return None
            nursery.start_soon(self._server.accept, listener)
            try:
                await self._start(nursery)
            except Error as error:
                nursery.cancel_scope.cancel()
                return error
        return self._driver.halt if self._driver else None

    async def _start(self, nursery: trio.Nursery) -> None:
        disk, settings = self._disk, self._settings
        if settings.http:
            from p2node._pages.server import serve_pages

            await nursery.start(serve_pages, settings.http, lambda: self._driver)
        landmark = await find_landmark(self._me(), self._gate, settings.joins)
        if not disk.cluster_id:
            disk.enter_cluster(landmark.cluster_id if landmark else secrets.token_hex(16))
        identity = Identity(self._address, disk.node_id, landmark.address if landmark else self._address)
        node = Node(identity, Random(), disk.store, clock=time.perf_counter)
        driver = self._driver = Driver(nursery, node, disk, self._me, self._gate, settings.watches, self._problems)
        driver.step(node.load, self._rulebook.program)
        installer = Installer(driver, self._rulebook)
        self._server.open(driver, Requests(driver, self._rulebook, installer))
        if self._rulebook.has_database:
            driver.tell("db::driverNotes", "p2_nodes", (self._gate.own_name,))
            nursery.start_soon(self._follow_catalog, driver, installer)
        nursery.start_soon(self._announce, driver, installer)
        nursery.start_soon(memory.watch, settings.memory_limit_bytes or 0, partial(self._shed, driver))
        nursery.start_soon(driver.run_timers)
        nursery.start_soon(_explain_delay, node)
        driver.flush()
        if not landmark and self._rulebook.has_database and _MEET in self._rulebook.program.relations:
            for address in dict.fromkeys(settings.joins):
                nursery.start_soon(self._meet_late, driver, address)

    async def _meet_late(self, driver: Driver, address: str) -> None:
        """If every member has moved, --join is all that they know of each other, however late it answers."""
        if other := await await_answer(self._me(), self._gate, address):
            driver.tell(_MEET, other.address)

    async def _announce(self, driver: Driver, installer: Installer) -> None:
        await driver.ready.wait()
        await self._obey_catalog(driver, installer)
        with suppress(OSError):
            print("ready", self._address, flush=True)

    async def _follow_catalog(self, driver: Driver, installer: Installer) -> None:
        while True:
            await self._obey_catalog(driver, installer)
            await trio.sleep(_FOLLOW_S)

    async def _obey_catalog(self, driver: Driver, installer: Installer) -> None:
        for _, names in driver.rows("db::revoked"):
            self._gate.revoke(names)
        for _, files in driver.rows("db::toInstall"):
            await installer.follow(files)

    def _shed(self, driver: Driver, cause: str) -> None:
        self._problems.say(f"this node is {cause}, so it ends long statements")
        self._server.shed(f"the node is {cause}")
        if self._rulebook.has_database:
            driver.tell("db::memoryShort", f"{self._address} is {cause}")
