"""Provisional changes under faults. Slices are tiny here, so that nearly every write is staged."""

from random import Random

import pytest

from dbops.executor import updates
from dbops.storage import batches, copies, pacing
from dbops.txn import slices
from tests.dbops.clusters import cluster, settle
from tests.dbops.faults import test_faults
from tests.dbops.faults.invariants import compare_copies
from tests.dbops.test_provisional import leftovers

NAMES = ["n0", "n1", "n2"]
ROWS = 120


def soak(quick, count):
    return [seed if seed in quick else pytest.param(seed, marks=pytest.mark.soak) for seed in range(count)]


@pytest.mark.parametrize("seed", soak([], test_faults.SEEDS // 5))
def test_history_is_strictly_serializable_with_every_write_staged(seed, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 20)
    monkeypatch.setattr(test_faults, "TRANSIENT", f"{test_faults.TRANSIENT} overlay toSettle")
    assert any(operation.pending.error is None for operation in test_faults.run(seed))


@pytest.fixture
def counters(monkeypatch, seed):
    """Every row of `t` has the same `n` after any whole transaction."""
    monkeypatch.setattr(slices, "SLICE_BYTES", 200)
    monkeypatch.setattr(batches, "BATCH_BYTES", 100)
    monkeypatch.setattr(updates, "_FEW_ROWS", 5)
    monkeypatch.setattr(pacing.Traffic, "is_busy", lambda *_: seed % 5 < 3)
    monkeypatch.setattr(copies, "CHUNK_BYTES", 100)
    monkeypatch.setattr("dbops.storage.transfers.Place.__new__.__defaults__", (None, 0, 100, None, 9e9))
    monkeypatch.setattr("dbops.storage.transfers._LEAST_BYTES", 100)
    sim, db = cluster(3, seed, defines={"BALANCE": False, "BACKLOG_BYTES": 100})
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY, n) WITH (fragments = {1 + seed % 2})")
    db.executescript("CREATE TABLE keys (k INTEGER PRIMARY KEY)" + "; CREATE INDEX by_n ON t (n)" * (seed % 4 > 1))
    db.executemany("INSERT INTO keys VALUES (?)", [(k,) for k in range(ROWS)])
    db.execute("INSERT INTO t SELECT k, 0 FROM keys")
    sim.run(until=lambda: not any(memos(sim, name, "staged") for name in NAMES))
    settle(sim, "n0")
    return sim


def memos(sim, name, kind):
    return [memo for memo in sim.table(name, "db::memo") if memo[2] == kind]


def leading(sim, kind):
    """A node that leads a group with such a memo."""
    for name in NAMES:
        led = {group for _, group, _ in sim.table(name, "db::serving")}
        if any(memo[1] in led for memo in memos(sim, name, kind)):
            return name
    return None


def check_whole(sim, values):
    settle(sim, "n0")
    ((n, count),) = sim.connect("n1", autocommit=True).execute("SELECT n, count(*) FROM t GROUP BY n").fetchall()
    assert (n in values, count) == (True, ROWS)
    for value in range(3):  # By the index, if there is one.
        found = sim.connect("n1", autocommit=True).execute("SELECT k FROM t WHERE n = ?", (value,)).fetchall()
        assert len(found) == ROWS * (value == n)
    sim.run(5)
    compare_copies(sim, NAMES)
    assert leftovers(sim, NAMES) == []


FROM_0_TO_2 = [  # Between them, they have every kind of patch.
    ["UPDATE t SET n = n + 1", "UPDATE t SET n = n + 1"],
    ["UPDATE t SET n = 1 WHERE k % 2", "DELETE FROM t", "INSERT INTO t SELECT k, 2 FROM keys"],
    ["UPDATE t SET n = 2 WHERE k >= 0", "DELETE FROM t WHERE k % 2", "INSERT INTO t SELECT k, 2 FROM keys WHERE k % 2"],
]


@pytest.mark.parametrize("kind", ["staged", "settling"])
@pytest.mark.parametrize("seed", soak([0, 7], 24))
def test_a_leader_that_dies_halfway_leaves_all_or_nothing(counters, seed, kind):
    sim, random = counters, Random(seed)
    write = sim.submit(random.choice(NAMES), FROM_0_TO_2[seed % 3])
    assert sim.run(until=lambda: leading(sim, kind))
    victim = leading(sim, kind)
    sim.run(random.uniform(0, 0.03))
    sim.crash(victim)
    seen = set()
    for _ in range(15):
        at = random.choice([name for name in NAMES if name != victim])
        read = sim.submit(at, "SELECT count(DISTINCT n), max(n) FROM t")
        sim.run(until=lambda read=read: read.done)
        seen.update(read.rows)
    assert seen <= {(1, 0), (1, 2)}
    sim.restart(victim)
    check_whole(sim, [2] if kind == "settling" or (write.done and not write.error) else [0, 2])


@pytest.mark.parametrize("seed", soak([1], 30))
def test_a_snapshot_that_is_copied_while_slices_settle_comes_out_right(counters, seed):
    sim = counters
    away = next(name for name in NAMES if not any(g == 1 for _, g, _ in sim.table(name, "db::serving")))
    gateway = next(name for name in NAMES if name != away)
    sim.partition([away], [name for name in NAMES if name != away])
    sim.run(8)
    db = sim.connect(gateway)
    for sql in FROM_0_TO_2[seed % 3]:
        db.execute(sql)
    sim.run(1)
    sim.heal()
    assert sim.run(until=lambda: sim.table(away, "db::fetching"))
    sim.run(Random(seed).uniform(0, 0.05))
    db.commit()
    check_whole(sim, [2])


@pytest.mark.parametrize("seed", [0])
def test_nobody_sees_a_commit_half_applied(counters):
    sim = counters
    stale = [sim.connect(name, autocommit=True, reads="stale") for name in NAMES]
    snapshot = sim.connect("n2", autocommit=True)
    snapshot.execute("BEGIN READ ONLY")
    assert snapshot.execute("SELECT DISTINCT n FROM t").fetchall() == [(0,)]
    for n, reader in enumerate([*stale, sim.connect("n1", autocommit=True)]):
        sim.submit("n0", "UPDATE t SET n = n + 1")
        assert sim.run(until=lambda: all(any(memo[4][0] for memo in memos(sim, at, "staged")) for at in NAMES))
        assert reader.execute("SELECT DISTINCT n FROM t").fetchall() == [(n + 1,)]
        sim.run(1)
    assert snapshot.execute("SELECT DISTINCT n FROM t").fetchall() == [(0,)]


@pytest.mark.parametrize("seed", [1])
def test_what_a_dead_gateway_staged_is_removed(counters):
    sim = counters
    sim.connect("n2").execute("DELETE FROM t")
    assert leftovers(sim, NAMES)
    sim.crash("n2")
    sim.run(10)
    assert leftovers(sim, ["n0", "n1"]) == []
    sim.restart("n2")
    check_whole(sim, [0])
