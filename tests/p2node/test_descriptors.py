"""Nodes that run out of file descriptors."""

import resource
import socket
import sys
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

import psutil
import pytest

import p2node
from tests.p2node.processes import WAIT_S, await_log, place

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limit")

HOLD = """
import p2node

@p2node.element
def Hold(context, event):
    for _ in range(100):
        context.background(lambda snapshot: [(event.fields[1], snapshot is not None)], context.pin())
    context.background(lambda snapshot: [])
"""


def set_limit(node, soft):
    _, hard = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (soft, hard))


def fill_with_clients(nodes, node):
    """Returns the refusal."""
    with pytest.raises(p2node.Unavailable) as refusal:
        for _ in range(100):
            nodes.enter_context(p2node.connect(node.address, timeout=5))
    return str(refusal.value)


def test_clients_cannot_take_what_peers_and_the_store_need(nodes):
    reserved, page = nodes.reserve()
    reserved.close()
    first = nodes.start("--http", page)
    set_limit(first, 64)
    db = nodes.enter_context(p2node.connect(first.address, autocommit=True))
    assert "out of file descriptors, at its limit of 64" in fill_with_clients(nodes, first)
    browser = HTTPConnection(*place(page), timeout=WAIT_S)
    browser.request("GET", "/health")
    with browser.getresponse() as response:
        assert response.status == 503 and b"out of file descriptors" in response.read()
    for _ in range(60):
        nodes.enter_context(socket.create_connection(place(first.address)))
    second = nodes.start("--join", first.address)
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    with p2node.connect(second.address) as other:
        assert other.execute("SELECT sum(k), live FROM t, p2_cluster").fetchall() == [(3, 2)]


def test_a_node_without_any_descriptor_goes_on(nodes):
    first = nodes.start()
    second = nodes.start("--join", first.address)
    with p2node.connect(first.address, autocommit=True) as db:
        db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 1), (2, 2)")
    with ExitStack() as stack:
        connections = [
            stack.enter_context(p2node.connect(node.address, timeout=1, autocommit=True)) for node in (first, second)
        ]
        for node in first, second:
            set_limit(node, 3)
        for db in connections:  # They need modules that are not loaded yet, and readers.
            for sql in (
                "UPDATE t SET v = 5 WHERE k = 1",
                "SELECT v, count(*) FROM t GROUP BY v",
                "SELECT * FROM p2_replicas",
            ):
                with suppress(p2node.Error):
                    db.execute(sql).fetchall()
        stack.enter_context(socket.create_connection(place(first.address)))
        await_log(first, "cannot accept a connection")
        for node in first, second:
            assert node.process.poll() is None, node.log
            set_limit(node, 1024)
    with p2node.connect(second.address, autocommit=True) as db:
        db.execute("UPDATE t SET v = 7 WHERE k = 1")
        assert db.execute("SELECT sum(v) FROM t").fetchall() == [(9,)]


def test_readers_leave_descriptors_for_peers(nodes):
    rules = nodes.file("hold.olg", 'stage("Hold", hold, result).')
    node = nodes.start("--rules", rules, "--plugin", nodes.file("hold.py", HOLD))
    set_limit(node, 64)
    with p2node.connect(node.address) as db:
        db.send("hold", db.node, db.address)
        assert sum(db.receive(WAIT_S).fields[1] for _ in range(100)) == 8
        await_log(node, "out of file descriptors")
        assert psutil.Process(node.process.pid).num_fds() <= 48


def test_the_last_descriptor_tells_a_client_why(nodes):
    node = nodes.start("--rules", "ring.olg")
    set_limit(node, psutil.Process(node.process.pid).num_fds())
    for _ in range(2):
        with pytest.raises(p2node.Unavailable, match="out of file descriptors"):
            p2node.connect(node.address, timeout=5)


def test_the_soft_limit_is_raised(nodes):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(256, soft), hard))
    try:
        node = nodes.start("--rules", "ring.olg")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)[0] == min(16_384, hard)
