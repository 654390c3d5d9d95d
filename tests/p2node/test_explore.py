"""The search finds planted bugs, raises no false alarm, and repeats what it found."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from click.testing import CliRunner

import p2node
from overlog import Source
from p2node._cli import main

VOTE = """
materialize(voted, infinity, 1, keys(1)).
materialize(grant, infinity, infinity, keys(1, 2)).
materialize(leader, infinity, 1, keys(1)).
request(@V, N) :- stand(@N), for V in ["n1", "n2", "n3"].
voted(@V, N) :- request(@V, N), notin voted(@V, _).
grant(@N, V) :- request(@V, N), notin voted(@V, _).
grants(@N, count<V>) :- grant(@N, V).
leader(@N) :- grants(@N, C), C >= 2.
never twoLeaders :- leader(@A), leader(@B), A != B.
sometimes elected :- leader(@_).
sometimes outsider :- leader(@"n3").
"""
STAND = "--until", "4", "--at", '0 send stand("n1")', "--at", '0 send stand("n2")'

# n2 hears of a write by way of n3, and expects the write itself to have come first.
RACE = """
materialize(data, infinity, 1, keys(1)).
data(@"n2") :- go(@N).
sys::after(@N, "tell", 0.1, tell(@N)) :- go(@N).
relay(@"n3") :- tell(@N).
ready(@"n2") :- relay(@N).
never early :- ready(@N), notin data(@N).
"""

COPY = """
materialize(value, infinity, 1, keys(1)). durable(value).
materialize(copy, infinity, 1, keys(1)). durable(copy).
value(@N, 7) :- go(@N).
copy(@"n2", 7) :- go(@N).
#ifdef RESEND
copy(@"n2", V) :- sys::linkReset(@N, "n2"), value(@N, V).
#endif
finally never stale :- value(@_, V), notin copy(@"n2", V).
"""

# Two numbers to a step, so that one can be lost in the middle of a turn.
STREAM = """
materialize(last, infinity, 1, keys(1)).
materialize(warned, infinity, 1, keys(1)).
tick(@N, 0) :- go(@N).
sys::after(@N, "tick", 0.004, tick(@N, I + 2)) :- tick(@N, I), I < 20.
number(@"n2", J) :- tick(@N, I), for J in [I, I + 1].
last(@N, I) :- number(@N, I).
warned(@N) :- sys::linkReset(@N, "n1").
delete warned(@N) :- number(@N, _).
backwards(@N) :- number(@N, I), last(@N, J), I <= J.
gap(@N) :- number(@N, I), last(@N, J), I > J + 1.
silent(@N) :- number(@N, I), last(@N, J), I > J + 1, notin warned(@N).
never reordered :- backwards(@_).
never lostInSilence :- silent(@_).
sometimes lost :- gap(@_).
"""


def scenario(rules, *sends, then=lambda sim: None, **defines):
    def run(sim):
        for name in "n1", "n2", "n3":
            sim.add(name, Source("test.olg", rules), defines=defines)
        for send in sends or [("go", "n1")]:
            sim.send(*send)
        sim.run(1)
        then(sim)

    return run


def failure(run, **options):
    with pytest.raises(p2node.Counterexample) as caught:
        p2node.explore(run, runs=2000, **options)
    return caught.value


def cli(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


ELECTION = scenario(VOTE, ("stand", "n1"), ("stand", "n2"))


@pytest.mark.parametrize("seed", [1, 2])
def test_a_race_is_shrunk_to_its_one_delay(seed):
    found = failure(scenario(RACE), seed=seed, faults="none")
    [line] = found.story
    assert found.name == "early" and "from n1 to n2 stalls" in line and 'data("n2")' in line


def test_a_node_that_hears_from_nobody_for_a_while_is_one_delay():
    rules = """
        table heard(@Node, From).
        event timeout(@Node).
        ping(@Peer, N) :- go(@N), for Peer in ["n2", "n3"].
        pong(@From, N) :- ping(@N, From).
        heard(@N, From) :- pong(@N, From).
        sys::after(@N, "wait", 0.1, timeout(@N)) :- go(@N).
        never alone :- timeout(@N), notin heard(@N, _).
    """
    [line] = failure(scenario(rules), faults="none").story
    assert "all that is sent to" in line


def test_the_result_does_not_depend_on_the_cores():
    one, three = failure(ELECTION, jobs=1), failure(ELECTION, jobs=3)
    assert str(one) == str(three) and len(one.story) <= 3 and "crashes" in str(one)


def test_only_the_chosen_faults_strike():
    coverage = p2node.explore(ELECTION, runs=80, faults="break,pause")
    assert coverage.runs == 80 and set(coverage.deviations) == {"delay", "congestion", "break", "pause"}
    assert coverage.unmet == ["outsider"] and "no proof" in str(coverage)


def test_links_keep_their_order_and_tell_of_each_loss():
    assert p2node.explore(scenario(STREAM), runs=200).unmet == []


def test_finally_is_judged_after_every_fault_has_healed():
    assert failure(scenario(COPY), faults="break").name == "stale"
    p2node.explore(scenario(COPY, RESEND=1), runs=100, faults="break,partition,pause")


def test_only_a_node_that_the_scenario_crashed_stays_down():
    def run(sim):
        for name in "n1", "n2":
            sim.add(name, Source("test.olg", STREAM))
        sim.send("go", "n1")
        sim.run(0.03)
        sim.crash("n2")
        sim.pause("n1")
        sim.resume("n1")
        sim.run(4)
        assert sim._host("n1").is_running and not sim._host("n2").node

    assert p2node.explore(run, runs=60, faults="crash").deviations["crash"]


def test_an_assertion_is_a_failure_that_can_be_replayed(tmp_path):
    def arrived(sim):
        assert sim.table("n2", "last") == [("n2", 21)], "the last number is missing"

    found = failure(run := scenario(STREAM, then=arrived), save=tmp_path / "run")
    assert "the last number is missing" in str(found) and len(found.story) == 1
    assert failure(run, replay=tmp_path / "run").story == found.story
    assert "replay=FILE" in cli("sim", "--replay", tmp_path / "run").output


def test_faults_keep_to_the_time_allowed():
    def run(sim):
        scenario(STREAM)(sim)
        assert sim.table("n2", "last") == [("n2", 21)]
        sim.allow_faults(0.5)
        sim.send("tick", "n1", 22)
        sim.run(0.6)
        sim.send("tick", "n1", 24)
        sim.run(0.01)
        assert sim.table("n2", "last") == [("n2", 25)]

    assert p2node.explore(run, runs=60, faults="pause").deviations


def test_checks_after_the_last_wait_find_calm():
    def check(sim):
        assert all(host.is_running for host in sim._network.hosts.values())
        assert all(each.time < 0.5 for each in sim.applied)
        sim.heal()

    assert p2node.explore(scenario(STREAM, then=check), runs=60, faults="crash").deviations["crash"]


def test_a_mistake_in_the_scenario_is_raised_as_it_is():
    with pytest.raises(p2node.ProgrammingError, match="no node"):
        p2node.explore(lambda sim: sim.crash("n9"))
    with pytest.raises(p2node.ProgrammingError, match="Did you mean crash"):
        p2node.explore(ELECTION, faults="crahs")


def test_a_worker_that_dies_ends_the_search():
    parent = os.getpid()
    with pytest.raises(p2node.Error, match="status 3"):
        p2node.explore(lambda sim: os.getpid() == parent or os._exit(3), runs=10)


def test_a_node_that_stops_is_a_failure(tmp_path):
    (tmp_path / "halt.olg").write_text('ping(@"n2") :- go(@N).\nsys::fail(@N, "oops") :- sys::linkReset(@N, _).')
    result = cli("explore", tmp_path / "halt.olg", "--at", '0 send go("n1")', "--runs", 500)
    assert result.exit_code == 1 and "1 fault" in result.stdout and "oops" in result.stdout


def test_a_saved_run_repeats_under_any_tracing_and_shows_a_fix(tmp_path):
    rules, saved = tmp_path / "vote.olg", tmp_path / "run.json"
    rules.write_text(VOTE)
    found = cli("explore", rules, *STAND, "--runs", 2000, "--save", saved)
    plain = cli("sim", "--replay", saved)
    assert found.exit_code == plain.exit_code == 1 and "twoLeaders" in plain.stdout and plain.stdout in found.stdout
    for options in ["--trace"], ["--elements"], ["--watch", "voted"], ["--report", tmp_path / "run.html"]:
        traced = cli("sim", "--replay", saved, *options)
        assert plain.stdout in traced.stdout and plain.stderr == traced.stderr

    rules.write_text(VOTE + "durable(voted).")
    old = cli("sim", "--replay", saved)
    assert old.exit_code == 1 and "vote.olg has changed" in old.stderr
    assert cli("sim", "--replay", saved, "--rules", rules).exit_code == 0
    assert "fixes --nodes" in cli("sim", "--replay", saved, "-n", 4).stderr

    run = json.loads(saved.read_text())
    run["setup"]["plugins"] = ["mine.py"]
    saved.write_text(json.dumps(run))
    assert "needs --plugin mine.py" in cli("sim", "--replay", saved).stderr
    saved.write_text("{}")
    assert "not a run that explore saved" in cli("sim", "--replay", saved).stderr


def test_ctrl_c_ends_the_workers_and_reports(tmp_path):
    (tmp_path / "vote.olg").write_text(VOTE + "durable(voted).")
    command = [sys.executable, "-m", "p2node", "explore", tmp_path / "vote.olg", *STAND, "--jobs", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        while len(workers := psutil.Process(process.pid).children()) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=20)
    assert process.returncode == 130 and b"no proof" in out and b"Traceback" not in err
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.soak
def test_the_database_keeps_what_it_acknowledged():
    def run(sim):
        for name in "abc":
            sim.add(name, join="a")
        sim.run(10)
        sim.connect("a", autocommit=True).execute("CREATE TABLE t (k INTEGER PRIMARY KEY)")
        sim.allow_faults(3)
        writes = []
        for key in range(6):
            writes.append(sim.submit("abc"[key % 3], "INSERT INTO t VALUES (?)", (key,)))
            sim.run(0.3)
        sim.run(15)
        stored = {key for (key,) in sim.connect("b").execute("SELECT k FROM t")}
        assert stored >= {key for key, write in enumerate(writes) if write.done and not write.error}

    coverage = p2node.explore(run, runs=20)
    assert coverage.deviations and not coverage.cut_short


def test_a_scenario_cannot_swallow_a_broken_property():
    def run(sim):
        sim.add("n1", Source("test.olg", "event go(@N: string). never went :- go(@_)."))
        sim.send("go", "n1")
        with contextlib.suppress(p2node.Error):
            sim.run(1)

    found = failure(run)
    assert found.name == "went" and "sent from outside" in str(found)


@pytest.mark.parametrize(
    ("rules", "then", "text"),
    [
        (COPY, lambda sim: sim.cut("n1", "n3"), "sim.heal()"),
        (COPY, lambda sim: sim.pause("n3"), "sim.resume('n3')"),
        (RACE + "never odd :- go(@N), N[1][2] > 0.", lambda sim: None, "an expression fails"),
    ],
)
def test_a_property_that_cannot_be_checked_fails_the_first_run(rules, then, text):
    found = str(failure(scenario(rules, then=then)))
    assert "Run 1 failed" in found and "cannot be checked" in found and text in found


def test_loss_must_end_for_a_finally_never_to_pass(tmp_path):
    (rules := tmp_path / "copy.olg").write_text(COPY)
    search = "explore", rules, "-DRESEND", "-DUNUSED", "--until=9", '--at=0 send go("n1")', "--loss=0.1", "--runs=1"
    refused = cli(*search, "--report", tmp_path / "run.html")
    assert refused.exit_code == 1 and "--at 'TIME loss 0'" in refused.stdout
    assert refused.stderr.count("UNUSED is used nowhere") == 1
    assert cli(*search, "--at=1 loss 0").exit_code == 0


def test_a_saved_run_has_no_more_nodes_than_the_option_allows(tmp_path):
    (rules := tmp_path / "race.olg").write_text(RACE + "never went :- go(@_).")
    cli("explore", rules, "--at", '0 send go("n1")', "--save", saved := tmp_path / "run.json")
    saved.write_text(saved.read_text().replace('"nodes": 3', '"nodes": 100001'))
    for refused in cli("sim", "--replay", saved), cli("sim", rules, "-n", 100_001):
        assert refused.exit_code and "100000" in refused.stderr


def test_a_replay_that_passes_says_which_faults_never_struck(tmp_path):
    rules, other, saved = tmp_path / "race.olg", tmp_path / "other.olg", tmp_path / "run.json"
    rules.write_text(RACE)
    other.write_text("went(@N) :- go(@N).")
    cli("explore", rules, "--until", 1, "--at", '0 send go("n1")', "--faults", "none", "--save", saved)
    assert "did not recur, but 1 of the 1 saved" in cli("sim", "--replay", saved, "--rules", other).stderr
    with pytest.raises(p2node.ProgrammingError, match="sim --replay"):
        p2node.explore(scenario(RACE), replay=saved)
