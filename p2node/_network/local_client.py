"""A client inside the node. It runs the same loop as any other, and passes the same checks, but has no socket."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from elements.values import Fact
from p2node._client.async_connection import AsyncConnection
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.session import Session
from p2node._client.statement import SqlRow, Statement
from p2node._errors import OperationalError, Unavailable
from p2node._keys.layout import Holder
from p2node._network.clients import Busy, Client, check_admission
from p2node._network.driver import Driver
from p2node._network.outbox import Outbox
from p2node._network.poller import Pause
from p2node._wire import values_in


class _Mailbox(Outbox):
    """Its frames wait for a task of this process."""

    def __init__(self) -> None:
        super().__init__()
        self.readers = trio.lowlevel.ParkingLot()

    def push(self) -> bool:
        self.readers.unpark_all()
        return False  # So the poller makes way for the reader.

    def fail(self, cause: str) -> None:
        super().fail(cause)
        self.readers.unpark_all()

    def take(self) -> list[Fact]:
        frames, self._queue = self._queue, bytearray()
        self._relieved.unpark_all()
        return [Fact(*value) for value in values_in(frames)]


class LocalChannel(Client):
    """Both ends at once: a channel to its connection, and a client to its node."""

    cluster_id = ""
    longest_wait_s = math.inf
    now = staticmethod(trio.current_time)
    unsent: Pause | None = None  # What the node wants it to wait for.
    kept_bytes = 0  # Of answers that its user holds.
    _leaves_at = math.inf
    _delivery: trio.CancelScope | None = None

    def __init__(self, driver: Driver, holder: Holder | None, own_name: str) -> None:
        if not own_name:
            try:
                check_admission(driver, holder)
            except Busy as error:
                raise Unavailable(f"{driver.address} takes no client now: {error}") from None
            driver.sessions.add(self)
        self._mailbox = _Mailbox()
        super().__init__(driver, holder, self._mailbox, own_name)
        self.node, self._holder, self._own_name = driver.address, holder, own_name
        driver.clients[self.address] = self._mailbox
        self._has_ended = False

    async def another(self, node: str, timeout_s: float) -> "LocalChannel":
        return LocalChannel(self._driver, self._holder, self._own_name)

    @property
    def held_bytes(self) -> int:
        return self._mailbox.held_bytes + self.kept_bytes

    @contextmanager
    def delivering(self, size_bytes: int, delivery: trio.CancelScope) -> Iterator[None]:
        """While an answer waits for a slow reader, a node that is short of memory can cancel it, even after `abort`."""
        self.kept_bytes, self._delivery = size_bytes, delivery
        self._driver.sessions.add(self)
        try:
            yield
        finally:
            self.kept_bytes, self._delivery = 0, None
            if self._has_ended:
                self._driver.sessions.discard(self)

    def cut_off(self, cause: str) -> None:
        super().cut_off(cause)
        if self._delivery:
            self._delivery.cancel()

    def send(self, fact: Fact) -> None:
        if self._mailbox.failure:
            raise Unavailable(self._mailbox.failure)
        if not self._has_said_goodbye:
            self._take(fact.name, fact.fields)
            self.unsent = self._end_turn()

    async def drain(self) -> None:
        if self.unsent:
            await self.unsent()
        self.unsent = None

    def is_quiet(self) -> bool:
        return self._mailbox.is_empty and not self._mailbox.failure

    async def wait_readable(self, deadline: float) -> None:
        if self.is_quiet():
            with trio.CancelScope(deadline=deadline):
                await self._mailbox.readers.park()

    def arrived(self) -> list[Fact]:
        if self._mailbox.failure:
            raise OperationalError(self._mailbox.failure)
        return self._mailbox.take()

    def wind_down(self, *, is_busy: bool) -> None:
        if not self._has_ended:
            super().wind_down(is_busy=is_busy)
        if self.now() >= self._leaves_at:
            self.abort()

    def _leave_at(self, deadline: float) -> None:
        self._leaves_at = deadline

    async def say_goodbye(self) -> None:
        """The node already has all that was sent."""

    def abort(self, *, may_have_requests: bool = True) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.end(may_have_requests=may_have_requests)
            self._driver.sessions.discard(self)


class LocalConnection(AsyncConnection):
    """Statements commit by themselves, unless BEGIN has opened a transaction. Opening it takes no step of the node."""

    _channel: LocalChannel

    def __init__(self, driver: Driver, holder: Holder | None, *, own_name: str = "") -> None:
        """Raises Unavailable. One with an `own_name` is the node's own, which is never turned away or waited for."""
        session = Session([driver.address], DEFAULT_TIMEOUT_S, True)
        super().__init__(LocalChannel(driver, holder, own_name), session)

    async def query(self, sql: str) -> list[SqlRow]:
        return await (await self.execute(sql)).fetchall()

    def drop(self) -> None:
        """Close at once. The rules hear of it only if they have something to end."""
        session = self._session
        self._mark_closed()
        self._channel.abort(may_have_requests=bool(session.transaction or session.outbox or not session.is_idle))
        self._disconnect("the connection is closed")

    def _will_retry(self, statement: Statement, left_s: float, interrupts: int) -> bool:
        """There is no other node to go on to."""
        return super()._will_retry(statement, 0, interrupts)
