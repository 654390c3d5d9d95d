"""Wiped disks, pauses and cut links in the simulator."""

import pytest
from click.testing import CliRunner

import p2node
from overlog import Source
from p2node._cli.sim import sim as sim_command

RULES = """
materialize(kept, infinity, infinity, keys(2)).
durable(kept).
materialize(me, infinity, infinity, keys(1)).
me(LOCALADDRESS, NODEID, LANDMARK).
ping(@To, N, K) :- call(@N, To, K).
tick(@N) :- periodic(@N, _, 1).
"""


@pytest.fixture
def sim():
    sim = p2node.Simulation(latency=0.01)
    for name in "abc":
        sim.add(name, rules=Source("faults.olg", RULES), join="a")
    sim.run(0)
    return sim


def heard(sim, *calls):
    pings = sim.watch("ping")
    for source, target in calls:
        sim.send("call", source, target, 0)
    sim.run(0.1)
    return sorted(seen.source + seen.node for seen in pings)


def test_a_wiped_node_is_somebody_else_and_joins_the_others(sim):
    sim.send("kept", "a", 1)
    sim.run(1)
    ((_, old_id, _),) = sim.table("a", "me")
    with pytest.raises(p2node.ProgrammingError, match="a is up"):
        sim.wipe("a")
    sim.crash("a")
    sim.wipe("a")
    sim.restart("a")
    sim.run(1)
    ((_, new_id, landmark),) = sim.table("a", "me")
    assert (sim.table("a", "kept"), landmark) == ([], "b")
    assert new_id != old_id


def test_a_paused_node_does_nothing_and_then_catches_up_in_order(sim):
    pings, ticks, resets = sim.watch("ping"), sim.watch("tick"), sim.watch("sys::linkReset")
    sim.pause("b")
    for number in range(3):
        sim.send("call", "a", "b", number)
    sim.run(10.5)
    sim.resume("b")
    sim.pause("b")
    sim.run(0)
    assert not pings
    assert "b" not in {seen.node for seen in ticks}
    sim.resume("b")
    sim.run(0.1)
    assert [(seen.time, seen.fields[2]) for seen in pings] == [(10.5, 0), (10.5, 1), (10.5, 2)]
    assert "b" in {seen.node for seen in ticks}
    assert not resets


def test_a_crash_ends_a_pause_and_loses_what_waited(sim):
    sim.pause("b")
    assert heard(sim, "ab") == []
    sim.restart("b")
    sim.resume("b")
    assert heard(sim, "cb") == ["cb"]


@pytest.mark.parametrize("is_connected", [False, True])
@pytest.mark.parametrize(("one_way", "expected"), [(False, ["ac", "cb"]), (True, ["ac", "ba", "cb"])])
def test_a_cut_breaks_one_link_until_it_heals(sim, is_connected, one_way, expected):
    resets = sim.watch("sys::linkReset")
    if is_connected:
        heard(sim, "ab")
    sim.cut("a", "b", one_way=one_way)
    assert heard(sim, "ba", "ab", "ac", "cb") == expected
    sim.run(4)
    assert ("a", "b") in {seen.fields for seen in resets}
    sim.heal()
    assert heard(sim, "ab", "ba") == ["ab", "ba"]


def run_script(tmp_path, *actions):
    (tmp_path / "faults.olg").write_text(RULES)
    script = [f"--at={action}" for action in actions]
    return CliRunner().invoke(sim_command, [str(tmp_path / "faults.olg"), "--watch=ping", "--dump=kept", *script])


def test_the_command_has_the_faults(tmp_path):
    result = run_script(
        tmp_path,
        *("3 wipe n3", '1 send kept("n3", 1)', "2 crash n3", "4 restart n3", "5 cut n1 > n2", "5 pause n1"),
        *('6 send call("n2", "n1", 1)', '6 send call("n1", "n2", 2)', "9 resume n1"),
    )
    assert result.stdout.split() == ["9.000", "n1", "event", 'ping("n1",', '"n2",', "1)", "from", "n2"]


@pytest.mark.parametrize(
    ("action", "complaint"),
    [("1 wipe n2", "n2 is up then"), ("1 cut n1", "cut is like"), ("1 cut n1 n1", "cut is like"), ("1 pause", "like")],
)
def test_the_command_checks_them_first(tmp_path, action, complaint):
    result = run_script(tmp_path, action)
    assert result.exit_code == 2
    assert complaint in result.stderr
