"""Serves one client: its tuples go to the rules, and its requests to the node."""

import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from itertools import islice

import trio

from dbops.model import clients
from elements.errors import Error, Refused
from elements.values import Fact, Row, Value
from p2node._client.protocol import GOODBYE, REFUSED, starts_statement
from p2node._keys.layout import CLIENT, Holder
from p2node._network.driver import Driver
from p2node._network.outbox import Outbox
from p2node._network.poller import Pause
from p2node._network.requests import Requests
from p2node._network.tcp import Wire
from p2node._wire import ANSWERED, ITEM, ProtocolError, frame, is_tuple

CLIENT_GONE = "sys::clientGone"
MAX_CLIENTS = 2048
_ITEMS_PER_TURN = 256
_REQUESTS = {"dump": "reading a rule table", "show": "reading a rule table", "rules": "reading the rules' counters"}
_GOODBYE_S = 0.25  # For the last replies to leave.


class Busy(Exception):
    """The caller may try again."""


def check_admission(driver: Driver, holder: Holder | None) -> None:
    """Raises Busy, unless the node takes on one more client."""
    if driver.is_draining:
        raise Busy("it is stopping")
    if holder and driver.me().has_database and not driver.rows("db::revoked"):
        raise Busy("it has yet to hear which certificates are revoked")
    if len(driver.sessions) >= MAX_CLIENTS:
        raise Busy(f"it is at its limit of {MAX_CLIENTS:,} clients")


class Client(ABC):
    """The node's side of any client, whether its tuples come through a socket or from within the process."""

    def __init__(self, driver: Driver, holder: Holder | None, outbox: Outbox, label: str = "") -> None:
        self._driver, self._outbox = driver, outbox
        self.address = f"{driver.address}/{label or secrets.token_hex(8)}"
        if holder:
            self.address = (clients.restricted if holder.role == CLIENT else clients.signed)(self.address, holder.name)
        self._is_winding_down = self._has_said_goodbye = False

    @property
    def held_bytes(self) -> int:
        return self._outbox.held_bytes

    def cut_off(self, cause: str) -> None:
        self._outbox.fail(cause)

    def end(self, *, may_have_requests: bool = True) -> None:
        driver = self._driver
        del driver.clients[self.address]
        self._outbox.fail("its connection was closed")  # Jobs may be waiting for room in it.
        if may_have_requests:
            if self._outbox.has_dropped:
                driver.step(driver.node.report, None, f"dropped tuples for a client: {self._outbox.failure}")
            driver.tell(CLIENT_GONE, self.address)

    def wind_down(self, *, is_busy: bool) -> None:
        """Start no more statements. Once the last has ended, tell the client that it can send the rest elsewhere."""
        self._is_winding_down = True
        if not is_busy and not self._has_said_goodbye:
            self._has_said_goodbye = True
            self._reply(GOODBYE)
            self._leave_at(trio.current_time() + _GOODBYE_S)

    @abstractmethod
    def _leave_at(self, deadline: float) -> None: ...

    def _end_turn(self) -> Pause | None:
        """A client that asks faster than the node can answer is slowed down, not refused."""
        driver = self._driver
        return self._yield_to(driver.flush()) or (driver.jobs.wait_for_room if driver.jobs.is_crowded else None)

    def _yield_to(self, congested: list[Outbox]) -> Pause | None:
        """Only to peers: this client may be sending everything before it reads anything."""

        async def wait() -> None:
            for outbox in of_peers:
                await outbox.wait_for_room()

        of_peers = [outbox for outbox in congested if outbox.is_peers]
        return wait if of_peers else None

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


class ClientSession(Client):
    def __init__(self, driver: Driver, requests: Requests, wire: Wire) -> None:
        super().__init__(driver, wire.frames.tunnel.holder, Outbox())
        self._requests, self._wire = requests, wire
        self._restricted_name = clients.name_in(self.address)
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

    def _leave_at(self, deadline: float) -> None:
        self._goodbye.deadline = deadline

    async def _read(self) -> None:
        await self._driver.poller.serve(self._wire, self._take_frames, self._yield_to)

    def _take_frames(self) -> Pause | None:
        jobs = self._driver.node.effects.jobs
        for value in self._wire.frames:
            if self._has_said_goodbye:  # The client may be sending the same to another node.
                continue
            if not is_tuple(value):
                if type(value) is Fact:
                    return partial(self._answer, value)
                raise ProtocolError("a frame that is neither a tuple nor a request")
            self._take(*value)
            if jobs and (pause := self._end_turn()):
                return pause
        return None

    async def _answer(self, request: Fact) -> None:
        driver, outbox = self._driver, self._outbox
        driver.flush(is_awaited=True)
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
