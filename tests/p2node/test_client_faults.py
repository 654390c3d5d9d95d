"""What clients are told when nodes fail, in simulation."""

import pytest

import p2node
from overlog import Source

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i, zeroblob(1000) FROM n"
READ, WRITE = "SELECT v FROM t", "UPDATE t SET v = v + 1"


@pytest.fixture
def sim():
    sim = p2node.Simulation()
    for name in "abc":
        sim.add(name, join="a" if name != "a" else None)
        sim.run(5)
    with sim.connect("a") as db:
        db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 1); INSERT INTO t VALUES (1, 0)")
    sim.run(10)
    return sim


def crash_soon(sim, name):
    sim._clock.at(sim.now + 0.0005, sim.crash, name)  # Sooner than any other node can answer.


def test_a_read_and_an_unsent_write_move_to_the_next_address(sim):
    db = sim.connect(["a", "b", "c"], autocommit=True)
    crash_soon(sim, "a")
    assert (db.execute(READ).fetchall(), db.node) == ([(0,)], "b")
    sim.restart("a")
    sim.run(10)
    sim.crash("b")
    assert (db.execute(WRITE).rowcount, db.node) == (1, "c")
    assert db.execute(READ).fetchall() == [(1,)]


def test_a_write_in_flight_and_a_half_read_result_are_not_repeated(sim):
    db = sim.connect(["a", "b"], autocommit=True)
    cursor, requests = db.execute(ENDLESS), sim.watch("p2Execute")
    db.send("meet", db.node, None)  # It has no effect and no reply.
    crash_soon(sim, "a")
    with pytest.raises(p2node.OutcomeUnknown):
        db.execute(WRITE)
    with pytest.raises(p2node.Unavailable):
        cursor.fetchall()
    assert len(requests) == 1 and db.execute(READ).fetchall() in ([(0,)], [(1,)])
    with pytest.raises(p2node.OperationalError, match="broke"):
        db.receive(1)


def test_a_connection_waits_for_its_only_node_until_the_timeout(sim):
    db, started = sim.connect("a", timeout=20, autocommit=True), sim.now
    sim.crash("a")
    with pytest.raises(p2node.Unavailable, match="a is down"):
        db.execute(WRITE)
    assert 19 < sim.now - started <= 20
    sim._clock.at(sim.now + 3, sim.restart, "a")
    assert db.execute(WRITE + " RETURNING v").fetchall() == [(1,)]


def test_the_node_gives_its_own_reason_before_the_timeout(sim):
    sim.partition("a")
    sim.run(20)
    pending = sim.submit("a", READ)
    with pytest.raises(p2node.Unavailable, match="no answer within 5 s"):
        sim.connect("a", timeout=5).execute(READ)
    sim.run(25)
    assert isinstance(pending.error, p2node.Unavailable) and "no answer within 30 s" in str(pending.error)


def test_members_that_were_missed_are_named(sim):
    db = sim.connect("a")
    db.execute("CREATE TABLE logs (line) LOCAL")
    sim.crash("c")
    sim.run(20)
    assert [str(warning).split()[0] for _, warning in db.execute("SELECT * FROM logs").messages] == ["c"]


def test_submitted_statements_always_finish(sim):
    good, bad = sim.submit("a", f"{ENDLESS} LIMIT ?", [20000]), sim.submit("a", "SELECT ?", [object()])
    assert not good.done and isinstance(bad.error, p2node.ProgrammingError)
    sim.run(1)
    assert (
        good.rows == [(i, bytes(1000)) for i in range(1, 20001)] and good.started < good.finished and good.error is None
    )
    pendings = [sim.submit("a", READ), sim.submit("a", WRITE)]
    sim.run(0.0005)
    sim.crash("a")
    pendings.append(sim.submit("a", WRITE))
    sim.restart("a")
    sim.run(1)
    assert [type(each.error) for each in pendings] == [p2node.Unavailable, p2node.OutcomeUnknown, p2node.Unavailable]


def test_a_node_that_never_answers_is_given_up():
    sim = p2node.Simulation()
    sim.add("a", Source("mute.olg", "out(@N) :- p2Execute(@N, _, _, _, _, _, _, _)."))
    pending = sim.submit("a", WRITE)
    with pytest.raises(p2node.Unavailable, match="no answer from a within 30 s"):
        sim.connect("a").execute(READ)
    assert sim.now == pending.finished == 30 and isinstance(pending.error, p2node.OutcomeUnknown)
