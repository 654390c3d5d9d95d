"""Bulk on 10 Mbit/s links: it is not taken for silence, and the balancer keeps its own small."""

import pytest

import p2node
from overlog import Source
from tests.dbops.clusters import cluster, settle

BANDWIDTH, MIB = 1_250_000, 2**20


def slow_cluster(options=""):
    sim, db = cluster(3, bandwidth=BANDWIDTH)
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY, v) {options}")
    settle(sim, "n0")
    return sim, sim.connect("n0", autocommit=True, timeout=120)


def upsets(sim):
    watches = {name: sim.watch(name) for name in ("db::leading", "db::up", "db::retry", "ring::gone")}
    return lambda: [name for name, seen in watches.items() if seen]


def test_both_ends_hear_of_bulk_and_tuples_keep_their_order():
    rules = "got(@To, X) :- put(@N, To, X). busy(@N, Peer) :- sys::linkBusy(@N, Peer)."
    sim = p2node.Simulation(bandwidth=1000)
    for name in "ab":
        sim.add(name, rules=Source("bulk.olg", rules))
    got, busy = sim.watch("got"), sim.watch("busy")
    sim.send("put", "a", "b", bytes(900))
    sim.send("put", "a", "b", b"")
    sim.run(5)
    assert [len(seen.fields[1]) for seen in got] == [900, 0]
    assert [(seen.time, *seen.fields) for seen in busy] == [
        (t, *ends) for t in (0.25, 0.5, 0.75) for ends in ("ab", "ba")
    ]


@pytest.mark.parametrize(("size_mib", "gateways"), [(10, ["n0"]), (5, ["n0", "n1", "n2", "n1"])])
def test_large_writes_commit_at_the_first_try(size_mib, gateways):
    sim, db = slow_cluster()
    noticed = upsets(sim)
    for k, gateway in enumerate(gateways[1:]):
        sim.submit(gateway, "INSERT INTO t VALUES (?, ?)", (k, bytes(size_mib * MIB)))
        sim.run(0.05)  # Two in one fragment clash. The younger must come second, or it is wounded.
    db.execute("INSERT INTO t VALUES (-1, ?)", (bytes(size_mib * MIB),))
    sim.run(30)
    assert not noticed()
    assert db.execute("SELECT sum(length(v)) FROM t").fetchall() == [(len(gateways) * size_mib * MIB,)]


@pytest.mark.parametrize("gateway", ["n0", "n1"])
def test_a_large_row_is_updated_under_locks_and_read_back(gateway):
    sim, _ = slow_cluster()
    db = sim.connect(gateway, timeout=120)
    noticed = upsets(sim)
    db.execute("SELECT count(*) FROM t")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, bytes(6 * MIB)) for k in range(2)])
    db.commit()
    assert [len(v) for (v,) in db.execute("SELECT v FROM t")] == [6 * MIB] * 2
    db.commit()
    assert len(db.execute("SELECT a.v FROM t a JOIN t b ON a.k = 1 - b.k").fetchall()) == 2
    assert not noticed()


def test_a_node_that_dies_in_the_middle_of_bulk_is_replaced():
    sim, _ = slow_cluster("WITH (fragments = 1)")
    (leader,) = [
        name for name in ("n0", "n1", "n2") if any(row[1] not in (0, "local") for row in sim.table(name, "db::serving"))
    ]
    sim.submit(leader, "INSERT INTO t VALUES (1, ?)", (bytes(20 * MIB),))
    sim.run(2)
    sim.crash(leader)
    write = sim.submit("n1" if leader == "n0" else "n0", "INSERT INTO t VALUES (2, 2)")
    assert sim.run(6, until=lambda: write.done)
    assert write.error is None


