"""Moments in a commit across fragments that few seeds meet, as they are and with a planted bug."""

from random import Random

import pytest

from dbops.model.catalog import CATALOG
from overlog import Source
from tests.dbops.clusters import cluster
from tests.dbops.faults.bugs import BUGS
from tests.dbops.faults.clients import Clients
from tests.dbops.faults.history import check_history
from tests.dbops.faults.invariants import Violation, require
from tests.dbops.faults.test_faults import planted
from tests.dbops.faults.test_keyed_races import ADD, HOSTS, Scene
from tests.dbops.faults.transactions import Transaction

WHOLE = "a transaction takes effect once and whole, or not at all"
WOUND_AT_LAST_VOTE = Source(
    "wound.olg",
    """module db::txn.
    wounded(@N, Txn, G) :- response(@N, Txn, prepare, G, _), Txn.Try == 0, 1 := count<*> of (todo{@N, Txn}).
    """,
)


def add_to_both(scene):
    assert not scene.finish(scene.sim.submit("g", [(ADD.format(table), [1]) for table in "ab"])).error


def check_both(scene):
    values = [scene.value(table) for table in "ab"]
    require(values == [1, 1], WHOLE, values)


def a_participant_that_asks_before_it_is_told(rules):
    scene = Scene(rules, "ab", replicas=1)
    sim, leaders = scene.sim, scene.leaders.values()
    sim.cut(*leaders)
    add_to_both(scene)
    sim.run(0.05)
    (telling,) = [row[:3] for name in leaders for row in sim.table(name, "db::insisting")]
    sim.send("db::abandon", *telling)
    sim.crash("g")
    sim.run(5)
    sim.heal()
    sim.restart("g")
    check_both(scene)


def a_wound_that_comes_with_the_last_vote(rules):
    scene = Scene([*rules, WOUND_AT_LAST_VOTE], "ab", replicas=1)
    retries = scene.sim.watch("db::retry")
    add_to_both(scene)
    assert [each.fields[2] for each in retries] == ["conflict"]
    check_both(scene)


def a_gateway_that_dies_as_the_catalog_votes(rules):
    scene = Scene(rules)
    sim = scene.sim
    Transaction(sim, "g", ["BEGIN", "CREATE TABLE new (k PRIMARY KEY)", "INSERT INTO new VALUES (1)", "COMMIT"])
    assert sim.run(5, until=lambda: any(row[1] == CATALOG for name in HOSTS for row in sim.table(name, "db::ready")))
    sim.crash("g")
    sim.run(5)
    made = sim.connect("n0").execute("SELECT name FROM sqlite_master WHERE name = 'new'").fetchall()
    require(not made, WHOLE, made)


def scans_while_participants_wait_for_the_outcome(rules):
    sim, db = cluster(len(HOSTS), rules=rules)
    clients = Clients(sim, Random(1))
    clients.create(db, by_range=False)
    for gateway in HOSTS * 3:
        sim.cut(*(name for name in HOSTS if name != gateway))
        for start in clients.composite, clients.scan:
            start(gateway)
            sim.run(0.1)
        sim.heal()
        assert sim.run(20, until=clients.are_done)
    assert sim.run(10, until=lambda: not any(sim.table(name, "db::claim") for name in HOSTS))
    check_history(clients.operations, db)


SCENES = {
    "readers do not wait for writers": scans_while_participants_wait_for_the_outcome,
    "a participant in doubt aborts by itself": a_participant_that_asks_before_it_is_told,
    "a wounded attempt decides while its retry is queued": a_wound_that_comes_with_the_last_vote,
    "new tables with rows appear when the catalog votes for them": a_gateway_that_dies_as_the_catalog_votes,
}


@pytest.mark.parametrize("scene", SCENES.values())
def test_the_commit_is_whole(scene):
    scene(["chord.olg"])


@pytest.mark.parametrize("bug", SCENES)
@pytest.mark.soak
def test_its_scene_catches_a_planted_bug(bug):
    right, wrong, invariant = BUGS[bug]
    with pytest.raises(Violation, match=invariant):
        SCENES[bug](planted(right, wrong))
