"""A replicated database of real processes loses nothing, whatever happens to a node or to its directory."""

import json
import resource
import shutil
import signal
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

import p2node
from p2node._disk import FORMAT_VERSION, STORE_FILE, store_file
from tests.p2node.processes import cli, eventually

soak = pytest.mark.soak
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc or prlimit")


def ask(node, sql, *parameters, **options):
    with p2node.connect(node.address, autocommit=True, **options) as db:
        return db.execute(sql, parameters).fetchall()


class Cluster:
    """Nodes by the name of their directory, and the rows of table t that have been acknowledged."""

    def __init__(self, nodes):
        self.nodes, self.running, self.rows = nodes, {}, []

    def __getitem__(self, name):
        return self.running[name]

    def start(self, names, *arguments, join=None, **options):
        arguments += ("--join", self[join].address) if join else ()
        for name in names:
            self.running[name] = self.nodes.launch("--data", self.nodes.folder / name, *arguments, **options)
        for name in names:
            self[name].wait_until_ready()

    def kill(self, names):
        for name in names:
            self[name].process.kill()
        for name in names:
            self.running.pop(name).wait()

    def write(self, name, count=20, size=10):
        rows = [(key, str(key).ljust(size, ".")) for key in range(len(self.rows), len(self.rows) + count)]
        with p2node.connect(self[name].address, autocommit=True) as db:
            db.executemany("INSERT INTO t VALUES (?, ?)", rows)
        self.rows += rows

    def settle(self):
        def is_settled(node):
            with suppress(p2node.Unavailable):
                return ask(node, "SELECT live, settled FROM p2_cluster") == [(len(self.running), 1)]

        eventually(lambda: all(map(is_settled, self.running.values())))

    def check(self, holders="abc"):
        """Every node reads and writes, and each holder has a whole copy of its own."""
        self.settle()
        for name, node in self.running.items():
            self.write(name)
            assert ask(node, "SELECT * FROM t ORDER BY k") == self.rows
        copies = "SELECT node, sum(rows) FROM p2_replicas WHERE table_name = 't' GROUP BY node"
        eventually(lambda: dict(ask(node, copies)) == {self[name].address: len(self.rows) for name in holders})


@pytest.fixture
def cluster(nodes):
    cluster = Cluster(nodes)
    cluster.start("a")
    cluster.start("bc", join="a")
    cluster.settle()
    ask(cluster["a"], "CREATE TABLE t (k INTEGER PRIMARY KEY, v TEXT)")
    cluster.write("a")
    cluster.settle()
    return cluster


@soak
@pytest.mark.parametrize(
    ("name", "join"),
    [("c", "b"), ("a", "c"), ("a", None)],
    ids=["a joiner", "the founder", "the founder without --join"],
)
def test_a_node_comes_back_on_another_address(cluster, name, join):
    cluster.kill(name)
    cluster.write("b")
    cluster.start(name, join=join)
    cluster.check()
    assert ask(cluster[name], "SELECT nodes FROM p2_cluster") == [(3,)]


def test_every_node_comes_back_on_another_address(cluster):
    """The one that the others are told to join comes last, after they have stopped waiting for it."""
    reserved, address = cluster.nodes.reserve()
    cluster.kill("abc")
    cluster.start("ab", "--join", address)
    reserved.close()
    cluster.start("c", listen=address)
    cluster.check()


@soak
def test_nodes_come_back_on_each_other_s_addresses(cluster):
    addresses = [cluster[name].address for name in "bca"]
    cluster.kill("abc")
    for name, address in zip("abc", addresses, strict=True):
        cluster.start(name, listen=address)
    cluster.check()


@soak
def test_every_node_comes_back_where_it_was_without_join(cluster):
    addresses = {name: node.address for name, node in cluster.running.items()}
    cluster.kill("abc")
    for name, address in addresses.items():
        cluster.start(name, listen=address)
    cluster.check()


