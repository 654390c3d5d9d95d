"""A file that appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from p2node._errors import OperationalError
from p2node._syncing import sync_file, sync_folder


@contextmanager
def new_file(path: Path, *, may_replace: bool, mode: int) -> Iterator[Path]:
    """Yields an empty file, which gets the name if the block ends well."""
    partial = path.with_name(f"{path.name[:40]}.{os.urandom(4).hex()}.partial")
    partial.touch(mode, exist_ok=False)
    try:
        yield partial
        sync_file(partial)
        if may_replace or not _linked(partial, path):
            os.replace(partial, path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def output_file(name: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """As the shell's `>` would, it follows links and keeps permissions. A stream is written as it goes."""
    if is_stream(name):
        with open(os.dup(1) if _is_stdout(name) else name, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(name))
    if is_there := os.path.lexists(path):
        os.close(os.open(path, os.O_WRONLY))  # A rename would not mind that it is protected.
    with new_file(path, may_replace=True, mode=0o600 if is_there else 0o666) as partial, partial.open("wb") as file:
        if is_there:
            with suppress(OSError):  # Not every file system has permissions.
                shutil.copymode(path, partial)
        yield file


@contextmanager
def reporting(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OperationalError(f"cannot write {name}: {error.strerror or error}") from None


def is_stream(name: str | os.PathLike[str]) -> bool:
    """The standard output, a device or a pipe."""
    return _is_stdout(name) or (os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name))


def _is_stdout(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name) in ("-", "/dev/stdout", "/dev/fd/1")  # Also if it leads to a file, which others append to.


def _linked(partial: Path, path: Path) -> bool:
    """Unlike a rename, a link never replaces a file. Returns False if the file system has no links."""
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno == errno.EEXIST:
            raise
        return False
    return True
