import pytest

from tests.examples.test_examples import EXAMPLES, NAMES, start
from tests.p2node.commands import run
from tests.p2node.processes import Nodes, cli, eventually


def views(sim, nodes, state="alive"):
    return {frozenset(row[1] for row in sim.table(address, "member") if row[3] == state) for address in nodes}


@pytest.mark.parametrize("seed", [1, 2])
def test_members_follow_crashes_restarts_and_partitions(seed):
    sim = start("swim.olg", seed=seed)
    sim.run(20)
    assert views(sim, NAMES) == {frozenset(NAMES)}
    sim.crash("n1")
    sim.run(20)
    assert views(sim, NAMES[1:], "dead") == {frozenset(["n1"])}
    sim.restart("n1")
    sim.run(20)
    sim.partition(NAMES[:5])
    sim.run(30)
    assert (views(sim, NAMES[:5]), views(sim, NAMES[5:])) == ({frozenset(NAMES[:5])}, {frozenset(NAMES[5:])})
    sim.heal()
    sim.run(30)
    assert views(sim, NAMES) == {frozenset(NAMES)}
    assert all(error.message.startswith("dropped") for error in sim.errors)


def test_one_bad_link_accuses_nobody_and_a_short_pause_is_refuted():
    sim = start("swim.olg", nodes=NAMES[:4])
    sim.run(10)
    changes = sim.watch("member")
    sim.cut("n1", "n2")
    sim.run(30)
    assert changes == [] and sim.errors
    sim.heal()
    sim.pause("n3")
    assert sim.run(10, until=lambda: changes)
    sim.resume("n3")
    sim.run(20)
    assert {each.fields[3] for each in changes} == {"alive", "suspect"}
    assert views(sim, NAMES[:4]) == {frozenset(NAMES[:4])}


@pytest.mark.parametrize("size", [4, 16])
def test_a_calm_node_sends_two_messages_a_period_and_runs_out_of_news(size):
    names = [f"n{number}" for number in range(size)]
    sim = start("swim.olg", nodes=names)
    sim.run(60.5)
    before = sim.messages
    sim.run(10)
    assert sim.messages - before == 2 * 10 * size and not any(sim.table(address, "news") for address in names)


@pytest.mark.soak
def test_exploring_breaks_no_property():
    assert "No failure" in run("explore", EXAMPLES / "swim.olg", "-n4", "--until=60", "--runs=100").stdout


def test_processes_find_each_other_and_notice_a_death(tmp_path):
    with Nodes(tmp_path) as nodes:
        rules = "--rules", EXAMPLES / "swim.olg", "-D", "PERIOD_S=0.1"
        first = nodes.start(*rules)
        second, third = (nodes.start(*rules, "--join", first.address) for _ in range(2))

        def believes(state):
            rows = cli("dump", "member", "--node", second.address).stdout.splitlines()
            return any(f'Peer: "{third.address}"' in row and f"State: {state}" in row for row in rows)

        assert eventually(lambda: believes("alive"))
        third.process.kill()
        assert eventually(lambda: believes("dead"))
