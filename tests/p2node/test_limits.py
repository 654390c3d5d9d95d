"""Past each limit, a node under a memory cap refuses in words that give the limit, and goes on."""

import resource
import socket
import sys
from contextlib import ExitStack

import pytest

import p2node
from p2node._network.clients import MAX_CLIENTS
from tests.p2node.commands import run
from tests.p2node.processes import Nodes, RawWire, await_log, eventually, place

MIB = 2**20
SERIES = "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT {}) "


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("limits")) as nodes:
        started = nodes.start("--memory-limit", "600M")
        if hasattr(resource, "prlimit"):
            resource.prlimit(started.process.pid, resource.RLIMIT_DATA, (1024 * MIB, 1024 * MIB))
        with p2node.connect(started.address) as db:
            db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 8)")
            db.execute("INSERT INTO t VALUES (0, ?)", (bytes(8 * MIB),))
        yield started


@pytest.fixture
def db(node):
    with p2node.connect(node.address, autocommit=True) as connection:
        yield connection
        assert connection.execute("SELECT k, length(v) FROM t").fetchall() == [(0, 8 * MIB)]


CASES = {
    "frame": ("INSERT INTO t VALUES (1, ?)", 33 * MIB, "limit of 32 MiB"),
    "row": ("INSERT INTO t VALUES (1, ?)", 25 * MIB, "limit of 24 MiB"),
    "value": ("SELECT max(zeroblob(k + 9e8)) FROM t", 0, "limit of 24 MiB"),
    "length": ("SELECT 1 IN (" + "1," * 2 * MIB + "1)", 0, "limit of 4 MiB"),
    "parameters": ("SELECT 1 IN (" + "?," * 32_766 + "?)", 0, "limit is 32,766"),
    "names": ("SELECT 1 IN (" + ",".join(f":a{n}" for n in range(10_001)) + ")", 0, "limit of 100,000,000"),
    "numbers": ("SELECT 1 IN (" + ",".join([f"?{n + 1}" for n in range(10_001)] * 2) + ")", 0, "limit of 100,000,000"),
    "nesting": ("SELECT " + "abs(" * 5000 + "1" + ")" * 5000, 0, "limit"),
    "depth": ("SELECT " + "1+" * 5000 + "1", 0, r"1000\): that is the limit"),
    "terms": (" UNION ".join(["SELECT 1"] * 501), 0, "limit is 500"),
    "memory": ("SELECT " + ", ".join(["zeroblob(2e7) || 1"] * 60), 0, "limit of 300 MiB"),
}


@pytest.mark.parametrize("case", CASES)
def test_statements(db, case):
    sql, size, words = CASES[case]
    with pytest.raises(p2node.DatabaseError, match=words):
        db.execute(sql, (bytes(size),) if size else ()).fetchall()


def test_a_transaction_may_exceed_a_frame(db):
    db.execute("BEGIN")
    for key in range(1, 10):
        db.execute("INSERT INTO t VALUES (?, zeroblob(4e6))", (key,))
    assert db.execute("SELECT sum(length(v)) FROM t WHERE k > 0").fetchall() == [(36_000_000,)]
    db.rollback()


def test_a_node_over_its_memory_limit_ends_long_statements(nodes):
    address = nodes.start("--memory-limit", "128M").address
    with p2node.connect(address) as db:
        with pytest.raises(p2node.OperationalError, match="memory limit of 128 MiB"):
            sum(1 for _ in db.execute(SERIES.format(1000) + "SELECT zeroblob(2e7), i FROM c"))
        assert db.execute("SELECT 1").fetchall() == [(1,)]
    assert "not a size" in run("--memory-limit", "lots", status=2).output
    too_small = nodes.launch("--memory-limit", "1M")
    assert too_small.wait() == 1 and "at least 128M" in too_small.log[0]


def test_clients(node):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * MAX_CLIENTS)), hard))
    with ExitStack() as stack:
        wires = [stack.enter_context(RawWire.dial(node.address, "client")) for _ in range(MAX_CLIENTS)]
        assert {wire.read()[2] for wire in wires} == {"welcome"}
        with pytest.raises(p2node.Unavailable, match="limit of 2,048 clients"):
            p2node.connect(node.address)
    eventually(lambda: RawWire.dial(node.address, "client").read()[2] == "welcome")


@pytest.mark.soak
def test_a_silent_caller(node, db):
    with RawWire(socket.create_connection(place(node.address))) as silent:
        assert silent.read() is None
    await_log(node, "limit of 5 s")


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_a_full_temporary_folder_fails_only_the_statement(nodes):
    node = nodes.start("--data", nodes.folder / "data")
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (20 * 2**20,) * 2)  # The store stays well below it.
    with p2node.connect(node.address, autocommit=True) as db:
        db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
        db.executemany("INSERT INTO t VALUES (?, ?)", [(k, f"{k:0200}") for k in range(700)])
        for strategy in "auto", "central":
            sql = "SELECT count(DISTINCT a.v || b.v) FROM t a, t b"
            with (
                p2node.connect(node.address, strategy=strategy) as other,
                pytest.raises(p2node.OperationalError, match="temporary folder"),
            ):
                other.execute(sql).fetchall()
            assert db.execute("UPDATE t SET v = v || 'x'").rowcount == 700


@pytest.mark.soak
def test_slow_calls_that_cannot_be_interrupted_hold_up_no_scan(nodes):
    with p2node.connect((node := nodes.start()).address, autocommit=True, timeout=0.3) as slow:
        db = p2node.connect(node.address, autocommit=True)
        db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
        db.execute("INSERT INTO t VALUES (1, ?)", ["a" * 5_000_000])
        for _ in range(4):
            with pytest.raises(p2node.OperationalError):
                slow.execute("SELECT count(*) FROM t WHERE v LIKE ?", ["%" + "a" * 40_000 + "b"])
        assert db.execute("SELECT count(*) FROM t").fetchall() == [(1,)]
        db.close()
