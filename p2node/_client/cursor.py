"""PEP 249 cursors."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from dbops.syntax.scripts import statements_in
from elements.errors import Error
from p2node._client.loop import BaseConnection, finish
from p2node._client.parameters import Parameters
from p2node._client.partial import warn_of_missed
from p2node._client.program import Outcome
from p2node._client.script import Bursts
from p2node._client.statement import SqlRow, Statement
from p2node._errors import Closed, ProgrammingError, Warning

if TYPE_CHECKING:
    from p2node._client.connection import Connection  # noqa: F401
    from p2node._client.converters import Converters

_Connection = TypeVar("_Connection", bound=BaseConnection[Any])


class BaseCursor(Generic[_Connection]):
    """All of a cursor, under either driver."""

    arraysize = 1
    rowcount = -1
    lastrowid: int | None = None
    _statement: Statement | None = None  # While it may have more rows.
    _names: tuple[str, ...] | None = None
    _declared: tuple[str | None, ...] = ()  # The columns' types, if the session asks for them.
    _converters: Converters | None = None
    _is_closed = False

    def __init__(self, connection: _Connection) -> None:
        self.connection = connection
        self.messages: list[tuple[type[Warning], Warning]] = []
        self._rows: deque[SqlRow] = deque()

    @property
    def description(self) -> tuple[tuple[str, None, None, None, None, None, None], ...] | None:
        """As in sqlite3, only names: a type belongs to a value, not to its column."""
        return tuple((name, None, None, None, None, None, None) for name in self._names) if self._names else None

    def setinputsizes(self, sizes: object) -> None:
        """Does nothing, as PEP 249 allows."""

    def setoutputsize(self, size: object, column: object = None) -> None:
        """Does nothing, as PEP 249 allows."""

    def close(self) -> None:
        """Cancels the statement, if it has rows yet to send."""
        self._drop_result()
        self._is_closed = True

    def __del__(self) -> None:
        if self._statement:
            self._drop_result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise Closed("the cursor is closed")
        self.connection._check_open()

    def _drop_result(self) -> None:
        self._rows.clear()
        statement, self._statement = self._statement, None
        if statement and not statement.is_done:
            self.connection._abandon(statement)

    def _forget_result(self) -> None:
        self._check_open()
        self._drop_result()
        self._names, self.rowcount = None, -1

    def _prepare(self, sql: str, parameter_sets: Iterable[Parameters], is_many: bool) -> Statement:
        self._forget_result()
        if is_many and not isinstance(parameter_sets, Iterable):
            raise ProgrammingError("executemany needs an iterable of parameter sets")
        return Statement(sql, parameter_sets, is_many)

    async def _execute(self, sql: str, parameter_sets: Iterable[Parameters], is_many: bool) -> Self:
        self.messages.clear()
        return self._adopt(await self.connection._execute(self._prepare(sql, parameter_sets, is_many)))

    async def _execute_script(self, script: str) -> Self:
        self._check_open()
        self.messages.clear()
        await self.connection._end("COMMIT")
        steps, bursts = deque(statements_in(script)), Bursts(self.connection)
        try:
            while steps:
                self._forget_result()
                await bursts.advance(steps)
                if steps:
                    await self._execute_scripted(steps[0][1])
                    steps.popleft()
        except Error as error:
            error.add_note(f"at line {steps[0][0]} of the script")  # Its text stays that of sqlite3.
            raise
        return self

    async def _execute_scripted(self, sql: str) -> None:
        statement = self._prepare(sql, ((),), False)
        statement.is_scripted = True
        self._adopt(await self.connection._execute(statement))
        while await self._fetch(1000):
            pass

    def _hold(self, outcome: Outcome, warnings: Iterable[str]) -> Self:
        columns, rows, self.rowcount, self.lastrowid = outcome
        self._describe(columns)
        self._keep(rows)
        self.messages += [(Warning, Warning(text)) for text in warnings]
        return self

    def _adopt(self, statement: Statement) -> Self:
        if statement.error and not statement.batches:
            raise statement.error
        self.rowcount = statement.changed
        if statement.last_key is not None and not statement.is_many:
            self.lastrowid = statement.last_key
        self._describe(statement.names)
        if statement.is_whole and not self._converters:
            self._statement = None
            if statement.batches:
                self._rows += statement.take_batch()
        else:
            self._statement = statement
            self._note_warnings(statement)
        return self

    def _describe(self, columns: tuple[Any, ...] | None) -> None:
        """A column is a name, or a name and a declared type."""
        self._names, self._declared, self._converters = columns, (), None
        if columns and not isinstance(columns[0], str):
            self._names, self._declared = zip(*columns, strict=True)
        if columns and (detect_types := self.connection._session.detect_types):
            from p2node._client.converters import Converters  # Importing sqlite3 would slow every command's start.

            self._converters = Converters(columns, detect_types)
            self._names = self._converters.names

    def _keep(self, rows: Iterable[SqlRow]) -> None:
        self._rows += self._converters.convert(rows) if self._converters else rows

    def _note_warnings(self, statement: Statement) -> None:
        if statement.warnings:
            self.messages += [(Warning, Warning(text)) for text in statement.warnings]
            statement.warnings = ()
            warn_of_missed(statement)

    async def _fetch(self, size: int | None) -> list[SqlRow]:
        """All the rows, if the size is negative."""
        self._check_open()
        rows, size = self._rows, self.arraysize if size is None else size
        while (statement := self._statement) and not 0 <= size <= len(rows):
            if (batch := await self.connection._next_batch(statement)) is None:
                self._statement = None
            else:
                self._keep(batch)
            self._note_warnings(statement)  # Last, since a filter may make it raise.
        return self._take(size)

    async def _fetch_arrow_table(self) -> Any:
        from p2node._exporting.arrow import arrow_table, pyarrow_for

        pyarrow_for("fetch_arrow_table()")  # Before any row is taken.
        rows = await self._fetch(-1)
        return arrow_table(self._names or (), rows)

    def _take(self, size: int) -> list[SqlRow]:
        """Of the rows that have come."""
        if self._is_closed or self.connection._is_closed:
            self._check_open()
        rows = self._rows
        if 0 <= size < len(rows):
            return list(islice(iter(rows.popleft, None), int(size)))
        taken = list(rows)
        rows.clear()
        return taken


class Cursor(BaseCursor["Connection"]):
    def execute(self, sql: str, parameters: Parameters = ()) -> Self:
        return finish(self._execute(sql, (parameters,), False))

    def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Self:
        """All of them take effect, or none."""
        return finish(self._execute(sql, parameter_sets, True))

    def executescript(self, script: str) -> Self:
        """Commit, then run statements as under `autocommit`, up to the first that fails."""
        return finish(self._execute_script(script))

    def fetchone(self) -> SqlRow | None:
        if self._rows and not self.connection._is_closed:
            return self._rows.popleft()
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[SqlRow]:
        return finish(self._fetch(size))

    def fetchall(self) -> list[SqlRow]:
        return finish(self._fetch(-1)) if self._statement else self._take(-1)

    def fetch_arrow_table(self) -> Any:
        """The remaining rows, as a `pyarrow.Table`."""
        return finish(self._fetch_arrow_table())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> SqlRow:
        if self._rows and not self.connection._is_closed:
            return self._rows.popleft()
        return next(iter(self.fetchmany(1)))
