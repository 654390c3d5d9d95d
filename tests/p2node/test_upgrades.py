"""Versions, rolling restarts and rules that the catalog keeps."""

import threading
from contextlib import suppress

import pytest

import p2node
from elements.state.sqlite import SERIES
from tests.p2node.commands import run
from tests.p2node.processes import RawWire, eventually, member


def _settled(db):
    return db.execute("SELECT nodes = live AND settled FROM p2_cluster").fetchall() == [(1,)]


def test_the_version():
    assert run("--version").output == f"p2node {p2node.__version__}\n"


@pytest.mark.soak
def test_a_rolling_restart_fails_no_statement(nodes):
    started = [nodes.start("--data", nodes.folder / "0")]
    started += [nodes.start("--data", nodes.folder / str(k), "--join", started[0].address) for k in (1, 2)]
    addresses, stop, outcomes = [node.address for node in started], threading.Event(), []
    db = p2node.connect(addresses, autocommit=True)
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, n); INSERT INTO t VALUES (0, 0), (1, 0), (2, 0)")
    eventually(lambda: _settled(db))

    def count(key):
        def add(db):
            db.execute("UPDATE t SET n = n + 1 WHERE k = ?", (key,))

        with p2node.connect(addresses[key:] + addresses[:key], autocommit=True) as own:
            while not stop.wait(0.002):
                try:
                    outcomes.append(own.transact(add) if key == 1 else add(own))
                except p2node.Error as error:
                    outcomes.append(error)

    writers = [threading.Thread(target=count, args=(key,)) for key in range(3)]
    for writer in writers:
        writer.start()
    try:
        for number, node in enumerate(started):
            node.process.terminate()
            assert node.wait() == 0
            nodes.start("--data", nodes.folder / str(number), listen=node.address)
            eventually(lambda: _settled(db))
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    assert set(outcomes) == {None}
    assert db.execute("SELECT sum(n) FROM t").fetchall() == [(len(outcomes),)]
    db.close()


def test_a_node_begins_nothing_after_its_goodbye(nodes):
    node = nodes.start("--rules", nodes.file("echo.olg", "r pong(@C) :- ping(@N, C)."))
    with RawWire.dial(node.address, "client") as wire:
        ping = ["ping", wire.read()[3][:2]]
        wire.write(ping)
        assert wire.read()[0] == "pong"
        node.process.terminate()
        assert wire.read() == ["sys::goodbye", []]
        with suppress(ConnectionError):
            wire.write(ping)
        assert wire.read() is None


def test_installing_on_all_reaches_present_future_and_restarted_members(nodes):
    file = nodes.file("mark.olg", 'materialize(mark, infinity, infinity, keys(2)). mark(@Me, "here").')
    first = nodes.start("--data", nodes.folder / "first")
    assert run("install", nodes.file("bad.olg", "r a(@X)"), "--all", "--node", first.address, status=1)
    assert run("install", file, "--all", "--node", first.address).output == "installed mark on 1 of 1 nodes\n"
    first.process.terminate()
    first.wait()
    first = nodes.start("--data", nodes.folder / "first")
    second = nodes.start("--join", first.address)
    for node in first, second:
        assert '"here"' in run("dump", "mark", "--node", node.address).output
    assert run("uninstall", "mark", "--node", second.address).output == "uninstalled mark from 2 of 2 nodes\n"
    assert "no table" in run("dump", "mark", "--node", first.address, status=1).output


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([["ring", 2, 2], ["db", 3, 2]], None),
        ([["ring", 2, 2], ["db", 4, 3]], "revision 2 of the bundled module db, which does not work with revision 4"),
        ([["ring", 2, 2]], "needs the same overlay and database.olg"),
    ],
)
def test_nodes_whose_bundled_rules_differ_agree_or_say_why_not(nodes, modules, cause):
    address = nodes.start().address
    later = [*member("127.0.0.1:1", cluster_id="", modules=modules), "more"]
    with RawWire.dial(address, "probe", later, address) as wire:
        kind, fields = wire.read()[2:]
    assert kind == "rejected" and cause in fields[0] if cause else kind == "member"


def test_nodes_whose_sqlite_differs_refuse_each_other_by_name(nodes):
    address = nodes.start().address
    other = [*member("127.0.0.1:1", cluster_id="", modules=[["ring", 2, 2], ["db", 2, 2]])[:-1], "3.40"]
    with RawWire.dial(address, "probe", other, address) as wire:
        kind, (reason,) = wire.read()[2:]
    assert kind == "rejected" and f"{address} has SQLite {SERIES} and 127.0.0.1:1 has SQLite 3.40" in reason


def test_a_write_sent_to_a_stopping_node_runs_once_it_is_back(nodes):
    node = nodes.start("--data", nodes.folder / "data")
    with p2node.connect(node.address, autocommit=True) as db, p2node.connect(node.address) as holder:
        db.execute("CREATE TABLE t (k)")
        holder.execute("INSERT INTO t VALUES (1)")
        node.process.terminate()
        eventually(lambda: _is_stopping(node.address))
        writer = threading.Thread(target=db.execute, args=("INSERT INTO t VALUES (2)",))
        writer.start()
        holder.commit()
        assert node.wait() == 0
        nodes.start("--data", nodes.folder / "data", listen=node.address)
        writer.join()
        assert db.execute("SELECT k FROM t ORDER BY k").fetchall() == [(1,), (2,)]


def _is_stopping(address):
    with RawWire.dial(address, "client") as wire:
        return wire.read()[2] == "busy"
