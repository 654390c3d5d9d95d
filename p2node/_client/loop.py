"""The one loop under both connections: when to send, wait, give up, reconnect and try again. It does no I/O.

It is written as coroutines, whose only waits are a driver's `_read_until`, `_sleep` and `_dial`. Under trio those
suspend. In the blocking driver they block instead, so that `finish` runs any of the coroutines in one go.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

from elements.values import Fact, Value
from p2node._client.download import Relayed
from p2node._client.options import CHOICES
from p2node._client.partial import warn_of_missed
from p2node._client.program import Part, Program
from p2node._client.session import Session
from p2node._client.statement import SqlRow, Statement
from p2node._client.subscription import Subscription
from p2node._client.transaction import Transaction
from p2node._errors import (
    Closed,
    Conflict,
    NotAdmitted,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Unavailable,
)

if TYPE_CHECKING:
    from p2node._client.direct import Direct


class Channel(Protocol):
    """Carries tuples between one client and one node."""

    node: str
    address: str
    cluster_id: str  # Empty if it is not known.
    longest_wait_s: float  # A simulation does not run for ever.

    def send(self, fact: Fact) -> None:
        """Raises OperationalError only if the node cannot have got the whole tuple."""

    def is_quiet(self) -> bool:
        """True only if nothing has arrived, not even the connection's end. Asking is cheaper than trying to read."""

    def abort(self) -> None:
        """Close without waiting for the node."""

    def now(self) -> float: ...


Result = TypeVar("Result")
_Channel = TypeVar("_Channel", bound=Channel)


