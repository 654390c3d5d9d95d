"""A connection with several addresses asks the node that leads a key."""

import sqlite3
from random import Random

import pytest
import trio

import p2node
from dbops.model import positions, routes
from dbops.model.catalog import read_catalog
from p2node._client import leaders
from p2node._client.statement import Statement
from p2node._keys.issuing import found
from p2node._local_cluster import LocalCluster
from tests.dbops.clusters import cluster, settle

NODES, KEYS = ["n0", "n1", "n2"], range(24)
GET, PUT = "SELECT v FROM kv WHERE k = ?", "INSERT OR REPLACE INTO kv VALUES (?, ?)"
ADD = "UPDATE kv SET v = v + ? WHERE k = ?"
TABLE = "CREATE TABLE kv (k INTEGER PRIMARY KEY, v) WITH (fragments = 6)"


class Scene:
    def __init__(self):
        self.sim, self.admin = cluster(3)
        self.admin.execute(TABLE)
        self.admin.executemany(PUT, [(k, 0) for k in KEYS])
        settle(self.sim, "n0")
        self._seen = self.sim.watch("p2Execute")

    def connect(self, addresses=NODES):
        db = self.sim.connect(addresses, autocommit=True, direct="all")
        for k in KEYS:
            db.execute(GET, (k,)), db.execute(ADD, (0, k))
        return db

    def asked(self, db, sql, *parameters):
        """The nodes that got it, and its rows."""
        self._seen.clear()
        rows = db.execute(sql, parameters).fetchall()
        return [each.node for each in self._seen], rows

    def leader_of(self, k):
        catalog = read_catalog(self.sim.table("n0", "db::catalog")[0][2])
        table = next(each for each in catalog.schema.tables if each.name == "kv")
        group = catalog.fragment_at(table, positions.position(table, [k]))
        return next(node for node in NODES for row in self.sim.table(node, "db::serving") if row[1] == group)

    def key_at(self, node):
        return next(k for k in KEYS if self.leader_of(k) == node)


@pytest.fixture(scope="module")
def calm():
    return Scene()


def test_each_key_goes_to_its_leader_among_the_addresses_given(calm):
    for addresses in NODES, NODES[:2], NODES[:1]:
        with calm.connect(addresses) as db:
            address, expected = db.address, [[at if (at := calm.leader_of(k)) in addresses else "n0"] for k in KEYS]
            assert [calm.asked(db, ADD, 0, k)[0] for k in KEYS] == expected
            assert [calm.asked(db, GET, str(k))[0] for k in KEYS] == expected
            assert (db.node, db.address, len({at for (at,) in expected})) == ("n0", address, len(addresses))
    assert list(calm.sim._network.clients) == [calm.admin.address]


def test_writes_go_there_only_on_request(calm):
    k = calm.key_at("n1")
    with calm.sim.connect(NODES, autocommit=True) as db:
        for expected, choice in (["n1", "n0"], "all"), (["n1", "n1"], "none"), (["n0", "n0"], "reads"):
            db.execute(GET, (k,)), db.execute(ADD, (0, k))
            assert calm.asked(db, GET, k)[0] + calm.asked(db, ADD, 0, k)[0] == expected
            db.direct = choice


def test_a_transaction_and_a_quiet_connection_ask_their_own_node(calm):
    with calm.connect() as db:
        k, steps = calm.key_at("n1"), calm.sim.watch("p2Step")
        db.begin()
        assert calm.asked(db, GET, k)[0] == [] and [each.node for each in steps] == ["n0"]
        db.rollback()
        calm.sim.run(1.5)
        assert [calm.asked(db, GET, k)[0] for _ in range(2)] == [["n0"], ["n1"]]


def test_results_errors_and_counts_are_those_of_sqlite(calm):
    def outcome(each, sql, parameters):
        try:
            cursor = each.execute(sql, parameters)
            return cursor.fetchall(), cursor.rowcount, each.total_changes
        except (sqlite3.Error, p2node.Error) as error:
            return type(error).__name__

    rng, oracle = Random(1), sqlite3.connect(":memory:", isolation_level=None)
    with calm.sim.connect(NODES, autocommit=True, direct="all") as db:
        db.execute("CREATE TABLE t (k TEXT COLLATE NOCASE PRIMARY KEY, v) WITHOUT ROWID WITH (fragments = 3)")
        oracle.execute("CREATE TABLE t (k TEXT COLLATE NOCASE PRIMARY KEY, v) WITHOUT ROWID")
        for n in range(150):
            k = rng.choice(["a", "A", "b", "c", "d", 1, "1", 1.5, b"a", None])
            step = rng.choice(
                [
                    ("INSERT INTO t VALUES (?, ?)", (k, n)),
                    ("DELETE FROM t WHERE k = ?", (k,)),
                    ("SELECT * FROM t WHERE k = ?", rng.choice([(k,), (k,), (k,), ()])),
                    ("SELECT changes(), total_changes()", ()),
                ]
            )
            assert outcome(db, *step) == outcome(oracle, *step), step


