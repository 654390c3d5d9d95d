"""The trio twin of a connection. Any number of tasks may share one.

It has no task of its own, and so needs no nursery: one of the tasks that wait reads for all of them.
"""

import math
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import trio

from elements.values import Fact, Value
from p2node._client.async_sockets import AsyncChannel
from p2node._client.connection import BaseConnection, Result
from p2node._client.cursor import BaseCursor
from p2node._client.parameters import Parameters
from p2node._client.partial import warn_of_missed
from p2node._client.program import Part, Program
from p2node._client.session import DEFAULT_TIMEOUT_S, PONG, Session
from p2node._client.sockets import GOODBYE_S, KeyFolder, addresses_in, keys_in
from p2node._client.statement import SqlRow, Statement
from p2node._client.subscription import Change, Subscription
from p2node._client.text import split
from p2node._client.watch import BaseWatch
from p2node._errors import Closed, Conflict, OperationalError, Unavailable

if TYPE_CHECKING:
    from p2node._keys.tls import Keys


class AsyncCursor(BaseCursor["AsyncConnection"]):
    async def execute(self, sql: str, parameters: Parameters = ()) -> Self:
        return self._adopt(await self.connection._execute(self._prepare(sql, (parameters,), False)))

    async def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Self:
        """All of them take effect, or none."""
        return self._adopt(await self.connection._execute(self._prepare(sql, parameter_sets, True)))

    async def executescript(self, script: str) -> Self:
        """Commit, then run statements as under `autocommit`, up to the first that fails."""
        self._check_open()
        self.messages.clear()
        await self.connection.commit()
        for sql in split(script):
            async for _ in self._adopt(await self.connection._execute(self._prepare_scripted(sql))):
                pass
        return self

    async def _fill(self, count: float) -> None:
        self._check_open()
        while statement := self._lacking(count):
            self._add(statement, await self.connection._next_batch(statement))

    async def fetchone(self) -> SqlRow | None:
        await self._fill(1)
        return self._rows.popleft() if self._rows else None

    async def fetchmany(self, size: int | None = None) -> list[SqlRow]:
        await self._fill(count := self._count(size))
        return self._take(count)

    async def fetchall(self) -> list[SqlRow]:
        return await self.fetchmany(-1)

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
        for is_ready, wait_s in self._waits(self._wait_s(timeout)):
            await self._await_news(is_ready, wait_s)
        change = self._take()
        self.connection._send_outbox()
        return change

    async def _await_news(self, is_ready: Callable[[], bool], wait_s: float) -> None:
        with trio.move_on_after(wait_s) as scope:
            self._polls.add(scope)
            try:
                await self.connection._wait(self._subscription, is_ready)
            finally:
                self._polls.remove(scope)
        if not is_ready():  # It may be this process that was held up, and with it the task that reads.
            await trio.lowlevel.checkpoint()
            self.connection._poll()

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


