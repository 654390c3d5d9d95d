"""The store's write-ahead log: how long it may grow, and emptying it.

SQLite starts the log over only at a moment when no snapshot needs it. One old snapshot rules that out, and so do
young ones that always overlap.
"""

import shutil
from contextlib import closing, suppress
from pathlib import Path

import apsw

from p2node._disk.store_file import PATIENCE_MS, connect

LEAST_LIMIT_BYTES = 8 * 2**20  # SQLite itself lets it grow to half of this.
_USUAL_LIMIT_BYTES = 512 * 2**20
_CHECKPOINT_PAGES = 1000  # SQLite's default.
_EARLY_PAGES = 700  # A checkpoint holds up the steps, so a thread copies most pages before it is due.
_MOST_PAGES = 2000  # For a checkpoint within a step. More pile up behind a snapshot.
_FAILURES = apsw.Error, MemoryError


class WriteAheadLog:
    def __init__(self, file: Path, connection: apsw.Connection) -> None:
        self._file, self._log, self._connection = file, Path(f"{file}-wal"), connection
        self._pages = self._copied = 0
        connection.set_wal_hook(self._after_commit)

    def _after_commit(self, connection: apsw.Connection, _name: str, pages: int) -> int:
        if pages <= max(self._pages, self._copied):  # It has started over.
            self._copied = 0
        self._pages = pages
        if pages >= _CHECKPOINT_PAGES and pages - self._copied <= _MOST_PAGES:
            with suppress(*_FAILURES):
                _, self._copied = connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_PASSIVE)
        return apsw.SQLITE_OK

    @property
    def is_behind(self) -> bool:
        """Whether there is work for `copy_to_store`."""
        return self._pages - self._copied > _EARLY_PAGES

    def size_bytes(self) -> int:
        with suppress(OSError):
            return self._log.stat().st_size
        return 0

    def default_limit_bytes(self) -> int:
        """A backup of a larger store takes longer, and so needs more. But the log must not fill the disk."""
        with suppress(OSError):
            room_bytes = shutil.disk_usage(self._file.parent).free + self.size_bytes()
            wanted_bytes = max(_USUAL_LIMIT_BYTES, 2 * self._file.stat().st_size)
            return max(min(wanted_bytes, room_bytes // 2), LEAST_LIMIT_BYTES)
        return _USUAL_LIMIT_BYTES

    def copy_to_store(self) -> None:
        """For another thread, while writes go on. As with SQLite's own checkpoints, a failure only leaves the log."""
        with suppress(*_FAILURES), closing(connect(self._file, is_writable=True)) as connection:
            connection.pragma("fullfsync", True)
            _, _, copied = connection.pragma("wal_checkpoint", "PASSIVE")
            self._copied = max(copied, 0)  # It is -1 while another checkpoint runs.

    def empty(self) -> None:
        """The store must be synced. This does not wait for a reader, which may be of another program."""
        self._connection.set_busy_timeout(0)
        with suppress(*_FAILURES):
            self._connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
            self._pages = self._copied = 0
        self._connection.set_busy_timeout(PATIENCE_MS)
