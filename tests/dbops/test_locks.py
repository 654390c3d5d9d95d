"""No lock outlives its transaction, whatever becomes of the release."""

import pytest

from tests.dbops.clusters import cluster, settle


@pytest.fixture
def locked():
    """A transaction on the node g has locked a row at n0. The two share no group, so exchange no heartbeats."""
    sim, db = cluster(1)
    sim.add("g", join="n0", defines={"HOLDS_REPLICAS": False})
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 0)")
    sim.run(5)
    settle(sim, "n0")
    holder = sim.connect("g", autocommit=True)
    holder.execute("BEGIN")
    holder.execute("UPDATE t SET v = 1 WHERE k = 1")
    assert sim.table("n0", "db::claim")
    return sim, holder


def is_freed(sim, within_s):
    return sim.run(within_s, until=lambda: not any(sim.table("n0", f"db::{each}") for each in ("claim", "lockedFor")))


def test_a_live_gateway_keeps_its_locks(locked):
    sim, holder = locked
    assert not is_freed(sim, 20)
    holder.commit()
    assert is_freed(sim, 0.1)
    assert holder.execute("SELECT v FROM t").fetchall() == [(1,)]


def test_a_gateway_that_has_forgotten_the_leader_still_releases(locked):
    sim, holder = locked
    for row in sim.table("g", "db::leaderAt"):
        sim.delete("db::leaderAt", *row)
    holder.rollback()
    assert is_freed(sim, 0.1)


@pytest.mark.parametrize("cut_s", [0.1, 2, 3.5, 10])
def test_a_release_is_cut_off(locked, cut_s):
    sim, holder = locked
    sim.cut("g", "n0", one_way=True)
    holder.rollback()
    sim.run(cut_s)
    sim.heal()
    assert is_freed(sim, 3)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_gateway_crashes(locked, restarts):
    sim, _ = locked
    sim.crash("g")
    if restarts:
        sim.restart("g")
    assert is_freed(sim, 4.3)
