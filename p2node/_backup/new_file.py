"""A file that appears whole or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apsw

from p2node._backup.contents import BackupError
from p2node._syncing import sync_file, sync_folder


@contextmanager
def new_file(path: Path, *, may_replace: bool) -> Iterator[Path]:
    """Yields an empty file that only its owner can read, which gets the name if the block ends well."""
    partial = None
    try:
        _check_name(path, may_replace)
        descriptor, partial = tempfile.mkstemp(".partial", f"{path.name[:40]}.", path.parent)
        os.close(descriptor)
        yield Path(partial)
        sync_file(Path(partial))
        _check_name(path, may_replace)
        if may_replace or not _linked(partial, path):
            os.replace(partial, path)
        sync_folder(path.parent)
    except (OSError, apsw.Error) as error:
        cause = getattr(error, "strerror", None) or error
        is_write = getattr(error, "extendedresult", None) == apsw.SQLITE_IOERR_WRITE
        raise BackupError(f"cannot write {path}: {cause}{'; its disk may be out of space' * is_write}") from None
    finally:
        if partial:
            Path(partial).unlink(missing_ok=True)


def _check_name(path: Path, may_replace: bool) -> None:
    if os.path.lexists(path):
        if path.is_symlink() or not path.is_file():
            raise BackupError(f"{path} exists, and is not a plain file")
        if not may_replace:
            raise BackupError(f"{path} exists; choose another name, or say --replace")
    for log in (Path(f"{path}-wal"), Path(f"{path}-journal")):
        if log.exists() and log.stat().st_size:  # SQLite would apply it to the new file.
            raise BackupError(f"{log} exists, so a database of that name is in use or was not closed; choose another")


def _linked(partial: str, path: Path) -> bool:
    """Unlike a rename, a link never replaces a file. Returns False if the file system has no links."""
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno == errno.EEXIST:
            raise
        return False
    return True
