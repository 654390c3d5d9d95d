"""Long statements and their timeouts. Slices are tiny and links slow here, so that a small write takes minutes."""

import pytest

import p2node
from dbops.ddl.index_runs import SortedEntries
from dbops.executor import updates
from dbops.storage import batches
from dbops.txn import slices
from p2node._simulation import host
from tests.dbops.clusters import cluster, settle

ROWS = 150
WRITE = "UPDATE t SET n = n + 1, pad = pad || 'y'"


@pytest.fixture
def sim(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 200)
    monkeypatch.setattr(batches, "BATCH_BYTES", 200)
    monkeypatch.setattr(updates, "_FEW_ROWS", 5)
    sim, db = cluster(2, latency=0.2)
    sim.run(10)  # For the second node to join.
    settle(sim, "n0")
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, n, pad) WITH (fragments = 1)")
    db.executemany("INSERT INTO t VALUES (?, 0, ?)", [(k, "x" * 100) for k in range(ROWS)])
    assert total(sim) == 0
    return sim


def total(sim):
    """It waits for a commit's slices to be applied, which takes as long as the write did."""
    return sim.connect("n0").execute("SELECT sum(n) FROM t").fetchone()[0]


def no_progress_is_kept(sim):
    return not any(sim.table("n0", f"db::{name}") for name in ("progress", "tally", "patientStep"))


@pytest.mark.parametrize("autocommit", [True, False])
def test_progress_outlasts_the_default_timeout(sim, autocommit):
    db, started, seen = sim.connect("n0", autocommit=autocommit), sim.now, []
    db._session.on_progress = seen.append
    assert db.execute(WRITE).rowcount == ROWS
    db.commit()
    assert sim.now - started > 35 and seen[-1].phase == "writing"
    assert total(sim) == ROWS and no_progress_is_kept(sim)


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_timeout_that_the_user_sets_bounds_the_whole(sim, autocommit):
    db, started = sim.connect("n0", timeout=10, autocommit=autocommit), sim.now
    with pytest.raises(p2node.Unavailable, match="no answer within 10 s"):
        db.execute(WRITE)
        db.commit()
    assert sim.now - started < 11 and total(sim) == 0


@pytest.mark.parametrize("autocommit", [True, False])
def test_the_silent_sort_of_an_index_outlasts_the_default_timeout(sim, monkeypatch, autocommit):
    sort, run_job, usual_s = SortedEntries._batches, host.Host._run_job, host._JOB_DELAY_S

    def slow_sort(*arguments, **named):
        """What the job gives from here on comes late."""
        monkeypatch.setattr(host, "_JOB_DELAY_S", 45)
        return sort(*arguments, **named)

    def run_then_hurry(*arguments):
        run_job(*arguments)
        monkeypatch.setattr(host, "_JOB_DELAY_S", usual_s)

    monkeypatch.setattr(host.Host, "_run_job", run_then_hurry)
    monkeypatch.setattr(SortedEntries, "_batches", slow_sort)
    db, started, seen = sim.connect("n0", autocommit=autocommit), sim.now, []
    db._session.on_progress = seen.append
    db.execute("UPDATE t SET n = 1 WHERE k = 0")
    db.execute("CREATE INDEX by_n ON t (n)")
    db.commit()
    assert sim.now - started > 45 and "sorting" in {each.phase for each in seen}
    assert db.execute("SELECT k FROM t WHERE n = 1").fetchall() == [(0,)]


def test_a_write_that_gets_stuck_times_out(sim):
    db, started = sim.connect("n0", autocommit=True), sim.now
    db._session.on_progress = lambda _: sim.now > started + 10 and sim.partition(["n0"], ["n1"])
    with pytest.raises(p2node.Unavailable, match="no progress within 30 s"):
        db.execute(WRITE)
    assert 35 < sim.now - started < 45 and no_progress_is_kept(sim)


def test_progress_is_listed_and_can_be_interrupted(sim):
    db, listed = sim.connect("n0", autocommit=True), []

    def look(progress):
        if progress.phase == "writing" and not listed:
            listed.append(sim.submit("n0", "SELECT phase, rows >= 0 FROM p2_queries WHERE sql LIKE 'UPDATE%'"))
        elif listed and listed[0].done:
            db.interrupt()

    db._session.on_progress = look
    with pytest.raises(p2node.Unavailable, match="interrupted; nothing changed"):
        db.execute(WRITE)
    assert listed[0].rows == [("writing", 1)] and total(sim) == 0


def test_a_write_that_keeps_starting_over_times_out(sim):
    db, spoiled = sim.connect("n0", autocommit=True), set()

    def spoil(progress):
        for _, txn, *_ in sim.table("n0", "db::attempt") if progress.phase == "writing" else ():
            spoiled.add(txn)
            sim.send("db::retry", "n0", txn, "doubt")
        assert len(spoiled) < 200

    db._session.on_progress = spoil
    with pytest.raises(p2node.Unavailable, match="no progress within 30 s"):
        db.execute(WRITE)
    assert len(spoiled) > 4 and total(sim) == 0
