"""A transaction whose statements a client sends one by one. All of it is one attempt, which waits between them.

If the attempt ends for any reason but a conflict, such as a move or a new leader, the next one runs the statements
again. It goes on only if each gives what the client has already seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from random import Random
from typing import Any

import msgpack

from dbops.executor.scope import Scope
from dbops.gateway import statements
from dbops.gateway.history import MAX_HISTORY_BYTES, History, Performed, RolledBack, Savepoint, Sent
from dbops.gateway.scripts import Burst
from dbops.model.catalog import is_imaginary, read_catalog
from dbops.model.errors import SqlError
from dbops.model.needs import (
    Allotments,
    Answer,
    Attempt,
    Await,
    Columns,
    Define,
    Done,
    Fetch,
    Inspect,
    Need,
    Nested,
    Options,
    Refresh,
    Restart,
    Rows,
    Steps,
    Survey,
    intercepted,
)
from dbops.model.packing import unpack
from dbops.model.requests import Asker, request
from dbops.syntax.parts import involved
from dbops.syntax.statement import Kind, Parsed
from dbops.syntax.text import read, with_views
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value

_FORMS = "syntax error; write BEGIN [READ ONLY], COMMIT or ROLLBACK"
_SKIPPED = "a statement for SQLite's own bookkeeping was skipped"
_ADVICE = " (use BEGIN READ ONLY for a transaction that only reads, or transact to try again)"
_SNAPSHOT_LOST = "its snapshot was lost, as when a node's write-ahead log passes its --wal-limit"
_UNREPEATABLE = {Inspect, Nested, Survey}  # Reads of system tables and of LOCAL ones are not checked.


@dataclass
class Transaction:
    """What outlasts an attempt."""

    waiting: Sent | SqlError | None = None
    latest: Value = None  # The text of its latest statement.
    history: History = field(default_factory=History)
    has_begun: bool = False
    is_read_only: bool = False
    has_written: bool = False
    has_defined: bool = False
    missed: Sequence[str] = ()  # Members without whose LOCAL rows it has shown a result. It may then write nothing.
    is_confirmed: bool = True  # All that it has read is known to be one consistent cut, and it has written nothing.
    newest: bytes | None = None  # For a restricted client: the catalog with the last change of the schema since BEGIN.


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
    """enqueue(@N, Q, [Id, Text, Parameters, IsMany, Options]), newGrants(@N, Q, Catalog), endSession(@N, Q)"""
    transactions = context.shared(Transactions)
    if event.name == "endSession":
        transactions.pop(event.fields[1], None)
        return
    if event.name == "newGrants":
        transactions[event.fields[1]].newest = event.fields[2]
        return
    transaction, (sent_id, text, packed, is_many, options) = transactions[event.fields[1]], event.fields[2]
    transaction.latest = text
    try:
        if transaction.waiting:
            raise SqlError("a transaction takes one statement at a time")
        sets, options = read_parameters(text, packed), read_options(options)
        sets, burst = ((), Burst((text, *sets))) if options.script else (sets, None)
        transaction.waiting = Sent(
            sent_id, read(text), sets, bool(is_many), options, len(text) + len(packed), Allotments(), burst
        )
    except SqlError as error:
        transaction.waiting = error


@request("db::transaction", "a transaction whose latest statement is {0}", Asker.CLIENT)
def _transaction(attempt: Attempt, *_: Value) -> Steps[None]:
    """Its statements come through Sessions."""
    return Session(attempt).run()


class Session:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._transaction = attempt, attempt.shared(Transactions)[attempt.txn[:3]]
        self._scope, self._random = Scope(attempt, is_shown=True), attempt.random
        self._history, self._replayed = self._transaction.history, 0
        self._is_schema_confirmed = False  # Of a read-only one: no change of the schema came before its snapshot.

    def run(self) -> Steps[None]:
        transaction, scope = self._transaction, self._scope
        self._refuse_to_go_on()
        while True:
            while transaction.waiting is None:
                is_contested = yield Await()
                if is_contested and scope.holds_locks and not transaction.has_written:
                    yield from scope.make_way()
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

    def _refuse_to_go_on(self) -> None:
        """After an earlier attempt. Any two changes of the schema conflict as they commit, so one replays."""
        transaction, sent, is_whole = self._transaction, self._transaction.waiting, self._history.is_whole
        is_migrating = transaction.has_defined and isinstance(sent, Sent) and sent.parsed.kind is Kind.COMMIT
        may_replay = is_whole and (transaction.is_read_only or is_migrating or not self._history.has_statements)
        if self._attempt.setback == "conflict" and not may_replay:
            raise self._conflict("an older transaction needed its locks, or they were lost with a leader")
        if not is_whole:
            size = f"its statements, which are over {MAX_HISTORY_BYTES >> 20} MiB"
            raise self._conflict(f"the schema, a fragment or a leader has changed, and it cannot repeat {size}")

    def _conflict(self, cause: str) -> SqlError:
        transaction, sent = self._transaction, self._transaction.waiting
        if self._attempt.setback == "snapshot":
            cause = f"{_SNAPSHOT_LOST}, and {cause}"
        is_writer = transaction.has_written or (isinstance(sent, Sent) and sent.parsed.kind is Kind.WRITE)
        return SqlError(cause if is_writer or transaction.is_read_only else cause + _ADVICE, "Conflict")

    def _take(self, sent: Sent) -> Steps[bool]:
        """Returns whether the transaction is over."""
        parsed, done = sent.parsed, Done()
        if parsed.kind in (Kind.COMMIT, Kind.ROLLBACK):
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
            self._transaction.is_read_only = parsed.begins_read_only
        elif parsed.is_bookkeeping and not sent.burst:
            self._refuse_if_read_only()
            done = Done(warnings=[_SKIPPED])
        elif parsed.kind is Kind.SAVEPOINT:
            yield from self._savepoint(parsed)
        else:
            done = yield from self._statement(sent)
        yield Answer(sent.id, done)
        return False

    def _commit(self) -> Steps[None]:
        if not self._transaction.is_confirmed:
            yield from self._replay()
        yield from self._scope.check_keys()
        try:
            yield from self._scope.commit()
        except SqlError as error:
            raise _Over(error) from None

    def _savepoint(self, parsed: Parsed) -> Steps[None]:
        history, name = self._history, statements.savepoint_in(parsed)
        if parsed.verb == "RELEASE":  # A client sends COMMIT in place of one that would end its transaction.
            history.release(name)
            self._replayed = min(self._replayed, len(history.entries))
            return
        yield from self._replay()
        if parsed.verb == "SAVEPOINT":
            history.open(Savepoint(name, self._scope.mark()))
        else:
            yield from self._scope.roll_back(history.roll_back(name).mark)
        self._replayed = len(history.entries)

    def _refuse_if_read_only(self) -> None:
        if self._transaction.is_read_only:
            raise SqlError("attempt to write in a read-only transaction", "OperationalError")

    def _prepare_to_write(self) -> Steps[None]:
        self._refuse_if_read_only()
        if missed := self._transaction.missed:
            cause = f"{', '.join(missed)} did not answer for a LOCAL table earlier in this transaction"
            raise SqlError(f"{cause}, so it cannot write; roll it back", "Unavailable")
        if self._scope.is_frozen:
            yield Restart("stale")

    def _statement(self, sent: Sent) -> Steps[Done]:
        transaction = self._transaction
        if may_write := bool(sent.burst) or sent.parsed.kind in (Kind.WRITE, Kind.DEFINITION):
            yield from self._prepare_to_write()
        if transaction.has_written:
            sent = sent._replace(options=sent.options.without_misses())
        if transaction.is_read_only and not self._scope.is_frozen:
            yield from self._scope.freeze()
            yield from self._confirm_schema()
        if self._scope.is_frozen and self._needs_lost_grant(sent.parsed):  # No fence tells a snapshot.
            yield Restart("stale")
        yield from self._replay()
        entry = Performed(sent, self._attempt.system_clock(), self._random.getrandbits(62))
        outcome = yield from self._perform(entry, is_quiet=False)
        has_effect = may_write and (isinstance(outcome, Done) or outcome.keeps_changes)
        if entry.has_read or entry.has_defined or has_effect or sent.parsed.kind is Kind.DEFINITION:
            entry.sent = sent._replace(parsed=Parsed(sent.parsed.sql))  # Without its names, which take much room.
            self._history.add(entry)
            transaction.has_written |= self._scope.has_changes
            transaction.has_defined |= entry.has_defined
            transaction.is_confirmed = self._scope.is_frozen
            self._replayed, self._scope.rests_on_schema = len(self._history.entries), True
        if isinstance(outcome, Done):
            transaction.missed = transaction.missed or outcome.missed
            return outcome
        raise _Over(outcome) if outcome.ends_transaction else outcome

    def _confirm_schema(self) -> Steps[bool]:
        """The schema is part of a snapshot, so the catalog need answer only once."""
        self._is_schema_confirmed = self._is_schema_confirmed or (yield from self._scope.meet(Refresh()))
        return self._is_schema_confirmed

    def _needs_lost_grant(self, parsed: Parsed) -> bool:
        client, newest, own = self._attempt.client, self._transaction.newest, self._attempt.catalog.schema
        if not (client and newest):
            return False
        new = read_catalog(newest).schema
        reads_unnamed_tables = parsed.pragma or "pragma_foreign_key_check" in with_views(own, parsed)[1]
        used = own if reads_unnamed_tables else involved(own, parsed.mentions)
        return new.version > own.version and not used.readable_by(client) <= new.readable_by(client)

    def _replay(self) -> Steps[None]:
        for entry in self._history.entries[self._replayed :]:
            if isinstance(entry, Savepoint):
                entry.mark = self._scope.mark()
            elif isinstance(entry, RolledBack):
                yield from self._scope.roll_back(entry.to.mark)
            else:
                before = entry.outcome
                outcome = yield from self._perform(entry, is_quiet=True)
                self._scope.rests_on_schema = True
                if entry.outcome != before:
                    if isinstance(outcome, SqlError) and outcome.is_denial:  # A Conflict would ask for a vain retry.
                        raise _Over(outcome)
                    now_fails = f", and a statement now fails with: {outcome}" * isinstance(outcome, SqlError)
                    raise _Over(self._conflict(f"rows that it had read, or the schema, have changed since{now_fails}"))
            self._replayed += 1

    def _perform(self, entry: Performed, *, is_quiet: bool) -> Steps[Done | SqlError]:
        attempt, scope, sent = self._attempt, self._scope, entry.sent
        attempt.now, attempt.random, attempt.options = entry.now, Random(entry.seed), sent.options
        attempt.allotments = sent.allotments.again()
        collisions = attempt.collisions  # Those of later statements must not change its keys.
        attempt.collisions, entry.collisions = collisions if entry.collisions is None else entry.collisions, None
        digest, first_execution, mark, needs = 0, attempt.next_execution(), scope.mark(), set[type]()
        is_ordered = "order" in sent.parsed.mentions  # Otherwise the rows may come in any order.

        def meet(need: Need) -> Steps[Any]:
            nonlocal digest
            needs.add(type(need))
            entry.has_read |= isinstance(need, Fetch) and not all(is_imaginary(read.group) for read in need.reads)
            if isinstance(need, Rows):
                digest = _digested(digest, need.rows, is_ordered=is_ordered)
            if is_quiet and isinstance(need, Rows | Columns):
                return None
            if isinstance(need, Refresh) and self._transaction.is_read_only:
                return (yield from self._confirm_schema())
            if isinstance(need, Define):
                yield from self._prepare_to_write()
            return (yield from scope.meet(need))

        outcome: Done | SqlError
        try:
            if sent.burst:
                steps = sent.burst.run(attempt, scope, is_transaction=True)
            else:
                steps = statements.run(attempt, sent.parsed, sent.parameter_sets, sent.is_many, scope)
            outcome = yield from intercepted(steps, meet)
            entry.outcome = digest, outcome.changed, outcome.last_key
            entry.has_read |= {Refresh, Columns} <= needs and not needs & _UNREPEATABLE
            entry.has_defined = Define in needs
        except SqlError as error:
            outcome, entry.outcome = error, str(error)
            yield from scope.abandon(None if error.keeps_changes else mark, first_execution)
        attempt.collisions, entry.collisions = collisions, attempt.collisions
        return outcome


def _digested(digest: int, rows: Sequence[Any], *, is_ordered: bool) -> int:
    """It is the same however the rows are cut into batches."""
    hashes = map(hash, map(msgpack.Packer().pack, rows))
    return reduce(lambda so_far, each: hash((so_far, each)), hashes, digest) if is_ordered else sum(hashes, digest)


class _Over(Exception):
    """This error ends the transaction, and not just one statement."""

    def __init__(self, error: SqlError) -> None:
        self.error = error
