"""The node's SQLite database. A driver opens it, and decides when to sync."""

import sqlite3
from collections.abc import Callable
from functools import cached_property

from elements.errors import Halt

# The disk's fault rather than the statement's. SQLite may have undone the whole transaction.
_FATAL_CODES = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
)


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, sqlite3.Error) and getattr(error, "sqlite_errorcode", 0) & 0xFF in _FATAL_CODES


class Store:
    """Many steps share one transaction. A step, and an element within it, can be undone alone."""

    def __init__(self, connect: Callable[[], sqlite3.Connection], *, is_durable: bool) -> None:
        """`connect` gives a connection in autocommit mode. It is not called if the program stores nothing."""
        self._connect = connect
        self.is_durable = is_durable
        self.is_dirty = False
        self.step_wrote = False
        self._element_wrote = False

    @cached_property
    def connection(self) -> sqlite3.Connection:
        return self._connect()

    def write(self, *, in_element: bool = False) -> sqlite3.Connection:
        if not self.is_dirty:
            self.connection.execute("BEGIN")
            self.is_dirty = True
        if not self.step_wrote:
            self.connection.execute("SAVEPOINT step")
            self.step_wrote = True
        if in_element and not self._element_wrote:
            self.connection.execute("SAVEPOINT element")
            self._element_wrote = True
        return self.connection

    def end_element(self, *, keep: bool) -> None:
        if self._element_wrote:
            self._element_wrote = False
            self._release("element", keep)

    def end_step(self, *, keep: bool) -> None:
        if self.step_wrote:
            self.step_wrote = self._element_wrote = False
            self._release("step", keep)

    def _release(self, savepoint: str, keep: bool) -> None:
        try:
            if not keep:
                self.connection.execute(f"ROLLBACK TO {savepoint}")
            self.connection.execute(f"RELEASE {savepoint}")
        except sqlite3.Error as error:
            raise Halt(f"the store's transaction was lost: {error}") from error

    def sync(self) -> None:
        if self.is_dirty:
            try:
                self.connection.execute("COMMIT")
            except sqlite3.Error as error:
                raise Halt(f"the store could not be written: {error}") from error
            self.is_dirty = False

    def abandon(self) -> None:
        """Forget all that was not synced, as a crash would."""
        if self.is_dirty:
            self.connection.rollback()
        self.is_dirty = self.step_wrote = self._element_wrote = False