@soak
def test_a_wiped_node_is_a_new_member_and_gets_its_copies(cluster):
    address = cluster["c"].address
    cluster.kill("c")
    shutil.rmtree(cluster.nodes.folder / "c")
    cluster.start("c", join="a", listen=address)
    cluster.check()
    states = ask(cluster["a"], "SELECT state FROM p2_nodes WHERE address = ? ORDER BY 1", address)
    assert states == [("dead",), ("live",)]
    members = json.loads(cli("status", "--json", "--node", cluster["a"].address).stdout)["members"]
    assert [(each["replicas"], each["leading"]) for each in members if each["state"] == "dead"] == [(0, 0)]


@soak
def test_a_wiped_founder_without_join_is_kept_out_until_it_is_wiped_again(cluster):
    address = cluster["a"].address
    cluster.kill("a")
    shutil.rmtree(cluster.nodes.folder / "a")
    cluster.start("a", listen=address)
    eventually(lambda: any("different clusters" in line for line in list(cluster["a"].log)))
    assert ask(cluster["a"], "SELECT name FROM sqlite_master") == []
    cluster.write("b")
    cluster.kill("a")
    shutil.rmtree(cluster.nodes.folder / "a")
    cluster.start("a", join="b", listen=address)
    cluster.check()


@soak
def test_a_directory_that_does_not_fit_is_refused_and_keeps_its_rows(cluster):
    def refusal(name):
        arguments = "--data", cluster.nodes.folder / name, "--listen", "127.0.0.1:0", "--join", cluster["a"].address
        return cli(*arguments, status=1).stderr

    def set_format(version):
        with closing(store_file.connect(cluster.nodes.folder / "c" / STORE_FILE, is_writable=True)) as store:
            store.execute(f"PRAGMA user_version = {version}")

    assert "in use by another node" in refusal("b")

    cluster.start("x")
    ask(cluster["x"], "CREATE TABLE t (k)")
    ask(cluster["x"], "INSERT INTO t VALUES ('elsewhere')")
    cluster.kill("x")
    assert "different clusters" in refusal("x")
    cluster.start("x")
    assert ask(cluster["x"], "SELECT * FROM t") == [("elsewhere",)]

    cluster.kill("xc")
    set_format(FORMAT_VERSION + 1)
    assert "upgrade" in refusal("c")
    set_format(FORMAT_VERSION)
    cluster.start("c")
    cluster.check()


@on_linux
@pytest.mark.soak
def test_a_full_disk_stops_one_node_which_recovers_with_space(cluster):
    full = cluster["c"]
    size_bytes = max(file.stat().st_size for file in (cluster.nodes.folder / "c").iterdir())
    resource.prlimit(full.process.pid, resource.RLIMIT_FSIZE, (size_bytes + 100_000,) * 2)
    eventually(lambda: cluster.write("a", size=5000) or full.process.poll() is not None)
    assert full.wait() == 1
    assert "space" in full.log[-1] and str(cluster.nodes.folder / "c") in full.log[-1], full.log
    cluster.write("b")
    no_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1000, 1000))
    again = cli("--data", cluster.nodes.folder / "c", "--listen", full.address, status=1, preexec_fn=no_room)
    assert "out of space" in again.stderr
    cluster.start("c", listen=full.address)
    cluster.check()


@soak
def test_a_lone_member_serves_its_local_rows_and_refuses_the_rest(cluster):
    ask(cluster["b"], "CREATE TABLE own (x) LOCAL")
    ask(cluster["b"], "INSERT INTO own VALUES (1)")
    cluster.kill("abc")
    cluster.start("b")
    with p2node.connect(cluster["b"].address, autocommit=True) as db:
        db.execute("INSERT INTO own VALUES (2)")
        cursor = db.execute("SELECT x FROM own ORDER BY x")
        assert cursor.fetchall() == [(1,), (2,)] and cursor.messages
    with pytest.raises(p2node.Unavailable):
        ask(cluster["b"], "SELECT * FROM t", timeout=2)
    cluster.start("ac", join="b")
    cluster.check()


