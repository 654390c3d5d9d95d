"""PEP 249 cursors."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from p2node._client.parameters import Parameters
from p2node._client.partial import warn_of_missed
from p2node._client.program import Outcome
from p2node._client.statement import SqlRow, Statement
from p2node._client.text import split
from p2node._errors import Closed, ProgrammingError, Warning

if TYPE_CHECKING:
    from p2node._client.connection import BaseConnection, Connection  # noqa: F401

_Connection = TypeVar("_Connection", bound="BaseConnection")


class BaseCursor(Generic[_Connection]):
    """All of a cursor that never waits."""

    arraysize = 1
    rowcount = -1
    lastrowid: int | None = None
    _statement: Statement | None = None  # While it may have more rows.
    _names: tuple[str, ...] | None = None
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

    def _prepare(self, sql: str, parameter_sets: Iterable[Parameters], is_many: bool) -> Statement:
        self._check_open()
        self._drop_result()
        self._names, self.rowcount = None, -1
        self.messages.clear()
        if is_many and not isinstance(parameter_sets, Iterable):
            raise ProgrammingError("executemany needs an iterable of parameter sets")
        return Statement(sql, parameter_sets, is_many)

    def _prepare_scripted(self, sql: str) -> Statement:
        """The messages of the script's earlier statements stay."""
        earlier = self.messages.copy()
        statement = self._prepare(sql, ((),), False)
        self.messages += earlier
        statement.is_scripted = True
        return statement

    def _hold(self, outcome: Outcome, warnings: Iterable[str]) -> Self:
        self._names, rows, self.rowcount, self.lastrowid = outcome
        self._rows += rows
        self.messages += [(Warning, Warning(text)) for text in warnings]
        return self

    def _adopt(self, statement: Statement) -> Self:
        if statement.error and not statement.batches:
            raise statement.error
        self._statement, self._names, self.rowcount = statement, statement.names, statement.changed
        if statement.last_key is not None and not statement.is_many:
            self.lastrowid = statement.last_key
        self._note_warnings(statement)
        return self

    def _note_warnings(self, statement: Statement) -> None:
        if statement.warnings:
            self.messages += [(Warning, Warning(text)) for text in statement.warnings]
            statement.warnings = ()
            warn_of_missed(statement)

    def _add(self, statement: Statement, batch: tuple[SqlRow, ...] | None) -> None:
        if batch is None:
            self._statement = None
        else:
            self._rows += batch
        self._note_warnings(statement)  # Last, since a filter may make it raise.

    def _lacking(self, count: float) -> Statement | None:
        """The statement to read on from, unless `count` rows are at hand."""
        return self._statement if len(self._rows) < count else None

    def _count(self, size: int | None) -> float:
        size = self.arraysize if size is None else size
        return size if size >= 0 else float("inf")

    def _take(self, count: float) -> list[SqlRow]:
        rows = self._rows
        if count < len(rows):
            return list(islice(iter(rows.popleft, None), int(count)))
        taken = list(rows)
        rows.clear()
        return taken


class Cursor(BaseCursor["Connection"]):
    def execute(self, sql: str, parameters: Parameters = ()) -> Self:
        return self._adopt(self.connection._execute(self._prepare(sql, (parameters,), False)))

    def executemany(self, sql: str, parameter_sets: Iterable[Parameters]) -> Self:
        """All of them take effect, or none."""
        return self._adopt(self.connection._execute(self._prepare(sql, parameter_sets, True)))

    def executescript(self, script: str) -> Self:
        """Commit, then run statements as under `autocommit`, up to the first that fails."""
        self._check_open()
        self.messages.clear()
        self.connection.commit()
        for sql in split(script):
            for _ in self._adopt(self.connection._execute(self._prepare_scripted(sql))):
                pass
        return self

    def _fill(self, count: float) -> None:
        self._check_open()
        while statement := self._lacking(count):
            self._add(statement, self.connection._next_batch(statement))

    def fetchone(self) -> SqlRow | None:
        self._fill(1)
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int | None = None) -> list[SqlRow]:
        self._fill(count := self._count(size))
        return self._take(count)

    def fetchall(self) -> list[SqlRow]:
        return self.fetchmany(-1)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> SqlRow:
        if not self._rows or self.connection._is_closed:
            self._fill(1)
            if not self._rows:
                raise StopIteration
        return self._rows.popleft()
