"""Putting more rows in the order of their keys than memory holds."""

from collections.abc import Iterator, Sequence
from typing import Any

from dbops.model.packing import items_of, length
from dbops.storage.batches import execute_rows, marks
from elements.state.sqlite import temporary


class Sorter:
    def __init__(self, width: int, key: Sequence[int], collations: Sequence[str]) -> None:
        self._order = ", ".join(f"c{at:d} COLLATE {each}" for at, each in zip(key, collations, strict=True))
        self._insert, self._file = f"INSERT INTO unsorted VALUES {marks(width)}", temporary()
        self._file.execute(
            f"PRAGMA cache_size = -16000; CREATE TABLE unsorted ({', '.join(f'c{at}' for at in range(width))})"
        )
        self.count = 0

    def add(self, batch: bytes) -> None:
        execute_rows(self._file, self._insert, items_of(batch))
        self.count += length(batch)

    def rows(self, *, one_for_each_key: bool = False) -> Iterator[Any]:
        grouping = f"GROUP BY {self._order}" if one_for_each_key else ""
        return self._file.execute(f"SELECT * FROM unsorted {grouping} ORDER BY {self._order}")

    def close(self) -> None:
        self._file.close(force=True)
