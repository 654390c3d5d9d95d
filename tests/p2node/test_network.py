"""The TCP driver, between real processes and against a hand-driven peer."""

import socket
import struct

import pytest

import p2node
from tests.p2node.processes import WAIT_S, Nodes, RawWire, await_log, eventually, member, place

RULES = """
materialize(listener, infinity, 1, keys(2)).
echoed(@Client, X) :- echo(@N, Client, X).
echo(@Peer, Client, X) :- relay(@N, Peer, Client, X).
echo(@Peer, Client, X) :- relayEach(@N, Peer, Client, Xs), for X in Xs.
echoed(@Client, [X, X, X]) :- triple(@N, Client, X).
reset(@Client, Peer) :- sys::linkReset(@N, Peer), listener(@N, Client).
gone(@Client, Other) :- sys::clientGone(@N, Other), listener(@N, Client).
sys::after(@N, Client, 0.05, echo(@N, Client, "later")) :- remind(@N, Client).
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pair")) as nodes:
        rules = nodes.file("echo.olg", RULES)
        started = nodes.launch("--rules", rules), nodes.launch("--rules", rules)
        for node in started:
            node.wait_until_ready()
        yield started


@pytest.fixture
def db(pair):
    with p2node.connect(pair[0].address) as connection:
        yield connection


def next_named(db, name):
    while (reply := db.receive(WAIT_S)).name != name:
        pass
    return reply.fields[1]


def echo(db, value="alive"):
    db.send("echo", db.node, db.address, value)
    return next_named(db, "echoed")


def listen(db):
    db.send("listener", db.node, db.address)
    echo(db)


def await_reset(db, peer):
    while next_named(db, "reset") != peer:
        pass


def test_values_cross_nodes_unchanged_and_in_order(pair, db):
    values = [None, True, 2**70, 1.5, "ü", b"\xff" * 9_000_000, p2node.ID(5), (1, ("a",)), p2node.Fact("f", [1])]
    values += range(5000)
    db.send("relayEach", db.node, pair[1].address, db.address, values)
    echoed = [next_named(db, "echoed") for _ in values]
    assert echoed == values and list(map(type, echoed)) == list(map(type, values))


def test_a_peer_can_be_known_by_two_names(pair, db):
    for number in range(20):
        peer = pair[1].address.replace("127.0.0.1", "localhost") if number % 2 else pair[1].address
        db.send("relay", db.node, peer, db.address, number)
    assert sorted(next_named(db, "echoed") for _ in range(20)) == list(range(20))


def test_a_timer_wakes_an_idle_node(db):
    db.send("remind", db.node, db.address)
    assert next_named(db, "echoed") == "later"


def test_refusals_reach_the_client_which_can_go_on(db):
    for tuple_, cause in [
        (("echo", db.node), "3 fields"),
        (("echo", "127.0.0.1:1", 1, 2), "located at"),
        (("sys::clientGone", db.node, "x"), "private"),
        (("dump", "listener"), "located at"),
    ]:
        db.send(*tuple_)
        with pytest.raises(p2node.ProgrammingError, match=cause):
            db.receive(WAIT_S)
    with pytest.raises(p2node.ProgrammingError, match="limit"):
        db.send("echo", db.node, db.address, bytes(2**25))
    for timeout in 0, 0.01:
        with pytest.raises(TimeoutError):
            db.receive(timeout)
    assert echo(db) == "alive"


def test_tuples_that_cannot_be_sent_are_dropped_and_logged(pair, db):
    for peer, cause in [(None, "null is not an address"), (7, "7 is not"), ("no\33port", r'"no\x1bport" is not')]:
        db.send("relay", db.node, peer, db.address, 1)
        await_log(pair[0], f"dropped echo: {cause}")
    db.send("triple", db.node, db.address, bytes(12_000_000))
    await_log(pair[0], "over the limit")
    assert echo(db) == "alive"


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\0", b"\0\0\0\1\xc1", b"\0\0\0\2\x91\1"])
def test_junk_closes_only_its_connection(db, junk):
    with RawWire(socket.create_connection(place(db.node))) as stranger:
        stranger.socket.sendall(junk)
        assert stranger.read() is None
    for greeting in ("client",), ("peer", member("127.0.0.1:1"), db.node):
        with RawWire.dial(db.node, *greeting) as wire:
            assert wire.read()[2] in ("welcome", "member")
            wire.socket.sendall(junk)
            assert wire.read() is None
    assert echo(db) == "alive"


def test_a_deeply_nested_tuple_does_no_harm(db):
    deep = b"\x92\xa4echo" + b"\x91" * 1000 + b"\1"
    for greeting in ("client",), ("peer", member("127.0.0.1:1"), db.node):
        with RawWire.dial(db.node, *greeting) as wire:
            wire.read()
            wire.socket.sendall(struct.pack(">I", len(deep)) + deep)
            wire.socket.shutdown(socket.SHUT_WR)
            while wire.read():
                pass
    assert echo(db) == "alive"


def test_a_newer_protocol_is_refused_on_both_sides(pair):
    with RawWire.dial(pair[1].address, "client", version=1) as wire:
        _, version, kind, (reason,) = wire.read()
    assert (version, kind) == (2, "rejected") and "version 1" in reason
    await_log(pair[1], "version 1")


def test_another_cluster_is_refused_if_it_has_a_database(pair):
    with RawWire.dial(pair[1].address, "peer", member("127.0.0.1:1", modules=[["db", 1, 1]]), pair[1].address) as wire:
        _, _, kind, (reason,) = wire.read()
    assert kind == "rejected" and "different clusters" in reason
    await_log(pair[1], "different clusters")


def test_a_sender_hears_of_each_loss_and_dials_again(pair, db, nodes):
    listener, peer = nodes.reserve()
    listen(db)
    db.send("relay", db.node, peer, "c", "refused")
    await_reset(db, peer)
    await_log(pair[0], f"dropped tuples for {peer}: Connection refused")
    listener.listen()
    for attempt in range(2):
        db.send("relay", db.node, peer, "c", attempt)
        with RawWire.accept(listener, member(peer)) as wire:
            assert wire.read() == ["echo", [peer, "c", attempt]]
        await_reset(db, peer)


def test_a_restarted_peer_ends_the_connection_to_its_earlier_run(db, nodes):
    listener, peer = nodes.reserve()
    listener.listen()
    listen(db)
    db.send("relay", db.node, peer, "c", 1)
    with RawWire.accept(listener, member(peer, boot_count=1)) as stale:
        stale.read()
        with RawWire.dial(db.node, "peer", member(peer, boot_count=2), db.node):
            assert stale.read() is None
            await_reset(db, peer)


def test_a_receiver_hears_of_a_broken_connection_before_the_next_one_delivers(db, nodes):
    peer = nodes.reserve()[1]
    listen(db)
    with RawWire.dial(db.node, "peer", member(peer), db.node) as old:
        old.read()
        with RawWire.dial(db.node, "peer", member(peer), db.node) as new:
            new.read()
            new.write(["echo", [db.node, db.address, "new"]])
            await_reset(db, peer)
            assert next_named(db, "echoed") == "new"
            assert old.read() is None
        await_reset(db, peer)


def test_rules_hear_when_a_client_goes(db):
    listen(db)
    with p2node.connect(db.node) as other:
        address = other.address
    eventually(lambda: next_named(db, "gone") == address)
    assert address != db.address


def test_a_client_that_never_reads_is_cut_off_and_holds_nobody_up(pair, db):
    listen(db)
    with RawWire.dial(db.node, "client") as slow:
        address = slow.read()[3][1]
        for _ in range(8):
            db.send("triple", db.node, address, bytes(8_000_000))
        eventually(lambda: next_named(db, "gone") == address)
    await_log(pair[0], "its queue is over the limit")
    assert echo(db) == "alive"


def test_connect_tries_addresses_in_order_and_names_the_causes(pair, nodes):
    dead = nodes.reserve()[1]
    silent_socket, silent = nodes.reserve()
    silent_socket.listen()
    with p2node.connect([dead, pair[1].address, pair[0].address]) as db:
        assert db.node == pair[1].address
    with pytest.raises(p2node.Unavailable, match=f"{dead}: Connection refused.*{silent}: timed out"):
        p2node.connect([dead, silent], timeout=0.2)
    with pytest.raises(p2node.ProgrammingError, match="HOST:PORT"):
        p2node.connect("nowhere")


SLOW_DISK = """
import pathlib, time
from p2node._disk import syncer

