"""A node that has missed a change of a view never answers by the old definition."""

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


@pytest.mark.parametrize("old", ["SELECT 0 AS k", "SELECT k FROM t WHERE k = NULL", "SELECT k - 1 AS k FROM t"])
def test_a_node_that_is_cut_off_does_not_use_the_old_definition(trio, old):
    sim, db, far = trio
    db.executescript(f"DROP VIEW IF EXISTS v; CREATE VIEW v AS {old}")
    far.execute("SELECT * FROM v").fetchall()
    sim.partition(["n2"], ["n0", "n1"])
    try:
        db.executescript("DROP VIEW v; CREATE VIEW v AS SELECT k FROM t")
        with pytest.raises(p2node.Unavailable):
            far.execute("SELECT * FROM v").fetchall()
    finally:
        sim.heal()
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


def test_a_view_of_a_local_table_serves_a_node_that_is_cut_off(trio):
    sim, _, far = trio
    sim.partition(["n2"], ["n0", "n1"])
    try:
        far.execute("INSERT INTO own VALUES (7)")
        assert far.execute("SELECT * FROM owned WHERE node = 'n2'").fetchall() == [(7, "n2")]
    finally:
        sim.heal()


@pytest.mark.parametrize("sql", ["SELECT * FROM plain", "SELECT 1 AS plain", "UPDATE t SET k = (SELECT k FROM plain)"])
def test_the_catalog_is_not_asked_if_a_fragment_can_tell(trio, sql):
    sim, db, _ = trio
    db.execute(sql).fetchall()
    refreshes = sim.watch("db::refresh")
    db.execute(sql).fetchall()
    assert not refreshes
