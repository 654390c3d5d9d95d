"""Cutting a stream of rows into batches that are worth a message and fit in one."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from dbops.sql.errors import SqlError
from dbops.storage.packing import pack

BATCH_BYTES = 256 * 2**10
MAX_ROW_BYTES = 24 * 2**20  # And of anything else that must travel in one frame.

_MAX_RUN = 256


class Batcher:
    """Rows are measured in runs, sized by the rows before them. A run that turns out too large is cut up."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = iter(rows)
        self._run = 16
        self._held: list[Any] = []
        self._is_exhausted = False
        self._last_run = 0, b""  # Its length, and its rows packed.

    @property
    def is_done(self) -> bool:
        return self._is_exhausted and not self._held

    def take(self) -> list[Any]:
        """The next batch, which is empty only at the end."""
        batch: list[Any] = []
        size = 0
        while size < BATCH_BYTES and not self.is_done:
            if not self._held:
                self._held = list(islice(self._rows, self._run))
                self._is_exhausted = len(self._held) < self._run
            run = self._held[: self._run]
            self._last_run = len(run), pack(run)
            run_size = len(self._last_run[1])
            self._run = max(1, min(_MAX_RUN, len(run) * BATCH_BYTES // (4 * run_size)))
            if run_size > MAX_ROW_BYTES and len(run) == 1:
                raise SqlError(f"a row is over the limit of {MAX_ROW_BYTES >> 20} MB", "DataError")
            if run_size <= BATCH_BYTES or len(run) == 1:
                del self._held[: len(run)]
                batch += run
                size += run_size
        return batch

    def packed(self) -> Iterator[bytes]:
        while not self.is_done and (batch := self.take()):
            yield self.last_packed(batch)

    def last_packed(self, batch: list[Any]) -> bytes:
        """The batch that was just taken."""
        return self._last_run[1] if self._last_run[0] == len(batch) else pack(batch)


def packed_batches(rows: Iterable[Any]) -> Iterator[bytes]:
    return Batcher(rows).packed()
