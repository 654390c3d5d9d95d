"""Bulk work gives way: large writes and moves to short statements, and moves to large writes."""

from dbops.cluster import pace
from dbops.storage import layout
from dbops.storage.pacing import Traffic
from dbops.txn import slices
from tests.dbops.clusters import cluster, settle

PAD = 1000


def in_one_fragment(rows):
    """It wants to be spread as soon as another node joins."""
    sim, db = cluster(1)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, pad) PARTITION BY RANGE (k) WITH (replicas = 1)")
    db.executemany("INSERT INTO t VALUES (?, zeroblob(?))", [(k, PAD) for k in range(rows)])
    return sim, db


def join(sim):
    sim.add("n1", rules="chord.olg", join="n0")


def test_a_node_stays_busy_while_its_clients_are_held_up():
    held_up, sparse = Traffic(), Traffic()
    for number in range(10):
        held_up.pause_s(100 + number / 50)
        held_up.append(100 + number / 50)
    held_up.pause_s(100.19)
    for now in [100.2 + number / 4 for number in range(20)]:
        for each in held_up, sparse:
            each.append(now)
        assert held_up.is_busy(now + 0.2) and not sparse.is_busy(now)
    assert not held_up.is_busy(now + 1)


def test_the_writers_own_earlier_statements_do_not_slow_it():
    traffic = Traffic()
    for number in range(50):
        traffic.append(100 + number / 500)
    assert not traffic.is_busy(100.15)
    traffic.append(100.2)  # Its next statement.
    assert not traffic.is_busy(100.25)


def test_moves_wait_for_a_large_write_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 100_000)
    sim, db = in_one_fragment(600)
    db.execute("BEGIN")
    db.execute("UPDATE t SET pad = randomblob(length(pad))")
    moves, start = sim.watch("db::startMove"), sim.now
    join(sim)
    while not moves and sim.now < start + 90:
        db.execute("SELECT count(*) FROM t WHERE k = 0")
        sim.run(2)
    assert moves and sim.now > start + 60


def test_a_move_stops_for_a_write_that_it_keeps_setting_back(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 100_000)
    monkeypatch.setattr(pace, "MOST_BYTES", pace.LEAST_BYTES)
    sim, db = cluster(2)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, pad)")
    db.execute("CREATE INDEX by_pad ON t (pad)")
    moved, retries = sim.watch("db::moved"), sim.watch("db::retry")
    db.executemany("INSERT INTO t VALUES (?, randomblob(?))", [(k, PAD) for k in range(1500)])
    sim.run(30, until=lambda: moved)
    retries.clear()
    assert db.execute("UPDATE t SET pad = randomblob(length(pad))").rowcount == 1500
    assert 0 < len(retries) <= 3
    settle(sim, "n0")


def test_a_move_takes_short_slices_on_a_busy_node(monkeypatch):
    monkeypatch.setattr(Traffic, "is_busy", lambda *_: True)
    sim, _ = in_one_fragment(1500)
    moved = sim.watch("db::moved")
    join(sim)
    sim.run(30, until=lambda: moved)
    settle(sim, "n0")
    counts = [each.fields[2] for each in moved]
    assert sum(counts) >= 700 and max(counts) * PAD <= pace.BUSY_BYTES


def test_a_new_schema_has_only_its_new_tables_counted(monkeypatch):
    sim, db = in_one_fragment(50)
    sim.run(10)
    counted, count_rows = [], layout.count_rows
    monkeypatch.setattr(layout, "count_rows", lambda *where: counted.append(count_rows(*where)) or counted[-1])
    db.execute("CREATE TABLE u (k INTEGER PRIMARY KEY) PARTITION BY RANGE (k) WITH (colocate = 't')")
    db.execute("INSERT INTO u SELECT k FROM t WHERE k < 7")
    db.execute("DROP TABLE u")
    sim.run(10)
    assert [row[4] for row in sim.table("n0", "db::load")] == [50]
    counted.clear()
    db.execute("CREATE TABLE other AS SELECT 1 AS k")
    sim.run(10)
    assert counted and not any(50 in each.values() for each in counted)
