"""The checker, on the load and the faults that the shortcuts of a commit across fragments must bear."""

from random import Random

import pytest

from tests.dbops.clusters import cluster
from tests.dbops.faults.bugs import BUGS
from tests.dbops.faults.clients import Clients
from tests.dbops.faults.history import check_history
from tests.dbops.faults.invariants import Violation
from tests.dbops.faults.test_faults import planted

NODES = "n0", "n1", "n2"
PLANTED = [
    "keyed updates hold no locks once they are computed",
    "a composite's components succeed when it fails",
    "a home that has lost its changes commits",
    "a shared finish aborts",
]


def run(rules):
    sim, db = cluster(len(NODES), rules=rules, defines={"BALANCE": False}, latency=0.001)
    clients = Clients(sim, Random(1))
    clients.create(db, by_range=False)
    for number in range(6):
        for node in NODES:
            clients.composite(node)
        if number % 2 and sim.run(0.1, until=lambda: votes(sim)):
            sim.send("db::unlock", *votes(sim)[0])  # As a change of leader does.
        assert sim.run(20, until=clients.are_done)
    sim.run(1)
    check_history(clients.operations, db)


def votes(sim):
    return [row[:3] for node in NODES for row in sim.table(node, "db::ready")]


def test_programs_that_read_nothing_are_strictly_serializable():
    run("chord.olg")


@pytest.mark.soak
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug):
    right, wrong, invariant = BUGS[bug]
    with pytest.raises(Violation, match=invariant):
        run(planted(right, wrong))
