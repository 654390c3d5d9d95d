"""Terms, backlogs and the seats of dead members, in simulated clusters."""

import pytest

from p2node import ID
from tests.dbops.clusters import cluster, settle


def _rows(sim, name, table, group=1):
    return [row[2:] for row in sim.table(name, f"db::{table}") if row[1] == group]


def _leader(sim, names):
    return next(name for name in names if _rows(sim, name, "serving"))


def _table(count, options="", **more):
    sim, db = cluster(count, **more)
    db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1{options})")
    db.execute("INSERT INTO t VALUES (0)")
    settle(sim, "n0")
    return sim, db


def test_a_copy_starts_at_its_leaders_term():
    sim, db = _table(3, ", replicas = 2")
    terms = sim.watch("db::term")
    db.execute("ALTER TABLE t SET (replicas = 3)")
    settle(sim, "n0")
    assert [seen.fields[2] for seen in terms if seen.fields[1] == 1] == [1]


def test_a_term_outlives_its_replica_but_not_its_group():
    sim, db = _table(3)
    names = ["n0", "n1", "n2"]
    before = {name: _rows(sim, name, "term") for name in names}
    db.execute("ALTER TABLE t SET (replicas = 1)")
    settle(sim, "n0")
    sim.run(10)
    retired = [name for name in names if not _rows(sim, name, "log")]
    for name in retired:
        sim.restart(name)
    sim.run(10)
    assert len(retired) == 2 and all(_rows(sim, name, "formerTerm") == before[name] for name in retired)
    db = sim.connect("n0", autocommit=True)
    db.execute("ALTER TABLE t SET (replicas = 3)")
    settle(sim, "n0")
    assert {name: _rows(sim, name, "term") for name in names} == before  # With the votes.
    db.executescript("ALTER TABLE t SET (replicas = 1)")
    settle(sim, "n0")
    db.execute("DROP TABLE t")
    sim.run(10)
    assert not any(_rows(sim, name, table) for name in names for table in ("term", "formerTerm"))


def test_a_stored_term_below_the_logs_is_raised():
    sim, _ = _table(3)
    sim.partition(["n2"])
    sim.send("db::term", "n2", 1, 0, None)
    sim.run(0.01)
    sim.restart("n2")
    sim.run(0.01)
    assert _rows(sim, "n2", "term")[0][0] == _rows(sim, "n2", "lastEntry")[0][1] > 0


def _write(sim, db, keys):
    for k in keys:
        db.execute("INSERT INTO t VALUES (?)", (k,))
        sim.run(0.02)


def test_a_backlog_is_weighed_once_and_trimmed_in_slices():
    sim, db = _table(3, defines={"SLICE": 20})
    leader = _leader(sim, ["n0", "n1", "n2"])
    away = "n1" if leader == "n2" else "n2"
    sim.crash(away)
    sim.run(5)
    slices, cuts = sim.watch("db::weighEntries"), sim.watch("db::compacting")
    _write(sim, db, range(1, 201))
    sim.run(1)
    assert sum(seen.fields[4] - seen.fields[3] for seen in slices if seen.fields[1] == 1) == 200
    copies = sim.watch("db::installSnapshot")
    sim.restart(away)
    settle(sim, "n0")
    sim.run(1)
    assert not copies and max(seen.fields[3] - seen.fields[2] for seen in cuts) == 20
    assert [len(_rows(sim, name, "log")) for name in ("n0", "n1", "n2")] == [1, 1, 1]


@pytest.mark.parametrize("limit", [{"CATCH_UP_ENTRIES": 4}, {"CATCH_UP_BYTES": 5000}])
def test_a_follower_catches_up_in_bounded_messages(limit):
    sim, db = _table(3, defines=limit)
    away = "n1" if _leader(sim, ["n0", "n1", "n2"]) == "n2" else "n2"
    sim.crash(away)
    sim.run(4)
    _write(sim, db, range(1, 31))
    messages = sim.watch("db::appendEntries")
    sim.restart(away)
    sim.run(2)
    sizes = [len(seen.fields[7]) for seen in messages if seen.node == away and seen.fields[1] == 1]
    assert (max(sizes), sum(sizes)) == (4, 30)
    assert sim.connect(away, reads="stale").execute("SELECT count(*) FROM t").fetchall() == [(31,)]


def test_a_follower_takes_the_new_entries_of_a_message_that_starts_before_its_log():
    sim, db = _table(3)
    leader = _leader(sim, ["n0", "n1", "n2"])
    follower = "n1" if leader == "n2" else "n2"
    messages, replies = sim.watch("db::appendEntries"), sim.watch("db::appendEntriesReply")
    _write(sim, db, [1])
    sim.run(0.5)
    ((trimmed,),) = _rows(sim, follower, "firstIndex")
    sim.pause(follower)
    _write(sim, db, [2])
    old, new = [seen.fields for seen in messages if seen.node not in (leader, follower) and seen.fields[1] == 1]
    assert old[4] < trimmed
    sim.crash(follower)
    sim.cut(leader, follower, one_way=True)
    sim.restart(follower)
    sim.run(3.5)
    replies.clear()
    for entries in old[7], old[7] + new[7]:
        sim.send("db::appendEntries", follower, *old[1:7], entries, *old[8:])
        sim.run(0.1)
    assert [seen.fields[4] for seen in replies if seen.node == leader] == [trimmed, trimmed + 1]
    assert _rows(sim, follower, "log")[-1] == (trimmed + 1, new[6], new[7][0])


