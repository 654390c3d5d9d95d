"""A stream: one connection to the node, and the SQL that its client has stored."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, count, islice
from typing import Any, Protocol, TypeVar

import trio

from dbops.syntax.scripts import Splitter
from dbops.syntax.statement import CONTROL, Kind
from dbops.syntax.text import read
from elements.errors import Error
from p2node._client.async_connection import AsyncWatch
from p2node._client.download import Relayed
from p2node._client.script import Bursts
from p2node._client.statement import SqlRow
from p2node._client.subscription import Subscription
from p2node._client.transaction import ROLLED_BACK, Transaction
from p2node._errors import Conflict, OutcomeUnknown
from p2node._keys.layout import Holder
from p2node._libsql.arguments import bound, parameters_of
from p2node._libsql.errors import OUTCOME_UNKNOWN, HranaError, code_of
from p2node._libsql.requests import Batch, Stmt, Text
from p2node._libsql.values import columns
from p2node._network.driver import Driver
from p2node._network.local_client import LocalConnection

MAX_STORED_TEXTS, MAX_STORED_CHARACTERS = 1000, 2**20
_LARGE = 2**17  # Bytes or characters that take a few milliseconds to read.
_STATEMENTS_AHEAD = 4096  # Of a sequence.
_ROWS_PER_TURN = 2000

_Result = TypeVar("_Result")


async def aside(size: int, work: Callable[[], _Result]) -> _Result:
    """Reading a large input must not hold up the node."""
    return work() if size < _LARGE else await trio.to_thread.run_sync(work)


class Sink(Protocol):
    """Takes one statement's result. It may raise Error to refuse the rest."""

    def start(self, names: Sequence[Any]) -> None:
        """Called again if the rows so far are void."""

    async def take(self, rows: Sequence[SqlRow]) -> None: ...


class _Statement(Relayed):
    has_columns = False
    refusal: Error | None = None

    def __init__(self, stream: "Stream", sql: str, values: Sequence[Any], sink: Sink | None, wants_rows: bool) -> None:
        super().__init__(sql, (values,))
        self.is_streamed, self._stream, self._sink, self._wants_rows = False, stream, sink, wants_rows

    def start(self, names: Sequence[Any]) -> None:
        self.has_columns = bool(names)
        try:
            if self._sink and names:  # A COMMIT must not be refused, however full the response is.
                self._sink.start(names)
        except Error as error:
            self._refuse(error)

    async def take(self, rows: Sequence[SqlRow]) -> None:
        try:
            for at in range(0, len(rows), _ROWS_PER_TURN):
                if at or not self.is_whole:
                    await trio.lowlevel.checkpoint()
                if self._sink and self._wants_rows:
                    await self._sink.take(rows[at : at + _ROWS_PER_TURN])
        except Error as error:
            self._refuse(error)

    def _refuse(self, error: Error) -> None:
        """It goes on to its answer, which says whether it took effect."""
        self.refusal, self._sink = error, None
        if self.transaction or not self.is_done:
            self._stream._session.interrupt(self)


