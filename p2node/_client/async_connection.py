"""The trio driver of the client's loop. Any number of tasks may share one connection.

It has no task of its own, and so needs no nursery: one of the tasks that wait reads for all of them.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

import trio

from elements.values import Fact, Value
from p2node._client.async_sockets import AsyncChannel
from p2node._client.cursor import BaseCursor
from p2node._client.loop import BaseConnection, Channel, Result, first_to_answer
from p2node._client.parameters import Parameters
from p2node._client.program import Part
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.protocol import PONG
from p2node._client.session import Session
from p2node._client.sockets import GOODBYE_S, KeyFolder, addresses_in, keys_in
from p2node._client.statement import SqlRow, Statement
from p2node._client.subscription import Change, Subscription
from p2node._client.watch import BaseWatch
from p2node._errors import Closed, OperationalError

if TYPE_CHECKING:
    from p2node._keys.tls import Keys


class TrioChannel(Channel, Protocol):
    @property
    def unsent(self) -> object:
        """True while the connection must wait for `drain`."""

    async def drain(self) -> None: ...

    async def wait_readable(self, deadline: float) -> None:
        """It returns by the deadline, and may do so for no reason."""

    def arrived(self) -> list[Fact]:
        """Raises OperationalError if the connection is over."""

    async def say_goodbye(self) -> None: ...

    async def another(self, node: str, timeout_s: float) -> "TrioChannel":
        """With the same rights. Raises Unavailable."""


class AsyncCursor(BaseCursor["AsyncConnection"]):
    async def execute(self, sql: str, parameters: Parameters = ()) -> Self:
        return await self._execute(sql, (parameters,), False)

    async def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Self:
        return await self._execute(sql, parameter_sets, True)

    async def executescript(self, script: str) -> Self:
        return await self._execute_script(script)

    async def fetchone(self) -> SqlRow | None:
        return next(iter(await self._fetch(1)), None)

    async def fetchmany(self, size: int | None = None) -> list[SqlRow]:
        return await self._fetch(size)

    async def fetchall(self) -> list[SqlRow]:
        return await self._fetch(-1) if self._statement else self._take(-1)

    async def fetch_arrow_table(self) -> Any:
        return await self._fetch_arrow_table()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SqlRow:
        if (row := await self.fetchone()) is None:
            raise StopAsyncIteration
        return row


class AsyncWatch(BaseWatch["AsyncConnection"]):
    def __init__(self, connection: "AsyncConnection", subscription: Subscription) -> None:
        self._polls: set[trio.CancelScope] = set()
        super().__init__(connection, subscription)

    async def poll(self, timeout: float | None = None) -> Change:
        """The next whole change, or an empty list after `timeout` seconds. Cancelling it loses nothing."""
        await trio.lowlevel.checkpoint()
        with trio.CancelScope() as scope:
            self._polls.add(scope)
            try:
                await self._wait(timeout)
            finally:
                self._polls.remove(scope)
        return self._take()

    def close(self) -> None:
        super().close()
        for scope in self._polls:  # The node sends nothing that would wake them.
            scope.cancel()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, SqlRow]:
        try:
            if not self._rest:
                change = await self.poll()
                self._rest.extend(change)
        except Closed:
            if self._is_closed:
                raise StopAsyncIteration from None
            raise
        return self._rest.popleft()


class AsyncConnection(BaseConnection[TrioChannel]):
    """Its methods are those of Connection, awaited."""

    def __init__(self, channel: TrioChannel, session: Session) -> None:
        super().__init__(channel, session)
        self._token = trio.lowlevel.current_trio_token()
        self._connecting = trio.Lock()
        self._turn = trio.StrictFIFOLock()  # A transaction takes one step at a time.
        self._in_line = 0  # How many have the turn, or wait for it.
        self._is_reading = False
        self._waiters: dict[Statement | None, trio.Event] = {}  # None waits for a tuple.

    def cursor(self) -> AsyncCursor:
        self._check_open()
        return AsyncCursor(self)

    async def execute(self, sql: str, parameters: Parameters = ()) -> AsyncCursor:
        self._check_open()
        return AsyncCursor(self)._adopt(await self._execute(Statement(sql, (parameters,))))

    async def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> AsyncCursor:
        return await AsyncCursor(self).executemany(sql, parameter_sets)

    async def executescript(self, script: str) -> AsyncCursor:
        return await AsyncCursor(self).executescript(script)

    async def execute_program(self, statements: Iterable[Part]) -> list[AsyncCursor]:
        program = await self._run_program(statements)
        return [AsyncCursor(self)._hold(outcome, program.warnings) for outcome in program.take_outcomes()]

    async def watch(
        self, sql: str, params: Parameters = (), initial: bool = True, every: float | None = None
    ) -> AsyncWatch:
        self._check_open()
        await self._run(subscription := Subscription(sql, params, initial, every), self._interrupts)
        return AsyncWatch(self, subscription)

    async def commit(self) -> None:
        await self._end("COMMIT")

    async def rollback(self) -> None:
        await self._end("ROLLBACK")

    async def transact(self, function: Callable[[Self], Awaitable[Result]]) -> Result:
        return await self._transact(function)

    async def send(self, name: str, *fields: Value) -> None:
        await trio.lowlevel.checkpoint()
        self._send(name, fields)
        if self._channel.unsent:
            await self._await_node(lambda: not self._channel.unsent, self._session.timeout_s, None)
            if self._session.failure:
                raise OperationalError(self._session.failure)

    async def receive(self, timeout: float | None = None) -> Fact:
        await trio.lowlevel.checkpoint()
        return await self._receive(timeout)

    async def aclose(self) -> None:
        self._mark_closed()
        try:
            if not self._session.failure and not self._is_reading:
                self._session.disconnected("the connection is closed")
                with trio.move_on_after(GOODBYE_S), suppress(OSError, OperationalError, trio.ClosedResourceError):
                    await self._channel.say_goodbye()
        finally:
            self._disconnect("the connection is closed")
            self._channel.abort()

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self.in_transaction:
                await self.commit()
        finally:
            await self.aclose()

    # Tasks take turns.

    async def _execute(self, statement: Statement) -> Statement:
        await trio.lowlevel.checkpoint_if_cancelled()
        joined, interrupts = self._session.transaction, self._interrupts
        if self._in_line:
            async with self._taking_turn():
                self._check_open()
                self._session.place(statement, joined)
                if statement.transaction:
                    return await self._run(statement, interrupts)
        else:
            self._check_open()
            self._session.place(statement, joined)
            if statement.transaction:
                async with self._taking_turn():
                    return await self._run(statement, interrupts)
        if statement.is_done:  # With nothing to wait for, other tasks must still get to run.
            await trio.lowlevel.cancel_shielded_checkpoint()
            return statement
        return await self._run(statement, interrupts)

    @asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[None]:
        """If nobody is in line, no other task runs before the body."""
        self._in_line += 1
        try:
            try:
                self._turn.acquire_nowait()
            except trio.WouldBlock:
                await self._turn.acquire()
            try:
                yield
            finally:
                self._turn.release()
        finally:
            self._in_line -= 1

    def _drop_transaction(self) -> None:
        transaction = self._session.transaction
        super()._drop_transaction()
        if transaction and transaction.step:  # It may be another task's.
            self._wake(transaction.step)

    async def _reconnect(self, deadline: float) -> None:
        with trio.move_on_at(deadline):
            async with self._connecting:
                if self._session.failure:
                    await super()._reconnect(deadline)

    def _disconnect(self, cause: str) -> None:
        super()._disconnect(cause)
        self._wake_all()

    # One of them reads for all.

    async def _read_until(self, is_ready: Callable[[], bool], timeout_s: float, about: Statement | None) -> None:
        if is_ready():
            return self._pass_on_reading(about)
        now = trio.current_time()
        deadline = now + timeout_s
        try:
            while now < deadline:
                if self._channel.unsent or self._is_reading:
                    with trio.move_on_at(deadline):
                        await (self._drain() if self._channel.unsent else self._wait_for_reader(about))
                else:
                    self._is_reading = True
                    try:
                        await self._channel.wait_readable(deadline)
                    finally:
                        self._is_reading = False
                    self._poll()
                if is_ready():
                    return
                now = trio.current_time()
        finally:
            self._pass_on_reading(about)
        await trio.lowlevel.checkpoint()  # It may be this process that was held up, and with it the task that reads.
        self._poll()

    def _pass_on_reading(self, about: Statement | None) -> None:
        if self._waiters:
            self._wake(about)
            if self._waiters and not self._is_reading:
                self._wake(next(iter(self._waiters)))

    async def _wait_for_reader(self, about: Statement | None) -> None:
        await self._waiters.setdefault(about, trio.Event()).wait()

    def _wake(self, key: Statement | None) -> None:
        if key in self._waiters:
            self._waiters.pop(key).set()

    def _wake_all(self) -> None:
        for key in list(self._waiters):
            self._wake(key)

    async def _drain(self) -> None:
        channel = self._channel
        try:
            await channel.drain()
        except OperationalError as error:
            if channel is self._channel:
                self._disconnect(str(error))
            channel.abort()

    def _poll(self) -> bool:
        if self._session.failure or self._is_reading:  # The reader would sleep through an answer that another took.
            return False
        facts = []
        try:
            for fact in (facts := self._channel.arrived()):
                about = self._session.take(fact)
                if fact.name == PONG:
                    self._wake_all()
                elif about in self._waiters:
                    self._wake(about)
        except OperationalError as error:
            self._disconnect(str(error))
        if self._session.outbox:
            self._flush()
        return bool(facts)

    async def _sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)

    async def _dial(self, node: str, timeout_s: float) -> TrioChannel:
        return await self._channel.another(node, timeout_s)

    def _flush(self) -> None:
        while self._session.outbox:
            with suppress(OperationalError):  # The next read finds that the connection broke.
                self._transmit(self._session.outbox.popleft())

    def _flush_from_anywhere(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._flush, idempotent=True)


class _Connecting:
    def __init__(self, session: Session, keys: "Keys | None") -> None:
        self._session, self._keys = session, keys

    def __await__(self) -> Generator[Any, None, AsyncConnection]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncConnection:
        channel = await first_to_answer(self._session, partial(AsyncChannel.open, keys=self._keys))
        self._connection = AsyncConnection(channel, self._session)
        return self._connection

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._connection.__aexit__(kind, error, traceback)


def aconnect(
    address: str | Sequence[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    autocommit: bool = False,
    tls: KeyFolder = None,
    detect_types: int = 0,
    **options: str,
) -> _Connecting:
    """As `connect`, under trio: `async with aconnect(...) as db`, or `db = await aconnect(...)`."""
    session = Session(addresses_in(address), timeout, autocommit, **options).detecting(detect_types)
    return _Connecting(session, keys_in(tls))