def test_no_log_is_kept_for_a_follower_that_needs_a_copy_anyway():
    sim, db = _table(3, defines={"BACKLOG_BYTES": 50_000})
    leader = _leader(sim, ["n0", "n1", "n2"])
    away = "n1" if leader == "n2" else "n2"
    sim.crash(away)
    sim.run(5)
    _write(sim, db, range(1, 31))
    assert len(_rows(sim, leader, "log")) > 30
    _write(sim, db, range(31, 81))
    sim.run(1)
    assert len(_rows(sim, leader, "log")) == 1
    sim.restart(away)
    settle(sim, "n0")
    assert sim.connect(away, reads="stale").execute("SELECT count(*) FROM t").fetchall() == [(81,)]


@pytest.mark.parametrize(
    ("nodes", "replicas"),
    [
        (3, 5),
        *(pytest.param(*each, marks=pytest.mark.soak) for each in [(3, 3), (3, 4), (4, 5), (4, 9), (5, 5), (5, 7)]),
    ],
)
def test_a_wiped_member_gives_up_its_seat(nodes, replicas):
    sim, _ = _table(nodes, f", replicas = {replicas}")
    for victim in "n2", "n1", "n0", "n2":
        sim.crash(victim)
        sim.wipe(victim)
        sim.restart(victim)
        sim.run(10)
        settle(sim, "n1")
        for group, copies in (0, 3), (1, min(nodes, replicas)):
            configs = [config for n in range(nodes) for config in _rows(sim, f"n{n}", "config", group)]
            assert len(max(configs)[1]) == copies
    assert sim.connect("n0").execute("SELECT k FROM t").fetchall() == [(0,)]


def test_a_member_that_may_return_keeps_its_seat_before_one_that_was_wiped():
    sim, _ = _table(5, ", replicas = 5", defines={"GRACE_S": 5})
    sim.crash("n4")
    sim.run(20)
    absentee = sim._host("n4")._identity.node_id
    sim.crash("n1")
    sim.wipe("n1")
    sim.restart("n1")
    sim.run(30)
    ((_, voters, learners),) = _rows(sim, "n0", "config")
    assert absentee in voters and len(voters) == 5 and not learners


def test_the_log_stays_bounded_for_a_follower_that_is_heard_but_cannot_be_reached():
    sim, _ = _table(3, defines={"BACKLOG_BYTES": 200_000, "SLICE": 10})
    leader = _leader(sim, ["n0", "n1", "n2"])
    sim.cut(leader, "n1" if leader == "n2" else "n2", one_way=True)
    _write(sim, sim.connect(leader, autocommit=True), range(1, 800))
    assert len(_rows(sim, leader, "log")) < 400


def test_members_that_are_replaced_at_other_addresses_give_up_their_seats():
    sim, db = _table(3, ", replicas = 5", defines={"GRACE_S": 5})
    for victim in "n2", "n1":
        sim.crash(victim)
        sim.add(f"new {victim}", join="n0", defines={"GRACE_S": 5})
        sim.run(10)
        settle(sim, "n0")
    assert db.execute("SELECT k FROM t").fetchall() == [(0,)]


def test_a_read_is_confirmed_by_voters_that_were_on_probation_when_first_asked():
    sim, _ = _table(3)
    leader = _leader(sim, ["n0", "n1", "n2"])
    followers, stranger = sorted({"n0", "n1", "n2"} - {leader}), ID(1)
    for name in followers:
        sim.send("db::awaitedWitness", name, stranger)
    read = sim.submit(leader, "SELECT k FROM t WHERE k = 0")
    sim.run(0.5)
    assert not read.done
    for name in followers:
        sim.delete("db::awaitedWitness", name, stranger)
    sim.run(1)
    assert read.rows == [(0,)]


def test_a_gateway_forgets_the_leaders_of_dropped_fragments():
    sim, db = cluster(3)
    for _ in range(3):
        db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 3)")
        db.execute("SELECT * FROM t").fetchall()
        db.execute("DROP TABLE t")
    sim.run(1)
    assert {group for _, group, _, _ in sim.table("n0", "db::leaderAt")} == {0, "local"}


def test_a_follower_that_loses_its_leader_applies_what_it_knows_to_be_committed():
    """A forced `forget` goes on from its rows."""
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k PRIMARY KEY) WITH (fragments = 1)")
    sim.run(2)
    settle(sim, "n0")
    *others, survivor = sorted(["n0", "n1", "n2"], key=lambda n: 1 not in [r[1] for r in sim.table(n, "db::serving")])
    db = sim.connect(others[0], autocommit=True)
    sim.run(1)
    for key in range(3):
        db.execute("INSERT INTO t VALUES (?)", [key])
    for name in others:
        sim.crash(name)
    sim.run(4)
    rows = sim.connect(survivor, reads="stale").execute("SELECT k FROM t ORDER BY k").fetchall()
    assert rows[:2] == [(0,), (1,)]
