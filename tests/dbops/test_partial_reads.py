"""No write rests on a read of a LOCAL table that lacks a member's rows."""

import pytest

import p2node
from p2node._batch.inputs import from_query
from tests.dbops.clusters import cluster, request, settle

pytestmark = pytest.mark.filterwarnings("ignore:.*did not answer")

SCHEMA = """
CREATE TABLE seen (k) LOCAL;
CREATE TABLE notes (k) LOCAL;
CREATE TABLE t (k INTEGER PRIMARY KEY, v);
CREATE VIEW unseen AS SELECT k FROM t WHERE k NOT IN (SELECT k FROM seen);
INSERT INTO t VALUES (1, 0), (2, 0);
"""
WRITES = [
    "DELETE FROM t WHERE k NOT IN (SELECT k FROM seen)",
    "DELETE FROM t WHERE k IN unseen RETURNING k",
    "UPDATE t SET v = (SELECT count(*) FROM seen) WHERE k = 1",
    "UPDATE t SET v = 1 FROM seen WHERE seen.k = t.k",
    "INSERT INTO t SELECT k + 10, 0 FROM seen",
    "INSERT INTO t SELECT k + 10, count(*) FROM seen GROUP BY k",
    "INSERT INTO t SELECT t.k + 10, 0 FROM seen JOIN t USING (k)",
    "INSERT INTO t VALUES (1, 0) ON CONFLICT DO UPDATE SET v = (SELECT sum(k) FROM seen)",
    "INSERT INTO notes SELECT k FROM unseen",
    "CREATE TABLE copy AS SELECT k FROM seen",
]
PARTIAL = "SELECT k FROM seen"


@pytest.fixture(scope="module")
def without_n2():
    sim, db = cluster(3)
    db.executescript(SCHEMA)
    for key in 1, 2:
        sim.connect(f"n{key}", autocommit=True).execute("INSERT INTO seen VALUES (?)", (key,))
    sim.crash("n2")
    sim.run(10)
    return sim


@pytest.fixture
def db(without_n2):
    db = without_n2.connect("n0", autocommit=True)
    yield db
    db.rollback()
    assert db.execute("SELECT * FROM t ORDER BY k").fetchall() == [(1, 0), (2, 0)]
    assert db.execute("SELECT * FROM notes WHERE _node = 'n0'").fetchall() == []
    assert db.execute("SELECT name FROM sqlite_master WHERE name = 'copy'").fetchall() == []


@pytest.mark.parametrize("strategy", ["auto", "central", "rehash", "broadcast"])
def test_a_write_fails(db, strategy):
    db.strategy = strategy
    for sql in WRITES:
        with pytest.raises(p2node.Unavailable, match="n2 did not answer"):
            db.execute(sql)


def test_a_write_by_a_tuple_fails(db):
    assert request(db, "sql", WRITES[0], [])["failed"].startswith("unavailable: n2 did not answer")


def test_a_transaction_outlives_such_a_write(db):
    db.execute("BEGIN")
    for sql in WRITES:
        with pytest.raises(p2node.Unavailable, match="n2 did not answer"):
            db.execute(sql)
        assert db.in_transaction
    db.commit()


def test_a_transaction_cannot_write_after_a_partial_query(db):
    db.execute("BEGIN")
    assert db.execute(PARTIAL).fetchall() == [(1,)]
    with pytest.raises(p2node.Unavailable, match="earlier in this transaction"):
        db.execute("DELETE FROM t WHERE k != 1")
    db.commit()


def test_a_transaction_that_has_written_gets_no_partial_result(db):
    db.execute("BEGIN")
    db.execute("DELETE FROM t")
    with pytest.raises(p2node.Unavailable, match="n2 did not answer"):
        db.execute(PARTIAL).fetchall()
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(0,)]


def test_only_a_program_that_writes_nothing_may_miss_a_member(db):
    query, write = (PARTIAL, ()), ("DELETE FROM t", ())
    assert db.execute_program([query])[0].fetchall() == [(1,)]
    for program in [query, write], [write, query], [(WRITES[0], ())]:
        with pytest.raises(p2node.Unavailable, match="n2 did not answer"):
            db.execute_program(program)


def test_a_job_takes_no_partial_input(db):
    with pytest.raises(p2node.Unavailable, match="n2 did not answer"):
        list(from_query(db, PARTIAL).read(False))


def test_a_write_may_name_the_members_that_it_needs(db):
    db.execute("BEGIN")
    assert db.execute("DELETE FROM t WHERE k IN (SELECT k FROM seen WHERE _node IN ('n0', 'n1'))").rowcount == 1


def test_a_member_that_the_gateway_has_not_heard_of_is_missed_too():
    sim, db = cluster(4)
    db.executescript(SCHEMA)
    settle(sim, "n0")
    sim.crash("n3")
    sim.run(5)
    sim.add("late", join="n0")
    sim.run(10)
    sim.connect("late", autocommit=True).execute("INSERT INTO seen VALUES (1)")
    sim.crash("late")
    sim.run(10)
    sim.restart("n3")
    sim.run(0.6)
    with pytest.raises(p2node.Unavailable, match="late did not answer"):
        sim.connect("n3", autocommit=True).execute(WRITES[0])
