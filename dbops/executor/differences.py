"""How two sets of rows differ, when they are too many for memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain

import apsw

from dbops.model.errors import as_sql_errors
from dbops.model.packing import pack, unpack
from dbops.storage.changes import Row
from dbops.txn import slices
from elements.state.sqlite import temporary


def differences(before: Iterable[Row], after: Iterable[Row]) -> Iterator[tuple[Sequence[Row], Sequence[Row]]]:
    """Runs of old rows, and then runs of new ones. It has read both sets when it returns."""
    file = temporary()
    for name, rows in ("before", before), ("after", after):
        file.execute(f"CREATE TABLE {name}_rows (packed BLOB)")
        file.executemany(f"INSERT INTO {name}_rows VALUES (?)", zip(map(pack, rows)))
    return _read(file)


def _read(file: apsw.Connection) -> Iterator[tuple[Sequence[Row], Sequence[Row]]]:
    with closing(file), as_sql_errors():
        gone, come = _runs(file, "before", "after"), _runs(file, "after", "before")
        yield from chain(((rows, ()) for rows in gone), (((), rows) for rows in come))


def _runs(file: apsw.Connection, own: str, other: str) -> Iterator[list[Row]]:
    rows, size_bytes, query = list[Row](), 0, f"SELECT packed FROM {own}_rows"
    if file.execute(f"SELECT 1 FROM {other}_rows LIMIT 1").get:
        query += f" EXCEPT SELECT packed FROM {other}_rows"
    for (packed,) in file.execute(query):
        rows.append(unpack(packed))
        if (size_bytes := size_bytes + len(packed)) >= 2 * slices.SLICE_BYTES:
            yield rows
            rows, size_bytes = [], 0
    if rows:
        yield rows
