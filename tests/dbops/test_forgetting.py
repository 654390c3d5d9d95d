"""A node forgets the long texts and values of statements that have ended."""

import gc
import tracemalloc

import pytest

from dbops.model.needs import Attempt
from tests.dbops.clusters import cluster

SIZE = 200_000


@pytest.fixture(scope="module")
def db():
    _, db = cluster(1)
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 1)")
    return db


@pytest.mark.parametrize(
    ("sql", "value"),
    [
        ("SELECT v FROM t WHERE k = ?", "{}"),
        ("SELECT v FROM t WHERE k = ? /* {} */", "1"),
        ("SELECT v FROM t WHERE k = ? AND v < '{}'", "1"),
        ("SELECT v FROM t WHERE k > ? AND k < '{}' || ''", "1"),
        ("SELECT v FROM t WHERE v < ? /* {} */ ORDER BY k LIMIT 1", "1"),
        ("UPDATE t SET v = length('{}') WHERE k = ?", "1"),
        ("UPDATE t SET v = ? /* {} */", "1"),
        ("SELECT * FROM pragma_table_info(?)", "{}"),
        ("PRAGMA cache_size = '{}'", None),
    ],
)
def test_long_statements_are_not_kept(db, sql, value):
    def held_after(numbers):
        for number in numbers:
            digits = f"{len(sql)}0{number}".ljust(SIZE, "1")
            db.execute(sql.format(digits), [value.format(digits)] if value else []).fetchall()
        gc.collect(1)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after([1])
        assert held_after(range(2, 10)) - before < 4 * SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("column", ["up", "up REFERENCES t"])
def test_a_batch_of_rows_does_not_wait_for_the_collector(db, column):
    db.executescript(f"DROP TABLE IF EXISTS u; CREATE TABLE u ({column}, v)")
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        db.executemany("INSERT INTO u VALUES (1, ?)", [(n,) for n in range(2000)])
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, Attempt)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
