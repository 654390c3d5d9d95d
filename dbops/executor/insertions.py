"""INSERT ... SELECT at the data. Each site makes its rows into stored rows, and each fragment's leader a change."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from dbops.executor.row_images import Target, refuse_null_keys
from dbops.model.catalog import read_schema
from dbops.model.needs import MAX_CHANGE_BYTES
from dbops.model.packing import unpack
from dbops.model.schema import quote
from dbops.storage.changes import Change, Guess, pack_changes, pack_guesses
from dbops.syntax.ambient import Ambient
from dbops.syntax.schema_clock import refuse_now
from dbops.txn.edits import TooLarge
from elements.state.sqlite import temporary

KEYS_PER_SITE = 2**24
_AT_ONCE = 2000


class Insertion(NamedTuple):
    schema: bytes  # With only the target.
    sql: str  # Inserts one row of the query's.
    first_key: int
    seed: int
    now: float


def stored_rows(insertion: Insertion, origin: int, rows: Iterable[Any]) -> Iterator[Any]:
    """With their defaults, affinities, generated columns and keys, once they have passed the constraints."""
    (table,) = read_schema(insertion.schema).tables
    target, rows, next_key = Target(table), iter(rows), insertion.first_key + origin * KEYS_PER_SITE
    with closing(temporary()) as private:
        Ambient(private, reads_clock=True).reset(insertion.now, partial(Random, insertion.seed + origin))
        private.execute(target.with_autoincrement.sql)
        if table.has_integer_key:
            private.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (table.name, next_key - 1))
        while some := list(islice(rows, _AT_ONCE)):
            private.executemany(insertion.sql, some)
            stored = private.execute(target.select, () if table.key else (next_key - 1,)).fetchall()
            refuse_null_keys(table, stored)
            refuse_now(table, stored)
            yield from stored
            private.execute(f"DELETE FROM {quote(table.name)}")
            next_key += len(stored)


def assemble(insertion: Insertion, batches: Iterable[bytes]) -> tuple[bytes, bytes] | None:
    """The guesses and the changes. None if two rows have one key."""
    target = Target(*read_schema(insertion.schema).tables)
    rows: list[Sequence[Any]] = []
    size_bytes = 0
    for batch in batches:
        if (size_bytes := size_bytes + len(batch)) > MAX_CHANGE_BYTES:
            raise TooLarge
        rows += unpack(batch)
    if len(set(target.lock_keys(rows))) < len(rows):
        return None
    guesses = pack_guesses([Guess(target.table.id, list(map(target.key_of, rows)))])
    return guesses, pack_changes([Change(target.layout, (), rows)])
