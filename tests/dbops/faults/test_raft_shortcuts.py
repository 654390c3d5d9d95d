"""Each shortcut of Raft in the one order of events that would expose it, as it is and with a planted bug."""

from contextlib import contextmanager
from unittest import mock

import pytest

from overlog import Source
from tests.dbops.clusters import cluster, settle
from tests.dbops.faults.invariants import Violation, compare_copies, require
from tests.dbops.faults.test_faults import planted

GROUP = 1
READ, WRITE = "SELECT v FROM t WHERE k = 0", "UPDATE t SET v = 'new' WHERE k = 0"
NOTE_AND_WRITE = Source(
    "note.olg",
    """table noted(@Node, Text) durable.
    noted(@N, Text), sql(@N, N, 0, Text, []) :- noteAndWrite(@N, Text).
    """,
)


class Scene:
    """A table of one fragment. `a` leads it, `b` and `c` follow, and all three know that."""

    def __init__(self, rules, replicas=3):
        self.sim, db = cluster(3, rules=rules)
        db.execute(f"CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 1, replicas = {replicas})")
        db.execute("INSERT INTO t VALUES (0, 'old')")
        settle(self.sim, "n0")
        self.a, self.b, self.c = sorted(["n0", "n1", "n2"], key=lambda name: not self.rows(name, "serving"))
        for name in self.a, self.b, self.c:
            self.finish(self.sim.submit(name, READ))
        self.sim.run(1.5)

    def rows(self, name, table):
        return [row[2:] for row in self.sim.table(name, f"db::{table}") if row[1] == GROUP]

    def progress_of(self, follower):
        node_id = self.sim._host(follower)._identity.node_id
        return node_id, dict(self.rows(self.a, "nextIndex"))[node_id]

    def finish(self, pending):
        assert self.sim.run(20, until=lambda: pending.done)
        assert pending.error is None
        return pending.rows

    def replace_leader(self):
        """`c` takes over and commits a write, and `a` hears nothing of it."""
        self.sim.cut(self.a, self.c)
        self.sim.send("db::timeoutNow", self.c, GROUP, self.rows(self.a, "serving")[0][0])
        assert self.sim.run(0.1, until=lambda: self.rows(self.c, "serving"))
        self.finish(self.sim.submit(self.c, WRITE))
        assert self.rows(self.a, "serving")

    def check_read(self, read):
        rows = self.finish(read)
        require(rows == [("new",)], "a read sees every write that was acknowledged before it", rows)

    @contextmanager
    def crashing_before_its_sync(self, name):
        with mock.patch.object(self.sim._host(name), "_finish_sync"):
            yield
            self.sim.crash(name)


def a_caller_that_knows_a_later_term(rules):
    scene = Scene(rules)
    scene.replace_leader()
    answers = scene.sim.watch("db::repliesToConfirm")
    scene.check_read(scene.sim.submit(scene.b, READ))
    assert scene.a in {seen.source for seen in answers if seen.node == scene.b}


def an_acknowledgement_from_before_the_read(rules):
    scene = Scene(rules)
    sim, a, b = scene.sim, scene.a, scene.b
    sim.partition([a], [b, scene.c])
    sim.submit(a, READ)
    assert sim.run(0.1, until=lambda: scene.rows(a, "pendingRead"))
    ((tag, *_),) = scene.rows(a, "pendingRead")
    scene.replace_leader()
    read = sim.submit(a, READ)
    sim.run(0.05)
    sim.send("db::confirmLeaderReply", a, GROUP, tag, sim._host(b)._identity.node_id)  # As if its link had been slow.
    sim.run(0.05)
    sim.heal()
    scene.check_read(read)


def a_leader_that_loses_what_one_follower_has(rules):
    scene = Scene(rules)
    sim, a, b, c = scene.sim, scene.a, scene.b, scene.c
    sim.crash(c)
    with scene.crashing_before_its_sync(a):
        write = sim.submit(b, WRITE)
        sim.run(0.05)
        assert scene.rows(b, "lastEntry") == scene.rows(a, "lastEntry") and sim._host(a).node.store.is_dirty
        is_acknowledged = write.done
    sim.crash(b)
    sim.restart(a)
    sim.restart(c)
    rows = scene.finish(sim.submit(c, READ))
    require(rows == [("new",)] or not is_acknowledged, "an acknowledged write is synced on a majority", rows)


def a_leader_that_is_cut_off(rules):
    scene = Scene(rules)
    sim = scene.sim
    sim.partition([scene.a], [scene.b, scene.c])
    write = sim.submit(scene.a, WRITE)
    sim.run(0.5)
    require(not write.done, "an acknowledged write is synced on a majority", write)


def a_leader_that_loses_what_both_followers_have(rules):
    scene = Scene(rules)
    sim = scene.sim
    with scene.crashing_before_its_sync(scene.a):
        scene.finish(sim.submit(scene.b, WRITE))
    sim.restart(scene.a)
    sim.run(5)
    errors = [each for each in sim.errors if not each.message.startswith("dropped")]
    require(not errors, "no node stops itself", errors)
    scene.check_read(sim.submit(scene.a, READ))
    sim.run(1)
    compare_copies(sim, [scene.a, scene.b, scene.c])


