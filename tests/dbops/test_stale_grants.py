"""A REVOKE holds for a snapshot that is older, and on a node that has missed it."""

import pytest

import p2node
from tests.dbops.clusters import cluster

TABLES = """
    CREATE TABLE t (k INTEGER PRIMARY KEY, v UNIQUE) WITH (fragments = 1); INSERT INTO t VALUES (1, 'old');
    CREATE TABLE cached (k PRIMARY KEY) REPLICATED; INSERT INTO cached VALUES (1);
    CREATE VIEW shown AS SELECT v FROM t
"""
GRANT, REVOKE = "GRANT ALL ON t, cached, shown TO a", "REVOKE ALL ON t, cached, shown FROM a"


@pytest.fixture(scope="module")
def trio():
    sim, admin = cluster(3)
    admin.executescript(TABLES)
    return sim, admin


@pytest.fixture
def world(trio):
    sim, admin = trio
    sim.heal()
    admin.executescript(f"{GRANT}; DELETE FROM t WHERE k > 1")
    with sim.connect("n2", autocommit=True, client="a", timeout=8) as client:
        client.execute("SELECT * FROM t, cached").fetchall()
        yield sim, admin, client


@pytest.mark.parametrize("first", ["SELECT * FROM cached", "SELECT * FROM t"])
@pytest.mark.parametrize("name", ["t", "shown"])
def test_a_snapshot_loses_a_revoked_grant(world, name, first):
    _, admin, client = world
    client.execute("BEGIN READ ONLY")
    client.execute(first).fetchall()
    admin.execute(f"REVOKE SELECT ON {name} FROM a")
    with pytest.raises(p2node.ProgrammingError, match="permission denied"):
        client.execute(f"SELECT * FROM {name}").fetchall()
    assert client.in_transaction == (name not in first)


@pytest.mark.parametrize("name", ["t", "shown"])
@pytest.mark.parametrize(
    "change", ["REVOKE INSERT ON t FROM a; GRANT SELECT ON t TO b", "REVOKE SELECT ON extra FROM a", "DROP TABLE extra"]
)
def test_a_snapshot_outlasts_changes_of_grants_that_it_does_not_need(world, change, name):
    _, admin, client = world
    admin.executescript("CREATE TABLE IF NOT EXISTS extra (k); GRANT SELECT ON extra TO a")
    client.execute("BEGIN READ ONLY")
    assert client.execute(f"SELECT v FROM {name}").fetchall() == [("old",)]
    admin.executescript(f"INSERT INTO t VALUES (2, 'new'); {change}")
    assert client.execute(f"SELECT v FROM {name}").fetchall() == [("old",)]


@pytest.mark.parametrize("check", ["PRAGMA foreign_key_check", "SELECT * FROM pragma_foreign_key_check"])
def test_a_snapshot_loses_a_grant_on_a_table_that_it_does_not_name(world, check):
    _, admin, client = world
    admin.executescript("CREATE TABLE child (k REFERENCES t); GRANT SELECT ON child TO a")
    client.execute("BEGIN READ ONLY")
    client.execute("SELECT * FROM cached").fetchall()
    admin.execute("REVOKE SELECT ON child FROM a")
    with pytest.raises(p2node.ProgrammingError, match="permission denied"):
        client.execute(check).fetchall()
    client.rollback()
    admin.execute("DROP TABLE child")


def test_a_node_that_is_cut_off_shows_no_replicated_row(world):
    sim, admin, client = world
    queries = ["SELECT * FROM t WHERE k = 1", "SELECT v FROM t WHERE v = 'old'", "SELECT * FROM cached"]
    sim.partition(["n2"])
    admin.execute(REVOKE)
    for sql in queries:
        with pytest.raises(p2node.Unavailable):
            client.execute(sql).fetchall()
    sim.heal()
    for sql in queries:
        with pytest.raises(p2node.ProgrammingError, match="permission denied"):
            client.execute(sql).fetchall()


def test_a_watch_on_a_node_that_has_missed_a_revoke_shows_no_later_row():
    sim, admin = cluster(3)
    admin.executescript("CREATE TABLE t (v) WITH (fragments = 1, replicas = 1); GRANT SELECT ON t TO a, b")
    revoked, spared = clients = [sim.connect("n2", client=name) for name in "ab"]
    for client in clients:
        for number in range(8):  # So that some of them run on n1.
            client.send("subscribe", client.node, client.address, number, f"SELECT v AS v{number} FROM t", [])
            assert client.receive(10).name == "changes"
    sim.cut("n2", "n0")
    sim.run(8)
    admin.executescript("REVOKE SELECT ON t FROM a; INSERT INTO t VALUES ('secret')")
    assert spared.receive(10).fields[2] == ((1, ("secret",)),)
    assert all("permission denied" in revoked.receive(10).fields[2] for _ in range(8))
