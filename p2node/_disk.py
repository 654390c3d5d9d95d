"""A node's data directory: one SQLite file, which also says who the node is."""

import fcntl
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import apsw

from elements.errors import Halt, StoreError
from elements.state.store import Store
from elements.values import ID, ID_BITS

FORMAT_VERSION = 1
STORE_FILE = "store.sqlite"
APPLICATION_ID = int.from_bytes(b"p2nd")
_KEPT_LOG_BYTES = 64 * 2**20  # A pinned snapshot makes the write-ahead log grow; this gives the space back.


def _lacks_space(error: BaseException | None) -> bool:
    """SQLite reports a quota or a limit on file size as a plain failure to write."""
    codes = apsw.SQLITE_FULL, apsw.SQLITE_IOERR_WRITE, apsw.SQLITE_IOERR_SHMSIZE
    return getattr(error, "extendedresult", None) in codes


def connect(file: Path, *, is_writable: bool) -> apsw.Connection:
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE if is_writable else apsw.SQLITE_OPEN_READONLY
    connection = apsw.Connection(str(file), flags)
    connection.set_busy_timeout(5000)
    return connection


def check_format(connection: apsw.Connection, file: Path) -> bool:
    """Return whether the store is new."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application_id, version, objects = connection.execute(query).get
    if not (application_id or version or objects):
        return True
    if application_id != APPLICATION_ID:
        raise StoreError(f"{file} is not a p2node store")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{file} has format version {version}, and this p2node reads up to {FORMAT_VERSION}; upgrade it"
        )
    return False


class Disk:
    def __init__(self, file: Path, connection: apsw.Connection, *, is_durable: bool) -> None:
        self._file, self._connection = file, connection
        self.store = Store(lambda: connection, is_durable=is_durable)
        is_new = check_format(connection, file)  # Before any write, so that a file which is refused stays as it was.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'OFF'}")
        connection.execute(f"PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}")
        connection.execute("BEGIN")
        if is_new:
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            connection.execute("CREATE TABLE node_identity (node_id BLOB, cluster_id TEXT, boot_count INTEGER)")
            connection.execute("INSERT INTO node_identity VALUES (?, '', 0)", (secrets.token_bytes(ID_BITS // 8),))
        connection.execute("UPDATE node_identity SET boot_count = boot_count + 1")
        node_id, cluster_id, boot_count = connection.execute("SELECT * FROM node_identity").get
        connection.execute("COMMIT")
        self.node_id = ID(int.from_bytes(node_id))
        self.cluster_id: str = cluster_id  # Empty until the node has founded or joined a cluster.
        self.boot_count: int = boot_count

    def enter_cluster(self, cluster_id: str) -> None:
        try:
            self._connection.execute("UPDATE node_identity SET cluster_id = ?", (cluster_id,))
        except apsw.Error as error:
            raise StoreError(f"cannot write to {self._file}: {error}") from None
        self.cluster_id = cluster_id

    def open_reader(self) -> apsw.Connection:
        """A connection that can write only temporary tables. It may pass from thread to thread."""
        reader = connect(self._file, is_writable=False)
        reader.execute("PRAGMA temp_store = FILE")
        return reader


@contextmanager
def open_disk(folder: Path | None) -> Iterator[Disk]:
    """Without a folder, the store is never synced and is removed at the end."""
    is_durable = folder is not None
    with ExitStack() as stack:
        try:
            if folder is None:
                temporary = tempfile.TemporaryDirectory(prefix="p2node-", ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(temporary))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            file = folder.resolve() / STORE_FILE
            connection = stack.enter_context(closing(connect(file, is_writable=True)))
            disk = Disk(file, connection, is_durable=is_durable)
        except BlockingIOError:
            raise StoreError(f"the data directory {folder} is in use by another node") from None
        except FileExistsError:
            raise StoreError(f"cannot use {folder} as a data directory: it is a file") from None
        except (OSError, apsw.Error) as error:
            cause = getattr(error, "strerror", None) or error
            hint = "; its disk may be out of space" if _lacks_space(error) else ""
            raise StoreError(
                f"cannot use {folder or 'a temporary folder'} as a data directory: {cause}{hint}"
            ) from None
        try:
            yield disk
        except Halt as halt:
            if not _lacks_space(halt.__cause__):
                raise
            advice = "; all that was acknowledged is kept, so make room and start the node again" if is_durable else ""
            raise Halt(f"{halt}; the disk of {folder} may be out of space{advice}") from None
