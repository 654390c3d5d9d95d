"""Changes of a result. A batch is a packed list of [diff, packed row], so that 1 and 1.0 stay apart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import TypeAlias

from dbops.model.packing import unpack
from dbops.storage.batches import BATCH_BYTES, packed_batches
from dbops.storage.spool import Spool
from elements.state.sqlite import temporary

Change: TypeAlias = tuple[int, bytes]


def changes_in(spools: Iterable[Spool], sign: int = 1) -> Iterator[Change]:
    return ((sign * diff, row) for spool in spools for batch in spool.batches() for diff, row in unpack(batch))


def netted(changes: Iterable[Change]) -> Spool:
    """With each row once, and none whose changes cancel out. Many are added up on disk."""
    sums, rest, size_bytes = Counter[bytes](), iter(changes), 0
    for diff, row in rest:
        sums[row] += diff
        if (size_bytes := size_bytes + len(row) + 32) > 8 * BATCH_BYTES:
            with closing(temporary()) as file:
                file.execute("CREATE TABLE changes (diff, row)")
                file.executemany(
                    "INSERT INTO changes VALUES (?, ?)", chain(((n, each) for each, n in sums.items()), rest)
                )
                return _spooled(file.execute("SELECT sum(diff), row FROM changes GROUP BY row HAVING sum(diff)"))
    return _spooled((diff, row) for row, diff in sums.items() if diff)


def difference(old: Iterable[Spool], new: Spool) -> Spool:
    return netted(chain(changes_in(old, -1), changes_in([new])))


def _spooled(changes: Iterable[Change]) -> Spool:
    spool = Spool()
    for batch in packed_batches(changes):
        spool.add(batch)
    return spool
