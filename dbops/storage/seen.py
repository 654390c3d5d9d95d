"""A set of byte strings that moves to a temporary file as it grows."""

from collections.abc import Collection

import apsw

from dbops.model.errors import as_sql_errors
from dbops.storage.batches import execute_rows
from elements.state.sqlite import temporary

MOST_IN_MEMORY = 50_000


class Seen:
    def __init__(self) -> None:
        self._marks: set[bytes] = set()
        self._file: apsw.Connection | None = None

    def add(self, marks: Collection[bytes]) -> set[bytes]:
        """Returns those that are new."""
        new = set(marks) - self._marks
        if self._file is None and len(self._marks) + len(new) <= MOST_IN_MEMORY:
            self._marks |= new
            return new
        with as_sql_errors():
            if self._file is None:
                self._file = temporary()
                self._file.execute("CREATE TABLE marks (mark PRIMARY KEY) WITHOUT ROWID; CREATE TABLE offered (mark)")
            execute_rows(self._file, "INSERT INTO offered VALUES (?)", list(zip(new)))
            new.difference_update(mark for (mark,) in self._file.execute("SELECT * FROM offered WHERE mark IN marks"))
            self._file.execute("INSERT OR IGNORE INTO marks SELECT * FROM offered ORDER BY 1; DELETE FROM offered")
        return new
