import os
import subprocess
import sys

import msgpack
import pytest

import p2node
from overlog import Source
from tests.support import outputs, rows, start, tables

RELAY = "got(@To, X) :- go(@N, To, X). got(@To, X) :- burst(@N, To, Count), for X in f_range(0, Count)."
STORE = tables("kept 2", "lost 2") + "durable(kept). kept(@N, X) :- put(@N, X). lost(@N, X) :- put(@N, X)."
ECHO = "module m. export ask, answer. inner(@N, C, X) :- ask(@N, C, X). answer(@C, X + 1) :- inner(@N, C, X)."


def delivered(sim, *pairs):
    seen = sim.watch("got")
    for source, target in pairs:
        sim.send("go", source, target, 0)
    sim.run(1)
    return sorted(each.source + each.node for each in seen)


def test_time_advances_to_the_end_or_to_the_predicate():
    sim = start("tick(@N) :- periodic(@N, _, 2).")
    ticks = sim.watch("tick")
    assert (sim.run(3), sim.now) == (False, 3)
    assert (sim.run(100, until=lambda: len(ticks) == 3), sim.now) == (True, 6)
    assert (sim.run(until=lambda: True), sim.now) == (True, 6)
    assert (sim.run(1, until=lambda: False), sim.now) == (False, 7)


def test_waiting_for_ever_ends_when_nothing_is_left_to_happen():
    assert start(RELAY).run(until=lambda: False) is False


def test_node_constants_and_defines():
    sim = p2node.Simulation()
    rules = Source("me.olg", "#define X 1\n" + tables("me 1") + "me(@Me, LOCALADDRESS, LANDMARK, X, NODEID).")
    sim.add("first node", rules)
    sim.add("b", rules, join="first node", defines={"X": [1, "two"]})
    (first,), (second,) = rows(sim, "me", "first node"), rows(sim, "me", "b")
    assert (first[:3], second[:3]) == (("first node", "first node", 1), ("b", "first node", (1, "two")))
    assert isinstance(first[3], p2node.ID) and first[3] != second[3]


def test_a_node_added_later_runs_the_file_as_it_is_then(tmp_path):
    sim, path = p2node.Simulation(), tmp_path / "t.olg"
    for address, value in ("a", 1), ("b", 22):
        path.write_text(tables("t 1") + f"t(@Me, {value}).")
        sim.add(address, path)
    assert (rows(sim, "t", "a"), rows(sim, "t", "b")) == ([(1,)], [(22,)])


def test_send_and_delete_wait_for_time_to_run_and_take_any_location_field():
    sim = start(tables("t 1") + "t(X, @N) :- put(@N, X).")
    sim.send("t", [1, 2], "a", at="a")
    assert sim.table("a", "t") == []
    sim.run(0)
    assert sim.table("a", "t") == [((1, 2), "a")]
    sim.delete("t", [1, 2], "a", at="a")
    sim.run(0)
    assert sim.table("a", "t") == []


def test_watch_sees_facts_net_changes_senders_and_later_nodes():
    text = tables("t 1") + "t(@Me, 0). t(@To, X) :- go(@N, To, X)."
    sim = start(text, latency=0.25)
    changes, events = sim.watch("t"), sim.watch("go")
    sim.add("b", Source("test.olg", text))
    for _ in range(2):  # The second changes nothing.
        sim.send("go", "a", "b", 7)
    sim.run(1)
    assert [(each.time, each.node, each.kind, each.fields) for each in changes] == [
        (0, "a", "insert", ("a", 0)),
        (0, "b", "insert", ("b", 0)),
        (0.25, "b", "delete", ("b", 0)),
        (0.25, "b", "insert", ("b", 7)),
    ]
    assert changes[-1].source == "a"
    assert [(each.kind, each.source) for each in events] == [("event", None)] * 2


def test_a_link_keeps_order_within_its_range_of_latency():
    sim = start(RELAY, "ab", latency=(0.1, 0.5))
    seen = sim.watch("got")
    sim.send("burst", "a", "b", 200)
    sim.run(1)
    assert [each.fields[1] for each in seen] == list(range(200))
    assert 0.1 <= seen[0].time < seen[-1].time <= 0.5


