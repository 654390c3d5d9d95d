"""The node's SQLite database. A driver opens it, and decides when to sync."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol, TypeVar

import apsw

from elements.errors import Halt
from elements.state.sqlite import HEAP, rollback

_Result = TypeVar("_Result")


class Syncing(Protocol):
    """For a connection whose commits are not on disk until one of these has ended. They raise OSError."""

    def sync(self) -> None: ...
    def start(self) -> bool: ...
    def wait(self) -> None: ...


class Store:
    """Many steps share one transaction. A step, and an element within it, can be undone alone."""

    def __init__(
        self, connect: Callable[[], apsw.Connection], *, is_durable: bool, syncer: Syncing | None = None
    ) -> None:
        """`connect` gives a connection in autocommit mode. It is not called if the program stores nothing."""
        self._connect, self._syncer = connect, syncer
        self.is_durable = is_durable
        self.is_dirty = False  # Whether tuples must wait for the next commit.
        self.commits = self.synced_commits = 0  # They differ by one while a sync is under way.
        self.before_commit: Callable[[], None] | None = None  # Writes what was held back.
        self.before_begin: Callable[[], None] | None = None  # The last moment at which the store is as last synced.
        self._is_open = False
        self.step_wrote = False
        self.element_wrote = False

    @cached_property
    def connection(self) -> apsw.Connection:
        return self._connect()

    def read(self) -> apsw.Connection:
        """Even a read that ran out of memory would end the transaction, so the limit is off until the element ends."""
        HEAP.lift()
        if self._is_open and not self.connection.in_transaction:
            raise Halt("the store's transaction was lost")
        return self.connection

    def begin(self) -> apsw.Connection:
        """For writes that belong to no step."""
        self.read()
        if not self._is_open:
            if self.before_begin:
                self.before_begin()
            self.connection.execute("BEGIN")
            self._is_open = True
        return self.connection

    def write(self, *, in_element: bool = False, deferred: bool = False) -> apsw.Connection:
        self.begin()
        self.is_dirty |= not deferred
        if not self.step_wrote:
            self.connection.execute("SAVEPOINT step")
            self.step_wrote = True
        if in_element and not self.element_wrote:
            self.connection.execute("SAVEPOINT element")
            self.element_wrote = True
        return self.connection

    def end_element(self, *, keep: bool) -> None:
        if self.element_wrote:
            self.element_wrote = False
            self._release("element", keep)
        HEAP.enforce()

    def end_step(self, *, keep: bool) -> None:
        if self.step_wrote:
            self.step_wrote = self.element_wrote = False
            self._release("step", keep)
        HEAP.enforce()

    def _release(self, savepoint: str, keep: bool) -> None:
        HEAP.lift()
        try:
            if not keep:
                self.connection.execute(f"ROLLBACK TO {savepoint}")
            self.connection.execute(f"RELEASE {savepoint}")
        except apsw.Error as error:
            raise Halt(f"the store's transaction was lost: {error}") from error

    def write_held_back(self) -> None:
        if self.before_commit:
            self._or_halt(self.before_commit)

    @staticmethod
    def _or_halt(write: Callable[[], _Result]) -> _Result:
        try:
            return write()
        except (apsw.Error, OSError) as error:
            raise Halt(f"the store could not be written: {error}") from error

    def sync(self) -> None:
        """Commit all writes, deferred ones too. A driver must if `is_dirty`, and before it pins a snapshot."""
        if self._commit() and self._syncer:
            self._or_halt(self._syncer.sync)
        self.synced_commits = self.commits

    def start_sync(self) -> None:
        """As `sync`, but it may be left under way, and steps can go on."""
        if not (self._commit() and self._syncer and self._or_halt(self._syncer.start)):
            self.synced_commits = self.commits

    def finish_sync(self) -> None:
        if self._syncer and self.synced_commits < self.commits:
            self._or_halt(self._syncer.wait)
            self.synced_commits = self.commits

    def _commit(self) -> bool:
        """Returns whether anything had been written."""
        self.finish_sync()  # So that a crash can tear only the last transaction.
        self.write_held_back()
        if was_open := self._is_open:
            self._or_halt(lambda: self.read().execute("COMMIT"))
        HEAP.enforce()
        self.is_dirty = self._is_open = False
        self.commits += 1
        return was_open

    def abandon(self) -> None:
        """Forget all that was not synced, as a crash would."""
        if self._is_open:
            rollback(self.connection)
        self.before_commit = None
        self.is_dirty = self._is_open = self.step_wrote = self.element_wrote = False
