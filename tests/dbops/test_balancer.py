"""The balancer and changes of membership, on simulated nodes."""

import random

import pytest

from p2node._bench.balance.runs import Run, busiest_share
from tests.dbops.clusters import cluster, request, settle


def spread(db, table="t"):
    query = 'SELECT node, sum("rows") FROM p2_replicas WHERE table_name = ? GROUP BY node'
    return dict(db.execute(query, (table,)).fetchall())


def skew(db):
    loads = spread(db).values()
    return max(loads) * len(loads) / sum(loads)


def fragment_count(db):
    return db.execute("SELECT count(DISTINCT fragment) FROM p2_replicas WHERE table_name = 't'").fetchone()[0]


def fill(db, count, options="PARTITION BY RANGE (k)"):
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY) {options}")
    db.executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(count)])


def test_a_table_spreads_and_its_fragments_are_retired_when_it_empties():
    sim, db = cluster(5)
    fill(db, 5000, "PARTITION BY RANGE (k) WITH (replicas = 1)")
    settle(sim, "n0")
    assert len(spread(db)) == 5 and skew(db) <= 1.5
    moves = sim.watch("db::moved")
    sim.run(60)
    assert not moves
    db.execute("DELETE FROM t WHERE k > 10")
    settle(sim, "n0")
    assert fragment_count(db) == 1 and sum(spread(db).values()) == 11


def test_colocated_rows_move_together():
    sim, db = cluster(4)
    fill(db, 2000)
    db.execute("CREATE TABLE u (k INTEGER, note) PARTITION BY RANGE (k) WITH (colocate = 't')")
    db.execute("INSERT INTO u SELECT k, 'x' FROM t")
    settle(sim, "n0")
    assert spread(db) == spread(db, "u") and fragment_count(db) == 4
    assert db.execute("SELECT count(*) FROM u WHERE k = 1500").fetchone() == (1,)


def test_a_table_that_cannot_be_evened_out_still_settles():
    sim, db = cluster(4)
    rng = random.Random(1)
    db.execute("CREATE TABLE t (k, n) PARTITION BY RANGE (k) WITH (replicas = 1)")
    db.executemany(
        "INSERT INTO t VALUES (?, ?)", [(rng.choice([50, 50, 50, rng.randrange(99)]), n) for n in range(4000)]
    )
    settle(sim, "n0")
    moves = sim.watch("db::moved")
    sim.run(120)
    assert not moves and sum(spread(db).values()) == 4000


def test_options_change_while_the_table_is_in_use():
    sim, db = cluster(5)
    fill(db, 3000)
    db.execute("ALTER TABLE t SET (replicas = 2, max_nodes = 3)")
    assert db.execute("SELECT count(*) FROM t").fetchone() == (3000,)
    settle(sim, "n0")
    loads = spread(db)
    assert len(loads) == 3 and sum(loads.values()) == 6000 and skew(db) <= 1.5


def test_the_founder_leaves_with_the_only_copy():
    sim, db = cluster(3)
    fill(db, 2000, "WITH (replicas = 1)")
    assert request(db, "p2Leave")["done"] == 0
    sim.run(2)
    assert sim.table("n0", "node") == []
    settle(sim, "n1")
    other = sim.connect("n1")
    assert other.execute("SELECT count(*), nodes FROM t, p2_cluster").fetchone() == (2000, 2)


def test_the_last_node_cannot_leave():
    assert "no other live member" in request(cluster(1)[1], "p2Leave")["failed"]


def test_forgetting_replaces_copies_at_once_and_loses_rows_only_by_force():
    sim, db = cluster(5)
    fill(db, 100, "")
    db.execute("CREATE TABLE single (k INTEGER PRIMARY KEY) WITH (replicas = 1)")
    db.execute("CREATE TABLE pair (k INTEGER PRIMARY KEY) WITH (replicas = 2)")
    for table in "single", "pair":
        db.execute(f"INSERT INTO {table} SELECT k FROM t")
    settle(sim, "n0")
    lost = spread(db, "single")["n4"]
    assert "is live" in request(db, "p2Forget", "n4", False)["failed"]
    sim.crash("n4")
    assert "no member n9" in request(db, "p2Forget", "n9", False)["failed"]
    assert "single, pair" in request(db, "p2Forget", "n4", False)["failed"]
    assert request(db, "p2Forget", "n4", True)["done"] == 0
    settle(sim, "n0", within_s=30)
    counts = "SELECT (SELECT count(*) FROM t), (SELECT count(*) FROM pair), (SELECT count(*) FROM single)"
    assert db.execute(counts).fetchone() == (100, 100, 100 - lost)
    sim.restart("n4")
    sim.run(10)
    settle(sim, "n0")
    assert sim.connect("n4").execute(counts).fetchone() == (100, 100, 100 - lost)