def test_traffic_counts_frames_between_nodes_and_bandwidth_spaces_them():
    sim = start(RELAY, "ab", latency=0.5, bandwidth=100)
    seen = sim.watch("got")
    sim.send("burst", "a", "a", 5)
    sim.send("burst", "a", "b", 3)
    sim.run(5)
    size = 4 + len(msgpack.packb(["got", ["b", 0]]))
    assert [each.time for each in seen if each.node == "b"] == pytest.approx([0.5 + n * size / 100 for n in (1, 2, 3)])
    assert (sim.messages, sim.bytes, sim.received, sim.traffic) == (3, 3 * size, {"b": 3}, {"got": (3, 3 * size)})
    assert sim.traffic["other"].messages == sim.received["a"] == 0


def test_errors_name_the_rule():
    sim = start("divide out(@N, 1 / X) :- go(@N, X).\nlose out(@X, 1) :- go(@N, X).")
    sim.send("go", "a", 0)
    sim.run(1)
    assert [(error.node, error.rule.label, error.rule.line) for error in sim.errors] == [
        ("a", "divide", 1),
        ("a", "lose", 2),
    ]
    assert "division by zero" in str(sim.errors[0]) and "dropped out" in str(sim.errors[1])


def test_a_strict_failure_stops_that_node():
    sim = start("strict. " + STORE + "out(@N, 1 / X) :- put(@N, X).")
    sim.send("put", "a", 1)
    sim.send("put", "a", 0)
    assert rows(sim, "kept") == [] and "strict" in str(sim.errors[0])
    sim.restart("a")
    assert rows(sim, "kept") == [(1,)]


def test_a_crash_keeps_only_the_disk():
    sim = start(STORE)
    sim.send("put", "a", 1)
    sim.run(1)
    sim.send("put", "a", 2)
    sim.crash("a")
    sim.send("put", "a", 3)
    assert rows(sim, "kept") == []
    sim.restart("a")
    assert (rows(sim, "kept"), rows(sim, "lost")) == ([(1,)], [])


def test_a_crash_loses_what_is_in_flight_and_peers_learn_of_it_later():
    sim = start(RELAY + "reset(@N, Peer) :- sys::linkReset(@N, Peer).", "ab", latency=1)
    seen, resets = sim.watch("got"), sim.watch("reset")
    sim.send("go", "a", "b", 1)
    sim.run(0.5)
    sim.crash("b")
    sim.run(10)
    assert seen == [] and [(each.time, each.fields) for each in resets] == [(3.5, ("a", "b"))]


def test_partition_and_heal():
    sim = start(RELAY, "abcde")
    pairs = ["ab", "ac", "ca", "cd", "de"]
    sim.partition(["a", "b"], ["c"])
    assert delivered(sim, *pairs) == ["ab", "de"]
    sim.heal()
    assert delivered(sim, *pairs) == pairs


def test_loss_never_reorders_or_repeats_and_is_always_announced():
    sim = start(RELAY + "reset(@N, Peer) :- sys::linkReset(@N, Peer).", "ab")
    seen, resets = sim.watch("got"), sim.watch("reset")
    sim.loss = 0.2
    for number in range(300):
        sim.send("go", "a", "b", number)
        sim.run(0.01)
    sim.run(1)
    numbers = [each.fields[1] for each in seen]
    assert numbers == sorted(set(numbers)) and 200 < len(numbers) < 280
    assert sorted(each.node for each in resets) == sorted("ab" * (300 - len(numbers)))


def test_a_client_waits_in_virtual_time_and_is_not_traffic():
    sim = start(ECHO)
    with sim.connect("a") as client:
        client.send("ask", client.node, client.address, 1)
        assert client.receive() == p2node.Fact("answer", (client.address, 2))
        with pytest.raises(TimeoutError):
            client.receive(timeout=500)
        client.send("m::inner", "a", client.address, 1)
        with pytest.raises(p2node.ProgrammingError, match="private"):
            client.receive()
    assert (sim.now, sim.messages) == (500, 0)


