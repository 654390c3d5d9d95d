"""An index inside the fragments is built a chunk at a time, while writes go on."""

import random

import apsw
import pytest

from dbops.model.schema import Index, Schema
from dbops.storage import copies, indexing, layout
from dbops.storage.changes import put_rows
from dbops.syntax.definitions import describe
from tests.dbops.clusters import cluster, settle
from tests.support import one_sqlite


def stored_objects(sim, name):
    query = "SELECT type, count(*) FROM sqlite_master WHERE name GLOB 'rows_*' GROUP BY type"
    return dict(sim._host(name)._disk().execute(query))


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 30))])
def test_a_build_survives_writes_changes_and_restarts(seed, monkeypatch):
    monkeypatch.setattr(copies, "CHUNK_BYTES", 20)
    (sim, db), oracle, rng = cluster(3, seed), one_sqlite(), random.Random(seed)
    key = ["k INTEGER PRIMARY KEY", "k TEXT COLLATE NOCASE PRIMARY KEY"][seed % 2]
    db.execute(f"CREATE TABLE t ({key}, v) REPLICATED")
    oracle.execute(f"CREATE TABLE t ({key}, v)")
    for each in db, oracle:
        each.executemany("INSERT INTO t VALUES (?, ?)", [(k, k % 7) for k in range(1500)])
        each.execute("CREATE INDEX by_v ON t (v)")
    assert stored_objects(sim, "n0") == {"table": 2, "index": 1, "trigger": 2}
    for turn in range(60):
        k = rng.randrange(1600)
        sql = rng.choice([f"REPLACE INTO t (k, v) VALUES ({k}, {turn})", f"DELETE FROM t WHERE k = {k}"])
        for each in db, oracle:
            each.execute({10: "ALTER TABLE t ADD late DEFAULT 3", 20: "CREATE INDEX two ON t (v, late)"}.get(turn, sql))
        if turn == 30:
            sim.restart("n2")
    settle(sim, "n0")
    sim.run(10)
    for name in "n0", "n1", "n2":
        assert stored_objects(sim, name) == {"table": 1, "index": 2}
        assert sim._host(name)._disk().pragma("integrity_check") == "ok"
        query = "SELECT * FROM t WHERE v >= 0 ORDER BY k"
        assert sim.connect(name, reads="stale").execute(query).fetchall() == oracle.execute(query).fetchall()
    assert not [error for error in sim.errors if "in flight" not in error.message]


@pytest.mark.parametrize(("sql", "left"), [("DROP INDEX by_v", {"table": 1}), ("DROP TABLE t", {})])
def test_a_build_that_is_no_longer_wanted_leaves_nothing(sql, left, monkeypatch):
    monkeypatch.setattr(copies, "CHUNK_BYTES", 1)
    sim, db = cluster(1)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) REPLICATED")
    db.executemany("INSERT INTO t VALUES (?, 0)", [(k,) for k in range(5000)])
    db.execute("CREATE INDEX by_v ON t (v)")
    assert "trigger" in stored_objects(sim, "n0")
    db.execute(sql)
    assert stored_objects(sim, "n0") == left


def test_a_chunk_that_is_undone_is_copied_again(monkeypatch):
    monkeypatch.setattr(copies, "CHUNK_BYTES", 20)
    store, table = apsw.Connection(":memory:"), describe(1, "t", "CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    put_rows(store, 1, layout.layout_of(table), rows := [(k, k) for k in range(100)])
    schema = Schema(tables=(table._replace(lookups=(Index((1,), ("BINARY",), False),)),))
    (lacking,) = indexing.lacking_indexes(store, schema)
    while not indexing.advance(store, *lacking):
        store.execute("BEGIN")
        indexing.advance(store, *lacking)
        store.execute("ROLLBACK")
    assert store.execute(f"SELECT * FROM {layout.find(store, 1, 1).name}").fetchall() == rows


def test_a_chunk_costs_the_same_in_a_larger_table():
    def instructions(size):
        store, table = apsw.Connection(":memory:"), describe(1, "t", "CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
        put_rows(store, 1, layout.layout_of(table), [(k, k) for k in range(size)])
        ticks = []
        store.set_progress_handler(lambda: bool(ticks.append(1)), 1000)
        indexing.empty_trash(store, layout.find(store, 1, 1))
        return len(ticks)

    assert 0 < instructions(50_000) <= 1.1 * instructions(5000)


def test_a_large_table_is_dropped_over_many_steps():
    sim, db = cluster(1)
    for _ in range(2):
        db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) REPLICATED")
        assert db.execute("SELECT count(*) FROM t").fetchall() == [(0,)]
        db.executemany("INSERT INTO t VALUES (?, zeroblob(10000))", [(k,) for k in range(2000)])
        db.execute("DROP TABLE t")
        assert stored_objects(sim, "n0")
    sim.run(10)
    assert not stored_objects(sim, "n0")
