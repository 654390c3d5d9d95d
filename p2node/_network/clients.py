"""Serves one client: its tuples go to the rules, and its requests to the node."""

import secrets

import trio

from elements.errors import Error, Refused
from elements.values import Fact, Row, Value
from p2node._client.session import REFUSED
from p2node._network.driver import Driver
from p2node._network.outbox import Outbox
from p2node._network.requests import Requests
from p2node._network.tcp import Wire
from p2node._wire import ANSWERED, ITEM, ProtocolError, frame, has_types

CLIENT_GONE = "sys::clientGone"
_ITEMS_PER_TURN = 256


class ClientSession:
    def __init__(self, driver: Driver, requests: Requests, wire: Wire) -> None:
        self._driver, self._requests, self._wire = driver, requests, wire
        self._address = f"{driver.address}/{secrets.token_hex(8)}"
        self._outbox = Outbox()

    async def run(self) -> None:
        driver = self._driver
        self._wire.greet("welcome", driver.address, self._address)
        driver.clients[self._address] = self._outbox
        await self._outbox.serve(self._wire.socket, self._read)
        del driver.clients[self._address]
        if self._outbox.has_dropped:
            driver.step(driver.node.report, None, f"dropped tuples for a client: {self._outbox.failure}")
        driver.step(driver.node.receive, CLIENT_GONE, (driver.address, self._address), None)
        driver.flush()

    async def _read(self) -> None:
        driver, jobs = self._driver, self._driver.node.effects.jobs
        while True:
            for value in self._wire.frames:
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
        try:
            driver.node.check_client_tuple(name, row)
        except Refused as error:
            self._reply(REFUSED, self._address, str(error), name)
        except RecursionError:
            self._reply(REFUSED, self._address, "the tuple is nested too deeply", name)
        else:
            driver.step(driver.node.receive, name, row, self._address)

    def _reply(self, name: str, *fields: Value) -> None:
        self._driver.forward(name, fields, self._address)

    async def _answer(self, request: Fact) -> None:
        driver, outbox = self._driver, self._outbox
        driver.flush()
        try:
            items = await self._requests.answer(request)
            for start in range(0, len(items), _ITEMS_PER_TURN):
                await trio.lowlevel.checkpoint()
                for item in items[start : start + _ITEMS_PER_TURN]:
                    outbox.write(frame(driver.encoder, (ITEM, (item,))))
                    if outbox.is_congested:
                        outbox.push()
                        await outbox.wait_for_room()
                outbox.push()
        except Error as error:
            self._reply(REFUSED, self._address, str(error), request.name)
        else:
            self._reply(ANSWERED)
