"""last_insert_rowid(), changes() and total_changes() in scratch, where they go on from a connection's state."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, proxy

import apsw

from dbops.model.needs import Options

_NO_ROWID = -(2**63) + 2  # SQLite's last rowid until the statement inserts a row.


class Counts:
    """One scratch database's. It lasts as long as that does, since a new function makes SQLite prepare all anew."""

    def __init__(self, connection: apsw.Connection) -> None:
        self._connection: apsw.Connection = proxy(connection)
        self._before = Options()
        self._start: int | None = None
        self.listeners: dict[int, Callable[[str], None]] = {}  # For the triggers of key_makers.py, by table id.
        functions: list[tuple[str, Callable[..., Any], int]] = [
            ("_p2_keys", self._tell, 2),
            ("last_insert_rowid", self._last_insert_rowid, 0),
            ("changes", self._changes, 0),
            ("total_changes", lambda: self._before.total_changes + self.changed, 0),
        ]
        for function in functions:
            connection.create_scalar_function(*function)

    def show(self, options: Options) -> None:
        """To a query."""
        self._before, self._start = options, None

    def begin(self, options: Options) -> None:
        """A write, whose input is loaded."""
        self._before, self._start = options, self._connection.total_changes()
        self._connection.set_last_insert_rowid(_NO_ROWID)

    @property
    def changed(self) -> int:
        """Rows, since `begin`."""
        return 0 if self._start is None else self._connection.total_changes() - self._start

    @property
    def last_rowid(self) -> int | None:
        """That was inserted since `begin`."""
        rowid = _NO_ROWID if self._start is None else self._connection.last_insert_rowid()
        return None if rowid == _NO_ROWID else rowid

    def run_uncounted(self, sql: str, *values: Any) -> None:
        connection = self._connection
        before, last_rowid = connection.total_changes(), connection.last_insert_rowid()
        connection.execute(sql, values)
        connection.set_last_insert_rowid(last_rowid)
        if self._start is not None:
            self._start += connection.total_changes() - before

    def _tell(self, table_id: int, event: str) -> None:
        if listener := self.listeners.get(table_id):
            listener(event)

    def _last_insert_rowid(self) -> int:
        return self._before.last_insert_rowid if (rowid := self.last_rowid) is None else rowid

    def _changes(self) -> int:
        """Once a part of the statement is over, such as one of a trigger's, that is the latest write."""
        return self._connection.changes() if self.changed else self._before.changes


_COUNTS: WeakKeyDictionary[apsw.Connection, Counts] = WeakKeyDictionary()


def counts_of(connection: apsw.Connection) -> Counts:
    if connection not in _COUNTS:
        _COUNTS[connection] = Counts(connection)
    return _COUNTS[connection]