def a_group_of_one_that_loses_its_entry(rules):
    scene = Scene(rules, replicas=1)
    sim = scene.sim
    with scene.crashing_before_its_sync(scene.a):
        write = sim.submit(scene.b, WRITE)
        sim.run(0.05)
        require(not write.done, "an acknowledged write is synced on a majority", write)
    sim.restart(scene.a)
    scene.finish(write)
    scene.check_read(sim.submit(scene.c, READ))


def _check_early_reply_is_not_taken(scene):
    write = scene.sim.submit(scene.b, WRITE)
    scene.sim.run(0.05)
    require(not write.done, "an acknowledged write is synced on a majority", write)
    assert scene.rows(scene.a, "foretold")


def a_caller_that_has_not_synced_the_entry(rules):
    scene = Scene(rules)
    sim = scene.sim
    sim.crash(scene.c)
    sim._host(scene.b)._is_syncing = True  # And that never ends.
    _check_early_reply_is_not_taken(scene)


def a_caller_that_lacks_the_entry(rules):
    scene = Scene(rules)
    sim = scene.sim
    sim.crash(scene.c)
    sim.delete("db::nextIndex", scene.a, GROUP, *scene.progress_of(scene.b))  # As while it is being probed.
    _check_early_reply_is_not_taken(scene)


def a_read_before_the_leader_knows_of_the_commit(rules):
    scene = Scene(rules)
    sim, a = scene.sim, scene.a
    sim.pause(scene.c)
    write = sim.submit(scene.b, WRITE)
    assert sim.run(0.1, until=lambda: scene.rows(a, "putting"))
    sim.cut(scene.b, a, one_way=True)
    scene.finish(write)
    read = sim.submit(a, READ)
    sim.run(0.01)
    assert scene.rows(a, "putting")
    sim.resume(scene.c)
    scene.check_read(read)
    assert read.finished - write.finished < 0.1  # It has not left the short path.


def a_rule_that_stores_and_then_writes(rules):
    scene = Scene([*rules, NOTE_AND_WRITE])
    sim, a = scene.sim, scene.a
    with scene.crashing_before_its_sync(a):
        scene.finish(sim.submit(scene.b, "INSERT INTO t VALUES (1, null)"))
        sim.send("noteAndWrite", a, WRITE)
        sim.run(0.05)
    sim.restart(a)
    rows = scene.finish(sim.submit(scene.b, READ))
    require(rows == [("old",)] or sim.table(a, "noted"), "nothing leaves before its rule's durable changes", rows)


COUNTS_ITSELF_AT_ONCE = (
    "sys::afterSync(@N, synced(@N, Group, Term, Last + f_size(Entries), [Tag, Count + 1]))",
    "synced(@N, Group, Term, Last + f_size(Entries), null)",
)
BUGS = {
    a_caller_that_knows_a_later_term: (
        "in Replies,\n                NO_LATER_TERM(Group, Term).",
        "in Replies, Term > 0.",
    ),
    an_acknowledgement_from_before_the_read: (
        "askAll      askVoters",
        """joinRound pendingRead(@N, Group, Tag, Acks, f_concat(Earlier, Reads)) :-
            readsAtHand{@N, Group, Reads}, pendingRead(@N, Group, Tag, Acks, Earlier).
        askAll askVoters""",
    ),
    a_leader_that_is_cut_off: ("f_size(Matches) - QUORUM(Voters)", "f_size(Matches) - 1"),
    a_leader_that_loses_what_one_follower_has: COUNTS_ITSELF_AT_ONCE,
    a_leader_that_loses_what_both_followers_have: (
        "Commit), syncedStamp(@N, Stamp).",
        "Commit), stamp{@N, Tag, Count}, Stamp := [Tag, Count + 1].",
    ),
    a_group_of_one_that_loses_its_entry: COUNTS_ITSELF_AT_ONCE,
    a_caller_that_has_not_synced_the_entry: (
        "sys::afterSync(@N, reply(@N, Group, Why, Result))",
        "reply(@N, Group, Why, Result)",
    ),
    a_caller_that_lacks_the_entry: (
        "Why, Result), log{@N, Group, Index, Term},",
        "Why, Result), Index > 0,",
    ),
    a_read_before_the_leader_knows_of_the_commit: ("(foretold(@N, G, Put),", "(foretold(@N, G, Put), G < 0,"),
    a_rule_that_stores_and_then_writes: ('["insertData", "sql"]', "[]"),
}


@pytest.mark.parametrize("story", BUGS)
def test_the_shortcut_is_safe(story):
    story(["chord.olg"])


@pytest.mark.parametrize("story", BUGS)
@pytest.mark.soak
def test_its_planted_bug_is_caught(story):
    with pytest.raises(Violation):
        story(planted(*BUGS[story]))


def test_a_voter_that_asks_needs_no_round():
    scene = Scene("chord.olg")
    rounds = scene.sim.watch("db::confirmLeader")
    assert scene.finish(scene.sim.submit(scene.b, READ)) == [("old",)]
    assert not rounds
