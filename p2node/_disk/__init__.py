"""A node's data directory: one SQLite file, which also says who the node is."""

from p2node._disk.directory import Disk, open_disk
from p2node._disk.store_file import APPLICATION_ID, FORMAT_VERSION, STORE_FILE, connect, read_format

__all__ = ["APPLICATION_ID", "FORMAT_VERSION", "STORE_FILE", "Disk", "connect", "open_disk", "read_format"]
