"""The client's side of the protocol. It does no I/O, so blocking, trio and simulated clients all share it."""

import math
import re
from collections import deque
from collections.abc import Callable, Sequence

from dbops.model.connection_state import Pairs, update
from elements.errors import Error
from elements.values import Fact, Row, Value, to_value
from p2node._client.download import Relayed
from p2node._client.liveness import Liveness
from p2node._client.options import Options
from p2node._client.progress import Patience, Progress
from p2node._client.protocol import GOODBYE, PONG, REFUSED
from p2node._client.statement import SqlRow, Statement
from p2node._client.subscription import Change, Subscription
from p2node._client.transaction import Transaction
from p2node._errors import (
    InterfaceError,
    NotSupportedError,
    OperationalError,
    OutcomeUnknown,
    ProgrammingError,
    Unavailable,
    error_named,
)

MAX_UNREAD_TUPLES = 100_000
DIRECT_READ_S = 2.0  # How long a key's leader has for a read, before the connection's own node is asked.

_REPLIES = frozenset(("p2Columns", "p2Rows", "p2Done", "p2Failed", "p2Changes", "p2Busy"))
_NODES_TIMEOUT = re.compile(r"^(no \w+ within|the statement needs more than its timeout of) \S+ s\b")
_FREE_BATCHES = 2  # The node sends four unasked, so a short result needs no p2More.
_LONGEST_TIMEOUT_S = 1e8  # Nodes and sockets refuse much more.
_RETRY_PAUSE_S = 0.1
_FIRST_CONFLICT_PAUSE_S, _MOST_DOUBLINGS = 0.002, 7


