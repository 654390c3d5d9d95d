"""Serves one client: its tuples go to the rules, and its requests to the node."""

import math
import secrets
from contextlib import suppress
from itertools import islice

import trio

from dbops.model import clients
from elements.errors import Error, Refused
from elements.values import Fact, Row, Value
from p2node._client.session import GOODBYE, REFUSED, starts_statement
from p2node._keys.layout import CLIENT
from p2node._network.driver import Driver
from p2node._network.outbox import Outbox
from p2node._network.requests import Requests
from p2node._network.tcp import Wire
from p2node._wire import ANSWERED, ITEM, ProtocolError, frame, has_types

CLIENT_GONE = "sys::clientGone"
_ITEMS_PER_TURN = 256
_REQUESTS = {"dump": "reading a rule table", "show": "reading a rule table", "rules": "reading the rules' counters"}
_GOODBYE_S = 0.25  # For the last replies to leave.


class ClientSession:
    def __init__(self, driver: Driver, requests: Requests, wire: Wire) -> None:
        self._driver, self._requests, self._wire = driver, requests, wire
        self.address = f"{driver.address}/{secrets.token_hex(8)}"
        if holder := wire.frames.tunnel.holder:
            self.address = (clients.restricted if holder.role == CLIENT else clients.signed)(self.address, holder.name)
        self._restricted_name = clients.name_in(self.address)
        self._outbox = Outbox()
        self._is_winding_down = False
        self._goodbye = trio.CancelScope()

    async def run(self) -> None:
        self._driver.clients[self.address] = self._outbox
        with suppress(OSError):
            self._wire.greet("welcome", self._driver.address, self.address, self._driver.me().cluster_id)
            with self._goodbye:
                await self._outbox.serve(self._wire, self._read)

    @property
    def held_bytes(self) -> int:
        return self._wire.frames.held_bytes + self._outbox.held_bytes

    @property
    def _has_said_goodbye(self) -> bool:
        return self._goodbye.deadline < math.inf

    def cut_off(self, cause: str) -> None:
        self._outbox.fail(cause)

    def end(self) -> None:
        driver = self._driver
        del driver.clients[self.address]
        self._outbox.fail("its connection was closed")  # Jobs may be waiting for room in it.
        if self._outbox.has_dropped:
            driver.step(driver.node.report, None, f"dropped tuples for a client: {self._outbox.failure}")
        driver.tell(CLIENT_GONE, self.address)

    def wind_down(self, *, is_busy: bool) -> None:
        """Start no more statements. Once the last has ended, tell the client that it can send the rest elsewhere."""
        self._is_winding_down = True
        if not is_busy and not self._has_said_goodbye:
            self._reply(GOODBYE)
            self._goodbye.deadline = trio.current_time() + _GOODBYE_S

    async def _read(self) -> None:
        driver, jobs = self._driver, self._driver.node.effects.jobs
        while True:
            for value in self._wire.frames:
                if self._has_said_goodbye:  # The client may be sending the same to another node.
                    continue
                if has_types(value, str, tuple):
                    self._take(*value)
                elif type(value) is Fact:
                    await self._answer(value)
                else:
                    raise ProtocolError("a frame that is neither a tuple nor a request")
                if jobs:  # A client that asks faster than the node can answer is slowed down, not refused.
                    await self._wait_for_peers(driver.flush())
                    await driver.jobs.wait_for_room()
            await self._wait_for_peers(await driver.flush_together())
            await self._wire.fill()

    async def _wait_for_peers(self, congested: list[Outbox]) -> None:
        for outbox in congested:
            # Not for clients: this one may be sending everything before it reads anything.
            if outbox not in self._driver.clients.values():
                await outbox.wait_for_room()

    def _take(self, name: str, row: Row) -> None:
        driver = self._driver
        if self._is_winding_down and starts_statement(name, row):
            return
        try:
            clients.check_tuple(self.address, name, row)
            driver.node.check_client_tuple(name, row)
        except Refused as error:
            self._reply(REFUSED, self.address, str(error), name)
        except RecursionError:
            self._reply(REFUSED, self.address, "the tuple is nested too deeply", name)
        else:
            driver.step(driver.node.receive, name, row, self.address)

    def _reply(self, name: str, *fields: Value) -> None:
        self._driver.forward(name, fields, self.address)

    async def _answer(self, request: Fact) -> None:
        driver, outbox = self._driver, self._outbox
        driver.flush()
        try:
            if self._restricted_name and request.name != "sync":
                raise Refused(
                    clients.needs_admin(self._restricted_name, _REQUESTS.get(request.name, "changing the rules"))
                )
            items = iter(await self._requests.answer(request))
            while turn := list(islice(items, _ITEMS_PER_TURN)):
                await trio.lowlevel.checkpoint()
                for item in turn:
                    outbox.write(frame(driver.encoder, (ITEM, (item,))))
                    if outbox.is_congested:
                        outbox.push()
                        await outbox.wait_for_room()
                outbox.push()
        except Error as error:
            self._reply(REFUSED, self.address, str(error), request.name)
        else:
            self._reply(ANSWERED)
