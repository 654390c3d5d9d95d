"""A result that was made at the data, held until it is known to be complete and consistent."""

import sqlite3
from collections.abc import Sequence
from typing import Self

from dbops.sql.errors import as_sql_error
from dbops.sql.needs import Columns, Rows, Steps
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.packing import unpack


class Spool:
    """Holds about one batch in memory, and the rest in a temporary file."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._size_bytes = 0
        self._file: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def add(self, batch: bytes) -> None:
        self._size_bytes += len(batch)
        if self._size_bytes <= BATCH_BYTES:
            self._batches.append(batch)
            return
        try:
            if not self._file:
                self._file = sqlite3.connect("", check_same_thread=False)
                self._file.execute("CREATE TABLE batches (batch BLOB)")
            self._file.execute("INSERT INTO batches VALUES (?)", (batch,))
        except sqlite3.Error as error:
            raise as_sql_error(error) from None

    def stream(self, names: Sequence[str]) -> Steps[None]:
        yield Columns(names)
        if rows := [row for batch in self._batches for row in unpack(batch)]:
            yield Rows(rows)
        for (batch,) in self._file.execute("SELECT batch FROM batches") if self._file else ():
            yield Rows(unpack(batch))
