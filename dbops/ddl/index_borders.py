"""Where the fragments of a large new index start. In one fragment, most entries would only be moved again."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from dbops.cluster.placer import hosts
from dbops.model import positions
from dbops.model.errors import as_sql_errors
from dbops.model.needs import Attempt, Fetch, Read, Steps, Work
from dbops.model.packing import unpack
from dbops.model.schema import Index, Table
from dbops.storage.changes import Row
from dbops.storage.layout import shape_of
from dbops.storage.samples import Part, Sampling
from dbops.txn import index_values
from dbops.txn.index_entries import entries_of, table_for

_LEAST_ENTRIES = 2000  # For each fragment.
_SAMPLE_ROWS = 61  # Likewise. A prime, so that its steps seldom match a period in the rows.
_BORDER_BYTES = 64


def sample_of(attempt: Attempt, table: Table) -> Steps[list[Part]]:
    parts, groups = list[Part](), attempt.catalog.fragments_of(table)

    def take(batch: bytes) -> None:
        parts.extend(Part(*part) for part in unpack(batch))

    if groups:
        scan = Sampling(shape_of(table), _SAMPLE_ROWS * most_fragments(attempt, table) // len(groups) + 1)
        yield Fetch([Read(group, (), scan, take) for group in groups], is_last=True)
    return parts


def first_starts(attempt: Attempt, table: Table, index: Index, parts: Sequence[Part]) -> Steps[list[bytes]]:
    most = most_fragments(attempt, table)
    if not index.entries or most < 2 or sum(part.rows for part in parts) < 2 * _LEAST_ENTRIES:
        return [b""]
    starts: list[bytes] = yield Work(partial(_estimated_starts, table, index, parts, most))
    return starts


def most_fragments(attempt: Attempt, table: Table) -> int:
    count = len(hosts(attempt.catalog))
    return min(count, table.max_nodes or count)


def _estimated_starts(table: Table, index: Index, parts: Sequence[Part], most: int) -> list[bytes]:
    """A sample's long values are cut short, so a term may fail on them."""
    weights = list[tuple[Row, float]]()
    for rows, _, sample, _ in parts:
        with as_sql_errors():
            entries = entries_of(table, index, index_values.evaluable(table, index, sample))
        weights += [(entry, rows / len(sample)) for entry in entries]
    return even_starts(table_for(table, index, index.entries), weights, most)


def even_starts(target: Table, weights: Sequence[tuple[Row, float]], most: int) -> list[bytes]:
    """`weights` has some entries, each with how many it stands for."""
    weighted = sorted((positions.position(target, entry)[:_BORDER_BYTES], weight) for entry, weight in weights)
    *below, total = accumulate([weight for _, weight in weighted], initial=0.0)
    count, starts = min(most, int(total / _LEAST_ENTRIES)), {0: b""}
    for (place, _), before in zip(weighted, below, strict=True):
        starts.setdefault(int(before * count / total), place)
    return sorted(set(starts.values()))
