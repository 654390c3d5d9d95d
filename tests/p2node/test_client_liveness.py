"""A watch notices that its own node is frozen, however it is polled."""

import signal
import subprocess
import time

import pytest
import trio

import p2node
from tests.p2node.processes import P2NODE, WAIT_S


@pytest.fixture
def sim():
    sim = p2node.Simulation()
    for name in "ab":
        sim.add(name, join="a")
        sim.run(5)
    return sim


@pytest.mark.parametrize(("wait_s", "rest_s"), [(None, 0), (0.25, 0), (0, 1), (0, 7)])
def test_a_frozen_node_is_given_up(sim, wait_s, rest_s):
    db = sim.connect(["a", "b"], timeout=10)
    watch = db.watch("SELECT 1", initial=False)
    assert watch.poll(25) == []
    sim.pause("a")
    since = sim.now
    with pytest.raises(p2node.Unavailable, match="no answer from a within 10 s"):
        while sim.now < since + 60:
            assert watch.poll(wait_s) == []
            sim.run(rest_s)
    assert 10 <= sim.now - since <= 12.5 + 2 * rest_s
    assert db.execute("SELECT 1").fetchall() == [(1,)] and db.node == "b"


def test_a_rare_poll_is_empty_only_if_the_node_is_there(sim):
    watch = sim.connect("a", timeout=3, client="reader").watch("SELECT 1", initial=False)
    for _ in range(3):
        sim.run(60)
        since = sim.now
        assert watch.poll(0) == [] and sim.now < since + 0.1
    sim.pause("a")
    sim.run(60)
    with pytest.raises(p2node.Unavailable, match="no answer"):
        watch.poll(0)


def test_a_short_pause_ends_nothing(sim):
    watch = sim.connect("a", timeout=10).watch("SELECT 1", initial=False)
    sim.pause("a")
    assert watch.poll(8) == []
    sim.resume("a")
    assert watch.poll(30) == []


def test_a_simulation_does_not_wait_for_ever():
    sim = p2node.Simulation()
    sim.add("a")
    db = sim.connect("a")
    db._channel.longest_wait_s = 50
    with pytest.raises(TimeoutError, match="50 simulated seconds"):
        db.watch("SELECT 1", initial=False).poll()


def test_under_trio_and_in_the_command(nodes):
    node = nodes.start()

    async def ends(watch):
        with pytest.raises(p2node.Unavailable, match="no answer from"):
            await watch.poll()

    async def main():
        async with p2node.aconnect(node.address, timeout=1.5) as db, trio.open_nursery() as nursery:
            watches = [await db.watch("SELECT 1", initial=False) for _ in range(3)]
            nursery.cancel_scope.deadline = trio.current_time() + 30
            for watch in watches[1:]:
                nursery.start_soon(ends, watch)
            assert await watches[0].poll(0.8) == []
            time.sleep(1.6)  # This process is held up, and not the node.
            assert await watches[0].poll(0) == [] and command.poll() is None
            node.process.send_signal(signal.SIGSTOP)
            await ends(watches[0])
        assert not nursery.cancel_scope.cancelled_caught

    arguments = [*P2NODE, "watch", "SELECT 1", "--node", node.address, "--timeout", "2"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as command:
        try:
            assert command.stdout.readline()
            trio.run(main)
            assert command.wait(WAIT_S) == 1 and "no answer from" in command.stderr.read()
        finally:
            node.process.send_signal(signal.SIGCONT)
            command.kill()
