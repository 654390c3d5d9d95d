"""A transaction that has read a table, and commits while a change of that table's schema is being decided."""

import pytest

import p2node
from tests.dbops.faults.test_keyed_races import Scene


def commit_behind_a_fence(change_commits):
    """The change's gateway either has sent its decision, or dies before that."""
    scene = Scene()
    sim = scene.sim
    with sim.connect("n0") as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT v FROM a").fetchall() == [(0,)]
        sim.run(0.01)
        change = sim.submit("g", "ALTER TABLE a RENAME TO b")
        assert sim.run(1, until=lambda: sim.table("g", "db::inDoubt" if change_commits else "db::twoPhase"))
        assert sim.run(1, until=lambda: sim.table(scene.leaders["a"], "db::committing"))
        if not change_commits:
            sim.crash("g")
        waits = sim.watch("db::queued")
        try:
            reader.commit()
        finally:
            assert waits
            assert (scene.finish(change).error is None) == change_commits


def test_a_commit_that_waits_for_a_change_succeeds_if_that_is_aborted():
    commit_behind_a_fence(change_commits=False)


def test_a_commit_that_waits_for_a_change_fails_if_that_commits():
    with pytest.raises(p2node.Conflict, match="the schema"):
        commit_behind_a_fence(change_commits=True)
