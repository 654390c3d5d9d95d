"""Makes files and folders survive a loss of power."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES


def sync_file(path: Path) -> None:
    """Its contents. Its name is part of its folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync leaves the data in the drive's cache.
            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(descriptor, full_sync)
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """The names in it, unless its file system cannot sync a folder or it may not be read."""
    try:
        sync_file(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def make_folder(folder: Path) -> None:
    """Make it durably and for its owner alone, with any missing parents. One that exists is left as it is."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)
