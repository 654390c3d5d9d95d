"""The bytes of a file or of standard input, unpacked."""

import bz2
import gzip
import io
import lzma
import os
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import IO, Any

from p2node._loading.pipes import arrivals
from p2node._loading.records import InputError

FIRST_BLOCK_BYTES = 2**18  # The layout is found from this alone.
BLOCK_BYTES = 2**15  # So that a block's cells fit the processor's cache.
_HEAD_BYTES = 8
_KINDS = {
    b"PAR1\x15": "Parquet file",
    b"PARE\x15": "Parquet file",  # Encrypted.
    b"ARROW1\0\0": "Arrow file",
    b"\xff\xff\xff\xff": "Arrow stream",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"PK\3\4": "workbook",
}
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "META-INF/manifest.xml"}


class Source(ExitStack):
    """`kind` names a binary format. It is None for text."""

    def __init__(self, path: str) -> None:
        super().__init__()
        with unpacking(), ExitStack() as opened:
            # Unbuffered, because a thread that waits inside a buffered file keeps Python from exiting.
            self._file: IO[bytes] = opened.enter_context(io.FileIO(0 if path == "-" else path, closefd=path != "-"))
            status = os.fstat(self._file.fileno())
            self.size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else None
            self._is_seekable = self.size_bytes is not None
            self.can_reopen = path != "-" and self.size_bytes is not None
            self.suffixes = PurePath(path.lower()).suffixes
            self._plain = self.stream = _Replayed(self._file)
            if unpacked := self._unpack(opened):
                self.stream = _Replayed(unpacked)
            if self.stream.head.startswith(b"SQLite f"):
                raise InputError("this is an SQLite file. Import it with p2node restore.")
            self.kind = next((kind for mark, kind in _KINDS.items() if self.stream.head.startswith(mark)), None)
            self.can_pause = self.size_bytes is None and not unpacked and not self.kind
            self.enter_context(opened.pop_all())

    def _unpack(self, opened: ExitStack) -> Any:
        stream: Any = self._plain
        if stream.head.startswith(b"\x1f\x8b"):
            return gzip.GzipFile(fileobj=stream)
        if stream.head.startswith(b"BZh") and stream.head[4:8] == b"1AY&":
            return bz2.BZ2File(stream)
        if stream.head.startswith(b"\xfd7zXZ"):
            return lzma.LZMAFile(stream)
        if not stream.head.startswith((b"PK\3\4", b"PK\5\6")):
            return None
        self._file, self._is_seekable = opened.enter_context(self._whole()), True  # An archive's list is at its end.
        archive = opened.enter_context(zipfile.ZipFile(self._file))
        if _WORKBOOK_MEMBERS.intersection(archive.namelist()):
            return None
        return opened.enter_context(archive.open(_only_member(archive)))

    def whole(self) -> IO[bytes]:
        """For a format that cannot be read in order. A pipe or a packed file is copied to a temporary one."""
        with unpacking():
            return self.enter_context(self._whole())

    @contextmanager
    def _whole(self) -> Iterator[IO[bytes]]:
        if self._is_seekable and self.stream is self._plain:
            self._file.seek(0)
            yield self._file
            return
        with tempfile.TemporaryFile() as copy:
            while block := self.stream.read(FIRST_BLOCK_BYTES):
                copy.write(block)
            copy.seek(0)
            yield copy

    @property
    def position_bytes(self) -> int:
        """In the packed file, like its size."""
        return self._file.tell() if self.size_bytes else 0

    def blocks(self) -> Iterator[bytes | None]:
        """None is a pause in a pipe."""
        with unpacking():
            if self.can_pause:
                yield from arrivals(self._file, self.stream.head, FIRST_BLOCK_BYTES, BLOCK_BYTES)
                return
            size = FIRST_BLOCK_BYTES
            while block := _read_fully(self.stream, size):
                size = BLOCK_BYTES
                yield block


class _Replayed:
    """A stream whose first bytes were taken to tell its format."""

    closed = False  # pyarrow asks.
    has_run_out = False  # Whether a read has wanted more than there is.

    def __init__(self, stream: IO[bytes]) -> None:
        self.head, self._rest = b"", stream
        # No format's mark has a line end, and a short first line must not wait for the second.
        while b"\n" not in self.head and (part := stream.read(_HEAD_BYTES - len(self.head))):
            self.head += part
        self._unread = self.head

    def read(self, size: int) -> bytes:
        taken, self._unread = self._unread[:size], self._unread[size:]
        taken += _read_fully(self._rest, size - len(taken))
        self.has_run_out |= len(taken) < size
        return taken


def _read_fully(stream: "IO[bytes] | _Replayed", size: int) -> bytes:
    parts = []
    while size and (part := stream.read(min(size, FIRST_BLOCK_BYTES))):  # A damaged file may ask for any size.
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def _only_member(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store"))]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if not names:
        raise InputError("the archive is empty")
    if len(names) > 1:
        raise InputError(
            f"the archive holds {len(names)} files, such as {names[0]} and {names[1]}. "
            "Pick one: unzip -p ARCHIVE FILE | p2node load - --table NAME"
        )
    if archive.getinfo(names[0]).flag_bits & 1:
        raise InputError("the archive is encrypted. Unpack it first.")
    return names[0]


@contextmanager
def unpacking() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise InputError(f"cannot unpack it: {error}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(
            getattr(error, "strerror", None) or f"cannot unpack it, as it is damaged or cut short: {error}"
        ) from None
