"""INSERT ... SELECT at the data. Each site makes its rows into stored rows, and each fragment's leader a change."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Target
from dbops.model.catalog import read_schema
from dbops.model.needs import MAX_CHANGE_BYTES
from dbops.model.packing import unpack
from dbops.model.schema import quote
from dbops.txn.edits import Edit, TooLarge, images_of
from dbops.txn.requests import RowImages

KEYS_PER_SITE = 2**24
_AT_ONCE = 2000


class Insertion(NamedTuple):
    write: RemoteWrite  # Its SQL inserts one row of the query's.
    first_key: int
    seed: int


def stored_rows(insertion: Insertion, origin: int, rows: Iterable[Any]) -> Iterator[Any]:
    """With their defaults, affinities, generated columns and keys, once they have passed the constraints."""
    write, rows = RemoteWrite(*insertion.write), iter(rows)
    bench = write.workbench(Random(insertion.seed + origin))
    bench.first_key = insertion.first_key + origin * KEYS_PER_SITE
    with bench.scratch:
        while some := list(islice(rows, _AT_ONCE)):
            bench.execute(write.sql, some, many=True)
            yield from bench.checked_images(lists_rows=True).new_rows
            bench.scratch.connection.execute(f"DELETE FROM {quote(bench.target.table.name)}")
            bench.first_key += len(some)


def assemble(insertion: Insertion, batches: Iterable[bytes]) -> RowImages | None:
    """The change that one fragment's stored rows make. None if two of them have one key."""
    target = Target(*read_schema(RemoteWrite(*insertion.write).schema).tables)
    rows: list[Sequence[Any]] = []
    size_bytes = 0
    for batch in batches:
        if (size_bytes := size_bytes + len(batch)) > MAX_CHANGE_BYTES:
            raise TooLarge
        rows += unpack(batch)
    if len(set(target.lock_keys(rows))) < len(rows):
        return None
    return images_of([Edit(target.table, 0, (), rows, list(map(target.key_of, rows)))])
