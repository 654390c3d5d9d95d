"""INSERT ... SELECT at the data. Each site makes its rows into stored rows, and each fragment's leader slices."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from dbops.executor.key_makers import KeyMaker
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Target
from dbops.model.catalog import read_schema
from dbops.model.errors import SqlError
from dbops.model.schema import quote
from dbops.storage.batches import joined
from dbops.storage.spool import Spool
from dbops.syntax.rowids import is_counted
from dbops.txn import slices
from dbops.txn.edits import Edit, guesses_of

KEYS_PER_SITE = 2**24
NO_KEY = "a row leaves out its key, which a site cannot generate"
_AT_ONCE = 2000


class Insertion(NamedTuple):
    write: RemoteWrite  # Its SQL inserts one row of the query's.
    floor: int  # Of the hidden keys that were taken for it.
    seed: int


def stored_rows(insertion: Insertion, origin: int, rows: Iterable[Any]) -> Iterator[Any]:
    """With their defaults, affinities, generated columns and keys, once they have passed the constraints."""
    write, rows = RemoteWrite(*insertion.write), iter(rows)
    bench = write.workbench(Random(insertion.seed + origin))
    table = bench.target.table
    maker = bench.maker = KeyMaker(table, insertion.floor + origin * KEYS_PER_SITE) if is_counted(table) else None
    with bench.scratch:
        while some := list(islice(rows, _AT_ONCE)):
            bench.execute(write.sql, some, many=True)
            if maker and maker.count and table.key:
                raise SqlError(NO_KEY)
            yield from bench.checked_images(lists_rows=True).new_rows
            bench.scratch.connection.execute(f"DELETE FROM {quote(bench.target.table.name)}")
            if maker:
                maker.floor += len(some)


def assemble(insertion: Insertion, batches: Iterable[bytes]) -> tuple[Spool, int]:
    """The slices that one fragment's stored rows make, and their largest counted key. Each guesses that its keys are
    free.
    """
    target = Target(*read_schema(RemoteWrite(*insertion.write).schema).tables)
    largest = [0]

    def pieces() -> Iterator[slices.Packed]:
        for rows in joined(batches, slices.SLICE_BYTES * 3 // 4):
            if is_counted(target.table):
                largest.append(max(row[target.key[0]] for row in rows))
            # If a key is there twice, the rows before the second go ahead, so that its guess is found wrong.
            for run in _until_repeat(rows, target.lock_keys(rows)):
                edit = Edit(target.table, 0, (), run, list(map(target.key_of, run)))
                yield from slices.cut(guesses_of([edit]), [(0, edit)])

    return slices.spooled(pieces()), max(largest)


def _until_repeat(rows: list[Any], keys: Sequence[bytes]) -> list[list[Any]]:
    if len(set(keys)) == len(keys):
        return [rows]
    firsts: dict[bytes, int] = {}
    repeat = next(at for at, key in enumerate(keys) if firsts.setdefault(key, at) != at)
    return [rows[:repeat], rows[repeat:]]