class AsyncConnection(BaseConnection):
    def __init__(self, channel: AsyncChannel, session: Session, keys: "Keys | None") -> None:
        super().__init__(session)
        self._channel, self._keys = channel, keys
        self._token = trio.lowlevel.current_trio_token()
        self._connecting = trio.Lock()
        self._turn = trio.StrictFIFOLock()  # A transaction takes one step at a time.
        self._is_reading = False
        self._waiters: dict[Statement | None, trio.Event] = {}  # None waits for a tuple.
        session.connected(channel.node, channel.address, channel.cluster_id)

    def cursor(self) -> AsyncCursor:
        self._check_open()
        return AsyncCursor(self)

    async def execute(self, sql: str, parameters: Parameters = ()) -> AsyncCursor:
        return await AsyncCursor(self).execute(sql, parameters)

    async def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> AsyncCursor:
        return await AsyncCursor(self).executemany(sql, parameter_sets)

    async def executescript(self, script: str) -> AsyncCursor:
        return await AsyncCursor(self).executescript(script)

    async def execute_program(self, statements: Iterable[Part]) -> list[AsyncCursor]:
        """Run the statements as one transaction, in one round trip, and return a cursor for each."""
        self._check_open()
        await self._execute(program := Program(statements))
        warn_of_missed(program)
        return [AsyncCursor(self)._hold(outcome, program.warnings) for outcome in program.take_outcomes()]

    async def watch(
        self, sql: str, params: Parameters = (), initial: bool = True, every: float | None = None
    ) -> AsyncWatch:
        """Start a continuous query. No write that commits after this returns is missed."""
        self._check_open()
        await self._run(subscription := Subscription(sql, params, initial, every), self._interrupts)
        return AsyncWatch(self, subscription)

    async def commit(self) -> None:
        await self._end("COMMIT")

    async def rollback(self) -> None:
        await self._end("ROLLBACK")

    async def _end(self, verb: str) -> None:
        if error := (await self._execute(Statement.for_method(verb))).error:
            raise error

    async def transact(self, function: Callable[[Self], Awaitable[Result]]) -> Result:
        """Await `function(self)` in a transaction and commit. After a Conflict, do so again until the timeout."""
        session, interrupts = self._session, self._interrupts
        deadline, transaction, conflicts = trio.current_time() + session.timeout_s, None, 0
        while True:
            self._check_open()
            transaction = session.begin(transaction)
            try:
                result = await function(self)
                await self.commit()
                return result
            except Conflict:
                pause_s = session.conflict_pause_s(conflicts := conflicts + 1)
                if transaction.ending == "COMMIT" or trio.current_time() + pause_s >= deadline:
                    raise
            finally:
                session.drop_transaction()
                self._send_outbox()
                if transaction.step:  # It may be another task's.
                    self._wake(transaction.step)
            await trio.sleep(pause_s)
            self._check_uninterrupted(interrupts)

    async def send(self, name: str, *fields: Value) -> None:
        await trio.lowlevel.checkpoint()
        self._check_open()
        try:
            self._send(self._session.outgoing(name, fields))
        except OperationalError as error:
            self._disconnect(str(error))
            raise
        if self._channel.unsent:
            await self._wait_for_node(None, lambda: not self._channel.unsent, self._session.timeout_s)
            if self._session.failure:
                raise OperationalError(self._session.failure)

    async def receive(self, timeout: float | None = None) -> Fact:
        await trio.lowlevel.checkpoint()
        self._check_open()
        if not self._session.has_tuple():
            self._poll()
        with trio.move_on_after(math.inf if timeout is None else max(timeout, 0)):
            await self._wait(None, self._session.has_tuple)
            return self._session.next_tuple()
        raise TimeoutError(f"nothing came from {self._session.node} within {timeout:g} s")

    async def aclose(self) -> None:
        self._is_closed = True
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

    async def _execute(self, statement: Statement) -> Statement:
        await trio.lowlevel.checkpoint_if_cancelled()
        joined, interrupts = self._session.transaction, self._interrupts
        try:
            self._turn.acquire_nowait()
        except trio.WouldBlock:
            await self._turn.acquire()
        try:
            self._check_open()
            self._session.place(statement, joined)
            if statement.transaction:
                return await self._run(statement, interrupts)
        finally:
            self._turn.release()
        if statement.is_done:  # With nothing to wait for, other tasks must still get to run.
            await trio.lowlevel.cancel_shielded_checkpoint()
            return statement
        return await self._run(statement, interrupts)

    async def _run(self, statement: Statement, interrupts: int) -> Statement:
        session = self._session
        deadline = trio.current_time() + session.timeout_s
        try:
            for failures in count(1):
                await self._attempt(statement, deadline, interrupts)
                pause_s = session.pause_s(failures)
                if not self._will_retry(statement, deadline - trio.current_time() - pause_s, interrupts):
                    break
                await trio.sleep(pause_s)
        except BaseException:
            session.abandon(statement)
            raise
        finally:
            session.executed(statement)
            self._send_outbox()
        return statement

    async def _attempt(self, statement: Statement, deadline: float, interrupts: int) -> None:
        session = self._session
        if statement.may_write:  # Sent to a node that has already gone, it would have an unknown outcome.
            self._poll()
        if not session.needs_node(statement):
            return
        try:
            if session.failure:
                await self._reconnect(deadline)
            self._send(session.start(statement, deadline - trio.current_time()))
        except OperationalError as error:
            session.not_sent(statement, str(error))
            if not isinstance(error, Unavailable):
                self._disconnect(str(error))
        if interrupts != self._interrupts:  # It came before there was anything to cancel.
            session.interrupt(statement)
            self._send_outbox()
        await self._wait_for_node(statement, statement.is_answered, deadline - trio.current_time())

    async def _next_batch(self, statement: Statement) -> tuple[SqlRow, ...] | None:
        if not statement.has_news():
            await self._wait_for_node(statement, statement.has_news, self._session.timeout_s)
        batch = self._session.next_batch(statement)
        self._send_outbox()
        return batch

    async def _wait_for_node(self, key: Statement | None, is_ready: Callable[[], bool], timeout_s: float) -> None:
        with trio.move_on_after(max(timeout_s, 0)):
            await self._wait(key, is_ready)
            return
        self._poll()  # It may be this process that was held up.
        if is_ready():
            return
        if isinstance(key, Subscription):
            self._session.give_up(key)
        else:
            self._disconnect(self._session.silence())

    async def _wait(self, key: Statement | None, is_ready: Callable[[], bool]) -> None:
        try:
            while not is_ready():
                if self._channel.unsent:
                    await self._drain()
                elif self._is_reading:
                    await self._waiters.setdefault(key, trio.Event()).wait()
                else:
                    await self._read()
        finally:
            self._wake(key)
            if self._waiters and not self._is_reading:  # Another must take over.
                self._wake(next(iter(self._waiters)))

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

    async def _read(self) -> None:
        self._is_reading = True
        try:
            await self._channel.wait_readable()
        finally:
            self._is_reading = False
        self._poll()

    def _poll(self) -> None:
        if self._session.failure or self._is_reading:  # The reader would sleep through an answer that another took.
            return
        try:
            for fact in self._channel.receive():
                self._wake(self._session.take(fact))
                if fact.name == PONG:
                    self._wake_all()
        except OperationalError as error:
            self._disconnect(str(error))
        self._send_outbox()

    def _send(self, fact: Fact) -> None:
        if self._session.failure:
            raise Unavailable(self._session.failure)
        self._channel.send(fact)

    def _send_outbox(self) -> None:
        while self._session.outbox:
            with suppress(OperationalError):  # The next read finds that the connection broke.
                self._send(self._session.outbox.popleft())

    def _flush(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._send_outbox, idempotent=True)

    def _disconnect(self, cause: str) -> None:
        if not self._session.failure:
            self._session.disconnected(cause)
            self._channel.abort()
            self._wake_all()

    def _now(self) -> float:
        return trio.current_time()

    async def _reconnect(self, deadline: float) -> None:
        session = self._session
        with trio.move_on_at(deadline):
            async with self._connecting:
                if session.failure:
                    share_s = max(deadline - trio.current_time(), 0) / len(session.addresses)
                    channel = self._channel = await AsyncChannel.dial(session.next_address(), share_s, self._keys)
                    try:
                        self._check_open()
                        session.connected(channel.node, channel.address, channel.cluster_id)
                    except (Closed, Unavailable):
                        channel.abort()
                        raise


class _Connecting:
    def __init__(self, session: Session, keys: "Keys | None") -> None:
        self._session, self._keys = session, keys

    def __await__(self) -> Generator[Any, None, AsyncConnection]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncConnection:
        session, causes = self._session, []
        share_s = session.timeout_s / len(session.addresses)
        for _ in range(len(session.addresses)):
            try:
                channel = await AsyncChannel.dial(session.next_address(), share_s, self._keys)
            except Unavailable as error:
                causes.append(str(error))
            else:
                self._connection = AsyncConnection(channel, session, self._keys)
                return self._connection
        raise Unavailable("; ".join(causes))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._connection.__aexit__(kind, error, traceback)


def aconnect(
    address: str | Sequence[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    autocommit: bool = False,
    tls: KeyFolder = None,
    **options: str,
) -> _Connecting:
    """As `connect`, under trio: `async with aconnect(...) as db`, or `db = await aconnect(...)`."""
    return _Connecting(Session(addresses_in(address), timeout, autocommit, **options), keys_in(tls))