def test_moves_under_way_are_listed():
    sim, db = cluster(4, bandwidth=50_000)
    fill(db, 8000)
    moving = sim.watch("db::startMove")
    sim.run(30, until=lambda: any(seen.fields[3].name == "db::shift" for seen in moving))
    assert db.execute("SELECT table_name, kind FROM p2_moves WHERE kind = 'rows'").fetchall() == [("t", "rows")]


@pytest.mark.soak
def test_a_sliding_window_keeps_its_bound():
    """Its first fragment is emptied and at once reused, before every node has heard that it is free."""
    assert Run(1, 8, "hotspot", 2000, is_balanced=True).worst_ratio <= 4.24


@pytest.mark.soak
@pytest.mark.parametrize("workload", ["zipfian", "hotspot", "adversary"])
def test_the_papers_bounds_hold(workload):
    run = Run(2, 6, workload, 2000, is_balanced=True)
    assert run.worst_ratio <= 4.24 and run.settled_skew <= 1.5 and run.cost <= 3


@pytest.mark.soak
def test_a_small_busy_range_is_shared():
    assert busiest_share(2, minds_heat=True) <= 1 / 3


def test_a_write_whose_fragment_retires_unanswered_is_not_repeated():
    sim, db = cluster(3)
    sim.add("edge", join="n0", defines={"HOLDS_REPLICAS": False})
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v DEFAULT 0) PARTITION BY RANGE (k)")
    db.executemany("INSERT INTO t (k) VALUES (?)", [(k,) for k in range(900)])
    settle(sim, "n0")
    stored = sim.watch("db::store")
    pending = sim.submit("edge", "UPDATE t SET v = v + 1 WHERE k = 0")
    sim.run(until=lambda: stored)
    sim.partition(["edge"])
    db.execute("DELETE FROM t WHERE k BETWEEN 1 AND 850")
    settle(sim, "n0")
    sim.heal()
    sim.run(until=lambda: pending.done)
    assert db.execute("SELECT v FROM t WHERE k = 0").fetchone() == (1,)


def test_learners_do_not_count_as_copies_when_forgetting():
    sim, db = cluster(5, bandwidth=20_000)
    fill(db, 200, "WITH (replicas = 1, fragments = 1)")
    (holder,) = spread(db)
    db.execute("ALTER TABLE t SET (replicas = 3)")
    sim.crash(holder)
    assert "rows of t" in request(db, "p2Forget", holder, False)["failed"]


@pytest.mark.soak
@pytest.mark.parametrize("keys", [100, 400, 800])
def test_steady_reads_do_not_keep_rows_moving(keys):
    sim, db = cluster(4)
    fill(db, 2000, "PARTITION BY RANGE (k) WITH (replicas = 1)")
    rng, moves = random.Random(1), sim.watch("db::moved")
    while sim.now < 240:
        db.execute("SELECT * FROM t WHERE k = ?", (rng.randrange(keys),))
        sim.run(0.03)
    assert [seen for seen in moves if seen.time > 150] == []


def test_a_node_leaves_a_fragment_that_is_never_free_of_locks():
    sim, db = cluster(2, latency=(0.02, 0.04))
    fill(db, 8, "WITH (fragments = 1)")
    db.execute("ALTER TABLE t ADD COLUMN n DEFAULT 0")
    ((leader,),) = db.execute("SELECT node FROM p2_replicas WHERE table_name = 't' AND role = 'leader'")
    other, leaving = "n1" if leader == "n0" else "n0", sim.connect(leader)
    leaving.send("p2Leave", leader, leaving.address, 1)
    writes, deadline = [], sim.now + 20
    while sim.table(leader, "node"):
        assert sim.now < deadline
        if sum(not write.done for write in writes[-50:]) < 6:
            writes.append(sim.submit(other, "UPDATE t SET n = n + 1 WHERE k = 0"))
        sim.run(0.01)
    sim.run(5)
    assert [write.error for write in writes if write.error] == []
    assert sim.connect(other).execute("SELECT n FROM t WHERE k = 0").fetchall() == [(len(writes),)]
