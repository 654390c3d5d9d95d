"""The life of a node's process: it joins, starts its tasks, and runs until it is told to stop or has to."""

import secrets
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import TYPE_CHECKING

import trio

from dbops.model.catalog import read_catalog
from elements.errors import Error
from elements.runtime.node import Node
from elements.runtime.workspace import Identity
from elements.version import VERSION
from p2node._disk import Disk
from p2node._network import log, memory
from p2node._network.checkpoints import bound_log
from p2node._network.disk_room import watch_room
from p2node._network.driver import Driver
from p2node._network.gate import Gate
from p2node._network.installer import Installer
from p2node._network.joining import await_answer, find_landmark
from p2node._network.member import Member
from p2node._network.requests import Requests
from p2node._network.rulebook import Rulebook
from p2node._network.server import Server
from p2node._network.settings import Settings

if TYPE_CHECKING:
    from p2node._http.libsql import LibsqlPort

_MEET = "meet"  # Every overlay that carries the database has it.
_PATIENCE_S = 5  # After which a node that is not ready says why.


async def _explain_delay(node: Node) -> None:
    await trio.sleep(_PATIENCE_S)
    if awaited := sorted(f"module {name}" if name else "the rules outside modules" for name in node.awaited_modules):
        landmark = "this node itself" if node.identity.landmark == node.identity.address else node.identity.landmark
        log.say(f"not ready yet: waiting for {' and '.join(awaited)} to derive sys::ready; the landmark is {landmark}")


def _warn_of_open_access(driver: Driver) -> None:
    for *_, catalog in driver.rows("db::catalog"):
        if (schema := read_catalog(catalog).schema).grantees or schema.revoked:
            log.say("warning: this database has grants or revoked keys, which mean nothing without --tls")


class Process:
    def __init__(
        self, rulebook: Rulebook, settings: Settings, address: str, disk: Disk, gate: Gate, libsql: "LibsqlPort | None"
    ) -> None:
        self._rulebook, self._settings, self._address, self._disk = rulebook, settings, address, disk
        self._gate, self._libsql, self._problems = gate, libsql, log.Problems()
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
            await (self._libsql.drain(self._server.drain) if self._libsql else self._server.drain())
            if self._driver:
                self._driver.flush(is_awaited=True)
            nursery.cancel_scope.cancel()

        if self._server.is_draining or nursery.cancel_scope.cancel_called:
            nursery.cancel_scope.cancel()
        else:
            nursery.start_soon(drain)

    async def _serve(self, listener: socket.socket) -> Error | None:
        async with trio.open_nursery() as nursery:
            self._cancel = partial(trio.lowlevel.current_trio_token().run_sync_soon, self._stop, nursery)
            if self._is_signalled:
                nursery.cancel_scope.cancel()  # A further signal must start no task in it.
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
            from p2node._pages.site import serve_pages

            await nursery.start(serve_pages, settings.http, settings.allowed_hosts, lambda: self._driver)
        if self._libsql:
            nursery.start_soon(self._libsql.serve)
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
            self._gate.revoked = lambda: [name for _, names in driver.rows("db::revoked") for name in names]
            nursery.start_soon(self._gate.expel_revoked)
            nursery.start_soon(installer.follow_catalog)
        if self._libsql:
            from p2node._libsql.application import Application

            application = Application(driver, self._gate)
            nursery.start_soon(application.run)
            self._libsql.open(driver, application)
        nursery.start_soon(self._announce, driver, installer)
        nursery.start_soon(memory.watch, settings.memory_limit_bytes or 0, partial(self._shed, driver))
        nursery.start_soon(bound_log, driver, disk.log, settings.wal_limit_bytes, self._problems.say)
        nursery.start_soon(watch_room, disk.folder)
        nursery.start_soon(memory.collect_cycles)
        nursery.start_soon(driver.run_timers)
        nursery.start_soon(driver.poller.run)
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
        await installer.catch_up()
        if not self._settings.tls:
            _warn_of_open_access(driver)
        with suppress(OSError):
            print("ready", self._address, flush=True)

    def _shed(self, driver: Driver, cause: str) -> None:
        self._problems.say(f"this node is {cause}, so it ends long statements")
        self._server.shed(f"the node is {cause}")
        if self._rulebook.has_database:
            driver.tell("db::memoryShort", f"{self._address} is {cause}")
