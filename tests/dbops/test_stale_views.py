"""A node that has missed a change of a view never answers by the old definition."""

from contextlib import contextmanager
from functools import reduce

import pytest

import p2node
from dbops.cluster.commits import _affected
from dbops.ddl.changes import rehearsed
from dbops.model.schema import Schema
from tests.dbops.clusters import cluster

TABLES = """
    CREATE TABLE t (k INTEGER PRIMARY KEY) PARTITION BY RANGE (k); INSERT INTO t VALUES (1);
    CREATE TABLE own (k) LOCAL; CREATE VIEW owned AS SELECT k, _node AS node FROM own;
    CREATE VIEW plain AS SELECT k FROM t
"""


@pytest.fixture(scope="module")
def trio():
    sim, db = cluster(3)
    db.executescript(TABLES)
    return sim, db, sim.connect("n2", autocommit=True)


@contextmanager
def cut_off(sim):
    sim.partition(["n2"])
    try:
        yield
    finally:
        sim.heal()


@pytest.mark.parametrize(
    "old",
    [
        "SELECT 0 AS k",
        "SELECT k FROM t WHERE k = NULL",
        "SELECT k - 1 AS k FROM t",
        "SELECT count(*) AS k FROM own WHERE _node = 'n2'",
        "SELECT count(*) AS k FROM p2_tables",
    ],
)
def test_a_node_that_is_cut_off_does_not_use_the_old_definition(trio, old):
    sim, db, far = trio
    db.executescript(f"DROP VIEW IF EXISTS v; CREATE VIEW v AS {old}")
    far.execute("SELECT * FROM v").fetchall()
    with cut_off(sim):
        db.executescript("DROP VIEW v; CREATE VIEW v AS SELECT k FROM t")
        with pytest.raises(p2node.Unavailable):
            far.execute("SELECT * FROM v").fetchall()
    assert far.execute("SELECT * FROM v").fetchall() == [(1,)]


def test_a_write_that_reads_a_view_without_tables_works_inside_and_outside_a_transaction(trio):
    _, db, _ = trio
    db.executescript("CREATE TABLE log (k); CREATE VIEW one AS SELECT 1 AS k; INSERT INTO log SELECT k FROM one")
    db.executescript("""
        BEGIN; INSERT INTO log SELECT k + 1 FROM one; CREATE TABLE new (k); INSERT INTO new SELECT k + 2 FROM one;
        CREATE VIEW four AS SELECT 4; INSERT INTO new SELECT * FROM four; INSERT INTO log SELECT * FROM new; COMMIT
    """)
    assert db.execute("SELECT k FROM log ORDER BY k").fetchall() == [(1,), (2,), (3,), (4,)]


def test_a_change_of_a_view_fences_the_tables_whose_triggers_read_it():
    sql = "CREATE TRIGGER g AFTER INSERT ON t BEGIN SELECT RAISE(ABORT, 'closed') FROM outside; END"
    old = reduce(rehearsed, ["CREATE TABLE t (k)", "CREATE TABLE u (k)", "CREATE VIEW v AS SELECT 1"], Schema())
    old = reduce(rehearsed, ["CREATE VIEW outside AS SELECT * FROM v", sql], old)
    assert {table.name for table in _affected(old, rehearsed(old, "DROP VIEW v"))} == {"t"}


def test_a_snapshot_does_not_use_the_old_definition():
    sim, db = cluster(3)
    db.execute("CREATE VIEW v AS SELECT 'old'")
    far = sim.connect("n2", autocommit=True)
    with cut_off(sim):
        db.executescript("DROP VIEW v; CREATE VIEW v AS SELECT 'new'")
        far.execute("BEGIN READ ONLY")
        assert far.execute("SELECT count(*) FROM p2_tables").fetchall() == [(0,)]
        with pytest.raises(p2node.Unavailable, match="may have changed"):
            far.execute("SELECT * FROM v").fetchall()
    sim.run(5)
    assert far.execute("SELECT * FROM v").fetchall() == [("new",)]
    db.executescript("DROP VIEW v; CREATE VIEW v AS SELECT 'later'")
    assert far.execute("SELECT * FROM v").fetchall() == [("new",)]


@pytest.mark.parametrize(
    "old",
    [
        "SELECT 1",
        "SELECT RAISE(ABORT, 'closed')",
        "DELETE FROM t WHERE k = NULL",
        "INSERT INTO own VALUES (new.k)",
    ],
)
def test_a_node_that_is_cut_off_does_not_fire_the_old_trigger_of_a_view(trio, old):
    sim, db, far = trio
    define = "DROP TRIGGER IF EXISTS g; CREATE TRIGGER g INSTEAD OF INSERT ON plain BEGIN {}; END".format
    db.executescript(define(old))
    far.execute("SELECT * FROM t").fetchall()
    with cut_off(sim):
        db.executescript(define("INSERT INTO t VALUES (new.k)"))
        with pytest.raises(p2node.Unavailable):
            far.execute("INSERT INTO plain VALUES (2)")
    far.execute("INSERT INTO plain VALUES (2)")
    assert db.execute("DELETE FROM t WHERE k = 2").rowcount == 1
    assert far.execute("SELECT * FROM own WHERE _node = 'n2'").fetchall() == []


def test_local_and_system_tables_serve_a_node_that_is_cut_off(trio):
    sim, db, far = trio
    db.executescript("""
        CREATE TABLE even (k PRIMARY KEY) LOCAL;
        CREATE TRIGGER odd BEFORE INSERT ON even WHEN new.k % 2 BEGIN SELECT RAISE(IGNORE); END
    """)
    far.execute("SELECT * FROM t").fetchall()
    with cut_off(sim):
        far.execute("INSERT INTO even VALUES (7), (8)")
        with pytest.raises(p2node.IntegrityError):
            far.execute("INSERT INTO even VALUES (8)")
        assert far.execute("SELECT k FROM even WHERE _node = 'n2'").fetchall() == [(8,)]
        assert far.execute("SELECT placement FROM p2_tables WHERE name = 'even'").fetchall() == [("local",)]


def test_local_rows_are_written_from_a_view_and_through_one(trio):
    _, db, far = trio
    db.execute("CREATE VIEW door AS SELECT k FROM own")
    db.execute("CREATE TRIGGER h INSTEAD OF INSERT ON door BEGIN INSERT INTO own VALUES (new.k); END")
    far.execute("INSERT INTO door VALUES (10)")
    far.execute("INSERT INTO own SELECT k + 1 FROM owned")
    far.executescript("BEGIN; INSERT INTO door SELECT max(k) + 1 FROM own; COMMIT")
    assert far.execute("SELECT k FROM owned WHERE node = 'n2' ORDER BY k").fetchall() == [(10,), (11,), (12,)]


@pytest.mark.parametrize("sql", ["SELECT * FROM plain", "SELECT 1 AS plain", "UPDATE t SET k = (SELECT k FROM plain)"])
def test_the_catalog_is_not_asked_if_a_fragment_can_tell(trio, sql):
    sim, db, _ = trio
    db.execute(sql).fetchall()
    refreshes = sim.watch("db::refresh")
    db.execute(sql).fetchall()
    assert not refreshes
