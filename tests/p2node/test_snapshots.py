"""Held snapshots, temporary tables and urgent jobs, on real and simulated nodes."""

import sys

import pytest

import p2node
from elements.runtime.stages import MAX_HELD_SNAPSHOTS
from p2node._network.priority import NICENESS
from tests.p2node.processes import WAIT_S, Nodes

PLUGIN = """
import os, sqlite3, threading, time
import p2node

@p2node.element
class Holder:
    def __init__(self, context):
        self.context, self.held = context, {}

    def __call__(self, event):
        _, client, action, name, script = event.fields
        context = self.context

        def work(connection):
            if connection is None:
                yield client, "lost"
                return
            for sql in script:
                if sql == "priority":
                    yield client, os.getpriority(os.PRIO_PROCESS, threading.get_native_id())
                elif sql == "pause":
                    time.sleep(0.05)
                elif sql == "raise":
                    left_open = connection.execute("SELECT * FROM t")
                    yield client, "raising"
                    raise ValueError("on purpose")
                else:
                    try:
                        yield from [(client, value) for (value,) in connection.execute(sql)]
                    except sqlite3.Error:
                        yield client, "refused"

        if action == "write":
            for sql in script:
                context.write().execute(sql)
        elif action in ("pin", "pinAndRaise"):
            self.held[name] = context.pin()
            if action == "pinAndRaise":
                raise ValueError("on purpose")
        elif action == "release":
            context.release(self.held[name])
        else:
            context.background(work, self.held.get(name), is_urgent=action == "urgent")
"""
RULES = 'stage("Holder", hold, result).'
COUNT, ADD = "SELECT count(*) FROM marks", "INSERT INTO marks VALUES (1)"
ENDLESS = "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c) SELECT max(i) FROM c"
TEMPORARY = "CREATE TEMP TABLE t (x)", "CREATE INDEX temp.i ON t (x)", "INSERT INTO t VALUES (1), (2), (3)"


class Client:
    def __init__(self, db):
        self.db = db
        self.tell("write", None, "CREATE TABLE marks (x)")

    def tell(self, action, name, *script):
        self.db.send("hold", self.db.node, self.db.address, action, name, script)

    def next(self):
        return self.db.receive(WAIT_S).fields[1]

    def ask(self, name, *script, action="run"):
        self.tell(action, name, *script)
        return self.next()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("holder")
    (folder / "holder.olg").write_text(RULES)
    (folder / "holder.py").write_text(PLUGIN)
    return str(folder / "holder.olg"), str(folder / "holder.py")


@pytest.fixture
def real(files, tmp_path):
    with Nodes(tmp_path) as nodes, p2node.connect(nodes.start("--rules", files[0], "--plugin", files[1]).address) as db:
        yield Client(db)


@pytest.fixture
def sim(files):
    sim = p2node.Simulation(plugins=[files[1]])
    sim.add("a", rules=files[0])
    return sim


@pytest.fixture
def simulated(sim):
    return Client(sim.connect("a"))


@pytest.fixture(params=["real", "simulated"])
def client(request):
    return request.getfixturevalue(request.param)


def test_a_snapshot_stays_as_it_was_until_it_is_lost(client):
    for name in "abc":
        client.tell("pin", name)
        assert client.ask(name, COUNT) == "abc".index(name)
        client.tell("write", None, ADD)
    assert [client.ask(name, COUNT) for name in ("a", "b", "c", None)] == [0, 1, 2, 3]
    client.tell("run", "a", "pause", "SELECT 'first'")
    client.tell("urgent", "a", "SELECT 'second'")
    assert [client.next(), client.next()] == ["first", "second"]
    client.tell("release", "a")
    client.tell("release", "a")
    client.tell("run", "b", "ROLLBACK", "BEGIN")
    client.tell("pinAndRaise", "d")
    assert [client.ask(name, COUNT) for name in "abcd"] == ["lost", "lost", 2, "lost"]


def test_a_job_writes_only_temporary_tables_which_end_with_it(client):
    client.tell("pin", "copied")
    client.tell("write", None, ADD)
    client.tell("pin", "current")
    for name in "copied", "current", None:
        for sql in ADD, "DELETE FROM marks", "DROP TABLE marks", "CREATE TABLE u (x)", "ALTER TABLE marks ADD y":
            assert client.ask(name, sql) == "refused"
        assert client.ask(name, "SELECT value FROM json_each('[7]')") == 7
        assert client.ask(name, *TEMPORARY, "DROP TABLE t", *TEMPORARY, "SELECT sum(x) FROM t") == 6
        assert client.ask(name, *TEMPORARY, "raise") == "raising"
        assert client.ask(name, "SELECT count(*) FROM temp.sqlite_master") == 0
    assert client.ask(None, *TEMPORARY, "COMMIT", "raise") == "raising"
    assert client.ask(None, *TEMPORARY, "SELECT sum(x) FROM t") == 6
    client.tell("write", None, ADD)
    assert [client.ask(name, COUNT) for name in ("copied", "current", None)] == [0, 1, 2]


def test_held_snapshots_are_bounded_and_leave_room_for_other_jobs(client):
    for name in range(MAX_HELD_SNAPSHOTS + 1):
        client.tell("pin", name)
    assert [client.ask(name, COUNT) for name in (MAX_HELD_SNAPSHOTS - 1, MAX_HELD_SNAPSHOTS, None)] == [0, "lost", 0]
    client.tell("release", 0)
    client.tell("pin", "new")
    assert client.ask("new", COUNT) == 0


def test_urgent_jobs_pass_long_ones_which_a_release_ends(real):
    usual = real.ask(None, "priority", action="urgent")
    for name in range(4):
        real.tell("pin", name)
        assert real.ask(name, "SELECT 'started'", "pause", ENDLESS) == "started"
        real.tell("run", name, "SELECT 'dropped'")
    assert real.ask(None, COUNT, action="urgent") == 0
    for name in range(4):
        real.tell("release", name)
    assert real.ask(None, "SELECT 'free'") == "free"
    if sys.platform == "linux":
        priorities = [real.ask(None, "priority", action=action) for action in ("run", "urgent")]
        assert priorities == [min(usual + NICENESS, 19), usual]


def test_the_simulator_copies_once_and_only_for_a_write(sim, simulated):
    copies = sim._host("a")._snapshots._copies
    simulated.tell("pin", "a")
    simulated.tell("pin", "b")
    assert simulated.ask("a", COUNT) == 0 and not copies
    simulated.tell("write", None, ADD)
    simulated.tell("write", None, ADD)
    assert simulated.ask("b", COUNT) == 0 and len(set(copies.values())) == 1
    sim.crash("a")
    assert not copies
