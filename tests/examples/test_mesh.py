"""examples/mesh.olg meets the overlay's contract, and carries the database unchanged."""

import sqlite3
from collections import Counter
from pathlib import Path

import pytest

import p2node
from tests.chord.rings import Ring, seeds

MESH = Path(__file__).parents[2] / "examples" / "mesh.olg"


def mesh(size, seed):
    return Ring(size, seed, overlay=MESH, settle_s=1)


@seeds
@pytest.mark.parametrize("size", [1, 2, 7])
def test_lookups_broadcasts_and_gathers(size, seed):
    ring = mesh(size, seed)
    owners = ring.start_lookups(50)
    assert ring.hearers("broadcast", "n0") == Counter(ring.live)
    assert ring.share_right(owners) == 1
    assert ring.census(ring.live[-1], 9, slow=[("n0", 8)]) == sorted(seen.node for seen in ring.joined) == ring.live
    assert ring.sim.errors == []
    assert not any(ring.sim.table(ring.live[-1], f"mesh::{name}") for name in ("task", "awaited", "part"))


@seeds
def test_once_a_node_has_joined_a_gather_from_any_other_covers_it(seed):
    ring = mesh(2, seed)
    for number in range(8):
        ring.add(f"new{number}", ring.random.choice(ring.live))
    censuses = []
    while (known := len(ring.joined)) < 10:
        assert ring.sim.run(10, until=lambda: len(ring.joined) > known)
        members = [seen.node for seen in ring.joined]
        censuses += [(ring.start_census(asker), members) for asker in members]
    assert all(set(ring.finish_census(tag, 1)) >= set(members) for tag, members in censuses)


@seeds
def test_gathers_through_a_crash_a_restart_and_a_partition(seed):
    ring = mesh(6, seed)
    tag = ring.start_census("n1", slow=[("n2", 1), ("n3", 1)])
    ring.sim.run(0.5)
    ring.crash("n2")
    ring.restart("n3")
    assert ring.finish_census(tag, 5) == ring.live
    ring.sim.partition(["n0", "n1"])
    assert ring.census("n1", 5) == ["n0", "n1"]
    ring.sim.run(30)
    ring.sim.heal()
    ring.sim.run(2)
    assert ring.census("n1") == ring.live


def request(sim, address, name, *fields):
    """The rows of the answer, and the nodes that it missed."""
    replies = {"rows": [], "missed": []}
    with sim.connect(address) as client:
        client.send(name, address, client.address, 1, *fields)
        while (reply := client.receive(60)).name != "done":
            assert reply.name != "failed", reply
            replies[reply.name] += reply.fields[2]
    return Counter(replies["rows"]), replies["missed"]


def test_the_database_runs_on_it():
    sim, names, oracle = p2node.Simulation(), list("abcde"), sqlite3.connect(":memory:")
    oracle.execute("CREATE TABLE sales (c1, c2)")
    for name in names:
        sim.add(name, [MESH, "database.olg"], join="a")
    sim.run(10)
    for number, name in enumerate(names):
        rows = [("tea", number), ("jam", 10 * number), (name, 1)]
        request(sim, name, "insertData", "sales", rows)
        oracle.executemany("INSERT INTO sales VALUES (?, ?)", rows)
    sums = Counter(oracle.execute("SELECT c1, sum(c2) FROM sales GROUP BY c1"))
    for strategy in "central", "distributed", "tree":
        assert request(sim, "b", "aggregateData", "sales", [1], [2], ["sum"], strategy) == (sums, [])
    pairs = Counter(oracle.execute("SELECT * FROM sales a JOIN sales b ON a.c2 < b.c2"))
    for strategy in "central", "broadcast":
        assert request(sim, "c", "joinStart", "sales", "sales", [2], [2], ["<"], strategy) == (pairs, [])
    request(sim, "d", "sql", "CREATE TABLE stock (item PRIMARY KEY, amount)", [])
    request(sim, "d", "sql", "INSERT INTO stock VALUES ('tea', 3), ('jam', 5)", [])
    assert sim.errors == []

    sim.run(10)
    sim.crash("a")
    assert request(sim, "e", "sql", "SELECT sum(amount) FROM stock", []) == (Counter([(8,)]), [])
    assert request(sim, "e", "queryData", "sales", [[1, "==", "b"]]) == (Counter([("b", 1)]), ["a"])
    sim.restart("a")
    sim.run(3)
    assert request(sim, "e", "aggregateData", "sales", [1], [2], ["sum"], "tree") == (sums, [])
