"""The database under seeded faults. A failure names its seed, and the same seed gives the same run."""

import random

import pytest

from overlog import Source, bundle
from p2node._programs import BUNDLED_FOLDERS
from tests.dbops.clusters import settle
from tests.dbops.faults.clients import Clients
from tests.dbops.faults.history import check_history, check_indexes, needs_a_fault
from tests.dbops.faults.invariants import RaftChecker
from tests.dbops.faults.nemesis import PLANNED, Nemesis

# Tables that hold something only while a statement or a copy is under way.
TRANSIENT = """moving incoming claim behind insisting queued committing orphaned owing polling parked sent todo visited
attempt statement producing awaiting quietSince drafting"""


def _is_idle(sim, names):
    """A move's last entry reaches the followers after its statement has ended."""
    applied = {
        (group, index) for name in names for _, group, index in sim.table(name, "db::applied") if group != "local"
    }
    return len(applied) == len(dict(applied)) and not any(sim.table(name, "db::statement") for name in names)


def run(seed, rules="chord.olg", strikes=12):
    rng = random.Random(seed)
    # Short patience and little log, so that members are replaced and copies are made within the run.
    defines = {"GRACE_S": rng.choice([4, 60]), "BACKLOG_BYTES": rng.choice([5000, 8_000_000])}
    if seed % 2:  # The tiny tables then split, shift and merge all the time.
        defines |= {"GROW_ROWS": 2, "SHRINK_ROWS": 2, "SMALL_ROWS": 1, "HOT_READS": 1}
    nemesis = Nemesis(seed, rng, rules, defines)
    sim, clients = nemesis.sim, Clients(nemesis.sim, rng)
    checker = RaftChecker(sim)
    for _ in range(rng.choice([3, 4, 5])):
        nemesis.add()
        sim.run(0.3)
    clients.create(sim.connect("n0", autocommit=True), by_range=seed % 4 == 1)
    for _ in range(strikes):
        nemesis.strike()
        if rng.random() < 0.1:
            nemesis.add()
        for _ in range(rng.choice([4, 10, 20])):
            if up := nemesis.up():
                clients.submit(rng.choice(up))
            sim.run(rng.choice([0, 0, 0.002, 0.02, 0.6]))
        assert not checker.violations, checker.violations[:3]

    nemesis.relent()
    sim.run(35)
    settle(sim, "n0")
    healed_from = len(clients.operations)
    for name in nemesis.names * 3:
        clients.submit(name)
    sim.run(31)
    assert [each.pending.error for each in clients.operations[healed_from:] if needs_a_fault(each)] == []
    with sim.connect("n1", autocommit=True) as db:
        check_history(clients.operations, db)
        check_indexes(db)
    settle(sim, "n0")
    for _ in range(10):  # The balancer may just have begun another move.
        sim.run(1)
        if _is_idle(sim, nemesis.names):
            break
    checker.compare_copies(nemesis.names)
    assert not checker.violations, checker.violations[:3]
    assert [str(e) for e in sim.errors if not e.message.startswith(("dropped", PLANNED))] == []
    assert [(n, t) for n in nemesis.names for t in TRANSIENT.split() if sim.table(n, f"db::{t}")] == []
    return clients.operations


QUICK_SEEDS = 0, 195  # In the second, a fragment is asked to retire while it is still home to a transaction.


@pytest.mark.parametrize(
    "seed", [s if s in QUICK_SEEDS else pytest.param(s, marks=pytest.mark.soak) for s in range(500)]
)
def test_history_is_strictly_serializable_and_the_cluster_heals(seed):
    assert any(operation.pending.error is None for operation in run(seed))


def planted(right, wrong):
    name, text, includes = bundle(BUNDLED_FOLDERS[2] / "database.olg", BUNDLED_FOLDERS)
    assert sum(right in part for _, part in includes) == 1
    return ["ring.olg", Source(name, text, tuple((file, part.replace(right, wrong)) for file, part in includes))]


BUGS = {
    "commit without a majority": ("f_size(List) - f_size(Voters) / 2 - 1", "f_size(List) - 1"),
    "readers do not wait for writers": ("f_clash(Locks, Theirs)", "f_clash(Locks, Theirs) && Locks[0][1] % 2 == 1"),
    "a participant in doubt aborts by itself": ('Result == ok(null) ? "commit" : "abort"', '"abort"'),
    "a transaction lets go of its locks between statements": (
        "// Between steps.",
        """letGoEarly release(@A, G, Txn) :- between(@N, Txn), visited(@N, Txn, G), leaderAt(@N, G, _, A).
           neverThere delete visited(@N, Txn, _) :- between(@N, Txn).""",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.soak
def test_a_planted_bug_is_caught(bug):
    rules = planted(*BUGS[bug])
    with pytest.raises(AssertionError):
        for seed in range(100):
            run(seed, rules)
