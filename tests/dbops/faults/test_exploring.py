"""The search, on the properties of the ring, Raft and two-phase commit. It finds nothing but the planted bugs."""

from functools import partial

import pytest

import p2node
from tests.dbops.clusters import settle
from tests.dbops.faults.bugs import BUGS
from tests.support import altered

NAMES = "n0", "n1", "n2"
DEFINES = {"PROPERTIES": True}
MERGES_SOON = {"MERGE_S": 2}  # By default, rings that a partition has left would not merge within the short run.


def ring(rules, sim):
    sim.allow_faults(10)
    for number in range(5):
        sim.add(f"n{number}", rules, join="n0", defines=DEFINES)
    sim.run(70)  # Rings that a partition has left merge slowly.


def database(rules, sim):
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
    sim.allow_faults(8)
    for name in NAMES * 3:
        sim.submit(name, [f"UPDATE {table} SET v = v + 1 WHERE k = 1" for table in "ab"])
        sim.run(0.4)
    sim.run(18)


SCENARIOS = {"ring.olg": ring, "database.olg": database}

# The file, what is right, what is planted instead, and the properties of which one must break.
PLANTED = {
    "rings never merge": ("ring.olg", "Lost != null,", "Lost == null,", "wrongSuccessor"),
    "a successor list laps the ring": ("ring.olg", "Gap + Beyond > Gap, Peer != N,", "", "successorsOutOfOrder"),
    "one vote elects": ("database.olg", "Votes >= QUORUM(Voters)", "Votes >= 1", "twoLeaders leaderLacksEntry"),
    "a leader commits alone": (
        "database.olg",
        "f_size(Matches) - QUORUM(Voters)",
        "f_size(Matches) - 1",
        "leaderLacksEntry appliesAnother",
    ),
    "a participant in doubt does not ask the home": (
        "database.olg",
        "insist(@N, Home, resolving(G, Txn), toLog(decide(Txn, null, abort, [])))",
        "propose(@N, G, null, null, finish(Txn, abort))",
        "halfCommitted",
    ),
    "a home that has lost its changes commits": (
        "database.olg",
        *BUGS["a home that has lost its changes commits"][:2],
        "commitsUndecided",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_each_bug_has_one_place_to_be_planted(bug):
    altered(*PLANTED[bug][:3])


@pytest.mark.soak
@pytest.mark.parametrize("file", SCENARIOS)
def test_the_rules_keep_their_properties(file):
    coverage = p2node.explore(partial(SCENARIOS[file], file), runs=200)
    assert not {"losesPeer", "leaderChanges", "commitsInTwoPhases"} & set(coverage.unmet)


@pytest.mark.soak
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_found(bug):
    file, right, wrong, properties = PLANTED[bug]
    with pytest.raises(p2node.Counterexample) as found:
        p2node.explore(partial(SCENARIOS[file], altered(file, right, wrong)), runs=1000)
    assert found.value.name in properties.split()
