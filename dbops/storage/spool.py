"""Batches of rows from several origins, held until they are known to be complete."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, Self

import apsw

from dbops.model.errors import as_sql_error
from dbops.model.needs import Columns, Rows, Steps
from dbops.model.packing import length, unpack
from dbops.storage.batches import BATCH_BYTES, Batcher, joined
from dbops.storage.room import Room
from elements.state.sqlite import temporary

_MEMORY_BYTES = 4 * BATCH_BYTES


class Spool:
    """Holds a few batches in memory, and the rest in a temporary file."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._batches: dict[int, list[bytes | int]] = {}  # Each batch, or its place in the file.
        self._row_counts: Counter[int] = Counter()
        self._file: apsw.Connection | None = None

    def add(self, batch: bytes, origin: int = 0) -> None:
        self.size_bytes += len(batch)
        self._row_counts[origin] += length(batch) if batch else 0
        self._batches.setdefault(origin, []).append(batch if self.size_bytes <= _MEMORY_BYTES else self._spill(batch))

    def _spill(self, batch: bytes) -> int:
        try:
            if self._file is None:
                self._file, self._room = temporary(), Room()
                self._file.execute("CREATE TABLE batches (batch BLOB)")
            self._room.require()
            place: int = self._file.execute("INSERT INTO batches VALUES (?) RETURNING rowid", (batch,)).get
            return place
        except apsw.Error as error:
            raise as_sql_error(error) from None

    @property
    def origins(self) -> list[int]:
        return sorted(self._batches)

    @property
    def row_count(self) -> int:
        return sum(self._row_counts[origin] for origin in self._batches)

    def only(self, origins: Collection[int] | None) -> Self:
        if origins is not None:
            self._batches = {origin: self._batches[origin] for origin in origins if origin in self._batches}
        return self

    def count(self, origins: Collection[int] | None) -> int:
        return sum(len(self._batches.get(origin, ())) for origin in (self._batches if origins is None else origins))

    def batches(self, origins: Collection[int] | None = None) -> Iterator[bytes]:
        """By origin and not by arrival, so that a sum of reals comes out the same each time."""
        for origin in self.origins if origins is None else origins:
            for batch in self._batches.get(origin, ()):
                if isinstance(batch, int):
                    assert self._file
                    ((batch,),) = self._file.execute("SELECT batch FROM batches WHERE rowid = ?", (batch,))
                assert isinstance(batch, bytes)
                yield batch

    def stream(self, names: Sequence[str]) -> Steps[None]:
        yield Columns(names)
        for are_large, batches in groupby(self.batches(), lambda batch: len(batch) > BATCH_BYTES // 2):
            if are_large:
                yield from (Rows(unpack(batch), batch) for batch in batches)
            else:
                yield from (Rows(rows) for rows in joined(batches, BATCH_BYTES))


def read_ahead(rows: Iterator[Any]) -> Iterable[Sequence[Any]]:
    """Reads all the rows now, and gives them in batches later."""
    if (first := next(rows, None)) is None:
        return ()
    batcher, spool = Batcher(chain([first], rows)), Spool()
    batch = batcher.take()
    for more in batcher.packed():
        spool.add(more)
    return chain([batch], map(unpack, spool.batches()))
