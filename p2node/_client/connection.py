"""The blocking driver of the client's loop, on a socket or in the simulator."""

from _thread import allocate_lock
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol, Self

from elements.values import Fact, Value
from p2node._client.cursor import Cursor
from p2node._client.loop import BaseConnection, Channel, Result, finish, first_to_answer
from p2node._client.parameters import Parameters
from p2node._client.program import Part
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.session import Session
from p2node._client.statement import Statement
from p2node._client.subscription import Subscription
from p2node._client.watch import Watch
from p2node._errors import OperationalError

_MOST_LATE_TUPLES = 1000


class BlockingChannel(Channel, Protocol):
    def receive(self, timeout_s: float) -> Fact:
        """Raises TimeoutError, or OperationalError if the connection broke."""

    def close(self) -> None: ...

    def dial(self, node: str, timeout_s: float) -> "BlockingChannel":
        """Another channel of the same kind. Raises Unavailable."""

    def sleep(self, seconds: float) -> None: ...


class Connection(BaseConnection[BlockingChannel]):
    """A PEP 249 connection, for one thread at a time. Only `interrupt` may be called from another."""

    def __init__(self, channel: BlockingChannel, session: Session | None = None) -> None:
        super().__init__(channel, session or Session([channel.node], DEFAULT_TIMEOUT_S))
        self._sending = allocate_lock()

    def cursor(self) -> Cursor:
        self._check_open()
        return Cursor(self)

    def execute(self, sql: str, parameters: Parameters = ()) -> Cursor:
        self._check_open()
        return Cursor(self)._adopt(finish(self._execute(Statement(sql, (parameters,)))))

    def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Cursor:
        return Cursor(self).executemany(sql, parameter_sets)

    def executescript(self, script: str) -> Cursor:
        return Cursor(self).executescript(script)

    def execute_program(self, statements: Iterable[Part]) -> list[Cursor]:
        """Run the statements as one transaction, in one round trip, and return a cursor for each.

        Each is a str or (sql, parameters). Parameters that are a list of tuples, lists or dicts mean `executemany`.
        """
        program = finish(self._run_program(statements))
        return [Cursor(self)._hold(outcome, program.warnings) for outcome in program.take_outcomes()]

    def watch(self, sql: str, params: Parameters = (), initial: bool = True, every: float | None = None) -> Watch:
        """Start a continuous query. No write that commits after this returns is missed.

        The first change is the current result, unless `initial` is false. `every` also runs the query on a timer.
        """
        self._check_open()
        finish(self._run(subscription := Subscription(sql, params, initial, every), self._interrupts))
        return Watch(self, subscription)

    def commit(self) -> None:
        finish(self._end("COMMIT"))

    def rollback(self) -> None:
        finish(self._end("ROLLBACK"))

    def transact(self, function: Callable[[Self], Result]) -> Result:
        """Call `function(self)` in a transaction and commit. After a Conflict, do so again until the timeout."""

        async def call(db: Self) -> Result:
            return function(db)

        try:
            return finish(self._transact(call))
        except RuntimeError as error:  # Python wraps a StopIteration that leaves a coroutine.
            if str(error) == "coroutine raised StopIteration" and error.__cause__:
                raise error.__cause__ from None
            raise

    def send(self, name: str, *fields: Value) -> None:
        """Send a tuple to the node. If the node refuses it, the next `receive` raises ProgrammingError."""
        self._send(name, fields)

    def receive(self, timeout: float | None = None) -> Fact:
        """The next tuple addressed to this client. Raises TimeoutError after `timeout` seconds."""
        return finish(self._receive(timeout))

    def close(self) -> None:
        """The node rolls back the transaction of a client that has gone."""
        if not self._is_closed and not self._session.failure:
            self._session.disconnected("the connection is closed")
            self._channel.close()
        self._mark_closed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self.in_transaction:
                self.commit()
        finally:
            self.close()

    async def _read_until(self, is_ready: Callable[[], bool], timeout_s: float, about: Statement | None) -> None:
        """After the timeout it still reads what has arrived, but does not follow a flood."""
        if is_ready():
            return
        deadline, late = self._channel.now() + timeout_s, 0
        while late < _MOST_LATE_TUPLES and self._poll(timeout_s) and not is_ready():
            timeout_s = max(deadline - self._channel.now(), 0)
            late += not timeout_s

    def _poll(self, timeout_s: float = 0) -> bool:
        session = self._session
        if session.failure:
            return False
        try:
            session.take(self._channel.receive(timeout_s))
        except TimeoutError:
            return False
        except OperationalError as error:
            self._disconnect(str(error))
        if session.outbox:
            self._flush()
        return True

    async def _sleep(self, seconds: float) -> None:
        self._channel.sleep(seconds)

    async def _dial(self, node: str, timeout_s: float) -> BlockingChannel:
        return self._channel.dial(node, timeout_s)

    def _transmit(self, fact: Fact) -> None:
        with self._sending:
            BaseConnection._transmit(self, fact)
        if self._session.outbox:
            self._flush()

    def _flush(self) -> None:
        outbox = self._session.outbox
        while outbox and self._sending.acquire(blocking=False):  # Whoever holds the lock flushes after it.
            try:
                with suppress(OperationalError, IndexError):  # The next read finds that the connection broke.
                    self._channel.send(outbox.popleft())
            finally:
                self._sending.release()


def open_connection(session: Session, dial: Callable[[str, float], BlockingChannel]) -> Connection:
    async def blocking_dial(node: str, timeout_s: float) -> BlockingChannel:
        return dial(node, timeout_s)

    return Connection(finish(first_to_answer(session, blocking_dial)), session)
