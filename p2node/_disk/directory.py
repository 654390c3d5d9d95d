"""A running node's hold on its data directory."""

import fcntl
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path

import apsw

from elements.errors import Halt, StoreError
from elements.state.sqlite import is_damage
from elements.state.store import Store
from elements.values import ID, ID_BITS
from p2node._disk.store_file import (
    APPLICATION_ID,
    FORMAT_VERSION,
    STORE_FILE,
    check_log,
    connect,
    create,
    make_private,
    read_format,
)
from p2node._disk.syncer import Syncer
from p2node._disk.write_ahead_log import WriteAheadLog
from p2node._syncing import make_folder, sync_folder

_DAMAGED_FILE = "damaged"
_CACHE_KIB = 16_000  # It holds the pages that one slice changes, which would otherwise be written and read again.
_KEPT_LOG_BYTES = 64 * 2**20  # A pinned snapshot makes the write-ahead log grow; this gives the space back.


class Disk:
    def __init__(self, file: Path, connection: apsw.Connection, *, is_durable: bool) -> None:
        self._file, self.folder, self._connection = file, file.parent, connection
        self.log = WriteAheadLog(file, connection)
        is_new = not read_format(connection, file)
        connection.pragma("journal_mode", "WAL")
        connection.pragma("synchronous", "FULL" if is_durable else "OFF")
        connection.pragma("fullfsync", True)  # On macOS, fsync leaves the data in the drive's cache.
        connection.pragma("journal_size_limit", _KEPT_LOG_BYTES)
        connection.pragma("cache_size", -_CACHE_KIB)
        connection.pragma("temp_store", "MEMORY")  # A query may have filled the temporary folder.
        connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)  # A torn end must not outlive this start.
        connection.execute("BEGIN")
        if is_new:
            connection.pragma("application_id", APPLICATION_ID)
            connection.pragma("user_version", FORMAT_VERSION)
            connection.execute("CREATE TABLE node_identity (node_id BLOB, cluster_id TEXT, boot_count INTEGER)")
            connection.execute("INSERT INTO node_identity VALUES (?, '', 0)", (secrets.token_bytes(ID_BITS // 8),))
        connection.execute("UPDATE node_identity SET boot_count = boot_count + 1")
        node_id, cluster_id, boot_count = connection.execute("SELECT * FROM node_identity").get
        connection.execute("COMMIT")
        self.syncer = Syncer(connection.filename_wal) if is_durable else None
        if self.syncer:
            connection.pragma("synchronous", "NORMAL")
        self.store = Store(lambda: connection, is_durable=is_durable, syncer=self.syncer)
        self.node_id = ID(int.from_bytes(node_id))
        self.cluster_id: str = cluster_id  # Empty until the node has founded or joined a cluster.
        self.boot_count: int = boot_count

    def enter_cluster(self, cluster_id: str) -> None:
        try:
            self._connection.execute("UPDATE node_identity SET cluster_id = ?", (cluster_id,))
            if self.syncer:
                self.syncer.sync()
        except (apsw.Error, OSError) as error:
            raise StoreError(f"cannot write to {self._file}: {error}") from None
        self.cluster_id = cluster_id

    def open_reader(self) -> apsw.Connection:
        """A connection that can write only temporary tables. It may pass from thread to thread."""
        return connect(self._file, is_writable=False)


@contextmanager
def open_disk(folder: Path | None, say: Callable[[str], None] = lambda _: None) -> Iterator[Disk]:
    """Without a folder, the store is never synced and is removed at the end."""
    is_durable = folder is not None
    with ExitStack() as stack:
        try:
            if folder is None:
                temporary = tempfile.TemporaryDirectory(prefix="p2node-", ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(temporary))
            make_folder(folder)
            make_private(folder / "lock")
            fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            file = _checked_store(folder, say)
            disk = Disk(file, stack.enter_context(closing(connect(file, is_writable=True))), is_durable=is_durable)
            if disk.syncer:
                stack.callback(disk.syncer.close)
            sync_folder(folder)
        except BlockingIOError:
            raise StoreError(f"the data directory {folder} is in use by another node") from None
        except FileExistsError:
            raise StoreError(f"cannot use {folder} as a data directory: it is a file") from None
        except (OSError, apsw.Error) as error:
            if folder and is_damage(error) and not isinstance(error, apsw.NotADBError):
                raise StoreError(_about_damage(folder, error)) from None
            cause = getattr(error, "strerror", None) or error
            hint = "; its disk may be out of space" if _lacks_space(error) else ""
            raise StoreError(
                f"cannot use {folder or 'a temporary folder'} as a data directory: {cause}{hint}"
            ) from None
        try:
            yield disk
        except Halt as halt:
            if is_damage(halt):
                with suppress(OSError):  # Or a service manager would have it lead, and stop, again and again.
                    make_private(folder / _DAMAGED_FILE)
                raise Halt(_about_damage(folder, halt.__cause__)) from None
            if not _lacks_space(halt.__cause__):
                raise
            advice = "; all that was acknowledged is kept, so make room and start the node again" if is_durable else ""
            raise Halt(f"{halt}; the disk of {folder} may be out of space{advice}") from None


def _checked_store(folder: Path, say: Callable[[str], None]) -> Path:
    """Its file, in the present format. One that is refused stays as it was."""
    if (folder / _DAMAGED_FILE).exists():
        raise apsw.CorruptError(f"as found earlier; remove {folder / _DAMAGED_FILE} to try it again")
    if not (file := folder.resolve() / STORE_FILE).exists():
        create(file)
    if not file.stat().st_size:
        raise apsw.CorruptError(f"{STORE_FILE} is empty")
    with closing(connect(file, is_writable=True)) as connection:
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        version = read_format(connection, file)
        if version in (0, FORMAT_VERSION):  # It looks new if all of it was in the log.
            check_log(connection, file)
    make_private(file)
    if 0 < version < FORMAT_VERSION:
        say(f"converting {folder} from format {version} to {FORMAT_VERSION}, which needs room for a second copy")
        from p2node._disk.migration import migrate  # Only this start needs it.

        migrate(file)
    return file


def _about_damage(folder: Path, error: BaseException | None) -> str:
    is_mismatch = isinstance(error, apsw.IOError)
    return (
        f"the store in {folder} is damaged ({'a page fails its checksum' if is_mismatch else error}), "
        "and this node has served none of the damage. If other nodes hold copies, move the directory aside and start "
        "this node empty with --join; otherwise restore a backup"
    )


def _lacks_space(error: BaseException | None) -> bool:
    """SQLite reports a quota or a limit on file size as a plain failure to write."""
    codes = apsw.SQLITE_FULL, apsw.SQLITE_IOERR_WRITE, apsw.SQLITE_IOERR_SHMSIZE
    return getattr(error, "extendedresult", None) in codes or getattr(error, "errno", None) in (ENOSPC, EDQUOT)
