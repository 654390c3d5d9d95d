"""Real nodes whose data directories are put back to earlier copies."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

import p2node
from tests.p2node.processes import WAIT_S, cli, eventually


class Trio:
    """The nodes a, b and c, with a table of one fragment."""

    def __init__(self, nodes):
        self.folder, self._nodes, self.running, self.addresses = nodes.folder, nodes, {}, {}
        for name in "abc":
            self.start(name)
        self.sql("a", "CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1)")
        self.sql("a", "INSERT INTO t VALUES (1)")
        self.settle()

    def settle(self):
        eventually(lambda: self.sql("a", "SELECT live, settled FROM p2_cluster") == [(3, 1)])

    def launch(self, name):
        join = ["--join", self.addresses["a"]] if self.addresses and name not in self.addresses else []
        listen = self.addresses.get(name, "127.0.0.1:0")
        self.running[name] = self._nodes.launch("--data", self.folder / name, *join, listen=listen)
        return self.running[name]

    def start(self, names):
        for name, node in [(name, self.launch(name)) for name in names]:
            node.wait_until_ready()
            self.addresses[name] = node.address

    def kill(self, names):
        for name in names:
            self.running[name].process.kill()
        for name in names:
            self.running[name].wait()

    def sql(self, name, text):
        with p2node.connect(self.addresses[name], autocommit=True) as db:
            cursor = db.execute(text)
            return cursor.fetchall() if cursor.description else None

    def copy(self, name):
        shutil.copytree(self.folder / name, self.folder / "copy")

    def put_back(self, name):
        shutil.rmtree(self.folder / name)
        shutil.copytree(self.folder / "copy", self.folder / name)

    def last_words(self, name):
        assert self.running[name].wait(WAIT_S) == 1
        return self.running[name].log[-1]


def test_a_directory_copied_while_its_node_ran_is_refused_and_the_way_back_works(nodes):
    trio = Trio(nodes)
    trio.running["b"].process.send_signal(signal.SIGSTOP)
    trio.copy("b")
    trio.running["b"].process.send_signal(signal.SIGCONT)
    trio.sql("a", "INSERT INTO t VALUES (2)")
    trio.kill("c")
    trio.sql("a", "INSERT INTO t VALUES (3)")
    trio.sql("a", "INSERT INTO t VALUES (4)")
    trio.kill("ab")
    trio.put_back("b")
    trio.start("a")
    trio.launch("b")
    assert "went back in time" in trio.last_words("b") and trio.addresses["a"] in trio.last_words("b")

    trio.kill("a")
    trio.start("c")
    trio.launch("b")  # Nobody who knows is there, but it remembers.
    assert "went back in time" in trio.last_words("b")

    trio.start("a")
    shutil.rmtree(trio.folder / "b")
    nodes.start("--data", trio.folder / "b", "--join", trio.addresses["a"], listen=trio.addresses["b"])
    trio.settle()
    assert trio.sql("b", "SELECT k FROM t ORDER BY k") == [(1,), (2,), (3,), (4,)]


@pytest.mark.soak
def test_writes_that_a_majority_forgot_can_be_salvaged(nodes):
    trio = Trio(nodes)
    trio.kill("abc")
    trio.copy("b")
    trio.start("ab")
    trio.sql("a", "INSERT INTO t VALUES (2)")
    trio.sql("a", "INSERT INTO t VALUES (3)")
    trio.kill("ab")
    trio.put_back("b")
    trio.start("bc")  # Neither can know.
    for k in range(10, 20):
        trio.sql("c", f"INSERT INTO t VALUES ({k})")
    trio.running["b"].process.send_signal(signal.SIGSTOP)  # So that a meets c first.
    trio.launch("a")
    assert "has diverged" in trio.last_words("a")
    trio.running["b"].process.send_signal(signal.SIGCONT)

    cli("backup", trio.folder / "saved.db", "--from-data", trio.folder / "a")
    with closing(sqlite3.connect(trio.folder / "saved.db")) as saved:
        assert saved.execute("SELECT k FROM t ORDER BY k").fetchall() == [(1,), (2,), (3,)]
