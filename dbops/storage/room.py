"""Keeps temporary files from filling the store's disk, which would stop the node. A write may be endless."""

from dbops.model.errors import SqlError


class Room:
    """What was free when some work began. That work fails once only a quarter is left."""

    free_bytes = 0  # The real driver keeps this current, if temporary files go to the store's disk.

    def __init__(self) -> None:
        self._least_bytes = Room.free_bytes // 4

    def require(self) -> None:
        if Room.free_bytes < self._least_bytes:
            cause = "the statement was stopped before temporary files could fill a node's disk"
            raise SqlError(f"{cause}; unless it is endless, make room or set SQLITE_TMPDIR", "OperationalError")
