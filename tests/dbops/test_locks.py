"""No lock outlives its transaction, whatever becomes of the release."""

from itertools import product

import pytest

from dbops.model.keys import encode_value
from dbops.model.needs import EXCLUSIVE, GLANCE, SHARED, WHOLE, WRITING
from dbops.model.packing import pack
from dbops.txn.locks import FENCING, VALIDATING, f_clashing, f_withIntentions
from tests.dbops.clusters import cluster, settle

HOLDING = ("claim", "locked", "lockedFor")


def test_the_index_finds_exactly_the_locks_whose_keys_start_alike_and_whose_modes_clash():
    clashes = {(SHARED, EXCLUSIVE), (EXCLUSIVE, EXCLUSIVE), *product([WRITING], [SHARED, EXCLUSIVE, GLANCE, WRITING])}
    clashes |= {(b, a) for a, b in clashes} | {(FENCING, WRITING), *product(range(6), [FENCING])}
    values = [b"", *(encode_value(each, "BINARY") for each in (None, 1, 0.5, "", "i", b"n"))]
    keys = {table + a + b for table in (b"\0\0\0i", b"\0\0\0t") for a in values for b in values[:3]}
    keys |= {WHOLE, b"\0\0\0i" + pack(((1,), b"i"))}
    locks = [*product(keys, range(4)), (WHOLE, FENCING), (WHOLE, VALIDATING)]
    rows = {lock: set(f_withIntentions([lock])) for lock in locks}
    for key, mode in locks:
        sought = f_clashing([(key, mode)])
        assert {lock for lock in locks if not rows[lock].isdisjoint(sought)} == {
            (other, its) for other, its in locks if (mode, its) in clashes and key[: len(other)] == other[: len(key)]
        }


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
    return sim.run(within_s, until=lambda: not any(sim.table("n0", f"db::{each}") for each in HOLDING))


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