class Session:
    """Its driver hands it each tuple that arrives, and sends what it leaves in `outbox`."""

    node: str
    address: str
    liveness: Liveness
    detect_types = 0
    is_direct = False  # It is beside the user's, for the keys that its node leads (direct.py).
    is_strict = False  # Once any transaction has failed, so does every statement up to its COMMIT or ROLLBACK.
    previous_id = 0  # Of a transaction that lost a conflict, and whose age the next BEGIN takes over.
    on_progress: Callable[[Progress], None] | None = None

    def __init__(self, addresses: Sequence[str], timeout_s: float, autocommit: bool = False, /, **options: str) -> None:
        if not addresses or not isinstance(timeout_s, int | float) or not timeout_s > 0:
            raise ProgrammingError("connect needs at least one address, and a timeout above zero")
        self.timeout_s, self.autocommit = min(timeout_s, _LONGEST_TIMEOUT_S), autocommit
        self._is_patient = isinstance(timeout_s, Patience)
        self.options = Options(**options)
        self.state: dict[str, Value] = {}
        self.outbox: deque[Fact] = deque()
        self.inbox: deque[Fact | Error] = deque()
        self.failure = "not connected"  # Empty while it is.
        self.addresses = deque(addresses)
        self.transaction: Transaction | None = None  # One that has failed stays until a caller has been told.
        self._running: dict[int, Statement] = {}
        self._last_id = 0
        self.cluster_id = ""
        self._hint_options: Pairs = ()
        if len(set(addresses)) > 1 and timeout_s >= 2 * DIRECT_READ_S:
            self._hint_options = (("hints", True),)
        self._strangers: set[str] = set()  # The addresses at which another cluster answered, when last tried.
        self._expects_tuples = self._had_goodbye = False

    def detecting(self, detect_types: int) -> "Session":
        """The node then gives each of a result's Names as [Name, DeclaredType]."""
        if not isinstance(detect_types, int):
            raise ProgrammingError("detect_types must be 0, sqlite3.PARSE_DECLTYPES, PARSE_COLNAMES or their sum")
        if detect_types:
            self.detect_types, self.state["declared_types"] = detect_types, True
        return self

    def beside(self, address: str) -> "Session":
        other = Session([address], self.timeout_s, True)
        other.options, other.state, other._is_patient = self.options, self.state, self._is_patient
        other.is_direct, other._hint_options = True, (("hints", True), ("direct", True))
        return other

    @property
    def is_idle(self) -> bool:
        return not self._running

    # Connecting.

    def next_address(self) -> str:
        """Each in turn, so the node that was lost is tried last."""
        self.addresses.rotate(-1)
        self._strangers.discard(self.addresses[-1])
        return self.addresses[-1]

    def pause_s(self, failures: int) -> float:
        """How long to wait before connecting again: not at all, until every address has had its turn."""
        return _RETRY_PAUSE_S if failures > len(self.addresses) else 0.0

    def connected(self, node: str, address: str, cluster_id: str = "") -> None:
        """Raises Unavailable if the node is of another cluster than the first: its tables are not the same ones."""
        if cluster_id and self.cluster_id not in ("", cluster_id):
            self._strangers.add(self.addresses[-1])
            raise Unavailable(f"lost the connection to {self.node}")
        self.cluster_id = self.cluster_id or cluster_id
        self._strangers.clear()
        self.node, self.address, self.failure = node, address, ""
        self.liveness = Liveness(self.timeout_s)
        self.outbox.clear()

    def disconnected(self, cause: str) -> None:
        self.failure, had_goodbye, self._had_goodbye = cause, self._had_goodbye, False
        running, self._running = self._running, {}
        for statement in running.values():
            if not statement.transaction:
                statement.lose(cause, was_sent=not had_goodbye)
        if self.transaction and self.transaction.id:
            self.transaction.lose(cause, was_sent=self.transaction.step in running.values())
        if self._expects_tuples:  # Replies to the old address will never come, even if a statement connects again.
            self._expects_tuples = False
            self.inbox.append(OperationalError(cause))

    def silence(self) -> str:
        """A node answers by a statement's timeout, if only with an error, so one that does not is given up."""
        return f"no answer from {self.node} within {self.timeout_s:g} s"

    # Statements.

    def start(self, statement: Statement, left_s: float) -> Fact:
        """The request, for the driver to send. It leaves the node time to say why it ran out of time."""
        transaction = statement.transaction
        options = (*self.options.pairs, *self.state.items(), *statement.options)
        if self._hint_options and not transaction and self.options.may_go_direct(statement.may_write):
            options += self._hint_options
        if transaction and statement.is_first:
            transaction.id = self._last_id = self._last_id + 1
            if transaction.previous_id:
                options = (*options, ("again", transaction.previous_id))
        if self._is_patient or statement.is_patient:
            statement.is_patient = True
            options += (("patient", True),)
        statement.id = self._last_id = self._last_id + 1
        self._running[statement.id] = statement
        if isinstance(statement, Subscription):
            watched = statement.id, statement.sql, statement.packed, statement.initial, statement.every_s
            timeout_s = int(self.timeout_s) if self.timeout_s % 1 == 0 else self.timeout_s  # As its error shows it.
            return Fact("p2Watch", (self.node, self.address, *watched, timeout_s))
        timeout_s = math.floor(1000 * max(left_s - 1, left_s * 0.9, 0)) / 1000  # Messages show it.
        request = statement.id, statement.sql, statement.packed, statement.is_many, timeout_s, options
        if transaction:
            return Fact("p2Step", (self.node, self.address, transaction.id, *request, statement.is_first))
        return Fact("p2Execute", (self.node, self.address, *request))

    def not_sent(self, statement: Statement, cause: str) -> None:
        self._running.pop(statement.id, None)
        if self._strangers:
            cause += (
                f"; {', '.join(sorted(self._strangers))} answered for another cluster than the one that this connection"
                " began with, and a connection never changes clusters"
            )
        (statement.transaction or statement).lose(cause, was_sent=False)
        if self._strangers.issuperset(self.addresses):  # Waiting will not help.
            statement.can_retry = False
            self._strangers.clear()

    def take(self, fact: Fact) -> Statement | None:
        """Returns the statement that the tuple is about, if any. Raises OperationalError if the connection is over."""
        name, fields = fact.name, fact.fields
        self.liveness.has_spoken = True
        if name == "p2Result" and len(fields) > 2:
            return self._take_result(fields)
        if name == PONG:
            self.liveness.take_pong()
            return None
        if name == GOODBYE:
            self._had_goodbye = True
            raise OperationalError(f"{self.node} has stopped")
        if name == REFUSED and fields[2:] in (("p2Execute",), ("p2Step",), ("p2Watch",)) and self._running:
            refused = self._running.pop(next(iter(self._running)))  # Refusals come in order.
            error = NotSupportedError(f"{self.node} answers no SQL: its rules do not include database.olg")
            (refused.transaction or refused).fail(error)
            return refused
        if name not in _REPLIES or len(fields) < 3:
            self._keep(fact)
            return None
        if name == "p2Failed" and self.transaction and fields[1] == self.transaction.id:
            self._fail(self.transaction, self._error(str(fields[2]), str(fields[-1])))
            return self.transaction.step
        step = self.transaction.step if self.transaction and fields[1] == self.transaction.id else None
        statement = self._running.get(step.id if step and name == "p2Busy" else fields[1])
        if statement:
            try:
                self._update(statement, name, fields[2:])
            except (TypeError, ValueError):
                statement.fail(InterfaceError(f"{self.node} sent a malformed {name}"))
                if isinstance(statement, Subscription):  # It would never end by itself.
                    self._tell("p2Cancel", statement)
            if statement.is_done:
                self._running.pop(statement.id, None)
        return statement

    def _take_result(self, fields: Row) -> Statement | None:
        if statement := self._running.pop(fields[1], None):
            try:
                _, _, statement.names, packed, statement.changed, statement.last_key, news, statement.hint = fields
                if news or statement.may_write:
                    self._note(statement, news)
            except (TypeError, ValueError):
                statement.fail(InterfaceError(f"{self.node} sent a malformed p2Result"))
            else:
                if packed:
                    statement.batches.append(packed)
                statement.is_done = statement.is_whole = True
        return statement

    def _update(self, statement: Statement, name: str, fields: Row) -> None:
        if isinstance(statement, Relayed):
            statement.has_moved = True
        if name == "p2Rows":
            statement.batches.append(fields[0])
            count = statement.batches_taken + len(statement.batches)
            if statement.transaction or (not statement.is_streamed and count > _FREE_BATCHES):
                self._tell("p2More", statement)
        elif name == "p2Changes" and isinstance(statement, Subscription):
            statement.add(*fields)
            if not statement.unread:
                self._tell("p2More", statement)
        elif name == "p2Columns":
            statement.names = tuple(fields[0])
            if statement.transaction:
                statement.batches.clear()
        elif name == "p2Done":
            statement.changed, statement.last_key, missed, warnings, news = fields
            self._note(statement, news)
            if missed or warnings:
                statement.unwarned = tuple([f"{node} did not answer, so its rows are missing" for node in missed])
                statement.warnings = (*warnings, *statement.unwarned)
            if isinstance(statement, Relayed):
                statement.missed = tuple(missed)
            statement.is_done = True
        elif name == "p2Busy":
            progress = Progress(*fields[0])
            statement.has_moved |= statement.is_patient
            if self.on_progress:
                self.on_progress(progress)
        else:
            statement.fail(self._error(*fields))
            if statement.verb == "WRITE" and fields[0] == "IntegrityError":
                self.state["changes"] = 0

    def _note(self, statement: Statement, news: Pairs) -> None:
        update(self.state, news)
        if statement.may_write and not statement.transaction:  # It was a transaction by itself.
            self._stop_deferring()

    def _stop_deferring(self) -> None:
        self.state.pop("defer_foreign_keys", None)

    def _error(self, kind: str, message: str) -> Error:
        """The node knows only its share of the timeout, which is not a number that the user would recognise."""
        return error_named(kind, _NODES_TIMEOUT.sub(rf"\1 {self.timeout_s:g} s", message))

    def _tell(self, name: str, statement: Statement) -> None:
        self.outbox.append(Fact(name, (self.node, self.address, (statement.transaction or statement).id)))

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
        if transaction := statement.transaction:
            self._cancel(transaction)
            # Whoever goes on must hear that earlier steps were undone.
            transaction.is_reported = statement.is_first or statement.is_ending
        elif self._running.pop(statement.id, None):
            self._tell("p2Cancel", statement)
            statement.lose("interrupted")

    def interrupt(self, only: Statement | None = None) -> None:
        """Each statement still gets its answer, which says whether it took effect. Safe from any thread."""
        for statement in [only] if only else list(self._running.values()):
            if not isinstance(statement, Subscription):
                statement.is_interrupted = True
                self._tell("p2Cancel", statement)

    # Watches.

    def next_change(self, subscription: Subscription) -> Change:
        """Empty if none is complete. An error is raised only after the change that came before it."""
        change, subscription.unread = subscription.unread, []
        if not change and subscription.error:
            raise subscription.error.with_traceback(None)
        if change and not subscription.is_done:
            self._tell("p2More", subscription)
        return change

    def ping_if_due(self, now: float) -> None:
        if self.liveness.look(now):
            self.outbox.append(Fact("p2Ping", (self.node, self.address)))

    def give_up(self, subscription: Subscription) -> None:
        """A first result may be slow to compute, which is no reason to give up the connection too."""
        self.abandon(subscription)
        subscription.reset()
        cause = "; the open transaction may hold rows that it must read" if self.transaction else ""
        subscription.fail(Unavailable(f"the watch got no result from {self.node} within {self.timeout_s:g} s{cause}"))

    # Transactions.

    def place(self, statement: Statement, joined: Transaction | None = None) -> None:
        """Make it a step of the transaction that it belongs in, if any.

        `joined` was open when the statement began to wait for its turn. If that has failed, so does the statement.
        """
        transaction, verb = joined if joined and joined.error else self.transaction, statement.verb
        if transaction is None:
            if not verb or (verb == "WRITE" and self.autocommit):
                return
            if statement.is_method:
                statement.is_done = True
            elif statement.is_ending:
                raise OperationalError(f"cannot {verb.lower()} - no transaction is active")
            elif statement.begins or (verb == "WRITE" and not statement.is_scripted):
                transaction = self.transaction = Transaction(
                    is_managed=self.is_strict, previous_id=self.previous_id, is_savepoint=verb == "SAVEPOINT"
                )
        elif verb == "BEGIN" and not transaction.error:
            raise OperationalError("cannot start a transaction within a transaction")
        elif verb == "PROGRAM" and not transaction.error:
            raise ProgrammingError("cannot run a program within a transaction: commit or roll back first")
        if transaction:
            transaction.add(statement)

    def executed(self, statement: Statement, transaction: Transaction) -> None:
        is_rollback = statement.verb == "ROLLBACK"
        if statement.error and not transaction.error:
            is_opening = statement.verb == "BEGIN" or (transaction.is_savepoint and not transaction.savepoints)
            has_begun = transaction.id and not is_opening
            if not has_begun or (is_rollback and statement.is_method):
                self._cancel(transaction, statement.error)
                transaction.is_reported = True
        transaction.follow_savepoints(statement)
        if is_rollback and transaction.is_reported:  # It got what it asked for.
            statement.error = None
        if transaction is self.transaction and transaction.is_over:
            self.transaction = None
            self._stop_deferring()

    def begin(self, previous: Transaction | None) -> Transaction:
        """For `transact` and `begin`. The node hears of it with its first statement."""
        if self.transaction:
            raise ProgrammingError("cannot call transact or begin within a transaction: commit or roll back first")
        previous_id = (previous.id or previous.previous_id) if previous else 0
        self.transaction = Transaction(is_managed=True, previous_id=previous_id)
        return self.transaction

    def conflict_pause_s(self, conflicts: int) -> float:
        """Rivals pause for different times, yet a simulation repeats exactly."""
        from random import Random

        longest_s: float = _FIRST_CONFLICT_PAUSE_S * 2 ** min(conflicts - 1, _MOST_DOUBLINGS)
        return Random(f"{self.address} {self._last_id}").uniform(longest_s / 2, longest_s)

    def drop_transaction(self) -> None:
        """Roll back without waiting."""
        transaction, self.transaction = self.transaction, None
        if transaction:
            self._cancel(transaction)
            self._stop_deferring()

    def _cancel(self, transaction: Transaction, error: Error | None = None) -> None:
        step = transaction.step
        if step and transaction.id and not transaction.error:
            self._tell("p2Cancel", step)
        if step and step.may_write and step.id in self._running:
            error = OutcomeUnknown("interrupted; the transaction may have committed")
        self._fail(transaction, error or Unavailable("interrupted"))

    def _fail(self, transaction: Transaction, error: Error) -> None:
        if transaction.step:
            self._running.pop(transaction.step.id, None)
        transaction.fail(error)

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
