"""A client's blocking connection, whatever carries it."""

from _thread import allocate_lock
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import Protocol, Self, TypeVar

from elements.values import Fact, Value
from p2node._client.cursor import Cursor
from p2node._client.download import Download
from p2node._client.options import CHOICES
from p2node._client.parameters import Parameters
from p2node._client.partial import warn_of_missed
from p2node._client.program import Part, Program
from p2node._client.session import DEFAULT_TIMEOUT_S, Session
from p2node._client.statement import SqlRow, Statement
from p2node._client.subscription import Subscription
from p2node._client.watch import Watch
from p2node._errors import (
    Closed,
    Conflict,
    NotAdmitted,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    Unavailable,
)

Result = TypeVar("Result")

_MOST_LATE_TUPLES = 1000


class Channel(Protocol):
    """Carries tuples between one client and one node."""

    node: str
    address: str
    cluster_id: str  # Empty if it is not known.
    longest_wait_s: float  # A simulation does not run for ever.

    def send(self, fact: Fact) -> None:
        """Raises OperationalError only if the node cannot have got the whole tuple."""

    def receive(self, timeout_s: float | None) -> Fact:
        """Raises TimeoutError, or OperationalError if the connection broke."""

    def close(self) -> None: ...

    def abort(self) -> None:
        """Close without waiting for the node."""

    def dial(self, node: str, timeout_s: float) -> "Channel":
        """Another channel of the same kind. Raises Unavailable."""

    def now(self) -> float: ...

    def sleep(self, seconds: float) -> None: ...


class BaseConnection(ABC):
    """All of a connection that never waits."""

    strategy: str  # The options, for type checkers. Their properties are made below.
    missed: str
    reads: str

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_closed = False
        self._interrupts = 0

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

    def interrupt(self) -> None:
        """Cancel the running statements, and so their transaction. Each raises an error that says what came of it."""
        self._check_open()
        self._interrupts += 1
        self._session.interrupt()
        self._flush()

    def _check_uninterrupted(self, interrupts: int) -> None:
        if interrupts != self._interrupts:
            raise Unavailable("interrupted; nothing changed")

    def _abandon(self, statement: Statement) -> None:
        self._session.abandon(statement)
        self._flush()

    def _will_retry(self, statement: Statement, left_s: float, interrupts: int) -> bool:
        """`interrupts` is how many there had been when the statement began."""
        if not statement.can_retry:
            return False
        self._check_open()
        if interrupts != self._interrupts:
            statement.fail(Unavailable("interrupted; nothing changed"))
        elif left_s > 0:
            statement.reset()
            return True
        statement.batches.clear()
        return False

    @abstractmethod
    def _flush(self) -> None:
        """Send the session's outbox. Other threads, signal handlers and finalizers call this, at any moment."""

    def _send_outbox(self) -> None:
        """The same at once, for the connection's own thread."""
        self._flush()

    @abstractmethod
    def _disconnect(self, cause: str) -> None: ...

    @abstractmethod
    def _now(self) -> float: ...


def _option(name: str) -> property:
    def read(connection: BaseConnection) -> str:
        return connection._session.options[name]

    def write(connection: BaseConnection, value: str) -> None:
        connection._session.options[name] = value

    return property(read, write, doc=f"One of {', '.join(CHOICES[name])}. It applies from the next statement on.")


for _name in CHOICES:
    setattr(BaseConnection, _name, _option(_name))


