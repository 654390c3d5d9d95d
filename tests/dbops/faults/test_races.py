"""Orders of events in a commit that are too narrow for the seeded faults to find."""

from typing import NamedTuple

import pytest

import p2node
from overlog import Source
from tests.dbops.clusters import cluster, settle

HOSTS = "n0", "n1", "n2"
GATEWAY_RULES = Source(
    "races.olg",
    """module db.
    export endAndFind.
    #include "chord.olg"
    leaderAt(@N, Group, Term, Address), delete attempt{@N} :- endAndFind(@N, Group, Term, Address).
    """,
)


class Participant(NamedTuple):
    table: str
    group: int
    term: int
    leader: str


class Scene(NamedTuple):
    sim: p2node.Simulation
    home: Participant
    other: Participant


def write_both(sim, key):
    return sim.submit("g", [f"INSERT INTO {table} VALUES ({key}, 0)" for table in "ab"])


def memos(sim, node, kind):
    return [row for row in sim.table(node, "db::memo") if row[2] == kind]


def locks(sim):
    return [row for node in HOSTS for row in sim.table(node, "db::claim")]


def forget_leader(sim, participant):
    sim.delete("db::leaderAt", "g", *participant[1:])


@pytest.fixture
def scene():
    """The tables a and b have one copy each, on different nodes. The gateway g holds none, and knows their leaders."""
    sim, db = cluster(len(HOSTS))
    sim.add("g", rules=GATEWAY_RULES, join="n0", defines={"HOLDS_REPLICAS": False})
    for table in "ab":
        db.execute(f"CREATE TABLE {table} (k INTEGER PRIMARY KEY, v) WITH (fragments = 1, replicas = 1)")
    sim.run(2)
    settle(sim, "n0")
    seen, pending = sim.watch("db::memo"), write_both(sim, 0)
    assert sim.run(5, until=lambda: pending.done and not locks(sim))
    leaders = sorted(row[1:] for row in sim.table("g", "db::leaderAt") if row[1] not in (0, "local"))
    a, b = (Participant(table, *leader) for table, leader in zip("ab", leaders, strict=True))
    assert a.leader != b.leader
    (home,) = {each.fields[1] for each in seen if each.fields[2] == "unfinished"}
    return Scene(sim, a, b) if home == a.group else Scene(sim, b, a)


def test_a_request_that_leaves_as_its_attempt_ends_is_released(scene):
    sim, home, _ = scene
    forget_leader(sim, home)
    claims = sim.watch("db::claim")
    write_both(sim, 1)
    assert sim.run(1, until=lambda: sim.table("g", "db::parked"))
    sim.send("endAndFind", "g", *home[1:])
    sim.run(1)
    assert home.leader in {each.node for each in claims}
    assert not locks(sim)
    assert not sim.table("g", "db::visited")


def test_a_commit_whose_home_is_forgotten_frees_its_locks(scene):
    sim, home, other = scene
    sim.cut(home.leader, other.leader)
    pending = write_both(sim, 1)
    assert sim.run(1, until=lambda: pending.done)
    sim.crash(home.leader)
    sim.run(15)
    assert memos(sim, other.leader, "prepared")
    db = sim.connect(other.leader, autocommit=True)
    db.send("p2Forget", db.node, db.address, 1, home.leader, True)
    assert sim.run(15, until=lambda: not locks(sim))
    assert not memos(sim, other.leader, "prepared")


def test_a_prepare_that_comes_after_its_abort_is_refused(scene):
    sim, home, other = scene
    sim.cut("g", home.leader)
    forget_leader(sim, home)
    pending = write_both(sim, 1)
    assert sim.run(1, until=lambda: memos(sim, other.leader, "prepared"))
    sim.run(0.1)
    sim.restart(other.leader)
    assert sim.run(10, until=lambda: sim.table(home.leader, "db::barred"))
    sim.heal()
    assert sim.run(15, until=lambda: pending.done)
    assert pending.error is None


def test_a_gateway_hears_that_its_late_prepare_was_refused(scene):
    """No link breaks here, so only the home's answer can end the attempt."""
    sim, home, other = scene
    forget_leader(sim, home)
    pending = write_both(sim, 1)
    assert sim.run(1, until=lambda: sim.table("g", "db::parked"))
    sim.pause("g")
    assert sim.run(1, until=lambda: memos(sim, other.leader, "prepared"))
    sim.send("db::peerLost", other.leader, "g")
    assert sim.run(1, until=lambda: sim.table(home.leader, "db::barred"))
    sim.resume("g")
    assert sim.run(2, until=lambda: pending.done)
    assert pending.error is None


def test_a_member_that_holds_no_copies_leaves_for_good(scene):
    sim = scene.sim
    calls, db = sim.watch("db::insist"), sim.connect("g", autocommit=True)
    db.send("p2Leave", db.node, db.address, 1)
    sim.run(3)
    assert [each.fields[2].name for each in calls if each.node == "g"] == ["db::departing"]
    assert len(sim.connect("n0").execute("SELECT * FROM p2_nodes").fetchall()) == len(HOSTS)


def test_a_commit_outlives_the_table_that_was_its_home(scene):
    sim, home, other = scene
    sim.cut(home.leader, other.leader)
    pending = write_both(sim, 1)
    assert sim.run(1, until=lambda: pending.done)
    assert pending.error is None
    dropping = sim.submit("g", f"DROP TABLE {home.table}")
    sim.run(8)
    sim.heal()
    assert sim.run(15, until=lambda: dropping.done and not locks(sim))
    assert dropping.error is None
    assert sim.connect("g").execute(f"SELECT k FROM {other.table} ORDER BY k").fetchall() == [(0,), (1,)]
