"""A part depends on a node, and hears when anything between the two may have been lost."""

import pytest

from overlog import Source
from tests.dbops.clusters import cluster, settle

RULES = Source(
    "needs.olg",
    """module db.
    export need.
    #include "chord.olg"
    materialize(need, infinity, infinity, keys(2)).
    dependsOn(@N, A) :- need(@N, A).
    """,
)


@pytest.fixture
def sim():
    """The nodes a and b share no group."""
    sim, _ = cluster(1)
    for name in "ab":
        sim.add(name, rules=RULES, join="n0", defines={"HOLDS_REPLICAS": False})
    sim.run(5)
    settle(sim, "n0")
    return sim


def losses(sim):
    seen = sim.watch("db::peerLost")
    return lambda: [each.time for each in seen if each.fields == ("a", "b")]


def heartbeats(sim):
    return sim.traffic["db::beat"].messages if "db::beat" in sim.traffic else 0


def test_only_a_dependency_that_lasts_gets_heartbeats(sim):
    lost, before = losses(sim), heartbeats(sim)
    for _ in range(10):
        sim.send("need", "a", "b")
        sim.run(0.6)
        sim.delete("need", "a", "b")
        sim.run(0.1)
    assert heartbeats(sim) == before
    sim.send("need", "a", "b")
    sim.run(10)
    assert 8 <= heartbeats(sim) - before <= 9
    assert not lost()


def test_a_silent_node_is_lost(sim):
    lost, start = losses(sim), sim.now
    sim.pause("b")
    sim.send("need", "a", "b")
    sim.run(5)
    assert [2.8 < time - start < 4.3 for time in lost()] == [True]


def test_a_node_hears_that_the_other_end_gave_it_up(sim):
    lost = losses(sim)
    sim.pause("a")
    sim.send("need", "b", "a")
    sim.run(5)
    sim.delete("need", "b", "a")
    sim.resume("a")
    sim.send("need", "a", "b")
    sim.run(10)
    assert len(lost()) == 1
