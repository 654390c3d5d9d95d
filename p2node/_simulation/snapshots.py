"""A simulated node's snapshots. The store is its own snapshot until it is written, and only then is it copied."""

from collections.abc import Iterator
from contextlib import contextmanager

import apsw

from elements.runtime.stages import MAX_HELD_SNAPSHOTS, Snapshot
from elements.state.sqlite import rollback
from elements.state.store import Store

_WRITES = apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE


def open_memory() -> apsw.Connection:
    connection = apsw.Connection(":memory:")
    connection.execute("PRAGMA temp_store = FILE")
    return connection


def _authorize(action: int, first: str | None, second: str | None, database: str | None, trigger: str | None) -> int:
    """`PRAGMA query_only` would forbid temporary tables too. CREATE and DROP count as writes to sqlite_master."""
    if action == apsw.SQLITE_UPDATE and first == "sqlite_master":  # So does the first use of json_each and its kin.
        return apsw.SQLITE_OK
    is_write = first == "main" if action == apsw.SQLITE_ALTER_TABLE else action in _WRITES and database == "main"
    return apsw.SQLITE_DENY if is_write else apsw.SQLITE_OK


def _drop_temporaries(connection: apsw.Connection) -> None:
    """For those that a job has committed. DROP would fail if it has also left a cursor open."""
    connection.execute("PRAGMA writable_schema = ON")
    connection.execute("DELETE FROM temp.sqlite_master")
    connection.execute("PRAGMA writable_schema = RESET")


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._current: set[Snapshot] = set()
        self._copies: dict[Snapshot, apsw.Connection] = {}
        store.before_begin = self._copy

    def hold(self, snapshot: Snapshot) -> None:
        if not snapshot.is_released and len(self._current) + len(self._copies) < MAX_HELD_SNAPSHOTS:
            self._current.add(snapshot)

    def release(self, snapshot: Snapshot) -> None:
        self._current.discard(snapshot)
        copy = self._copies.pop(snapshot, None)
        if copy and copy not in self._copies.values():
            copy.close()

    def close(self) -> None:
        for snapshot in [*self._current, *self._copies]:
            self.release(snapshot)

    @contextmanager
    def lend(self, snapshot: Snapshot | None) -> Iterator[apsw.Connection | None]:
        """A connection for one job, or None if the snapshot is lost. The store must be synced."""
        connection = self._store.connection if not snapshot or snapshot in self._current else self._copies.get(snapshot)
        if not connection:
            yield None
            return
        connection.execute("SAVEPOINT job")
        connection.set_authorizer(_authorize)
        try:
            yield connection
        finally:
            connection.set_authorizer(None)
            try:
                connection.execute("ROLLBACK TO job")
                rollback(connection)
            except apsw.Error:  # The job's transaction has ended, which loses the snapshot on a real node.
                rollback(connection)
                _drop_temporaries(connection)
                if snapshot:
                    self.release(snapshot)

    def _copy(self) -> None:
        if self._current:
            copy = open_memory()
            with copy.backup("main", self._store.connection, "main") as backup:
                backup.step()
            self._copies.update(dict.fromkeys(self._current, copy))
            self._current.clear()
