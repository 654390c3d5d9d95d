"""A restore reads many rows at a time, and still holds few bytes."""

import pytest

from dbops.model.packing import unpack
from p2node._backup.batches import batches_of


@pytest.mark.parametrize("sizes", [[1] * 45_000, [10_000] * 600, [1] * 700 + [3 * 2**20] * 6 + [1] * 700, []])
def test_batches_have_all_rows_and_fit_a_request(sizes):
    rows, unsent = [(at, bytes(size)) for at, size in enumerate(sizes)], []

    def read():
        for row in rows:
            unsent.append(row)
            yield row

    sent = []
    for batch in batches_of(read(), max(sizes, default=0)):
        assert sum(len(blob) for _, blob in unsent) <= 12 * 2**20
        assert list(unpack(batch.packed)) == batch.rows
        assert len(batch.rows) == 1 or (len(batch.packed) <= 2**21 and len(batch.rows) <= 20_000)
        sent += batch.rows
        del unsent[: len(batch.rows)]
    assert sent == rows
