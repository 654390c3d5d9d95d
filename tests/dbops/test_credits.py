"""Rows move within their credit, and nothing is left behind when they stop."""

import pytest

from tests.dbops.clusters import cluster

ROWS = 12
SCAN = "SELECT k, v FROM t"


def sender_and_gateway():
    """Each row is a batch, and takes a fifth of a second on the link."""
    sim, db = cluster(2, bandwidth=1_000_000)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (replicas = 1, fragments = 1)")
    db.executemany("INSERT INTO t VALUES (?, zeroblob(200000))", [(k,) for k in range(ROWS)])
    (sender,) = [name for name in ("n0", "n1") if any(row[1] == 1 for row in sim.table(name, "db::serving"))]
    return sim, sender, "n1" if sender == "n0" else "n0"


def leftovers(sim, *nodes):
    return [
        row
        for node in nodes
        for name in ("unsent", "window", "execution", "site")
        for row in sim.table(node, f"db::{name}")
    ]


def test_four_batches_are_under_way_and_the_others_wait():
    sim, sender, gateway = sender_and_gateway()
    scan = sim.submit(gateway, SCAN)
    assert sim.run(5, until=lambda: len(sim.table(sender, "db::unsent")) == ROWS - 4)
    assert sim.run(10, until=lambda: scan.done)
    assert [k for k, _ in scan.rows] == list(range(ROWS))
    sim.run(1)
    assert not leftovers(sim, sender, gateway)


def test_the_batches_of_a_query_that_ends_early_give_their_turn_to_the_next():
    sim, sender, gateway = sender_and_gateway()
    doomed = sim.submit(gateway, SCAN, timeout=0.5)
    sim.run(0.1)
    scan = sim.submit(gateway, SCAN)
    assert sim.run(10, until=lambda: scan.done)
    assert doomed.error and len(scan.rows) == ROWS
    sim.run(1)
    assert not leftovers(sim, sender, gateway)


@pytest.mark.parametrize("fault", ["loss", "crash"])
def test_a_sender_that_loses_its_gateway_drops_what_waits(fault):
    sim, sender, gateway = sender_and_gateway()
    scan = sim.submit(gateway, SCAN)
    sim.run(0.5)
    assert sim.table(sender, "db::unsent")
    if fault == "crash":
        sim.crash(gateway)
    else:
        sim.partition([sender], [gateway])
        sim.run(0.1)
        sim.heal()
        assert sim.run(30, until=lambda: scan.done)
        assert len(scan.rows) == ROWS
    sim.run(9)
    assert not leftovers(sim, sender)


def test_a_lost_site_is_not_borrowed_again():
    sim, db = cluster(5)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 2)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(100)])
    db.strategy, join = "rehash", "SELECT count(*) FROM t a JOIN t b ON a.v = b.v"
    tasks, retries = sim.watch("db::perform"), sim.watch("db::retry")
    db.execute(join)
    leaders = {row[0] for n in range(5) for row in sim.table(f"n{n}", "db::serving") if row[1] != "local"}
    lost = min({each.node for each in tasks} - leaders - {"n0"})
    sim.crash(lost)
    assert db.execute(join).fetchall() == [(100,)]
    assert sim.table("n0", "db::suspect") == [("n0", lost)]
    retries.clear()
    assert db.execute(join).fetchall() == [(100,)] and not retries
