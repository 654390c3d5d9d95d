"""The store as a plugin sees it: a sqlite3 connection that cannot end the node's transaction."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NoReturn, Self

from elements.errors import Refused

_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/""", re.DOTALL)
# As a conflict clause or in a trigger, ROLLBACK undoes the whole transaction too.
_ENDS_TRANSACTION = re.compile(
    r"^\W*(BEGIN|COMMIT|END|ROLLBACK|SAVEPOINT|RELEASE)\b|\b(?:OR|CONFLICT|RAISE)[\s(]+(ROLLBACK)\b", re.IGNORECASE
)


def _refuse(what: str) -> NoReturn:
    raise Refused(f"an element cannot use {what}: the node commits its writes, and undoes them if it raises")


@lru_cache(256)
def _checked(sql: str) -> str:
    if match := _ENDS_TRANSACTION.search(_QUOTED_OR_COMMENT.sub(" ", sql)):
        _refuse((match[1] or match[2]).upper())
    return sql


def _statements(script: str) -> Iterator[str]:
    start = 0
    for semicolon in re.finditer(";", script):
        if sqlite3.complete_statement(statement := script[start : semicolon.end()]):
            yield statement
            start = semicolon.end()
    yield script[start:]


class _Cursor(sqlite3.Cursor):
    connection: Any = None  # Hides the real one.

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return super().execute(_checked(sql), parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Self:
        return super().executemany(_checked(sql), parameters)

    def executescript(self, script: str, /) -> Self:
        """sqlite3's own would commit first."""
        for statement in _statements(script):
            self.execute(statement).fetchall()
        return self


class PluginConnection:
    def __init__(self, connect: Callable[[], sqlite3.Connection], *, writes: bool) -> None:
        """`connect` is called for each use, so an element may keep this object from one event to the next."""
        self._connect, self._writes = connect, writes
        self.row_factory: Any = None

    def __getattr__(self, name: str) -> Any:
        if name in ("commit", "rollback", "close"):
            _refuse(f"{name}()")
        return getattr(self._connect(), name)

    def cursor(self) -> sqlite3.Cursor:
        cursor = self._connect().cursor(_Cursor)
        cursor.connection, cursor.row_factory = self, self.row_factory
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> sqlite3.Cursor:
        return self.cursor().executemany(sql, parameters)

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        return self.cursor().executescript(script)

    def __enter__(self) -> Self:
        if self._writes:
            self._connect().execute("SAVEPOINT block")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._writes or kind is GeneratorExit:  # An abandoned element's savepoints go with its step.
            return
        if kind:
            self._connect().execute("ROLLBACK TO block")
        self._connect().execute("RELEASE block")
