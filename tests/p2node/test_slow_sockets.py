"""Both ends of a real connection hear of a tuple that is slow to arrive."""

import struct
import time

import msgpack
import pytest

import p2node
from tests.p2node.processes import WAIT_S, RawWire, member

RULES = """
materialize(listener, infinity, 1, keys(2)).
heard(@Client, "tuple", X) :- echo(@N, X), listener(@N, Client).
heard(@Client, "busy", Peer) :- sys::linkBusy(@N, Peer), listener(@N, Client).
heard(@Client, "reset", Peer) :- sys::linkReset(@N, Peer), listener(@N, Client).
echo(@Peer, X) :- relay(@N, Peer, X).
echo(@Peer, [I, X]) :- flood(@N, Peer, X), for I in f_range(0, 20).
"""


@pytest.fixture
def db(nodes):
    with p2node.connect(nodes.start("--rules", nodes.file("heard.olg", RULES)).address) as db:
        db.send("listener", db.node, db.address)
        db.send("echo", db.node, "listening")
        assert heard(db) == ("tuple", "listening")
        yield db


def heard(db):
    return db.receive(WAIT_S).fields[1:]


def test_a_receiver_reports_progress_to_its_rules_and_to_the_sender(db, nodes):
    peer, data = nodes.reserve()[1], msgpack.packb(["echo", [db.node, "slow"]])
    with RawWire.dial(db.node, "peer", member(peer), db.node) as wire:
        wire.read()
        for part in struct.pack(">I", len(data)), data[:5]:
            wire.socket.sendall(part)
            assert heard(db) == ("busy", peer)
            assert wire.socket.recv(5) == b"\0\0\0\1\xc0"
            time.sleep(0.3)
        wire.socket.sendall(data[5:])
        assert heard(db) == ("tuple", "slow")


def test_a_sender_hears_of_progress_and_takes_nothing_else(db, nodes):
    listener, peer = nodes.reserve()
    listener.listen()
    db.send("relay", db.node, peer, 1)
    with RawWire.accept(listener, member(peer)) as wire:
        wire.read()
        wire.write(None)
        assert heard(db) == ("busy", peer)
        wire.write(["echo", [db.node, 2]])
        assert heard(db) == ("reset", peer)


def test_a_queue_that_overflows_delivers_its_start_and_then_resets(db, nodes):
    listener, peer = nodes.reserve()
    listener.listen()
    db.send("flood", db.node, peer, bytes(8 * 2**20))
    with RawWire.accept(listener, member(peer)) as wire:
        assert [fields[1][0] for _, fields in iter(wire.read, None)] == list(range(16))
    assert heard(db) == ("reset", peer)
