"""A node's copies of the REPLICATED tables that it reads. Each read still asks the leader whether its copy is good."""

from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from dbops.executor.scratch import Scratch
from dbops.model.catalog import Catalog
from dbops.model.needs import SHARED, WHOLE, Lock, Read
from dbops.model.packing import length
from dbops.planner.accesses import Access
from dbops.storage.scans import Scan

_MAX_TABLE_BYTES = 8 * 2**20
_MAX_BYTES = 32 * 2**20
_MAX_COPIES = 256


class _Copy(NamedTuple):
    version: int
    batches: list[bytes]
    size_bytes: int


class CachedTables:
    def __init__(self) -> None:
        # By group and scan, so a copy has the columns that were asked for. None: too large to keep.
        self._copies: OrderedDict[tuple[int, Scan], _Copy | None] = OrderedDict()

    def visit(self, catalog: Catalog, access: Access, scratch: Scratch) -> "Visit | None":
        """None if the table is better read as any other."""
        key = catalog.fragments_of(access.table)[0], Scan((access.shape,), access.unfiltered.sql)
        if key in self._copies and self._copies[key] is None:
            return None
        return Visit(self, key, self._copies.get(key), scratch, access.insert)

    def keep(self, key: tuple[int, Scan], copy: _Copy | None) -> None:
        self._copies[key] = copy
        self._copies.move_to_end(key)
        size_bytes = sum(kept.size_bytes for kept in self._copies.values() if kept)
        while size_bytes > _MAX_BYTES or len(self._copies) > _MAX_COPIES:
            oldest = self._copies.popitem(last=False)[1]
            size_bytes -= oldest.size_bytes if oldest else 0


class Visit:
    """One statement's read of one table."""

    def __init__(
        self, tables: CachedTables, key: tuple[int, Scan], copy: _Copy | None, scratch: Scratch, insert: str
    ) -> None:
        self._tables, self._key, self._copy = tables, key, copy
        self._sink, self._load = scratch.sink(insert), partial(scratch.load_batches, insert)
        self._batches: list[bytes] = []
        self._size_bytes = 0
        self.read = Read(key[0], [Lock(WHOLE, SHARED)], key[1], self._take, False, copy.version if copy else None)

    def _take(self, batch: bytes) -> None:
        self._size_bytes += len(batch)
        if self._size_bytes <= _MAX_TABLE_BYTES:
            self._batches.append(batch)
        self._sink(batch)

    def finish(self, version: int) -> None:
        copy = self._copy
        if copy is None or copy.version != version or self._batches:
            fits = self._size_bytes <= _MAX_TABLE_BYTES
            copy = _Copy(version, self._batches, self._size_bytes) if fits else None
        else:
            for batch in copy.batches:
                self._load([batch], length(batch), len(batch))
        self._tables.keep(self._key, copy)
