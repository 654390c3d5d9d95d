"""The bytes of a file or of standard input, unpacked."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from p2node._loading.pipes import arrivals
from p2node._loading.records import InputError

FIRST_BLOCK_BYTES = 2**18  # The layout is found from this alone.
BLOCK_BYTES = 2**15  # So that a block's cells fit the processor's cache.
_HEAD_BYTES = 8
_OTHER_FORMATS = {b"\xd0\xcf\x11\xe0": "a spreadsheet", b"PAR1\x15": "a Parquet file", b"SQLite f": "an SQLite file"}
_SPREADSHEET_MEMBERS = {"[Content_Types].xml", "META-INF/manifest.xml"}


class Source(ExitStack):
    def __init__(self, path: str) -> None:
        super().__init__()
        with _explained(), ExitStack() as opened:
            # Unbuffered, because a thread that waits inside a buffered file keeps Python from exiting.
            self._file: IO[bytes] = opened.enter_context(io.FileIO(0 if path == "-" else path, closefd=path != "-"))
            status = os.fstat(self._file.fileno())
            self.size_bytes = status.st_size if stat.S_ISREG(status.st_mode) else None
            self.can_reopen = path != "-" and self.size_bytes is not None
            self.position_bytes = 0  # Of the packed file, like its size.
            self._stream = self._unpack(opened)
            self.enter_context(opened.pop_all())

    def _unpack(self, opened: ExitStack) -> Any:
        head = b""
        # No format's mark has a line end, and a short first line must not wait for the second.
        while len(head) < _HEAD_BYTES and b"\n" not in head and (part := self._file.read(_HEAD_BYTES - len(head))):
            head += part
        stream: Any = _Replayed(head, self._file)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                advice = "Import it with p2node restore" if magic.startswith(b"SQLite") else "Export it as CSV"
                raise InputError(f"this is {kind}. {advice}.")
        if head.startswith(b"\x1f\x8b"):
            return gzip.GzipFile(fileobj=stream)
        if head.startswith(b"BZh") and head[4:8] == b"1AY&":
            return bz2.BZ2File(stream)
        if head.startswith(b"\xfd7zXZ"):
            return lzma.LZMAFile(stream)
        if not head.startswith((b"PK\3\4", b"PK\5\6")):
            return stream
        if self.size_bytes is None:  # An archive lists its members at its end.
            self._file = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(stream, self._file)
        archive = opened.enter_context(zipfile.ZipFile(self._file))
        return opened.enter_context(archive.open(_only_member(archive)))

    @property
    def can_pause(self) -> bool:
        return self.size_bytes is None and isinstance(self._stream, _Replayed)

    def blocks(self) -> Iterator[bytes | None]:
        """None is a pause in a pipe."""
        with _explained():
            if self.can_pause:
                yield from arrivals(self._file, self._stream.head, FIRST_BLOCK_BYTES, BLOCK_BYTES)
                return
            size = FIRST_BLOCK_BYTES
            while block := _read_fully(self._stream, size):
                size = BLOCK_BYTES
                self.position_bytes = self._file.tell() if self.size_bytes else 0
                yield block


class _Replayed:
    """A stream whose first bytes were taken to tell its format."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self.head, self._rest = head, rest

    def read(self, size: int) -> bytes:
        taken, self.head = self.head[:size], self.head[size:]
        return taken + _read_fully(self._rest, size - len(taken))


def _read_fully(stream: IO[bytes], size: int) -> bytes:
    parts = []
    while size and (part := stream.read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def _only_member(archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    if _SPREADSHEET_MEMBERS.intersection(names):
        raise InputError("this is a spreadsheet. Export it as CSV.")
    names = [name for name in names if not name.endswith(("/", ".DS_Store")) and not name.startswith("__MACOSX/")]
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
def _explained() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(getattr(error, "strerror", None) or f"cannot unpack it: {error}") from None