def test_huge_rows_are_copied_once_and_hold_up_no_read():
    sim, db = slow_cluster("WITH (replicas = 1, fragments = 1)")
    db.execute("CREATE TABLE u (k INTEGER PRIMARY KEY, v) WITH (replicas = 1, fragments = 1)")
    for table in "tu":
        db.execute(f"INSERT INTO {table} VALUES (1, ?)", (bytes(20 * MIB),))
    before = sim.bytes
    for table in "tu":
        db.execute(f"ALTER TABLE {table} SET (replicas = 3)")
    reads = []
    for k in range(60):
        reads.append(sim.submit(f"n{k % 3}", "SELECT v FROM t WHERE k = 2"))
        sim.run(0.5)
    settle(sim, "n0", within_s=120)
    assert max(read.finished - read.started for read in reads) < 0.75
    assert sim.bytes - before < 4.2 * 20 * MIB


def pair_with_filler():
    """`fill` puts a value of the test's on a link of 1 Mbit/s."""
    rules = "filler(@To, X) :- fill(@N, To, X)."
    sim, db = cluster(2, rules=["chord.olg", Source("fill.olg", rules)], bandwidth=BANDWIDTH / 10)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (replicas = 1, fragments = 1)")
    return sim, db


def test_a_lookup_behind_bulk_is_answered_once():
    sim, _ = pair_with_filler()
    (key,) = [row[1] for row in sim.table("n0", "bestSucc")]
    results = sim.watch("lookupResults")
    sim.send("fill", "n0", "n1", bytes(MIB))
    sim.send("lookup", "n0", key, "n0", "mine")
    sim.run(20)
    assert [seen.fields[3] for seen in results if seen.fields[4] == "mine"] == ["n1"]


def test_a_scan_waits_behind_other_bulk():
    sim, db = pair_with_filler()
    db.executemany("INSERT INTO t VALUES (?, zeroblob(10000))", [(k,) for k in range(250)])
    noticed, opened = upsets(sim), sim.watch("db::enlist")
    (holder,) = [name for name in ("n0", "n1") if any(row[1] == 1 for row in sim.table(name, "db::serving"))]
    gateway = "n1" if holder == "n0" else "n0"
    scan = sim.submit(gateway, "SELECT v FROM t")
    assert sim.run(20, until=lambda: opened)
    sim.send("fill", holder, gateway, bytes(MIB))
    sim.run(30)
    assert len(scan.rows) == 250
    assert not noticed()


@pytest.mark.parametrize("filler_mib", [5, 9])  # Behind the second, the sender forgets the row that it had begun.
def test_a_copy_waits_behind_other_bulk(filler_mib):
    sim, db = pair_with_filler()
    db.execute("INSERT INTO t VALUES (1, ?)", (value := bytes(range(251)) * 2000,))
    offers, pieces = sim.watch("db::installSnapshot"), sim.watch("db::chunk")
    db.execute("ALTER TABLE t SET (replicas = 2)")
    assert sim.run(30, until=lambda: len(pieces) == 3)
    sim.send("fill", pieces[-1].source, pieces[-1].node, bytes(filler_mib * MIB))
    sim.run(90)
    assert len(offers) == 1
    settle(sim, "n0", within_s=30)
    for name in "n0", "n1":
        assert sim.connect(name, reads="stale").execute("SELECT v FROM t").fetchall() == [(value,)]


def test_keyed_reads_go_on_while_rows_move():
    sim, db = slow_cluster()
    for start in range(0, 1200, 100):
        db.executemany("INSERT INTO t VALUES (?, ?)", [(k, bytes(10_000)) for k in range(start, start + 100)])
    moves, reads = sim.watch("db::moved"), []
    sim.add("n3", join="n0")
    for k in range(0, 1200, 8):
        reads.append(sim.submit(f"n{k % 3}", "SELECT length(v) FROM t WHERE k = ?", (k,)))
        sim.run(0.2)
    sim.run(1)
    assert sum(seen.fields[2] for seen in moves) > 200
    assert all(read.rows == [(10_000,)] for read in reads)
    assert max(read.finished - read.started for read in reads) < 0.75