class Stream(LocalConnection):
    def __init__(self, driver: Driver, holder: Holder | None) -> None:
        super().__init__(driver, holder)
        session = self._session
        session.is_strict = True  # A client may have sent a transaction's later statements before it hears of its end.
        session.state["declared_types"] = True
        self.missed = "error"  # A result has no place for a warning that a client would show.
        self.holder = holder
        self.stored_characters = 0
        self._stored: dict[int, str] = {}
        self._failed_to_begin = False
        self._loser: Transaction | None = None  # Of a conflict. This and the next are for `until_it_wins`.
        self._may_have_written = False

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def keep(self, size_bytes: int) -> None:
        """So much of its answers is in memory. A node that is short of that cuts it off."""
        self._channel.kept_bytes = size_bytes

    def delivering(self, size_bytes: int, request: trio.CancelScope) -> AbstractContextManager[None]:
        return self._channel.delivering(size_bytes, request)

    def end_request(self) -> None:
        """Its client now hears if BEGIN has failed, and will send no ROLLBACK for that."""
        self.keep(0)
        if self._failed_to_begin:
            self._failed_to_begin = False
            self._drop_transaction()

    def store(self, sql_id: int, sql: str) -> None:
        if sql_id in self._stored:
            raise HranaError(f"the sql_id {sql_id} is in use", "SQL_ID_IN_USE")
        if len(self._stored) >= MAX_STORED_TEXTS or self.stored_characters + len(sql) > MAX_STORED_CHARACTERS:
            limit = f"{MAX_STORED_TEXTS:,} texts or {MAX_STORED_CHARACTERS >> 20} MiB"
            raise HranaError(f"the stream's stored SQL would be over the limit of {limit}", "SQL_STORE_TOO_MANY")
        self._stored[sql_id] = sql
        self.stored_characters += len(sql)

    def forget(self, sql_id: int) -> None:
        self.stored_characters -= len(self._stored.pop(sql_id, ""))

    def _sql(self, text: Text) -> str:
        if text.sql is not None:
            return text.sql
        if text.sql_id not in self._stored:
            raise HranaError(f"no SQL is stored with the sql_id {text.sql_id}", "SQL_NOT_FOUND")
        return self._stored[text.sql_id]

    async def run(self, stmt: Stmt, sink: Sink) -> dict[str, Any]:
        """Returns what a result has beside its columns and rows."""
        parsed = read(sql := self._sql(stmt))
        statement = _Statement(self, sql, bound(parsed, stmt), sink, stmt.want_rows is not False)
        await self._perform(statement)
        state, is_write = self._session.state, parsed.kind is Kind.WRITE
        rowid = state.get("last_insert_rowid") if is_write or not statement.has_columns else None
        return {
            "affected_row_count": state.get("changes", 0) if is_write else 0,
            "last_insert_rowid": None if rowid is None else str(rowid),
        }

    async def _perform(self, statement: _Statement) -> None:
        was_open = self.in_transaction
        was_told = bool(self._session.transaction and self._session.transaction.is_reported)
        await self._execute(statement)
        if isinstance(statement.error, Conflict):
            self._loser = statement.transaction or self._loser
        elif statement.may_write:  # Within a transaction, only its COMMIT does.
            self._may_have_written = True
        if statement.is_ending or not was_open:
            self._failed_to_begin = bool(statement.error) and self.in_transaction and not was_open
        if refusal := statement.refusal:
            if transaction := statement.transaction:
                self._flush()
                transaction.fail(refusal)
                raise HranaError(f"{refusal}; {ROLLED_BACK}", code_of(refusal))
            if not statement.may_write or (statement.error and not isinstance(statement.error, OutcomeUnknown)):
                raise refusal
            effect = "may have taken effect" if statement.error else "has taken effect"
            raise HranaError(f"{refusal}; the statement {effect}", OUTCOME_UNKNOWN)
        if statement.error and was_told and not statement.is_ending:
            advice = "send ROLLBACK first, since an earlier statement has ended the transaction"
            raise HranaError(f"{advice}: {statement.error}", code_of(statement.error))
        if statement.error:
            raise statement.error

    async def until_it_wins(self, attempt: Callable[[], Awaitable[_Result]]) -> _Result:
        """Repeats work that held a whole transaction, lost a conflict and left no trace, as `transact` does.

        SQLite would have made it wait for its turn, so clients have no loop around a batch.
        """
        if self.in_transaction:
            return await attempt()
        session, state = self._session, dict(self._session.state)
        deadline = trio.current_time() + session.timeout_s
        for conflicts in count(1):
            self._loser, self._may_have_written = None, False
            result = await attempt()
            if not self._loser or self._may_have_written or self.in_transaction or trio.current_time() >= deadline:
                break
            session.state, session.previous_id = dict(state), self._loser.id or self._loser.previous_id
            await trio.sleep(session.conflict_pause_s(conflicts))
        session.previous_id = 0
        return result

    async def run_batch(self, batch: Batch, run_step: Callable[[int, Stmt], Awaitable[bool]]) -> None:
        """`run_step` returns whether the step succeeded."""
        outcomes: list[str] = []
        for number, step in enumerate(batch.steps):
            if number:
                await trio.lowlevel.checkpoint()
            if step.condition and not step.condition.holds(outcomes, not self.in_transaction):
                outcomes.append("skipped")
            else:
                outcomes.append("ok" if await run_step(number, step.stmt) else "error")

    async def run_sequence(self, text: Text) -> None:
        script, splitter, bursts = self._sql(text), Splitter(), Bursts(self)
        rest: Iterator[tuple[int, str]] = chain(splitter.feed(script), splitter.finish())
        while steps := await aside(len(script), lambda: deque(islice(rest, _STATEMENTS_AHEAD))):
            while steps:
                await trio.lowlevel.checkpoint()
                await bursts.advance(steps)
                if steps:
                    read(sql := steps.popleft()[1])
                    await self._perform(_Statement(self, sql, (), None, False))

    async def subscribe(self, subscription: Subscription) -> AsyncWatch:
        await self._run(subscription, self._interrupts)
        return AsyncWatch(self, subscription)

    def unsubscribe(self) -> None:
        """However a watch has ended here, the rules must hear of that. The stream is of no further use."""
        self._channel.abort()

    async def describe(self, text: Text) -> dict[str, Any]:
        parsed = read(self._sql(text))
        names = parameters_of(parsed).names
        found = await self.query(f"EXPLAIN COLUMNS {parsed.sql}")
        return {
            "params": [{"name": name} for name in names],
            "cols": columns(found),
            "is_explain": parsed.kind is Kind.EXPLAIN,
            "is_readonly": not parsed.may_write or parsed.kind in (Kind.EMPTY, *CONTROL),
        }
