"""The client's side of the SQL protocol. It does no I/O, so blocking, trio and simulated clients all share it.

p2Execute(Node, Client, Id, Text, PackedParameterSets, IsMany, TimeoutSeconds, Options)
    -> p2Columns(Client, Id, Names) and any number of p2Rows(Client, Id, PackedRows), if there is a result
    -> p2Done(Client, Id, Changed, LastKey, Missed, Warnings) or p2Failed(Client, Id, Kind, Message)
p2More(Node, Client, Id)    makes room for one more batch
p2Cancel(Node, Client, Id)  ends the statement

Options has a [Name, Value] for each option that is not at its default.
"""

from collections import deque
from collections.abc import Sequence

from elements.errors import Error
from elements.values import Fact, Row, Value, to_value
from p2node._client.options import Options
from p2node._client.statement import SqlRow, Statement
from p2node._errors import (
    InterfaceError,
    NotSupportedError,
    OperationalError,
    OutcomeUnknown,
    ProgrammingError,
    error_named,
)

REFUSED = "sys::refused"  # sys::refused(Client, Reason, Name): the node's answer to a tuple that it cannot take.
DEFAULT_TIMEOUT_S = 30.0
MAX_UNREAD_TUPLES = 100_000

_REPLIES = frozenset(("p2Columns", "p2Rows", "p2Done", "p2Failed"))
_FREE_BATCHES = 2  # The node sends four unasked, so a short result needs no p2More.
_LONGEST_TIMEOUT_S = 1e8  # Nodes and sockets refuse much more.
_RETRY_PAUSE_S = 0.1


