import hashlib
import re
import shlex
from collections import Counter
from pathlib import Path

import networkx
import pytest

import p2node
from tests.p2node.commands import run

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = [f"n{number}" for number in range(1, 12)]


def start(*files, nodes=NAMES, **options):
    sim = p2node.Simulation(**options)
    for address in nodes:
        sim.add(address, [EXAMPLES / file for file in files], join=nodes[0])
    return sim


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.olg")), ids=lambda path: path.name)
def test_each_is_in_the_index_and_the_command_in_its_comment_runs_cleanly(path, monkeypatch):
    assert f"]({path.name})" in (EXAMPLES / "README.md").read_text()
    monkeypatch.chdir(EXAMPLES.parent)
    plugin = ["--plugin=examples/wordcount.py"] * (path.stem == "wordcount")
    assert run("check", *["chord.olg"] * (path.stem == "weather"), path, *plugin).stderr == ""
    for command in re.findall(r"^[ */]+p2node (sim .*)", path.read_text(), re.MULTILINE):
        result = run(*shlex.split(command))
        assert result.stdout and "warning" not in result.stderr


def test_pingpong_measures_the_round_trip_while_the_peer_answers():
    sim = start("pingpong.olg", nodes=["a", "b"], latency=0.125)
    sim.run(5)
    assert (sim.table("a", "rtt"), sim.table("b", "rtt")) == ([], [("b", "a", 0.25)])
    sim.crash("a")
    sim.run(5)
    assert sim.table("b", "rtt") == []


def members(sim, nodes):
    return {frozenset(peer for _, peer in sim.table(address, "member")) for address in nodes}


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_gossip_follows_crashes_restarts_and_partitions(seed):
    sim = start("gossip.olg", seed=seed)
    sim.loss = 0.02
    sim.run(15)
    assert members(sim, NAMES) == {frozenset(NAMES)}

    changes = sim.watch("member")
    sim.crash("n1")
    sim.run(60)
    assert sorted((each.kind, *each.fields) for each in changes) == sorted(("delete", n, "n1") for n in NAMES[1:])

    sim.restart("n1")
    sim.run(15)
    sim.partition(NAMES[:5], NAMES[5:])
    sim.run(60)
    assert (members(sim, NAMES[:5]), members(sim, NAMES[5:])) == ({frozenset(NAMES[:5])}, {frozenset(NAMES[5:])})
    sim.heal()
    sim.run(15)
    assert members(sim, NAMES) == {frozenset(NAMES)}


def test_election_picks_the_highest_live_member():
    first, second, *_ = sorted(NAMES, key=lambda name: hashlib.sha1(name.encode()).digest(), reverse=True)
    sim = start("election.olg")

    def leaders():
        sim.run(30)
        return Counter(row[2] for address in NAMES for row in sim.table(address, "leader"))

    assert leaders() == {first: 11}
    elected = sim.watch("elected")
    sim.crash(first)
    assert leaders() == {second: 10} and [each.node for each in elected] == [second]
    sim.restart(first)
    assert leaders() == {first: 11}


def test_routing_agrees_with_dijkstra_as_each_link_fails_and_returns():
    sim = start("routing.olg", "abilene.olg")
    sim.run(0)
    graph = networkx.Graph()
    graph.add_weighted_edges_from(link for address in NAMES for link in sim.table(address, "link"))
    assert (len(graph), len(graph.edges)) == (11, 14)

    def change(apply, links):
        for a, b, km in links:
            apply("link", a, b, km)
            apply("link", b, a, km)
        sim.run(10)
        for a, distances in networkx.all_pairs_dijkstra_path_length(graph):
            best = sim.table(a, "best")
            assert {b: km for _, b, km, _ in best} == {b: km for b, km in distances.items() if b != a}
            assert all(networkx.path_weight(graph, path, "weight") == km for _, _, km, path in best)

    links = list(graph.edges(data="weight"))
    for pair in zip(links, links[1:] + links[:1], strict=True):  # Some pairs cut a router off.
        graph.remove_edges_from(pair)
        change(sim.delete, pair)
        graph.add_weighted_edges_from(pair)
        change(sim.send, pair)
    assert sim.errors == []


def test_wordcount_has_one_lasting_count_for_each_word():
    sim = start("wordcount.olg", nodes=NAMES[:3], plugins=[EXAMPLES / "wordcount.py"])
    text = "It was the best of times, it was the worst of times"
    words, counts = text.lower().replace(",", "").split(), {}
    for address in NAMES[:3]:
        with sim.connect(address) as client:
            client.send("text", address, client.address, text)
            counts.update(client.receive().fields[1:] for _ in words)
        for node in NAMES[:3]:
            sim.restart(node)
    assert counts == Counter(words * 3) and sim.errors == []
