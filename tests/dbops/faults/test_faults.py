"""The database under seeded faults. A failure names its seed, and the same seed gives the same run."""

import gc
import os
import random

import pytest

from dbops.model.catalog import read_catalog
from dbops.storage import layout
from tests.dbops.clusters import settle
from tests.dbops.faults.clients import Clients
from tests.dbops.faults.history import check_history, check_indexes, needs_a_fault
from tests.dbops.faults.invariants import Violation, compare_copies, require
from tests.dbops.faults.nemesis import PLANNED, Nemesis
from tests.support import altered

# Tables that hold something only while a statement or a copy is under way.
TRANSIENT = """incoming insisting parked pendingRead sent onHold dependsOn monitored moving
claim locked behind queued committing ready orphaned owing untold allApplied todo visited attempt composable component
window unsent site execution wave due handedIn pinned surveyOpen statement quiet draft
flight waitingPuts putting foretold waitingGets"""


def _leftovers(sim, names):
    return [(name, table) for name in names for table in TRANSIENT.split() if sim.table(name, f"db::{table}")]


def _drafts(sim):
    catalog = read_catalog(sim.table("n0", "db::catalog")[0][2])
    return [each for each in catalog.fragments.values() if each.drafter]


def _strays(sim, names):
    """A follower that applies an entry after its table was dropped has that table again, until it next tidies."""
    schema = read_catalog(sim.table("n0", "db::catalog")[0][2]).schema
    stored = [(name, each) for name in names for each in layout.tables_in_use(sim._host(name)._disk())]
    ids = [(name, layout.read_layout(each.layout).table_id) for name, each in stored]
    return [(name, each) for name, each in ids if each < schema.next_table_id and each not in schema.by_id]


def _await(sim, has_happened, most_s, lingers=False):
    deadline = sim.now + most_s
    while sim.now < deadline and (lingers or not has_happened()):
        sim.run(0.25)


def _is_idle(sim, names):
    """A move's last entry reaches the followers after its statement has ended."""
    applied = {
        (group, index) for name in names for _, group, index in sim.table(name, "db::applied") if group != "local"
    }
    return len(applied) == len(dict(applied)) and not (_leftovers(sim, names) or _drafts(sim) or _strays(sim, names))


def _check_nodes(sim):
    errors = [f"{each.node}: {each}" for each in sim.errors if not each.message.startswith(("dropped", PLANNED))]
    require(not errors, "no rule fails and no node stops itself", errors)


def _heal(nemesis):
    _check_nodes(nemesis.sim)
    try:
        settle(nemesis.sim, "n0")
    except AssertionError as error:
        raise Violation("the cluster heals", f"{error}, after {nemesis.story}") from None


def _offer_load(clients, nodes, rng):
    """A node has only so many clients. On so few rows, a backlog costs about its square in wounds and retries."""
    for start, chance, most_waiting in [
        (clients.submit, 1, 4),
        (clients.burst, 0.3, 10),
        (clients.scan, 0.2, 4),
        (clients.composite, 0.1, 4),
    ]:
        if rng.random() < chance and (free := [node for node in nodes if clients.waiting_at(node) < most_waiting]):
            start(rng.choice(free))


def run(seed, rules="chord.olg", strikes=12, record=lambda name, count: None):
    gc.collect()  # The last run's cluster, whose disks the collector does not count.
    gc.collect()  # Its suspended generators were only closed by the first.
    gc.freeze()
    rng = random.Random(seed)
    # Short patience and little log, so that members are replaced and copies are made within the run.
    variant = rng.randrange(4)  # With few of them, the runs of a process share their compiled programs.
    defines = {"GRACE_S": [4, 60][variant % 2], "BACKLOG_BYTES": [5000, 8_000_000][variant // 2]}
    defines["PROPERTIES"] = True
    if seed % 2:  # The tiny tables then split, shift and merge all the time.
        defines |= {"GROW_ROWS": 2, "SHRINK_ROWS": 2, "SMALL_ROWS": 1, "HOT_READS": 1}
    defines["FAN_OUT"] = 1 + (variant + seed % 2) % 3  # So that a few nodes make a tree.
    lingers = seed % 25 == 24  # Until every timer of its statements has fired. That doubles the cost of a run.
    nemesis = Nemesis(seed, rng, rules, defines)
    sim, clients = nemesis.sim, Clients(nemesis.sim, rng)
    for _ in range(rng.choice([3, 4, 5])):
        nemesis.add()
        sim.run(0.3)
    clients.create(sim.connect("n0", autocommit=True), by_range=seed % 4 == 1)
    nemesis.tears_due = 1
    for _ in range(strikes):
        nemesis.strike()
        if rng.random() < 0.1:
            nemesis.add()
        for _ in range(rng.choice([4, 10, 20])):
            _offer_load(clients, nemesis.up(), rng)
            sim.run(rng.choice([0, 0, 0.002, 0.02, 0.6]))
        _check_nodes(sim)

    nemesis.relent()
    record("crashes between a send and its sync", nemesis.tears)
    _await(sim, clients.are_done, 35, lingers)
    _heal(nemesis)
    healed_from, clients.may_idle = len(clients.operations), lingers
    for name in nemesis.names * 3:
        clients.submit(name)
    clients.burst(rng.choice(nemesis.names))
    _await(sim, clients.are_done, 31, lingers)
    errors = [each.pending.error for each in clients.operations[healed_from:] if needs_a_fault(each)]
    require(not errors, "a healed cluster serves every statement", errors)
    with sim.connect("n1", autocommit=True) as db:
        check_history(clients.operations, db)
        check_indexes(db)
    _heal(nemesis)
    _await(sim, lambda: _is_idle(sim, nemesis.names), 40)  # The balancer may just have begun another move.
    require(not _strays(sim, nemesis.names), "no node keeps a dropped table", _strays(sim, nemesis.names))
    compare_copies(sim, nemesis.names)
    sim.check_finally()
    _check_nodes(sim)
    left = _leftovers(sim, nemesis.names)
    require(not left, "an idle cluster keeps nothing of its statements", left)
    require(not _drafts(sim), "no draft outlives its maker", _drafts(sim))
    return clients.operations


SEEDS = int(os.environ.get("FAULT_SEEDS", "500"))
QUICK_SEEDS = 0, 1  # Fragments stay as they are in the first, and split and merge in the second.


@pytest.mark.parametrize(
    "seed", [s if s in QUICK_SEEDS else pytest.param(s, marks=pytest.mark.soak) for s in range(SEEDS)]
)
def test_history_is_strictly_serializable_and_the_cluster_heals(seed, request):
    counts = {}
    assert any(operation.pending.error is None for operation in run(seed, record=counts.__setitem__))
    request.node.user_properties += counts.items()
    assert all(counts.values()) or seed not in QUICK_SEEDS


def planted(right, wrong):
    """The stock rules, with a bug in the database."""
    return ["ring.olg", altered("database.olg", right, wrong)]