def test_a_statement_that_has_come_to_depend_on_its_node_runs_at_its_own():
    scene = Scene()
    db, k = scene.connect(), scene.key_at("n1")
    db.execute(PUT, (k, 0))
    db.executescript("DROP TABLE kv; CREATE TABLE kv (k INTEGER PRIMARY KEY, v) LOCAL")
    assert scene.asked(db, PUT, k, 7)[0] == ["n1", "n0"]
    assert scene.asked(db, PUT, k, 8)[0] == ["n0"]


def test_a_leader_that_freezes_or_dies():
    scene = Scene()
    sim, db, k = scene.sim, scene.connect(), scene.key_at("n1")
    sim.pause("n1")
    assert scene.asked(db, GET, k) == (["n0"], [(0,)]) and db.node == "n0"
    sim.resume("n1")
    sim.run(31)
    settle(sim, "n0")

    db, k = scene.connect(), scene.key_at("n2")
    sim._clock.at(sim.now, db.interrupt)
    sim.partition(["n2"], ["n0", "n1"])
    with pytest.raises(p2node.Unavailable, match="interrupted"):
        db.execute(GET, (k,))
    sim.heal()
    settle(sim, "n0")

    db, k = scene.connect(), scene.key_at("n2")
    sim.crash("n2")
    db.execute(ADD, (1, k))  # It was not sent, so it is not in doubt.
    assert db.execute(GET, (k,)).fetchall() == [(1,)] and db.node == "n0"


def test_a_write_in_doubt_is_not_sent_again():
    scene = Scene()
    sim, db, k = scene.sim, scene.connect(), scene.key_at("n1")
    sim._clock.at(sim.now + 1e-9, sim.crash, "n1")
    with pytest.raises(p2node.OutcomeUnknown):
        db.execute(ADD, (1, k))
    assert [each.node for each in scene._seen if each.fields[3] == ADD][-1] == "n1"


def test_newer_spans_replace_older_ones_and_memory_is_bounded(monkeypatch):
    def learn(low, high, node, sql=GET):
        borders = [routes.position_of(True, terms, [each]) for each in (low, high)]
        known.learn(sql, (node, 1, *borders, True, terms), 0)

    def guesses():
        return "".join(known.guess(GET, Statement(GET, [(k,)]).packed, 0) or "-" for k in range(8))

    known, terms = leaders.Leaders(), ((0, "INTEGER", "BINARY"),)
    for span in (1, 3, "a"), (5, 7, "c"), (3, 5, "b"):
        learn(*span)
    assert guesses() == "-aabbcc-"
    learn(2, 4, "d")
    known.learn(GET, ("e", "malformed"), 0)
    assert guesses() == "--dd-cc-"
    monkeypatch.setattr(leaders, "MOST_ITEMS", 20)
    for n in range(20):
        learn(0, 8, "a", f"{GET} -- {n}")
    assert guesses() == "--------"


async def test_tasks_ask_the_leaders_over_tls_under_other_names(tmp_path):
    async def work(k):
        for n in range(1, 12):
            await db.execute(ADD, (1, k))
            assert await (await db.execute(GET, (k,))).fetchall() == [(n,)]

    found(tmp_path)
    with LocalCluster((), data=tmp_path / "data", keys=tmp_path) as nodes:
        nodes.start(2)
        names = [address.replace("127.0.0.1", "localhost") for address in nodes.addresses]
        async with p2node.aconnect(names, autocommit=True, tls=nodes.admin_key, direct="all") as db:
            await db.execute(TABLE)
            await db.executemany(PUT, [(k, 0) for k in KEYS])
            nodes.settle()
            async with trio.open_nursery() as nursery:
                for k in KEYS:
                    nursery.start_soon(work, k)
            assert (db.node, db.total_changes) == (nodes.addresses[0], 12 * len(KEYS))
            assert list(db._direct.connections) == nodes.addresses[1:]
