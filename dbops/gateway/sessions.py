"""A transaction whose statements a client sends one by one. All of it is one attempt, which waits between them.

If the attempt ends for any reason but a conflict, such as a move or a new leader, the next one runs the statements
again. It goes on only if each gives what the client has already seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

from dbops.executor.scope import Scope
from dbops.gateway import statements
from dbops.model.clients import require_admin
from dbops.model.errors import SqlError
from dbops.model.needs import (
    Answer,
    Attempt,
    Await,
    Columns,
    Dismiss,
    Done,
    Fetch,
    Need,
    Nested,
    Options,
    Refresh,
    Restart,
    Rows,
    Steps,
    intercepted,
)
from dbops.model.packing import pack, unpack
from dbops.model.requests import Asker, request
from dbops.model.schema import fold
from dbops.syntax.statement import Kind, Parsed, parse
from dbops.syntax.text import Bindings, read
from dbops.txn.edits import MAX_TRANSACTION_BYTES
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value

_FORMS = "syntax error; write BEGIN [READ ONLY], COMMIT or ROLLBACK"
_OUTSIDE = "the schema was changed outside the transaction, and a rollback will not undo that"
_SKIPPED = "a statement for SQLite's own bookkeeping was skipped"
_ADVICE = " (use BEGIN READ ONLY for a transaction that only reads, or transact to try again)"
_ENTRY_BYTES = 500  # What an entry of the log takes beyond its text and parameters.


class Sent(NamedTuple):
    id: Any
    parsed: Parsed
    parameter_sets: Sequence[Bindings]
    is_many: bool
    options: Options
    size_bytes: int


@dataclass
class _Entry:
    """With all that could differ when it runs again."""

    sent: Sent
    now: float
    seed: int
    first_key: int | None = None
    outcome: object = None
    has_read: bool = False  # Stored rows, as opposed to the schema or a system table.


@dataclass
class Transaction:
    """What outlasts an attempt."""

    waiting: Sent | SqlError | None = None
    latest: Value = None  # The text of its latest statement.
    log: list[_Entry] = field(default_factory=list)
    size_bytes: int = 0
    has_begun: bool = False
    is_read_only: bool = False
    has_written: bool = False
    missed: Sequence[str] = ()  # Members without whose LOCAL rows it has shown a result. It may then write nothing.
    is_confirmed: bool = True  # All that it has read is known to be one consistent cut, and it has written nothing.


class Transactions(dict[Any, Transaction]):
    """By Q."""

    def __missing__(self, key: Any) -> Transaction:
        return self.setdefault(key, Transaction())


def read_parameters(text: Value, packed: Value) -> Row:
    try:
        parameter_sets = unpack(packed)
    except (TypeError, ValueError):
        parameter_sets = None
    if not isinstance(text, str) or not isinstance(parameter_sets, tuple):
        raise SqlError("a statement needs a text and packed parameters")
    return parameter_sets


def read_options(pairs: Value) -> Options:
    try:
        return Options(**dict(pairs))
    except (TypeError, ValueError):
        raise SqlError(f"this node knows only the connection options {', '.join(Options._fields)}") from None


@function
def f_option(options: Value, name: str) -> Value:
    pairs = options if isinstance(options, tuple) else ()
    return next((pair[-1] for pair in pairs if isinstance(pair, tuple) and pair[:1] == (name,)), None)


@element
def Sessions(context: Context, event: Fact) -> None:
    """enqueue(@N, Q, [Id, Text, Parameters, IsMany, Options]), endSession(@N, Q)"""
    transactions = context.shared(Transactions)
    if event.name == "endSession":
        transactions.pop(event.fields[1], None)
        return
    transaction, (sent_id, text, packed, is_many, options) = transactions[event.fields[1]], event.fields[2]
    transaction.latest = text
    try:
        if transaction.waiting:
            raise SqlError("a transaction takes one statement at a time")
        sets, options = read_parameters(text, packed), read_options(options)
        transaction.waiting = Sent(sent_id, read(text), sets, bool(is_many), options, len(text) + len(packed))
    except SqlError as error:
        transaction.waiting = error


@request("db::transaction", "a transaction whose latest statement is {0}", Asker.CLIENT)
def _transaction(attempt: Attempt, *_: Value) -> Steps[None]:
    """Its statements come through Sessions."""
    return Session(attempt).run()


@request("db::definition", "part of a change of the schema: running it for a transaction")
def _definition(attempt: Attempt, sql: str, packed: bytes, is_many: bool) -> Steps[None]:
    yield from statements.run(attempt, sql, unpack(packed), is_many)


class Session:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._transaction = attempt, attempt.shared(Transactions)[attempt.txn[:3]]
        self._scope, self._random = Scope(attempt, is_shown=True), attempt.random
        self._replayed = 0

    def run(self) -> Steps[None]:
        transaction, scope = self._transaction, self._scope
        if self._attempt.setback == "conflict" and transaction.log and not transaction.is_read_only:
            raise self._conflict("an older transaction needed its locks, or they were lost with a leader")
        while True:
            while transaction.waiting is None:
                is_contested = yield Await()
                if is_contested and scope.holds_locks and not transaction.has_written:
                    yield Refresh()  # On an old catalog, it would lose its locks before it had the snapshot.
                    yield from scope.freeze()
                    transaction.is_confirmed = True
            sent = transaction.waiting
            if isinstance(sent, SqlError):
                raise sent
            yield Answer(sent.id)
            try:
                if (yield from self._take(sent)):
                    return
            except SqlError as error:
                yield Answer(sent.id, error)
            except _Over as over:
                raise over.error from None
            transaction.has_begun = True
            if transaction.waiting is sent:
                transaction.waiting = None

    def _conflict(self, cause: str) -> SqlError:
        transaction, sent = self._transaction, self._transaction.waiting
        is_writer = transaction.has_written or (isinstance(sent, Sent) and sent.parsed.kind is Kind.WRITE)
        return SqlError(cause if is_writer or transaction.is_read_only else cause + _ADVICE, "Conflict")

    def _take(self, sent: Sent) -> Steps[bool]:
        """Returns whether the transaction is over."""
        parsed, done = sent.parsed, Done()
        if parsed.kind in (Kind.COMMIT, Kind.ROLLBACK):
            if parsed.is_to_savepoint:
                raise SqlError("savepoints are not supported", "NotSupportedError")
            if not parsed.is_plain_control:
                raise SqlError(_FORMS, "OperationalError")
            if parsed.kind is Kind.COMMIT:
                yield from self._commit()
            yield Answer(sent.id, done)
            return True
        if parsed.kind is Kind.BEGIN:
            if self._transaction.has_begun:
                raise SqlError("cannot start a transaction within a transaction", "OperationalError")
            if not parsed.is_plain_control:
                raise _Over(SqlError(_FORMS, "OperationalError"))
            self._transaction.is_read_only = parsed.has("read only")
        elif parsed.is_bookkeeping:
            self._refuse_if_read_only()
            done = Done(warnings=[_SKIPPED])
        elif parsed.kind is Kind.DEFINITION:
            done = yield from self._define(sent)
        else:
            done = yield from self._statement(sent)
        yield Answer(sent.id, done)
        return False

    def _commit(self) -> Steps[None]:
        if not self._transaction.is_confirmed:
            yield from self._replay()
        try:
            yield from self._scope.commit()
        except SqlError as error:
            raise _Over(error) from None

    def _define(self, sent: Sent) -> Steps[Done]:
        require_admin(self._attempt.client, "changing the schema")
        self._refuse_if_read_only()
        declared = self._attempt.catalog.schema.declared
        tables = {fold(each.name): each.name for each in declared if fold(each.name) in sent.parsed.mentions}
        earlier = map(parse, dict.fromkeys(entry.sent.parsed.sql for entry in self._transaction.log))
        for write in (each for each in earlier if each.kind is Kind.WRITE):
            involved = [tables[name] for name in write.mentions if name in tables]
            if involved and not _may_precede(sent.parsed, write):
                cause = f"the transaction has uncommitted changes that involve {involved[0]}"
                raise SqlError(f"commit first: {cause}", "OperationalError")
        if self._scope.holds_locks and not self._transaction.has_written:
            yield from self._scope.confirm()  # What it has read may be about to go.
            self._transaction.is_confirmed = True
        if self._scope.holds_locks or self._scope.is_frozen:  # Locks could block the change, and a snapshot hide it.
            yield Restart("stale")
        yield Nested(Fact("db::definition", (sent.parsed.sql, pack(sent.parameter_sets), sent.is_many)))
        return Done(warnings=[_OUTSIDE])

    def _refuse_if_read_only(self) -> None:
        if self._transaction.is_read_only:
            raise SqlError("attempt to write in a read-only transaction", "OperationalError")

    def _statement(self, sent: Sent) -> Steps[Done]:
        transaction = self._transaction
        if may_write := sent.parsed.kind is Kind.WRITE:
            self._refuse_if_read_only()
            if transaction.missed:
                cause = f"{', '.join(transaction.missed)} did not answer for a LOCAL table earlier in this transaction"
                raise SqlError(f"{cause}, so it cannot write; roll it back", "Unavailable")
            if self._scope.is_frozen:
                yield Restart("stale")
        if transaction.has_written:
            sent = sent._replace(options=sent.options.without_misses())
        if transaction.size_bytes + sent.size_bytes > MAX_TRANSACTION_BYTES:
            limit = f"the limit of {MAX_TRANSACTION_BYTES >> 20} MiB of statements and parameters"
            raise SqlError(f"the transaction is over {limit}; commit more often", "OperationalError")
        if transaction.is_read_only and not self._scope.is_frozen:
            yield from self._scope.freeze()
            yield from self._scope.meet(Refresh())  # The snapshot must not lack a table that is older than it.
        yield from self._replay()
        entry = _Entry(sent, self._attempt.system_clock(), self._random.getrandbits(62))
        outcome = yield from self._perform(entry, is_quiet=False)
        if entry.has_read or (may_write and isinstance(outcome, Done)):
            entry.sent = sent._replace(parsed=Parsed(sent.parsed.sql))  # Without its names, which take much room.
            transaction.log.append(entry)
            transaction.size_bytes += sent.size_bytes + _ENTRY_BYTES
            transaction.has_written = bool(self._scope.written.table_ids)
            transaction.is_confirmed = self._scope.is_frozen
            self._replayed += 1
        if isinstance(outcome, Done):
            transaction.missed = transaction.missed or outcome.missed
            return outcome
        is_fatal = outcome.kind == "IntegrityError" and sent.parsed.on_conflict == "rollback"
        raise _Over(outcome) if is_fatal else outcome

    def _replay(self) -> Steps[None]:
        for entry in self._transaction.log[self._replayed :]:
            before = entry.outcome
            outcome = yield from self._perform(entry, is_quiet=True)
            if entry.outcome != before:
                now_fails = f", and a statement now fails with: {outcome}" if isinstance(outcome, SqlError) else ""
                changed = "rows that it had read, or the schema," if now_fails else "rows that it had read"
                raise _Over(self._conflict(f"{changed} have changed since{now_fails}"))
            self._replayed += 1

    def _perform(self, entry: _Entry, *, is_quiet: bool) -> Steps[Done | SqlError]:
        attempt, sent = self._attempt, entry.sent
        attempt.now, attempt.random, attempt.options = entry.now, Random(entry.seed), sent.options
        attempt.first_key = None if attempt.collisions else entry.first_key
        digest, first_execution = 0, attempt.next_execution()
        factor = 31 if "order" in sent.parsed.mentions else 1  # Otherwise the rows may come in any order.

        def meet(need: Need) -> Steps[Any]:
            nonlocal digest
            entry.has_read |= isinstance(need, Fetch) and bool(need.reads)
            for row in need.rows if isinstance(need, Rows) else ():
                digest = (digest * factor + hash(pack(row))) % 2**64
            if is_quiet and isinstance(need, Rows | Columns):
                return None
            if isinstance(need, Refresh) and self._transaction.is_read_only:
                return True  # The schema is part of its snapshot.
            return (yield from self._scope.meet(need))

        outcome: Done | SqlError
        try:
            outcome = yield from intercepted(
                statements.run(attempt, sent.parsed, sent.parameter_sets, sent.is_many), meet
            )
            entry.outcome = digest, outcome.changed, outcome.last_key
        except SqlError as error:
            outcome, entry.outcome = error, str(error)
            for execution in range(first_execution + 1, attempt.next_execution()):
                yield Dismiss(execution)
        entry.first_key = attempt.first_key
        return outcome


class _Over(Exception):
    """This error ends the transaction, and not just one statement."""

    def __init__(self, error: SqlError) -> None:
        self.error = error


def _may_precede(definition: Parsed, write: Parsed) -> bool:
    """Whether all comes out the same if the schema is changed before the write, and not after it."""
    if definition.creates == "unique index":
        return write.only_inserts
    return definition.creates in ("index", "view", "table") and not definition.table_copy