class Connection(BaseConnection):
    """A PEP 249 connection, for one thread at a time. Only `interrupt` may be called from another."""

    def __init__(self, channel: Channel, session: Session | None = None) -> None:
        super().__init__(session or Session([channel.node], DEFAULT_TIMEOUT_S))
        self._channel = channel
        self._sending = allocate_lock()
        self._session.connected(channel.node, channel.address, channel.cluster_id)

    def cursor(self) -> Cursor:
        self._check_open()
        return Cursor(self)

    def execute(self, sql: str, parameters: Parameters = ()) -> Cursor:
        return Cursor(self).execute(sql, parameters)

    def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Cursor:
        return Cursor(self).executemany(sql, parameter_sets)

    def executescript(self, script: str) -> Cursor:
        return Cursor(self).executescript(script)

    def execute_program(self, statements: Iterable[Part]) -> list[Cursor]:
        """Run the statements as one transaction, in one round trip, and return a cursor for each.

        Each is a str or (sql, parameters). Parameters that are a list of tuples, lists or dicts mean `executemany`.
        """
        self._check_open()
        self._execute(program := Program(statements))
        warn_of_missed(program)
        return [Cursor(self)._hold(outcome, program.warnings) for outcome in program.take_outcomes()]

    def watch(self, sql: str, params: Parameters = (), initial: bool = True, every: float | None = None) -> Watch:
        """Start a continuous query. No write that commits after this returns is missed.

        The first change is the current result, unless `initial` is false. `every` also runs the query on a timer.
        """
        self._check_open()
        self._execute(subscription := Subscription(sql, params, initial, every))
        return Watch(self, subscription)

    def commit(self) -> None:
        self._end("COMMIT")

    def rollback(self) -> None:
        self._end("ROLLBACK")

    def _end(self, verb: str) -> None:
        self._check_open()
        if error := self._execute(Statement.for_method(verb)).error:
            raise error

    def transact(self, function: Callable[[Self], Result]) -> Result:
        """Call `function(self)` in a transaction and commit. After a Conflict, do so again until the timeout."""
        session, now, interrupts = self._session, self._channel.now, self._interrupts
        deadline, transaction, conflicts = now() + session.timeout_s, None, 0
        while True:
            self._check_open()
            transaction = session.begin(transaction)
            try:
                result = function(self)
                self.commit()
                return result
            except Conflict:
                pause_s = session.conflict_pause_s(conflicts := conflicts + 1)
                if transaction.ending == "COMMIT" or now() + pause_s >= deadline:
                    raise
            finally:
                session.drop_transaction()
                self._flush()
            self._channel.sleep(pause_s)
            self._check_uninterrupted(interrupts)

    def send(self, name: str, *fields: Value) -> None:
        """Send a tuple to the node. If the node refuses it, the next `receive` raises ProgrammingError."""
        self._check_open()
        try:
            self._send(self._session.outgoing(name, fields))
        except OperationalError as error:
            self._disconnect(str(error))
            raise

    def receive(self, timeout: float | None = None) -> Fact:
        """The next tuple addressed to this client. Raises TimeoutError after `timeout` seconds."""
        self._check_open()
        deadline = None if timeout is None else self._channel.now() + timeout
        while not self._session.has_tuple():
            self._read(timeout)
            timeout = None if deadline is None else max(deadline - self._channel.now(), 0)
        return self._session.next_tuple()

    def close(self) -> None:
        """The node rolls back the transaction of a client that has gone."""
        if not self._is_closed and not self._session.failure:
            self._session.disconnected("the connection is closed")
            self._channel.close()
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self.in_transaction:
                self.commit()
        finally:
            self.close()

    def _execute(self, statement: Statement) -> Statement:
        session, now, interrupts = self._session, self._channel.now, self._interrupts
        deadline = now() + session.timeout_s
        session.place(statement)
        try:
            for failures in count(1):
                self._attempt(statement, deadline, interrupts)
                pause_s = session.pause_s(failures)
                if not self._will_retry(statement, deadline - now() - pause_s, interrupts):
                    break
                self._channel.sleep(pause_s)
        except BaseException:
            session.abandon(statement)
            raise
        finally:
            session.executed(statement)
            self._flush()
        return statement

    def _attempt(self, statement: Statement, deadline: float, interrupts: int) -> None:
        session = self._session
        if statement.may_write and not statement.is_done and not session.failure:
            self._notice_hangup()
        if not session.needs_node(statement):
            return
        try:
            if session.failure:
                self._reconnect(deadline)
            self._send(session.start(statement, deadline - self._channel.now()))
        except OperationalError as error:
            session.not_sent(statement, str(error))
            self._disconnect(str(error))
        if interrupts != self._interrupts:  # It came before there was anything to cancel.
            session.interrupt(statement)
        if isinstance(statement, Subscription):
            self._await_news(statement.is_answered, deadline - self._channel.now())
            if not statement.is_answered():
                session.give_up(statement)
        while not statement.is_answered():
            self._await_reply(deadline)
            if isinstance(statement, Download):
                statement.pass_on()
                deadline = self._channel.now() + session.timeout_s

    def _notice_hangup(self) -> None:
        """A write sent to a node that has already gone would have an unknown outcome, for no good reason."""
        try:  # noqa: SIM105, since suppress costs as much as the system call.
            self._read(0)
        except TimeoutError:
            pass

    def _next_batch(self, statement: Statement) -> tuple[SqlRow, ...] | None:
        if not statement.has_news():
            deadline = self._channel.now() + self._session.timeout_s
            while not statement.has_news():
                self._await_reply(deadline)
        batch = self._session.next_batch(statement)
        self._flush()
        return batch

    def _await_news(self, has_news: Callable[[], bool], timeout_s: float) -> None:
        """After the timeout it still reads what has arrived, but does not follow a flood."""
        deadline, late = self._channel.now() + timeout_s, 0
        while not has_news() and late < _MOST_LATE_TUPLES:
            left_s = max(deadline - self._channel.now(), 0)
            late += not left_s
            try:
                self._read(left_s)
            except TimeoutError:
                return
            self._flush()

    def _await_reply(self, deadline: float) -> None:
        self._flush()
        left_s = deadline - self._channel.now()
        try:
            if left_s < -self._session.timeout_s:  # Other tuples keep coming, but not this answer.
                raise TimeoutError
            self._read(max(left_s, 0))
        except TimeoutError:
            self._disconnect(self._session.silence())

    def _read(self, timeout_s: float | None) -> None:
        try:
            self._session.take(self._channel.receive(timeout_s))
        except OperationalError as error:
            self._disconnect(str(error))

    def _send(self, fact: Fact) -> None:
        if self._session.failure:
            raise Unavailable(self._session.failure)
        with self._sending:
            self._channel.send(fact)
        self._flush()

    def _flush(self) -> None:
        outbox = self._session.outbox
        while outbox and self._sending.acquire(blocking=False):  # Whoever holds the lock flushes after it.
            try:
                with suppress(OperationalError, IndexError):  # The next read finds that the connection broke.
                    self._channel.send(outbox.popleft())
            finally:
                self._sending.release()

    def _disconnect(self, cause: str) -> None:
        if not self._session.failure:
            self._session.disconnected(cause)
            self._channel.abort()

    def _now(self) -> float:
        return self._channel.now()

    def _reconnect(self, deadline: float) -> None:
        session = self._session
        share_s = max(deadline - self._channel.now(), 0.001) / len(session.addresses)
        channel = self._channel = self._channel.dial(session.next_address(), share_s)
        try:
            session.connected(channel.node, channel.address, channel.cluster_id)
        except Unavailable:
            channel.abort()
            raise


def open_connection(session: Session, dial: Callable[[str, float], Channel]) -> Connection:
    """Connect to the first address that answers within its share of the timeout."""
    causes = []
    for _ in range(len(session.addresses)):
        try:
            return Connection(dial(session.next_address(), session.timeout_s / len(session.addresses)), session)
        except Unavailable as error:
            causes.append(error)
    kind = NotAdmitted if causes and all(isinstance(cause, NotAdmitted) for cause in causes) else Unavailable
    raise kind("; ".join(map(str, causes)))