def sync_data(descriptor):
    while pathlib.Path(__file__).with_name("stuck").exists():
        time.sleep(0.01)

syncer._sync_data, syncer._SLOW_IN_A_ROW = sync_data, 0
import p2node._network.driver
p2node._network.driver._STALL_S = 60
"""
TURNS = """
table kept(@Node, X) durable.
event many(@Node, Client, Xs: list) batched.
event ahead(@Client, Xs: list) early.
many(@N, Client, [X]) :- keep(@N, Client, Xs), for X in Xs.
kept(@N, Xs), ahead(@Client, Xs), sys::afterSync(@N, safe(@N, Client, Xs)) :- many(@N, Client, Xs).
saved(@Client, Xs) :- safe(@N, Client, Xs).
"""


def test_steps_go_on_and_early_tuples_leave_while_the_disk_syncs(nodes, tmp_path):
    rules, plugin = nodes.file("turns.olg", TURNS), nodes.file("slow_disk.py", SLOW_DISK)
    node = nodes.start("--rules", rules, "--plugin", plugin, "--data", tmp_path / "data")
    batches = (1, 2, 3), (4, 5)
    with p2node.connect(node.address) as db:
        (tmp_path / "stuck").touch()
        for batch in batches:
            db.send("keep", db.node, db.address, batch)
            assert db.receive(WAIT_S) == p2node.Fact("ahead", (db.address, batch))
        with pytest.raises(TimeoutError):
            db.receive(0.05)
        (tmp_path / "stuck").unlink()
        assert [db.receive(WAIT_S) for _ in batches] == [p2node.Fact("saved", (db.address, each)) for each in batches]
