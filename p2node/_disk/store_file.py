"""Opening the store's file. Every page of it has a checksum, which is tested at each read."""

import os
from contextlib import closing
from functools import cache
from operator import eq
from pathlib import Path
from struct import Struct

import apsw
import apsw.sqlite_extra

from elements.errors import StoreError

FORMAT_VERSION = 2
STORE_FILE = "store.sqlite"
APPLICATION_ID = int.from_bytes(b"p2nd")
CHECKSUM_BYTES = 8
PATIENCE_MS = 5000

_LOG_HEADER = Struct(">8xI4x4s4s8x")  # The size of a page, and two salts that change whenever the log starts over.
_FRAME_HEADER = Struct(">4xI4s4s8x")  # Not 0 if it ends a transaction, and the salts.


@cache
def _checksumming_vfs() -> str:
    with closing(apsw.Connection(":memory:")) as connection:
        try:
            apsw.sqlite_extra.load(connection, "cksumvfs")
        except apsw.sqlite_extra.NotAvailable:
            raise StoreError("this build of APSW lacks cksumvfs; install one of its wheels from PyPI") from None
    return "cksmvfs"


def connect(file: Path, *, is_writable: bool) -> apsw.Connection:
    flags = apsw.SQLITE_OPEN_READWRITE if is_writable else apsw.SQLITE_OPEN_READONLY
    connection = apsw.Connection(file.resolve().as_uri(), flags | apsw.SQLITE_OPEN_URI, _checksumming_vfs())
    connection.set_busy_timeout(PATIENCE_MS)
    return connection


def create(file: Path) -> None:
    """It gets its name only once it has a first page, so an empty file is never a new store."""
    new = file.with_name("new.sqlite")
    new.unlink(missing_ok=True)
    make_private(new)
    with closing(connect(new, is_writable=True)) as connection:
        connection.reserve_bytes(reserve=CHECKSUM_BYTES)
        connection.pragma("journal_mode", "WAL")
    new.replace(file)


def stamp_checksums(file: Path, page_bytes: int) -> None:
    """Write each page again. The VFS adds checksums only once it has seen the first, which VACUUM INTO writes last."""
    flags = [apsw.SQLITE_OPEN_MAIN_DB | apsw.SQLITE_OPEN_READWRITE, 0]
    stamped = apsw.VFSFile(_checksumming_vfs(), str(file), flags)
    try:
        with file.open("rb") as plain:
            while page := bytearray(plain.read(page_bytes)):
                stamped.xWrite(page, plain.tell() - page_bytes)
    finally:
        stamped.xClose()


def make_private(file: Path) -> None:
    """It is created if need be. SQLite gives the files beside a database that one's mode."""
    os.close(os.open(file, os.O_RDONLY | os.O_CREAT, 0o600))
    for each in file.parent.glob(f"{file.name}*"):
        if each.stat().st_mode & 0o077:
            each.chmod(0o600)


def read_format(connection: apsw.Connection, file: Path) -> int:
    """Its version, or 0 if it is new. Raises CorruptError for the damage that no checksum covers."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application_id, version, objects = connection.execute(query).get
    if not (application_id or version or objects):
        return 0
    if application_id != APPLICATION_ID:
        raise StoreError(f"{file} is not a p2node store")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{file} has format version {version}, and this p2node reads up to {FORMAT_VERSION}; upgrade it"
        )
    if version > 1 and connection.pragma("checksum_verification") != "1":
        raise apsw.CorruptError("its header has lost the room for checksums")
    return int(version)


def check_log(connection: apsw.Connection, file: Path) -> None:
    """SQLite takes a bad frame for the torn end of its write-ahead log, and drops all that follows in silence.

    But a transaction is synced before the next begins, so a crash cannot tear any but the last.
    """
    _, good_frames, _ = connection.execute("PRAGMA wal_checkpoint(NOOP)").get
    if good_frames < 0:
        return
    with open(f"{file}-wal", "rb") as log:
        if len(header := log.read(_LOG_HEADER.size)) < _LOG_HEADER.size:
            return
        if any(header) and not _is_whole(header):
            raise apsw.CorruptError("the header of its write-ahead log fails its checksum")
        page_bytes, *salts = _LOG_HEADER.unpack(header)
        frame_bytes, commits = _FRAME_HEADER.size + page_bytes, 0
        log.seek(good_frames * frame_bytes, os.SEEK_CUR)
        while len(frame := log.read(frame_bytes)) == frame_bytes:
            is_commit, *frame_salts = _FRAME_HEADER.unpack_from(frame)
            commits += bool(is_commit) and any(map(eq, frame_salts, salts))
    if commits > 1:
        raise apsw.CorruptError(f"{commits} transactions in its write-ahead log cannot be read")


def _is_whole(header: bytes) -> bool:
    """By the checksum in SQLite's file format, whose byte order the magic number gives."""
    first = second = 0
    for one, other in Struct(">II" if header[3] & 1 else "<II").iter_unpack(header[:24]):
        first = (first + one + second) % 2**32
        second = (second + other + first) % 2**32
    return Struct(">II").pack(first, second) == header[24:]
