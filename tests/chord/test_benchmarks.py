import json
import math

import pytest

from p2node._bench import messages
from p2node._bench.harness.simulated import Ring
from p2node._bench.harness.wiretap import Wiretap
from p2node._simulation.simulation import Simulation
from tests.examples.test_examples import EXAMPLES
from tests.p2node.commands import run


def test_chord_reports_its_five_measures():
    report = json.loads(run("bench", "chord", "--nodes=6", "--lookups=100", "--json").stdout)
    assert len(report["measures"]) == 5
    size, hops, failure, churn, idle = (measure["values"] for measure in report["measures"])
    assert size["converged_s"] < 5 and 0 <= hops["hops"] < hops["hops_to_owner"] <= 1 and failure["wrong"] == 0
    assert churn["right_percent_at_8"] >= 97 and 30 < idle["bytes_per_s"] <= 300


def test_lookups_that_go_wrong_or_unanswered_are_counted():
    ring = Ring(Simulation(), 1, "ring.olg")
    ring.grow(4)
    ring.sim.partition(ring.live[:2])
    assert 30 < ring.look_up(100).wrong < 70
    for address in ring.live:
        ring.sim.crash(address)
    assert ring.look_up(100).wrong == 100


@pytest.mark.soak
def test_messages_separates_query_and_result_traffic(tmp_path):
    result = run("bench", "messages", "--nodes=6", "--rows=40", "--json", "--plot", tmp_path / "messages.png")
    report = json.loads(result.stdout)
    overlay, aggregates, joins = report["tables"].values()
    assert all(row["lookup hops"] <= math.log2(row["nodes"]) / 2 + 1 for row in overlay) and "4 of 6" in result.stderr
    for row in (row for row in aggregates if row["strategy"] == "tree"):
        assert row["query msgs"] == row["result msgs"] == row["nodes"] - 1 >= row["fan-in"]
    assert [(row["nodes"], row["tree msgs"], row["walk ms"]) for row in overlay] == [(2, 1, 1), (4, 3, 3), (6, 5, 5)]
    aggregate, join = ({row["strategy"]: row for row in table if row["nodes"] == 6} for table in (aggregates, joins))
    assert aggregate["central"]["result rows"] == 5 * 40 and aggregate["tree"]["result rows"] <= 5 * 8
    assert join["central"]["query rows"] == 0 and join["broadcast"]["query rows"] == 5
    assert (tmp_path / "messages.png").read_bytes().startswith(b"\x89PNG")


def test_the_wiretap_agrees_with_the_simulator_and_leaves_out_the_census():
    ring = Ring(Simulation(), 1, "chord.olg")
    ring.grow(5)
    sim, tap = ring.sim, Wiretap(ring)
    with sim.connect(ring.live[1]) as client:

        def ask(name, *fields):
            client.send(name, client.node, client.address, 1, *fields)
            while client.receive().name != "done":
                pass

        ask("insertData", "sales", [[1]])
        sim.run(1)
        before = sim.traffic
        sent = tap.record(lambda: ask("queryData", "sales", []))
    for name in "ring::visit", "ring::report":
        sizes = [each.bytes for each in sent if each.name == name]
        assert (len(sizes), sum(sizes)) == (4, sim.traffic[name].bytes - before[name].bytes)
    assert len(sent) == 8 and len(tap.record(lambda: sim.run(12))) == 0 < sim.traffic["ring::visit"].messages - 8


def test_a_wrong_answer_fails_the_benchmark(monkeypatch):
    name, fields, sql = messages.QUERIES["aggregate"]
    monkeypatch.setitem(messages.QUERIES, "aggregate", (name, fields, sql.replace("sum", "max")))
    assert "differs from SQLite's" in run("bench", "messages", "--nodes=2", status=1).stderr


def test_messages_measures_a_users_overlay():
    result = run("bench", "messages", "--rules", EXAMPLES / "mesh.olg", "--nodes=4", "--json")
    (overlay,) = json.loads(result.stdout)["tables"].values()
    # Each second, a node of the mesh greets every other, and welcomes it.
    assert [(row["nodes"], row["broadcast msgs"], row["idle msgs/node/s"]) for row in overlay] == [(2, 1, 2), (4, 3, 6)]
    assert "no overlay" in run("bench", "messages", "--rules", EXAMPLES / "gossip.olg", status=1).stderr


@pytest.mark.soak
def test_messages_finds_a_users_strategy():
    result = run("bench", "messages", "--rules", EXAMPLES / "semijoin.olg", "--nodes=4", "--rows=10", "--json")
    _, aggregates, joins = json.loads(result.stdout)["tables"].values()
    assert [row["msgs"] for row in aggregates if row["strategy"] == "tree"] == [2, 6]
    assert [row["nodes"] for row in joins if row["strategy"] == "semijoin" and row["msgs"]] == [2, 4]
