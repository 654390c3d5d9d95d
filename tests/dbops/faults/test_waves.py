"""Scans through a tree with inner nodes, and faults in each of its waves."""

from unittest import mock

import pytest

import p2node
from dbops.executor.executions import Executions
from p2node._simulation.host import Host
from tests.dbops.clusters import cluster, settle
from tests.dbops.faults.bugs import BUGS
from tests.dbops.faults.test_faults import planted

NAMES = [f"n{number}" for number in range(6)]
INNER, LEAF = "n1", "n3"  # The gateway n0 asks n1 and n2. Then n1 asks n3 and n5, and n2 asks n4.
ROWS = 120
SCAN = "SELECT k % 2, count(*), sum(v) FROM t GROUP BY 1"
ANSWER = [(0, ROWS // 2, 0), (1, ROWS // 2, 0)]
HELD = "claim", "execution", "site", "wave", "due", "handedIn", "pinned", "pinners", "starving"
WAVES = "pinAll", "validateAll", "db::runTask"
BUG = "a node in a wave unlocks before all have pinned"


def fill(rules):
    sim, db = cluster(len(NAMES), rules=rules, defines={"FAN_OUT": 2})
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 6)")
    db.executemany("INSERT INTO t VALUES (?, 0)", [(k,) for k in range(ROWS)])
    return sim


@pytest.fixture(scope="module")
def filled():
    return fill("chord.olg")


@pytest.fixture
def sim(filled):
    return warm(filled)


def warm(filled):
    """Every node leads a fragment, and the gateway knows which."""
    settle(filled, "n0")
    for _ in range(60):
        orders = filled.watch("db::assign")
        assert finish(filled, start(filled)) == ANSWER
        if {each.node for each in orders if each.fields[3] == "validateAll"} == set(NAMES[1:]):
            return filled
        filled.run(1)
    pytest.fail("no scan went through the whole tree")


def start(sim, sql=SCAN):
    return sim.submit("n0", sql, strategy="tree")


def finish(sim, pending):
    sim.run(until=lambda: pending.done)
    assert pending.error is None
    return sorted(pending.rows)


def until_order(sim, wave, node):
    seen = sim.watch("db::assign")
    assert sim.run(
        1,
        until=lambda: any(
            (each.node, getattr(each.fields[3], "name", each.fields[3])) == (node, wave) for each in seen
        ),
    )


def held(sim, names=NAMES):
    rows = [(name, table) for name in names for table in HELD if sim.table(name, f"db::{table}")]
    return rows + [name for name in names if (node := sim._host(name).node) and node._stages.shared.get(Executions)]


def test_the_gateway_talks_only_to_its_children(sim):
    relations = "assign", "handIn", "batch", "endExecution", "request", "reply"
    seen = [sim.watch(f"db::{name}") for name in relations]
    assert finish(sim, start(sim)) == ANSWER
    sim.run(0.1)
    links = {frozenset([each.source, each.node]) for arrivals in seen for each in arrivals}
    assert {name for link in links if "n0" in link for name in link} & set(NAMES) == {"n0", "n1", "n2"}
    assert not held(sim)


@pytest.mark.parametrize("wave", WAVES)
def test_a_lost_link_below_the_gateway_ends_the_attempt(sim, wave):
    attempts, pending = sim.watch("db::begin"), start(sim)
    until_order(sim, wave, INNER)
    sim.cut(INNER, LEAF)
    assert sim.run(10, until=lambda: len(attempts) > 1)
    sim.heal()
    assert finish(sim, pending) == ANSWER
    assert sim.run(6, until=lambda: not held(sim))


@pytest.mark.parametrize("wave", [pytest.param(each, marks=[pytest.mark.soak] * (each != "pinAll")) for each in WAVES])
def test_the_death_of_an_inner_node_frees_all_below_it(sim, wave):
    pending = start(sim)
    until_order(sim, wave, LEAF)
    sim.crash(INNER)
    assert finish(sim, pending) == ANSWER
    assert sim.run(6, until=lambda: not held(sim))
    sim.restart(INNER)


@pytest.mark.soak
def test_the_death_of_the_gateway_frees_the_whole_tree(sim):
    start(sim)
    until_order(sim, "pinAll", LEAF)
    sim.crash("n0")
    assert held(sim)
    assert sim.run(6, until=lambda: not held(sim))
    sim.restart("n0")


def test_a_timeout_frees_the_whole_tree(sim):
    sim.pause(LEAF)
    with pytest.raises(p2node.Unavailable):
        sim.connect("n0", timeout=0.3, strategy="tree", autocommit=True).execute(SCAN)
    sim.run(0.1)
    assert not held(sim, [name for name in NAMES if name != LEAF])
    sim.resume(LEAF)  # The order and the end reach it together.
    sim.run(0.1)
    assert not held(sim)


def test_a_wound_reaches_the_gateway_and_the_scan_sees_one_cut(sim):
    writer = sim.connect("n4", autocommit=True)
    writer.execute("BEGIN")
    writer.execute("UPDATE t SET v = v + (k / 2 % 2 * 2 - 1)")  # It is the older, and keeps both sums.
    setbacks, pending = sim.watch("db::setbackAt"), start(sim)
    until_order(sim, "pinAll", LEAF)
    writer.execute("COMMIT")
    assert finish(sim, pending) == ANSWER
    assert ("n0", "conflict") in {(each.node, each.fields[3]) for each in setbacks}
    assert sim.run(1, until=lambda: not held(sim))


def sum_of_a_scan_that_a_write_overtakes(sim):
    """The order to pin reaches the leaf late."""
    leaf, orders = sim._host(LEAF), []

    def receive(*message):
        orders.append(message) if message[0] == "db::assign" and not orders else Host.receive(leaf, *message)

    with mock.patch.object(leaf, "receive", receive):
        pending = start(sim)
        sim.run(0.05)
        write = sim.submit("n4", "UPDATE t SET v = v + 1")
        sim.run(0.2)
    leaf.receive(*orders[0])
    total = sum(row[2] for row in finish(sim, pending))
    finish(sim, write)
    finish(sim, sim.submit("n4", "UPDATE t SET v = 0"))
    return total


def test_no_write_comes_between_the_pins_of_a_scan(sim):
    assert sum_of_a_scan_that_a_write_overtakes(sim) in (0, ROWS)


@pytest.mark.soak
def test_a_planted_bug_lets_it():
    assert sum_of_a_scan_that_a_write_overtakes(warm(fill(planted(*BUGS[BUG][:2])))) not in (0, ROWS)


def test_a_slow_tree_lasts_and_each_report_is_progress(monkeypatch):
    sim = warm(fill("chord.olg"))  # In the shared one, news of an earlier test's fault may yet end an attempt.
    delays_s, run_job = {"n3": 1.5, "n5": 3.0, "n4": 4.5}, Host._run_job

    def run_late(host, job):
        host.later(delays_s.pop(host.address, 0), lambda _: run_job(host, job))

    monkeypatch.setattr(Host, "_run_job", run_late)
    retries, reports, pending = sim.watch("db::retry"), sim.watch("db::madeProgress"), start(sim)
    assert finish(sim, pending) == ANSWER
    assert not retries
    assert {round(2 * (each.time - pending.started)) / 2 for each in reports} == {1.5, 3.0, 4.5}


def test_an_error_at_a_leaf_is_the_error_of_the_statement(sim):
    for key in range(0, ROWS, 10):
        pending = start(sim, f"SELECT sum(abs(-9223372036854775807 - (k = {key})) > 0) FROM t")
        sim.run(until=lambda pending=pending: pending.done)
        assert "integer overflow" in str(pending.error)
    assert sim.run(1, until=lambda: not held(sim))
