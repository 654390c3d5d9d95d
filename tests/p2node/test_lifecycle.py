"""Starting, joining, restarting and stopping real nodes."""

import signal

import pytest

import p2node
from tests.p2node.processes import WAIT_S, await_log, cli

RULES = """
module db.
export who, identity, keep, kept, recall.
strict.
materialize(secret, infinity, infinity, keys(2)).
durable(secret).
identity(@Client, NODEID, LANDMARK) :- who(@N, Client).
secret(@N, X) :- keep(@N, _, X).
kept(@Client, 10 / X) :- keep(@N, Client, X).
kept(@Client, list<X>) :- recall(@N, Client), secret(@N, X).
"""


@pytest.fixture
def rules(nodes):
    return "--rules", nodes.file("kept.olg", RULES)


def ask(node, name, *fields):
    with p2node.connect(node.address) as db:
        db.send(name, db.node, db.address, *fields)
        return db.receive(WAIT_S).fields[1:]


def test_what_was_acknowledged_survives_a_kill_and_a_halted_step_does_not(nodes, rules):
    arguments = *rules, "--data", nodes.folder / "data"
    node = nodes.start(*arguments)
    node_id, landmark = ask(node, "who")
    assert landmark == node.address
    assert ask(node, "keep", 5) == (2,)
    node.process.kill()
    node.wait()

    node = nodes.start(*arguments, "--join", nodes.reserve()[1], listen=node.address)
    assert ask(node, "who") == (node_id, node.address)
    with pytest.raises(p2node.OperationalError):
        ask(node, "keep", 0)
    assert node.wait() == 1
    await_log(node, "strict")
    assert ask(nodes.start(*arguments), "recall") == ((5,),)


def test_a_joiner_waits_for_its_landmark_and_stays_in_that_cluster(nodes, rules):
    reserved, address = nodes.reserve()
    data = "--data", nodes.folder / "data"
    joiner = nodes.launch(*rules, *data, "--join", address.replace("127.0.0.1", "localhost"))
    stranger = nodes.start(*rules)
    await_log(joiner, "waiting to join")
    await_log(stranger, "nothing is kept")
    assert not joiner.address
    reserved.close()
    nodes.start(*rules, "--join", address, "--join", address.replace("127.0.0.1", "localhost"), listen=address)
    joiner.wait_until_ready()
    assert ask(joiner, "who")[1] == address
    joiner.process.send_signal(signal.SIGINT)
    assert joiner.wait() == 0

    refused = cli(*rules, *data, "--listen", "127.0.0.1:0", "--join", stranger.address, status=1)
    assert "different clusters" in refused.stderr
    await_log(stranger, "different clusters")


def test_a_signal_ends_the_wait_to_join(nodes, rules):
    node = nodes.launch(*rules, "--join", nodes.reserve()[1])
    await_log(node, "Connection refused")
    node.process.terminate()
    assert node.wait() == 0


def test_a_signal_ends_a_slow_start(nodes, rules):
    plugin = nodes.file("slow.py", "import time\nprint('loading', flush=True)\ntime.sleep(60)")
    node = nodes.launch(*rules, "--plugin", plugin)
    await_log(node, "loading")
    node.process.terminate()
    assert node.wait() == 0


def test_a_node_that_cannot_start_says_why(nodes, rules):
    taken, address = nodes.reserve()
    taken.listen()
    assert "already in use" in cli(*rules, "--listen", address, status=1).stderr
    assert "--insecure" in cli(*rules, "--listen", "0.0.0.0:0", status=1).stderr
    assert "HOST:PORT" in cli("--listen", "10000", status=2).stderr
    broken = nodes.file("broken.olg", "a(@N, X) :- b(@N).")
    assert "broken.olg:1:" in cli("--rules", broken, "--listen", address, status=1).stderr


@pytest.mark.soak
def test_a_node_that_is_not_ready_says_what_it_waits_for(nodes):
    node = nodes.launch("--rules", nodes.file("slow.olg", "module slow. sys::ready(@N) :- never(@N)."))
    await_log(node, "waiting for module slow to derive sys::ready; the landmark is this node itself")
