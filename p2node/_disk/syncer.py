"""Gets the store's commits from the write-ahead log onto the disk. SQLite itself syncs only for checkpoints."""

import fcntl
import os
import threading
import time
from queue import SimpleQueue

_QUICK_S = 0.001  # On a disk that syncs within this time, the thread costs more than it saves.
_SLOW_IN_A_ROW = 32  # Fewer may be due to busy cores, and then the thread would not help either.


def _sync_data(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


class Syncer:
    """It has one sync under way at most. Its descriptor can be read once that has ended."""

    def __init__(self, log: str) -> None:
        self._log = os.open(log, os.O_RDWR)  # SQLite holds no lock on this file, which closing it would drop.
        self._ended, self._tell = os.pipe()
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._error: OSError | None = None  # It stays, since a later sync may succeed without the data.
        self._slow_syncs = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._ended

    def sync(self) -> None:
        self._sync()
        self._check()

    def start(self) -> bool:
        """Returns whether `wait` must follow. Otherwise the sync has ended already."""
        if self._slow_syncs < _SLOW_IN_A_ROW:
            self.sync()
            return False
        self._requests.put(True)
        return True

    def wait(self) -> None:
        os.read(self._ended, 1)
        self._check()

    def close(self) -> None:
        self._requests.put(False)
        self._thread.join()
        for descriptor in self._log, self._ended, self._tell:
            os.close(descriptor)

    def _check(self) -> None:
        if self._error:
            raise self._error

    def _serve(self) -> None:
        while self._requests.get():
            self._sync()
            os.write(self._tell, b"\0")

    def _sync(self) -> None:
        started = time.monotonic()
        try:
            _sync_data(self._log)
        except OSError as error:
            self._error = error
        self._slow_syncs = 0 if time.monotonic() - started < _QUICK_S else self._slow_syncs + 1
