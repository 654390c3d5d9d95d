from random import Random

import pytest

from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.packing import unpack
from dbops.storage.batches import BATCH_BYTES, packed_batches


@pytest.mark.parametrize("seed", range(20))
def test_batches_keep_every_row_in_order_and_stay_small(seed):
    random = Random(seed)
    sizes = random.choices(
        [1, 500, 30_000, 200_000], [1000, 200, seed, seed // 4], k=random.choice([0, 1, 16, 32, 900])
    )
    rows = [(i, b"x" * size) for i, size in enumerate(sizes)]
    batches = list(packed_batches(rows))
    assert [row for batch in batches for row in unpack(batch)] == rows
    assert all(unpack(batch) and len(batch) <= 2 * BATCH_BYTES for batch in batches)


def test_a_row_that_fits_no_frame_names_the_limit():
    with pytest.raises(SqlError, match="24 MiB"):
        list(packed_batches([(1,), (bytes(MAX_ROW_BYTES),)]))