class Session:
    """Its driver hands it each tuple that arrives, and sends what it leaves in `outbox`."""

    node: str
    address: str

    def __init__(self, addresses: Sequence[str], timeout_s: float, autocommit: bool = False, /, **options: str) -> None:
        if not addresses or not isinstance(timeout_s, int | float) or not timeout_s > 0:
            raise ProgrammingError("connect needs at least one address, and a timeout above zero")
        self.timeout_s, self.autocommit = min(timeout_s, _LONGEST_TIMEOUT_S), autocommit
        self.options = Options(**options)
        self.outbox: deque[Fact] = deque()
        self.inbox: deque[Fact | Error] = deque()
        self.failure = "not connected"  # Empty while it is.
        self.addresses = deque(addresses)
        self._running: dict[int, Statement] = {}
        self._last_id = 0
        self._has_written = self._expects_tuples = False

    # Connecting.

    def next_address(self) -> str:
        """Each in turn, so the node that was lost is tried last."""
        self.addresses.rotate(-1)
        return self.addresses[-1]

    def pause_s(self, failures: int) -> float:
        """How long to wait before connecting again: not at all, until every address has had its turn."""
        return _RETRY_PAUSE_S if failures > len(self.addresses) else 0.0

    def connected(self, node: str, address: str) -> None:
        self.node, self.address, self.failure = node, address, ""
        self.outbox.clear()

    def disconnected(self, cause: str) -> None:
        self.failure = cause
        running, self._running = self._running, {}
        for statement in running.values():
            statement.lose(cause)
        if self._expects_tuples:  # Replies to the old address will never come, even if a statement connects again.
            self._expects_tuples = False
            self.inbox.append(OperationalError(cause))

    def silence(self) -> str:
        """A node answers by a statement's timeout, if only with an error, so one that does not is given up."""
        return f"no answer from {self.node} within {self.timeout_s:g} s"

    # Statements.

    def start(self, statement: Statement, left_s: float) -> Fact:
        """The request, for the driver to send. It leaves the node time to say why it ran out of time."""
        statement.id = self._last_id = self._last_id + 1
        self._running[statement.id] = statement
        timeout_s = round(max(left_s - 1, left_s * 0.9, 0), 3)
        request = statement.id, statement.sql, statement.packed, statement.is_many, timeout_s, self.options.pairs
        return Fact("p2Execute", (self.node, self.address, *request))

    def not_sent(self, statement: Statement, cause: str) -> None:
        self._running.pop(statement.id, None)
        statement.lose(cause, was_sent=False)

    def take(self, fact: Fact) -> Statement | None:
        """Returns the statement that the tuple is about, if any."""
        name, fields = fact.name, fact.fields
        if name == REFUSED and fields[2:] == ("p2Execute",) and self._running:
            refused = self._running.pop(next(iter(self._running)))  # Refusals come in order.
            refused.fail(NotSupportedError(f"{self.node} answers no SQL: its rules do not include database.olg"))
            return refused
        if name not in _REPLIES or len(fields) < 3:
            self._keep(fact)
            return None
        statement = self._running.get(fields[1])
        if statement:
            try:
                self._update(statement, name, fields[2:])
            except (TypeError, ValueError):
                statement.fail(InterfaceError(f"{self.node} sent a malformed {name}"))
            if statement.is_done:
                self._running.pop(statement.id, None)
        return statement

    def _update(self, statement: Statement, name: str, fields: Row) -> None:
        if name == "p2Rows":
            statement.batches.append(fields[0])
            if not statement.is_streamed and len(statement.batches) > _FREE_BATCHES:
                self._tell("p2More", statement)
        elif name == "p2Columns":
            statement.names = tuple(fields[0])
        elif name == "p2Done":
            statement.changed, statement.last_key, missed, warnings = fields
            if missed or warnings:
                statement.warnings = (
                    *warnings,
                    *(f"{node} did not answer, so its rows are missing" for node in missed),
                )
            statement.is_done = True
        else:
            statement.fail(error_named(*fields))

    def _tell(self, name: str, statement: Statement) -> None:
        self.outbox.append(Fact(name, (self.node, self.address, statement.id)))

    def next_batch(self, statement: Statement) -> tuple[SqlRow, ...] | None:
        """Once the statement has news. None is the end of the result."""
        if not statement.batches:
            if statement.error:
                raise statement.error
            return None
        if not statement.is_done and statement.batches_taken >= _FREE_BATCHES:
            self._tell("p2More", statement)
        return statement.take_batch()

    def abandon(self, statement: Statement) -> None:
        """Nobody will read the rest of its answer."""
        if self._running.pop(statement.id, None):
            self._tell("p2Cancel", statement)
            statement.lose("interrupted")

    def interrupt(self, only: Statement | None = None) -> None:
        """Each statement still gets its answer, which says whether it took effect. Safe from any thread."""
        for statement in [only] if only else list(self._running.values()):
            statement.is_interrupted = True
            self._tell("p2Cancel", statement)

    # Transactions. Every statement commits by itself, so all there is to do is to be honest about it.

    def executed(self, statement: Statement) -> None:
        if statement.changed > 0 or isinstance(statement.error, OutcomeUnknown):
            self._has_written = not self.autocommit

    def commit(self) -> None:
        self._has_written = False

    def rollback(self) -> None:
        if self._has_written:
            self._has_written = False
            raise NotSupportedError("cannot roll back: each statement commits by itself, so the writes so far stay")

    def leave(self, error: BaseException | None) -> None:
        """The end of a `with` block, whose own exception must be the one that is raised."""
        if error:
            try:
                self.rollback()
            except NotSupportedError as refusal:
                error.add_note(f"p2node {refusal}")

    # Tuples.

    def outgoing(self, name: str, fields: Sequence[Value]) -> Fact:
        try:
            fact: Fact = to_value(Fact(name, fields))
        except (TypeError, RecursionError) as error:
            raise ProgrammingError(f"cannot send {name}: {error}") from None
        self._expects_tuples = not self.failure
        return fact

    def _keep(self, fact: Fact) -> None:
        if len(self.inbox) < MAX_UNREAD_TUPLES:
            self.inbox.append(ProgrammingError(fact.fields[1]) if fact.name == REFUSED else fact)
        elif not isinstance(self.inbox[-1], OperationalError):
            self.inbox.append(OperationalError(f"tuples were dropped, over the limit of {MAX_UNREAD_TUPLES:,} unread"))

    def has_tuple(self) -> bool:
        return bool(self.inbox or self.failure)

    def next_tuple(self) -> Fact:
        """Once it has one."""
        item = self.inbox.popleft() if self.inbox else OperationalError(self.failure)
        if isinstance(item, Error):
            raise item
        return item
