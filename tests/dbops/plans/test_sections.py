"""The section protocol on simulated nodes: faults, and what is left afterwards."""

import pytest

import p2node
from dbops.executor.executions import Executions
from dbops.gateway.execute import _Run
from dbops.model.catalog import read_catalog
from dbops.model.errors import SqlError
from dbops.storage.spool import Spool
from tests.dbops.clusters import cluster, settle

JOIN = "SELECT count(*), sum(a.k) FROM t a JOIN t b ON a.v = b.v"
ANSWER = [(3000, 4498500)]


def filled(count=5, **options):
    sim, db = cluster(count, **options)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, f"value {k}") for k in range(3000)])
    settle(sim, "n0")
    db.strategy = "rehash"
    assert db.execute(JOIN).fetchall() == ANSWER
    return sim, db


def executions(sim):
    nodes = [host.node for host in sim._network.hosts.values() if host.node]
    return [key for node in nodes for key in node._stages.shared.get(Executions, ())]


def until_rows_move(sim):
    batches = sim.watch("db::batch")
    sim.run(until=lambda: any(isinstance(each.fields[5], int) for each in batches))  # One of a section.
    assert executions(sim)


@pytest.mark.parametrize("fault", ["crash", "loss"])
def test_a_read_that_loses_a_site_is_retried(fault):
    sim, _ = filled()
    pending = sim.submit("n0", JOIN, strategy="rehash")
    until_rows_move(sim)
    if fault == "crash":
        sim.crash("n3")
    else:
        sim.partition(["n0", "n1", "n2", "n4"], ["n3"])
        sim.run(0.1)
        sim.heal()
    sim.run(until=lambda: pending.done)
    assert (pending.error, pending.rows) == (None, ANSWER)
    sim.run(10)
    assert not executions(sim)


def test_stale_reads_run_sections_on_the_copies_at_hand():
    sim, _ = filled(3)
    for node in "n0", "n1":
        for strategy in "auto", "broadcast", "rehash":
            db = sim.connect(node, reads="stale", strategy=strategy)
            assert db.execute(JOIN).fetchall() == ANSWER
            assert db.execute("SELECT count(*) FROM (SELECT v FROM t GROUP BY v)").fetchall() == [(3000,)]


def test_a_section_that_has_not_reported_is_not_taken_for_empty(monkeypatch):
    _, db = filled(3)
    monkeypatch.setattr(_Run, "performed", lambda run, *_: run.proceed(None))
    with pytest.raises(p2node.InternalError, match="before all its nodes had reported"):
        db.execute(JOIN)


def test_a_query_sees_one_cut_and_holds_up_no_writer():
    sim, db = filled()
    pending = sim.submit("n1", f"SELECT count(*) FROM t WHERE k < (SELECT count(*) FROM ({JOIN}) JOIN t)")
    pinned = sim.watch("db::perform")
    sim.run(until=lambda: pinned)
    db.execute("DELETE FROM t WHERE k = 5")
    sim.run(until=lambda: pending.done)
    assert pending.rows == [(3000,)]


def test_every_execution_is_freed_when_the_gateway_dies():
    sim, _ = filled()
    sim.submit("n4", JOIN, strategy="rehash")
    until_rows_move(sim)
    sim.crash("n4")
    sim.run(10)
    assert not executions(sim)


def test_every_execution_is_freed_at_a_timeout():
    sim, _ = filled(latency=0.05)
    with pytest.raises(p2node.Unavailable):
        sim.connect("n0", timeout=0.4, strategy="rehash").execute(JOIN)
    sim.run(1)
    assert not executions(sim)


def test_a_full_temporary_file_fails_the_query_and_not_the_node(monkeypatch):
    def refuse(*_):
        raise SqlError("database or disk is full", "OperationalError")

    sim, db = filled()
    with monkeypatch.context() as patch, pytest.raises(p2node.OperationalError, match="full"):
        patch.setattr(Spool, "add", refuse)
        db.execute(JOIN)
    assert db.execute(JOIN).fetchall() == ANSWER
    sim.run(1)
    assert not executions(sim)


