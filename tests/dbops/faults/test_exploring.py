"""The search, on the properties of the ring, Raft and two-phase commit. It finds nothing but the planted bugs."""

from functools import partial
from itertools import cycle

import pytest

import p2node
from p2node._exploring.trial import STOPPED
from tests.dbops.clusters import settle
from tests.dbops.faults.test_planted_bugs import ALL
from tests.support import altered

NAMES = "n0", "n1", "n2"
DEFINES = {"PROPERTIES": True}
MERGES_SOON = {"MERGE_S": 2}  # By default, rings that a partition has left would not merge within the short run.
ADD_TO_BOTH = [f"UPDATE {table} SET v = v + 1 WHERE k = 1" for table in "ab"]


def ring(rules, sim):
    sim.allow_faults(10)
    for number in range(5):
        sim.add(f"n{number}", rules, join="n0", defines=DEFINES)
    sim.run(70)  # Rings that a partition has left merge slowly.


def set_up(rules, sim):
    sim.allow_faults(0)
    for name in NAMES:
        sim.add(name, ["ring.olg", rules], join="n0", defines=DEFINES | MERGES_SOON)
        sim.run(0.2)
    settle(sim, "n0")
    for table in "ab":
        sim.connect("n0", autocommit=True).executescript(
            f"CREATE TABLE {table} (k PRIMARY KEY, v) WITH (fragments = 1); INSERT INTO {table} VALUES (1, 0)"
        )
    sim.run(1)


def database(rules, sim):
    set_up(rules, sim)
    sim.allow_faults(8)
    for name in NAMES * 3:
        sim.submit(name, ADD_TO_BOTH)
        sim.run(0.4)
    sim.run(18)


def handovers(rules, sim):
    """In `database`, n0 leads every group until a long fault. Here a follower takes over during each commit."""

    def prepared():
        """The groups whose leaders have voted to commit. Followers hear of it only later."""
        led = {row[:2] for name in NAMES for row in sim.table(name, "db::serving")}
        memos = [row for name in NAMES for row in sim.table(name, "db::memo") if row[:2] in led]
        return [group for _, group, kind, *_ in memos if kind == "prepared"]

    set_up(rules, sim)
    sim.allow_faults(1)
    for gateway, heir in zip(NAMES * 2, cycle(NAMES[1:])):
        sim.submit(gateway, ADD_TO_BOTH)
        sim.run(0.1, until=prepared)
        for _, group, term, _ in sim.table(heir, "db::term"):
            if group in prepared():
                sim.send("db::timeoutNow", heir, group, term)
        sim.run(0.1)
    sim.run(12)


def slow_disks(rules, sim):
    """A sync is otherwise over before any message arrives, so no crash falls between the two."""
    set_up(rules, sim)
    for name in NAMES:
        sim._host(name).longest_sync_s = 0.05
    sim.allow_faults(1)
    for name in NAMES * 2:
        sim.submit(name, ADD_TO_BOTH)
        sim.run(0.15)
    sim.run(12)


def rules_of(scenario):
    return "ring.olg" if scenario is ring else "database.olg"


def known(bug, scenario, failures):
    return {bug: (scenario, *ALL[bug][:2], failures)}


# The scenario, what is right, what is planted instead, and the failures of which the search must find one.
PLANTED = {
    "rings never merge": (ring, "Lost != null,", "Lost == null,", ["wrongSuccessor"]),
    "a successor list laps the ring": (ring, "Gap + Beyond > Gap, Peer != N,", "", ["successorsOutOfOrder"]),
    "one vote elects": (database, "Votes >= QUORUM(Voters)", "Votes >= 1", ["twoLeaders", "leaderLacksEntry"]),
    "a follower takes up an earlier term": (
        handovers,
        "Leader, Reigns), term{@N, Group, Term: Mine}, Term > Mine.",
        "Leader, Reigns), term{@N, Group, Term: Mine}, Term != Mine.",
        ["termGoesBack", "termBelowLog", STOPPED],
    ),
    "a participant in doubt does not ask the home": (
        database,
        "insist(@N, Home, resolving(G, Txn), toLog(decide(Txn, null, abort, [])))",
        "propose(@N, G, null, null, finish(Txn, abort))",
        ["halfCommitted"],
    ),
    **known("a copy starts at term 0", database, ["termBelowLog"]),
    **known("a_leader_that_is_cut_off", database, ["leaderLacksEntry", "appliesAnother"]),
    **known("a home that has lost its changes commits", database, ["commitsUndecided"]),
    **known("a shared finish aborts", database, ["halfCommitted"]),
    **known("a participant in doubt aborts by itself", handovers, ["halfCommitted"]),
    **known("a_leader_that_loses_what_both_followers_have", slow_disks, [STOPPED]),
    **known("a stamp is shown before it is synced", slow_disks, [STOPPED]),
}


def planted(bug):
    scenario, right, wrong, _ = PLANTED[bug]
    return partial(scenario, altered(rules_of(scenario), right, wrong))


@pytest.mark.parametrize("bug", PLANTED)
def test_each_bug_has_one_place_to_be_planted(bug):
    planted(bug)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("scenario", "runs", "hopes"),
    [
        (ring, 200, {"losesPeer"}),
        (database, 200, {"losesPeer", "leaderChanges", "commitsInTwoPhases"}),
        (handovers, 80, {"leaderChanges", "commitsInTwoPhases", "abortsAfterVoting"}),
        (slow_disks, 60, {"commitsInTwoPhases"}),
    ],
)
def test_the_rules_keep_their_properties(scenario, runs, hopes):
    coverage = p2node.explore(partial(scenario, rules_of(scenario)), runs=runs)
    assert not hopes & set(coverage.unmet)


@pytest.mark.soak
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug):
    with pytest.raises(p2node.Counterexample) as found:
        p2node.explore(planted(bug), runs=1000)
    assert found.value.name in PLANTED[bug][-1]