@soak
def test_a_frozen_leader_is_replaced_and_gives_no_stale_answer_when_it_wakes(cluster):
    frozen = cluster["a"]
    assert ask(
        frozen, "SELECT 1 FROM p2_replicas WHERE table_name = 't' AND role = 'leader' AND node = ?", frozen.address
    )
    with p2node.connect(frozen.address) as db:
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            cluster.write("b")
            db.send("sql", db.node, db.address, 1, "SELECT count(*) FROM t", ())
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        assert db.receive(60).fields[2] == ((len(cluster.rows),),)
    cluster.check()


def test_a_node_without_replicas_answers_for_every_table_and_holds_only_its_own_rows(nodes):
    cluster = Cluster(nodes)
    cluster.start("a")
    cluster.start("e", "--no-replicas", join="a")
    ask(cluster["e"], "CREATE TABLE t (k INTEGER PRIMARY KEY, v TEXT)")
    ask(cluster["e"], "CREATE TABLE own (x) LOCAL")
    ask(cluster["e"], "INSERT INTO own VALUES (1)")
    cluster.check(holders="a")
    assert ask(cluster["a"], "SELECT x, _node FROM own") == [(1, cluster["e"].address)]
    assert ask(cluster["a"], "SELECT table_name FROM p2_replicas WHERE node = ?", cluster["e"].address) == [("own",)]


@soak
def test_a_founder_without_replicas_hands_over_the_catalog(nodes):
    cluster = Cluster(nodes)
    cluster.start("e", "--no-replicas")
    with pytest.raises(p2node.ProgrammingError, match="--no-replicas"):
        ask(cluster["e"], "CREATE TABLE t (k INTEGER PRIMARY KEY, v TEXT)")
    cluster.start("ab", join="e")
    ask(cluster["e"], "CREATE TABLE t (k INTEGER PRIMARY KEY, v TEXT)")
    cluster.check(holders="ab")
    cluster.kill("e")
    cluster.check(holders="ab")


@soak
def test_a_member_that_comes_back_without_replicas_gives_its_copies_up(cluster):
    cluster.kill("c")
    cluster.start("c", "--no-replicas")
    cluster.check(holders="ab")


def memory_mb(process_id, field):
    (line,) = (line for line in Path(f"/proc/{process_id}/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1000


@soak
@on_linux
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k, printf('%.10000c', 'x') FROM t",
        "SELECT k, v || printf('%.9990c', 'x') FROM t ORDER BY k DESC",
        "SELECT k, v FROM wide",
    ],
)
def test_a_huge_result_read_slowly_keeps_memory_flat(cluster, sql):
    """The result is 300 MB."""
    if "wide" in sql:
        ask(cluster["a"], "CREATE TABLE wide (k INTEGER PRIMARY KEY, v TEXT)")
    cluster.write("a", 30_000 - len(cluster.rows))
    for first in range(0, 30_000, 300) if "wide" in sql else ():
        fill = "INSERT INTO wide SELECT k, printf('%.10000c', 'x') FROM t WHERE k BETWEEN ? AND ?"
        ask(cluster["a"], fill, first, first + 299)
    process_ids = ["self", *(node.process.pid for node in cluster.running.values())]
    for process_id in process_ids:
        Path(f"/proc/{process_id}/clear_refs").write_text("5")  # The peak starts afresh.
    before = [memory_mb(process_id, "VmRSS") for process_id in process_ids]
    keys = set()
    with p2node.connect(cluster["b"].address, timeout=120) as db:
        for key, text in db.execute(sql):
            assert len(text) == 10_000
            keys.add(key)
            if len(keys) % 3000 == 1:
                time.sleep(0.5)
    growth = [memory_mb(process_id, "VmHWM") - each for process_id, each in zip(process_ids, before, strict=True)]
    assert len(keys) == 30_000 and max(growth) < 80, growth