def test_a_client_is_reached_from_other_nodes_and_its_leaving_is_announced():
    sim = start(RELAY + "gone(@N, C) :- sys::clientGone(@N, C).", "ab")
    gone = sim.watch("gone")
    with sim.connect("a") as client:
        address = client.address
        sim.send("go", "b", address, 7)
        assert client.receive().fields == (address, 7)
    sim.run(1)
    assert [each.fields for each in gone] == [("a", address)]


def test_a_crash_breaks_clients():
    sim = start(ECHO)
    client = sim.connect("a")
    sim.crash("a")
    with pytest.raises(p2node.Unavailable):
        sim.connect("a")
    sim.restart("a")
    with pytest.raises(p2node.OperationalError):
        client.receive(1)


@pytest.mark.parametrize("options", [{}, {"timed": True}, {"fused": False}])
def test_counters_add_up_over_nodes_and_restarts(options):
    sim = p2node.Simulation(**options)
    for address in "ab":
        sim.add(address, Source("test.olg", "r out(@N, 6 / X) :- go(@N, L), for X in L."))
        sim.send("go", address, [1, 2, 0])
    sim.run(1)
    sim.restart("a")
    sim.send("go", "a", [3])
    sim.run(1)
    ((rule, *counts, seconds),) = sim.counters()
    assert (rule.label, counts, seconds > 0) == ("r", [3, 5, 2], "timed" in options)
    assert [each[1:4] for each in sim.counters("b")] == [(1, 2, 1)]
    if "fused" in options:
        assert [each[2:] for each in sim.element_counters()] == [(3, 3), (3, 7), (7, 5), (5, 0)]


@pytest.mark.parametrize(
    ("mistake", "mention"),
    [
        (lambda sim: sim.add("a"), "not a new address"),
        (lambda sim: sim.add("b", "missing.olg"), "missing.olg"),
        (lambda sim: sim.send("put", "z", 1), "no node 'z'"),
        (lambda sim: sim.send("put", "a", {}), "dict"),
        (lambda sim: sim.delete("put", "a", 1), "no table put"),
        (lambda sim: sim.delete("kept", "a"), "2 fields"),
        (lambda sim: sim.table("a", "kepd"), "Did you mean kept"),
        (lambda sim: sim.partition(["a"], ["z"]), "no node 'z'"),
        (lambda sim: sim.counters("z"), "no node 'z'"),
        (lambda sim: sim.element_counters(), "fused=False"),
        (lambda sim: sim.run(-1), "seconds"),
        (lambda sim: sim.run(), "until"),
        (lambda sim: setattr(sim, "loss", 2), "chance"),
        (lambda sim: p2node.Simulation(latency=(2, 1)), "latency"),
        (lambda sim: sim.add(1), "an address is a string"),
        (lambda sim: sim.add("z", rules=5), "rules is a path"),
        (lambda sim: sim.add("z", join=5), "join is an address"),
        (lambda sim: sim.add("z", defines=["A=1"]), "defines is a dict"),
        (lambda sim: sim.run(5, until=10), "until is a function"),
        (lambda sim: sim.run(lambda: True), "number of seconds"),
        (lambda sim: p2node.Simulation(bandwidth=0), "bandwidth"),
        (lambda sim: p2node.Simulation(plugins=["missing.py"]), "missing.py"),
    ],
)
def test_mistakes_are_named(mistake, mention):
    with pytest.raises(p2node.Error, match=mention):
        mistake(start(STORE))


def test_join_may_be_a_list():
    sim = p2node.Simulation()
    sim.add("a", Source("test.olg", "out(@N, LANDMARK) :- go(@N)."), join=["b", "c"])
    assert outputs(sim, ("go",)) == [("b",)]


def test_a_tuple_that_nothing_reads_or_watches_is_reported():
    sim = start("pong(@N) :- ping(@N).")
    sim.send("pign", "a")
    assert outputs(sim, ("out", 1)) == [(1,)]
    assert [error.message for error in sim.errors] == [
        'dropped a tuple: the rules have no relation "pign". Did you mean ping?'
    ]
    with sim.connect("a") as client, pytest.raises(p2node.ProgrammingError, match="Did you mean ping"):
        client.send("pign", "a")
        client.receive()


