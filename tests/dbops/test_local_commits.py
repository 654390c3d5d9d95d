"""Transactions that write both a LOCAL table and another."""

import random
from contextlib import suppress

import pytest

import p2node
from tests.dbops.clusters import cluster, settle

NAMES = ["n0", "n1", "n2", "n3"]


def start(seed=1):
    sim, db = cluster(len(NAMES), seed)
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, node); CREATE TABLE own (k) LOCAL")
    settle(sim, "n0")
    return sim, db


def write_both(db, key, order=1):
    db.execute_program(
        [("INSERT INTO t VALUES (?, ?)", (key, db.node)), ("INSERT INTO own VALUES (?)", (key,))][::order]
    )


def keys_of_both(db):
    rows = db.execute("SELECT k, node FROM t ORDER BY k").fetchall()
    assert db.execute("SELECT k, _node FROM own ORDER BY k").fetchall() == rows
    return {key for key, _ in rows}


def unfinished(sim, names):
    return [memo for name in names for memo in sim.table(name, "db::memo") if memo[2] in ("unfinished", "prepared")]


@pytest.mark.parametrize("order", [1, -1])
def test_both_parts_commit_and_the_next_query_sees_them(order):
    _, db = start()
    for key in range(20):
        write_both(db, key, order)
        if key % 5 == 4:
            assert db.execute("SELECT count(*) FROM own").fetchone() == (key + 1,)
    assert keys_of_both(db) == set(range(20))


def test_local_rows_stay_on_their_node():
    sim, db = start()
    sim.restart("n1")  # Its own group is now in a later term than the others'.
    settle(sim, "n0")
    for key in range(40):
        write_both(sim.connect(NAMES[(1 + key // 10) % 4], autocommit=True), key)
    assert keys_of_both(db) == set(range(40))


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 30))])
def test_crashes_leave_both_parts_or_neither(seed):
    sim, db = start(seed)
    rng, acknowledged = random.Random(seed), set()
    for key in range(12):
        gateway = rng.choice(NAMES[1:])
        victim = rng.choice([gateway, *NAMES[1:]])
        sim._clock.at(sim.now + rng.uniform(0.005, 0.03), sim.crash, victim)
        with suppress(p2node.OperationalError):
            write_both(sim.connect(gateway, autocommit=True), key, rng.choice([1, -1]))
            acknowledged.add(key)
        sim.run(rng.choice([0.1, 6]))
        sim.restart(victim)
        sim.run(rng.choice([1, 3]))
    sim.run(10)
    assert keys_of_both(db) >= acknowledged != set()
    assert not unfinished(sim, NAMES)


def test_a_home_stops_waiting_for_a_gateway_that_was_forgotten():
    sim, db = start()
    sim.add("edge", join="n0", defines={"HOLDS_REPLICAS": False})
    settle(sim, "n0")
    edge = sim.connect("edge", autocommit=True)
    write_both(edge, 1)
    sim.crash("edge")
    sim.run(10)
    assert unfinished(sim, NAMES)
    db.send("p2Forget", db.node, db.address, 1, "edge", True)
    sim.run(10)
    assert not unfinished(sim, NAMES)
