"""The data directories of stopped nodes, opened only for reading."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import apsw

from dbops.model.catalog import Catalog, read_catalog
from elements.codec import decode
from elements.values import ID, Row
from p2node._backup.contents import BackupError
from p2node._disk import STORE_FILE, connect, read_format


class StoppedNode:
    def __init__(self, folder: Path, connection: apsw.Connection) -> None:
        self.folder, self.connection = folder, connection
        if not read_format(connection, folder / STORE_FILE):
            raise BackupError(f"{folder} holds no data")
        node_id, self.cluster_id = connection.execute("SELECT node_id, cluster_id FROM node_identity").get
        self.id = ID(int.from_bytes(node_id))
        if not (kept := list(self.rows("catalog"))):
            raise BackupError(f"the node of {folder} never joined a database")
        self.address: str = kept[0][0]
        self.catalog: Catalog = read_catalog(kept[0][2])

    def rows(self, table: str) -> Iterator[Row]:
        """Of one of the database's durable rule tables."""
        for (row,) in self.connection.execute("SELECT row FROM durable_rows WHERE name = ?", (f"db::{table}",)):
            yield decode(row)


@contextmanager
def open_stopped(folder: Path) -> Iterator[StoppedNode]:
    file = folder / STORE_FILE
    with ExitStack() as stack:
        try:
            if not file.is_file():
                raise BackupError(f"{folder} is not a data directory: it has no {STORE_FILE}")
            if (folder / "lock").exists():
                fcntl.flock(stack.enter_context((folder / "lock").open()), fcntl.LOCK_SH | fcntl.LOCK_NB)
            node = StoppedNode(folder, stack.enter_context(closing(connect(file, is_writable=False))))
        except BlockingIOError:
            raise BackupError(f"the data directory {folder} is in use; stop its node first") from None
        except (OSError, apsw.Error) as error:
            raise BackupError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
        yield node
