"""A correction of the system's clock moves SQL and ttl, and no timer."""

import os
import time

import pytest

import p2node
from overlog import Source
from tests.dbops.clusters import cluster, settle

HOUR_S, RECENTLY_S = 3600, 1_700_000_000
RULES = """
materialize(note, 100, infinity, keys(2)).
durable(note).
tick(@N, f_now(), f_systemTime()) :- periodic(@N, _, 1).
"""


@pytest.fixture
def alone():
    sim = p2node.Simulation()
    sim.add("a", rules=Source("clocks.olg", RULES))
    sim.set_clock("a", RECENTLY_S)
    return sim


@pytest.mark.parametrize("jump_s", [HOUR_S, -HOUR_S])
def test_timers_ignore_a_correction(alone, jump_s):
    ticks = alone.watch("tick")
    alone.run(1.5)
    alone.set_clock("a", RECENTLY_S + jump_s)
    alone.run(1)
    times = [(seen.time, seen.fields[1] - RECENTLY_S, seen.fields[2] - RECENTLY_S) for seen in ticks]
    assert times == [(1, 1, 1), (2, 2, 2 + jump_s)]


@pytest.mark.parametrize("jump_s", [HOUR_S, -HOUR_S])
def test_a_stored_soft_row_keeps_its_life_through_a_correction_and_a_restart(alone, jump_s):
    alone.send("note", "a", "before")
    alone.run(30)
    alone.set_clock("a", RECENTLY_S + jump_s)
    alone.send("note", "a", "after")
    alone.run(30)
    alone.restart("a")
    for seconds, left in (39, 2), (2, 1), (28, 1), (2, 0):
        alone.run(seconds)
        assert len(alone.table("a", "note")) == left


def set_clocks(sim, offset_s):
    for name in "n0", "n1", "n2":
        sim.set_clock(name, offset_s)


@pytest.mark.parametrize("jump_s", [HOUR_S, -HOUR_S])
def test_sql_and_ttl_follow_a_correction(jump_s):
    sim, _ = cluster(3)
    set_clocks(sim, RECENTLY_S - jump_s)
    for name in "n0", "n1", "n2":
        sim.restart(name)
    settle(sim, "n0")
    db = sim.connect("n0", autocommit=True)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, at) WITH (ttl = 10, ttl_column = 'at')")
    db.execute("BEGIN")
    db.execute("SELECT count(*) FROM t")
    set_clocks(sim, RECENTLY_S)
    assert db.execute("SELECT unixepoch()").fetchone()[0] == pytest.approx(RECENTLY_S + sim.now, abs=1)
    db.execute("INSERT INTO t VALUES (1, ?), (2, datetime('now')), (3, julianday())", (RECENTLY_S + sim.now,))
    db.execute("COMMIT")
    sim.run(5)
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(3,)]
    sim.run(8)
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(0,)]


@pytest.mark.parametrize("jump_s", [HOUR_S, -HOUR_S])
def test_a_correction_cuts_no_statement_short(jump_s):
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(100)])
    statements = [sim.submit("n1", "EXPLAIN ANALYZE SELECT v FROM t"), sim.submit("n2", "UPDATE t SET v = v + 1")]
    elections = sim.watch("db::leading")
    sim.run(0.002)
    set_clocks(sim, jump_s)
    sim.run(10)
    assert [(each.done, each.error) for each in statements] == [(True, None)] * 2
    assert 0 < statements[0].rows[0][-1] < 1
    assert not elections
    assert not sim.errors


def test_a_real_node_follows_its_systems_clock(nodes, monkeypatch):
    offset = nodes.file("offset", str(-HOUR_S))
    clock = f"true = time.time; time.time = lambda: true() + int(pathlib.Path({str(offset)!r}).read_text() or 0)"
    nodes.file("sitecustomize.py", f"import pathlib, time; {clock}")
    monkeypatch.setenv("PYTHONPATH", str(nodes.folder), prepend=os.pathsep)
    with p2node.connect(nodes.start().address, autocommit=True) as db:
        for offset_s in -HOUR_S, 0, -2 * HOUR_S:
            offset.write_text(str(offset_s))
            assert db.execute("SELECT unixepoch()").fetchone()[0] == pytest.approx(time.time() + offset_s, abs=30)