def test_a_table_made_from_a_query_appears_whole_or_not_at_all():
    sim, db = filled()
    db.execute("CREATE TABLE whole AS SELECT * FROM t")
    assert sim.connect("n2").execute("SELECT count(*) FROM whole").fetchall() == [(3000,)]
    sim.submit("n4", "CREATE TABLE part AS SELECT * FROM t")
    until_rows_move(sim)
    sim.crash("n4")
    names = "SELECT DISTINCT table_name FROM p2_replicas ORDER BY 1"
    assert db.execute(names).fetchall() == [("p2_catalog",), ("t",), ("whole",)]
    sim.run(50)
    assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("t",), ("whole",)]
    begun = sim.watch("db::begin")
    db.execute("SELECT 1")
    assert [table.name for table in read_catalog(begun[-1].fields[-1]).schema.tables] == ["t", "whole"]


def test_local_tables_join_and_name_who_is_missed():
    sim, db = cluster(6)
    db.execute("CREATE TABLE reading (sensor INT) LOCAL")
    for number in range(6):
        sim.connect(f"n{number}", autocommit=True).executemany("INSERT INTO reading VALUES (?)", [(0,), (number + 1,)])
    sql = "SELECT count(*) FROM reading a JOIN reading b USING (sensor)"
    for db.strategy in "auto", "broadcast", "rehash":
        assert db.execute(sql).fetchall() == [(42,)]
    sim.crash("n5")
    for db.strategy in "auto", "broadcast", "rehash":
        cursor = db.execute(sql)
        assert cursor.fetchall() == [(30,)] and "n5" in str(cursor.messages)
    db.missed = "error"
    with pytest.raises(p2node.Unavailable, match="n5"):
        db.execute(sql)


def test_a_condition_on_the_node_misses_no_other_member():
    sim, db = cluster(4)
    db.execute("CREATE TABLE reading (sensor INT) LOCAL")
    for number in range(4):
        sim.connect(f"n{number}", autocommit=True).execute("INSERT INTO reading VALUES (?)", (number,))
    analyzed = db.execute("EXPLAIN ANALYZE SELECT sum(sensor) FROM reading").fetchall()
    assert [messages for _, _, messages, _, _ in analyzed if messages] == [4, 4]
    scans = sim.watch("db::scanOwn")
    for db.strategy in "central", "rehash", "auto":
        assert db.execute("SELECT sensor, count(*) FROM reading WHERE _node = ? GROUP BY 1", ("n2",)).fetchall() == [
            (2, 1)
        ]
    assert [scan.fields[0] for scan in scans] == ["n2"] * 3
    sim.crash("n3")
    for sql, rows, is_missed in [
        ("SELECT sensor FROM reading WHERE _node = 'n1'", [(1,)], False),
        ("SELECT sum(sensor) FROM reading WHERE _node IN ('n1', 'n2')", [(3,)], False),
        ("SELECT count(*) FROM reading WHERE _node = 'nobody'", [(0,)], False),
        ("SELECT count(*) FROM reading WHERE _node = 'n3'", [(0,)], True),
        ("SELECT count(*) FROM reading a, reading b WHERE a._node = 'n1' AND b._node = 'n2'", [(1,)], False),
        ("SELECT count(*) FROM reading a, reading b WHERE a._node = 'n1'", [(3,)], True),
    ]:
        cursor = db.execute(sql)
        assert (cursor.fetchall(), bool(cursor.messages)) == (rows, is_missed), sql


@pytest.mark.soak
def test_sql_over_a_thousand_nodes():
    sim = p2node.Simulation(seed=1)
    for number in range(1000):
        sim.add(f"n{number}", join="n0" if number else None, defines={"HOLDS_REPLICAS": number < 3})
        sim.run(0.01)
    sim.run(20)
    db = sim.connect("n0", autocommit=True)
    db.execute("CREATE TABLE load (percent INT) LOCAL")
    writes = [sim.submit(f"n{number}", "INSERT INTO load VALUES (?)", (number,)) for number in range(1000)]
    sim.run(until=lambda: all(pending.done for pending in writes))
    before = sim.received["n0"]
    assert db.execute("SELECT _node, max(percent), count(*) FROM load").fetchall() == [("n999", 999, 1000)]
    assert sim.received["n0"] - before < 50
