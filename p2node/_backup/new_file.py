"""A backup's file, which appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apsw

from p2node import _new_file
from p2node._backup.contents import BackupError


@contextmanager
def new_file(path: Path, *, may_replace: bool) -> Iterator[Path]:
    """Yields an empty file that only its owner can read, which gets the name if the block ends well."""
    try:
        _check_name(path, may_replace)
        with _new_file.new_file(path, may_replace=may_replace, mode=0o600) as partial:
            yield partial
            _check_name(path, may_replace)
    except (OSError, apsw.Error) as error:
        cause = getattr(error, "strerror", None) or error
        is_write = getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_WRITE
        raise BackupError(f"cannot write {path}: {cause}{'; its disk may be out of space' * is_write}") from None


def _check_name(path: Path, may_replace: bool) -> None:
    if os.path.lexists(path):
        if path.is_symlink() or not path.is_file():
            raise BackupError(f"{path} exists, and is not a plain file")
        if not may_replace:
            raise BackupError(f"{path} exists; choose another name, or say --replace")
    for log in (Path(f"{path}-wal"), Path(f"{path}-journal")):
        if log.exists() and log.stat().st_size:  # SQLite would apply it to the new file.
            raise BackupError(f"{log} exists, so a database of that name is in use or was not closed; choose another")