def test_a_lookup_of_something_that_is_no_id_says_how_to_make_one():
    sim = start('#include "ring.olg"')
    sim.send("lookup", "a", "tea", "a", 1)
    sim.run(1)
    (error,) = sim.errors
    assert "f_sha1" in error.message


def test_the_seed_fixes_the_run_whatever_python_hashes_to():
    def trace(seed, hash_seed):
        command = [
            sys.executable,
            "-m",
            "p2node",
            "sim",
            "-n6",
            "--until=20",
            "--trace",
            "--loss=0.02",
            f"--seed={seed}",
        ]
        command += [f"--rules={file}" for file in ("ring.olg", "election.olg", "routing.olg", "abilene.olg")]
        command += ["--at=4 crash n2", "--at=6 partition n1,n3", "--at=9 restart n2", "--at=12 heal"]
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        examples = os.path.join(os.path.dirname(__file__), "../../examples")
        return subprocess.run(command, env=environment, cwd=examples, capture_output=True, check=True).stdout

    assert trace(1, hash_seed=1) == trace(1, hash_seed=2) != trace(2, hash_seed=1)


def test_tuples_lost_in_flight_or_at_a_paused_node_are_counted():
    sim = start(RELAY, "abc", latency=1)
    sim.pause("c")
    sim.send("burst", "a", "b", 3)
    sim.send("burst", "a", "c", 2)
    sim.run(0.5)
    sim.crash("b")
    sim.run(1)
    sim.crash("c")
    assert [(error.node, error.message.split()[-1]) for error in sim.errors] == [("a", "broke")] * 3 + [
        ("a", "paused")
    ] * 2
    assert all(error.rule and error.message.startswith("dropped got") for error in sim.errors)


def test_groups_that_overlap_are_refused_and_change_nothing():
    sim = start(RELAY, "abc")
    with pytest.raises(p2node.ProgrammingError, match="b is in two groups"):
        sim.partition(["a", "b"], ["b", "c"])
    assert len(delivered(sim, "ab", "ac")) == 2


def test_a_watch_needs_a_relation_that_some_node_knows():
    sim = p2node.Simulation()
    sim.watch("got"), sim.watch("gott")
    sim.add("a", Source("other.olg", "x(@N) :- y(@N)."))
    sim.add("b", Source("test.olg", RELAY))
    with pytest.raises(p2node.ProgrammingError, match='no relation "gott"'):
        sim.run(1)
    with pytest.raises(p2node.ProgrammingError, match="check=False"):
        sim.watch("news")
    news = sim.watch("news", check=False)
    sim.send("news", "a", 1)
    sim.run(1)
    assert [each.fields for each in news] == [("a", 1)]


@pytest.mark.parametrize(
    "text",
    [
        "sys::after(@N, 1, 0.5, out(@N, X)) :- periodic(@N, _, 0, 1), X := 7.",
        'sys::emit(@N, T) :- periodic(@N, _, 0, 1), for T in [out("a", 7)].',
        'sys::after(@Me, 1, 0.5, out("a", 7)).',
    ],
)
def test_a_tuple_that_rules_only_build_can_be_watched(text):
    sim = start(text)
    seen = sim.watch("out")
    sim.run(1)
    assert [each.fields for each in seen] == [("a", 7)]


def test_settings_take_effect_or_are_refused():
    sim = start(RELAY, "ab")
    sim.latency, seen = 2, sim.watch("got")
    sim.send("go", "a", "b", 1)
    sim.run(5)
    assert [each.time for each in seen] == [2]
    with pytest.raises(AttributeError, match="Did you mean latency"):
        sim.latancy = 1
    for name, value in ("latency", (2, 1)), ("latency", "1"), ("bandwidth", 0):
        with pytest.raises(p2node.ProgrammingError, match=name):
            setattr(sim, name, value)
