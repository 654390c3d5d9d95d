"""sys::fail."""

import p2node
from tests.p2node.processes import cli

RULES = """
materialize(reason, infinity, 1, keys(1)).
durable(reason).
reason(@N, Why) :- giveUp(@N, Why).
sys::fail(@N, Why) :- giveUp(@N, Why).
"""


def test_the_step_is_kept_and_the_node_stops_with_the_message(tmp_path):
    (tmp_path / "r.olg").write_text(RULES)
    sim = p2node.Simulation()
    sim.add("a", rules=tmp_path / "r.olg")
    sim.send("giveUp", "a", "no tea")
    sim.run(1)
    assert [each.message for each in sim.errors] == ["no tea"] and sim.table("a", "reason") == []
    sim.restart("a")
    sim.run(1)
    assert sim.table("a", "reason") == [("a", "no tea")]


def test_a_real_node_ends_with_status_1(tmp_path):
    (tmp_path / "r.olg").write_text('sys::fail(@Me, "no tea").')
    assert "no tea" in cli("--rules", tmp_path / "r.olg", "--listen", "127.0.0.1:0", status=1, cwd=tmp_path).stderr