def finish(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine of the blocking driver."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("a blocking connection never suspends")


async def first_to_answer(session: Session, dial: Callable[[str, float], Awaitable[_Channel]]) -> _Channel:
    """Each address gets its share of the timeout."""
    causes = []
    for _ in range(len(session.addresses)):
        try:
            return await dial(session.next_address(), session.timeout_s / len(session.addresses))
        except Unavailable as error:
            causes.append(error)
    kind = NotAdmitted if all(isinstance(cause, NotAdmitted) for cause in causes) else Unavailable
    raise kind("; ".join(map(str, causes)))


def _option(name: str) -> Any:
    def read(connection: "BaseConnection[Any]") -> str:
        return connection._session.options[name]

    def write(connection: "BaseConnection[Any]", value: str) -> None:
        connection._session.options[name] = value

    return property(read, write, doc=f"One of {', '.join(CHOICES[name])}. It applies from the next statement on.")


class BaseConnection(ABC, Generic[_Channel]):
    strategy: str = _option("strategy")
    missed: str = _option("missed")
    reads: str = _option("reads")
    direct: str = _option("direct")

    def __init__(self, channel: _Channel, session: Session) -> None:
        self._channel, self._session = channel, session
        self._is_closed = False
        self._interrupts = 0
        self._begun: Transaction | None = None
        self._direct: Direct | None = None  # From the first hint on.
        session.connected(channel.node, channel.address, channel.cluster_id)

    # What a driver provides.

    @abstractmethod
    async def _read_until(self, is_ready: Callable[[], bool], timeout_s: float, about: Statement | None) -> None:
        """Hand the session what arrives. Only news `about` that statement, or a plain tuple for None, matters."""

    @abstractmethod
    def _poll(self) -> bool:
        """Hand the session something that has already arrived. Returns whether there was anything."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def _dial(self, node: str, timeout_s: float) -> _Channel:
        """Raises Unavailable."""

    @abstractmethod
    def _flush(self) -> None:
        """Send the session's outbox."""

    def _flush_from_anywhere(self) -> None:
        """Other threads, signal handlers and finalizers call this, at any moment."""
        self._flush()

    # What never waits.

    def _check_open(self) -> None:
        if self._is_closed:
            raise Closed("the connection is closed")

    @property
    def row_factory(self) -> None:
        return None

    @row_factory.setter
    def row_factory(self, factory: object) -> None:
        """Code written for sqlite3 would otherwise set it and get tuples all the same."""
        if factory is not None:
            raise NotSupportedError("row_factory is not supported: rows are tuples, and cursor.description names them")

    @property
    def node(self) -> str:
        """The node's address."""
        self._check_open()
        return self._session.node

    @property
    def address(self) -> str:
        """The address at which rules reach this client. It changes when a statement connects again."""
        self._check_open()
        return self._session.address

    @property
    def autocommit(self) -> bool:
        return self._session.autocommit

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        if self.in_transaction and bool(value) != self.autocommit:
            raise ProgrammingError("cannot change autocommit within a transaction: commit or roll back first")
        self._session.autocommit = bool(value)

    @property
    def isolation_level(self) -> str | None:
        """As in sqlite3, None means `autocommit`. The other levels are all the same here."""
        return None if self.autocommit else ""

    @isolation_level.setter
    def isolation_level(self, level: str | None) -> None:
        if level is not None and str(level).upper() not in ("", "DEFERRED", "IMMEDIATE", "EXCLUSIVE"):
            raise ProgrammingError("isolation_level must be None, '', 'DEFERRED', 'IMMEDIATE' or 'EXCLUSIVE'")
        self.autocommit = level is None

    @property
    def in_transaction(self) -> bool:
        """It stays true after the node has ended the transaction, until a statement has raised the reason."""
        return self._session.transaction is not None and not self._is_closed

    @property
    def total_changes(self) -> int:
        """How many rows its statements have inserted, updated and deleted, as in sqlite3."""
        self._check_open()
        return int(self._session.state.get("total_changes", 0))

    def begin(self) -> None:
        """Open a transaction, without a round trip. If the node ends it, all up to `commit` or `rollback` raises why.

        After a Conflict, the next keeps its age, so a caller's own loop of retries is as sure to win as `transact`.
        """
        self._check_open()
        is_retry = self._begun is not None and isinstance(self._begun.error, Conflict)
        self._begun = self._session.begin(self._begun if is_retry else None)

    def interrupt(self) -> None:
        """Cancel the running statements, and so their transaction. Each raises an error that says what came of it."""
        self._check_open()
        self._interrupts += 1
        self._session.interrupt()
        self._flush_from_anywhere()
        if self._direct:
            self._direct.interrupt()

    def _mark_closed(self) -> None:
        self._is_closed = True
        if self._direct:
            self._direct.close()

    def _check_uninterrupted(self, interrupts: int) -> None:
        if interrupts != self._interrupts:
            raise Unavailable("interrupted; nothing changed")

    def _abandon(self, statement: Statement) -> None:
        self._session.abandon(statement)
        self._flush_from_anywhere()

    # Statements.

    async def _execute(self, statement: Statement) -> Statement:
        """Returns once it is answered or has failed."""
        self._check_open()
        self._session.place(statement)
        return await self._run(statement, self._interrupts)

    async def _run(self, statement: Statement, interrupts: int) -> Statement:
        """`interrupts` is how many there had been when the statement began."""
        started = self._channel.now()
        if not (self._direct and await self._direct.ask(self, statement, started, interrupts)):
            await self._ask(statement, started + self._session.timeout_s, interrupts)
        if statement.hint:
            self._learn(statement)
        return statement

    def _learn(self, statement: Statement) -> None:
        if not self._direct:
            from p2node._client.direct import Direct  # It imports SQLite, which would slow every command's start.

            self._direct = Direct()
        self._direct.leaders.learn(str(statement.sql), statement.hint, self._channel.now())

    async def _ask(self, statement: Statement, deadline: float, interrupts: int) -> None:
        """The connection's own node, or the next one."""
        session, failures = self._session, 0
        try:
            await self._attempt(statement, deadline, interrupts)
            while statement.can_retry:
                pause_s = session.pause_s(failures := failures + 1)
                if not self._will_retry(statement, deadline - self._channel.now() - pause_s, interrupts):
                    break
                await self._sleep(pause_s)
                await self._attempt(statement, deadline, interrupts)
        except BaseException:
            session.abandon(statement)
            raise
        finally:
            if statement.transaction:
                session.executed(statement, statement.transaction)
            if session.outbox:
                self._flush()

    async def _attempt(self, statement: Statement, deadline: float, interrupts: int) -> None:
        session, now = self._session, self._channel.now
        if statement.may_write and not statement.is_done and not self._channel.is_quiet():
            self._poll()  # Sent to a node that has already gone, it would have an unknown outcome for no good reason.
        if statement.transaction:
            statement.transaction.answer_unsent(statement)
        if statement.is_done:
            return
        try:
            if session.failure and not session.is_direct:
                await self._reconnect(deadline)
            self._transmit(session.start(statement, deadline - now()))
        except OperationalError as error:
            session.not_sent(statement, str(error))
            self._disconnect(str(error))
        if interrupts != self._interrupts:  # It came before there was anything to cancel.
            session.interrupt(statement)
        while isinstance(statement, Relayed) and not statement.is_done:
            await self._await_node(statement.has_news, deadline - now(), statement)
            await statement.pass_on()
            deadline = now() + session.timeout_s
        await self._await_node(statement.is_answered, deadline - now(), statement)

    def _will_retry(self, statement: Statement, left_s: float, interrupts: int) -> bool:
        self._check_open()
        if interrupts != self._interrupts:
            statement.fail(Unavailable("interrupted; nothing changed"))
        elif left_s > 0:
            statement.reset()
            return True
        statement.batches.clear()
        return False

    async def _next_batch(self, statement: Statement) -> tuple[SqlRow, ...] | None:
        if not statement.has_news():
            await self._await_node(statement.has_news, self._session.timeout_s, statement)
        batch = self._session.next_batch(statement)
        self._flush()
        return batch

    async def _await_node(self, is_ready: Callable[[], bool], timeout_s: float, about: Statement | None) -> None:
        """A node that stays silent is given up, which ends whatever waited for it."""
        session, now = self._session, self._channel.now

        def is_ready_or_has_moved() -> bool:
            return is_ready() or (about is not None and about.has_moved)

        while True:
            if session.outbox:
                self._flush()
            await self._read_until(is_ready_or_has_moved, timeout_s if timeout_s > 0 else 0, about)
            if is_ready():
                return
            latest = now() + session.timeout_s
            while not is_ready_or_has_moved() and now() <= latest and self._poll():
                pass  # It may be this process that was held up.
            if is_ready():
                return
            if not (about and about.has_moved):
                break
            about.has_moved, timeout_s = False, session.timeout_s
        if isinstance(about, Subscription):
            session.give_up(about)
        elif session.is_direct and about and not about.may_write:  # Other tasks' writes have longer.
            session.abandon(about)
            about.lose(session.silence())
            self._flush()
        else:
            self._disconnect(session.silence())

    async def _run_program(self, statements: Iterable[Part]) -> Program:
        await self._execute(program := Program(statements))
        warn_of_missed(program)
        return program

    # Transactions.

    async def _end(self, verb: str) -> None:
        if error := (await self._execute(Statement.for_method(verb))).error:
            raise error

    async def _transact(self, function: Callable[[Self], Awaitable[Result]]) -> Result:
        session, now, interrupts = self._session, self._channel.now, self._interrupts
        deadline, transaction, conflicts = now() + session.timeout_s, None, 0
        while True:
            self._check_open()
            transaction = session.begin(transaction)
            try:
                result = await function(self)
                await self._end("COMMIT")
                return result
            except Conflict:
                pause_s = session.conflict_pause_s(conflicts := conflicts + 1)
                if transaction.ending == "COMMIT" or now() + pause_s >= deadline:
                    raise
            finally:
                self._drop_transaction()
            await self._sleep(pause_s)
            self._check_uninterrupted(interrupts)

    def _drop_transaction(self) -> None:
        self._session.drop_transaction()
        self._flush()

    # Tuples.

    def _send(self, name: str, fields: tuple[Value, ...]) -> None:
        self._check_open()
        try:
            self._transmit(self._session.outgoing(name, fields))
        except OperationalError as error:
            self._disconnect(str(error))
            raise

    async def _receive(self, timeout: float | None) -> Fact:
        self._check_open()
        wait_s = self._channel.longest_wait_s if timeout is None else max(timeout, 0)
        await self._read_until(self._session.has_tuple, wait_s, None)
        if self._session.has_tuple():
            return self._session.next_tuple()
        if self._channel.longest_wait_s < math.inf:
            raise TimeoutError(f"no tuple came within {wait_s:g} simulated seconds")
        raise TimeoutError(f"nothing came from {self._session.node} within {wait_s:g} s")

    # The channel.

    def _transmit(self, fact: Fact) -> None:
        if self._session.failure:
            raise Unavailable(self._session.failure)
        self._channel.send(fact)

    def _disconnect(self, cause: str) -> None:
        if not self._session.failure:
            self._session.disconnected(cause)
            self._channel.abort()

    async def _reconnect(self, deadline: float) -> None:
        session = self._session
        share_s = max(deadline - self._channel.now(), 0.001) / len(session.addresses)
        channel = self._channel = await self._dial(session.next_address(), share_s)
        try:
            self._check_open()
            session.connected(channel.node, channel.address, channel.cluster_id)
        except (Closed, Unavailable):
            channel.abort()
            raise
