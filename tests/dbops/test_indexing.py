"""An index inside the fragments is built a chunk at a time, while writes go on."""

import random

import pytest

from dbops.storage import indexing
from tests.dbops.clusters import cluster, settle
from tests.support import one_sqlite


def stored_objects(sim, name):
    query = "SELECT type, count(*) FROM sqlite_master WHERE name GLOB 'rows_*' GROUP BY type"
    return dict(sim._host(name)._disk().execute(query))


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 30))])
def test_a_build_survives_writes_changes_and_restarts(seed, monkeypatch):
    monkeypatch.setattr(indexing, "CHUNK_BYTES", 20)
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
    assert not sim.errors


@pytest.mark.parametrize(("sql", "left"), [("DROP INDEX by_v", {"table": 1}), ("DROP TABLE t", {})])
def test_a_build_that_is_no_longer_wanted_leaves_nothing(sql, left, monkeypatch):
    monkeypatch.setattr(indexing, "CHUNK_BYTES", 1)
    sim, db = cluster(1)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) REPLICATED")
    db.executemany("INSERT INTO t VALUES (?, 0)", [(k,) for k in range(5000)])
    db.execute("CREATE INDEX by_v ON t (v)")
    assert "trigger" in stored_objects(sim, "n0")
    db.execute(sql)
    assert stored_objects(sim, "n0") == left
