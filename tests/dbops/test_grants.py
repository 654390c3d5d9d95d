"""What a client with a named key can and cannot do, by every way in."""

from random import Random

import pytest

import p2node
from dbops.model.schema import Schema
from dbops.planner.analysis import Analyst
from p2node._client.options import CHOICES
from tests.dbops.clusters import cluster, request

SETUP = """
    CREATE TABLE visit (id INTEGER PRIMARY KEY, name TEXT, ward TEXT);
    CREATE TABLE open_ward (ward TEXT PRIMARY KEY) REPLICATED;
    CREATE TABLE note (id INTEGER PRIMARY KEY, body TEXT);
    CREATE TABLE inbox (id INTEGER PRIMARY KEY, body TEXT);
    INSERT INTO visit VALUES (1, 'ann', 'B'), (2, 'secret', 'A'), (3, 'bob', 'B');
    INSERT INTO open_ward VALUES ('B');
    CREATE VIEW census AS SELECT id, ward FROM visit;
    CREATE VIEW ward_b AS SELECT id, name FROM visit WHERE upper(ward) IN (SELECT ward FROM open_ward);
    CREATE VIEW renamed AS SELECT * FROM ward_b;
    GRANT SELECT ON census, ward_b, renamed TO analyst;
    GRANT ALL ON TABLE note TO analyst, "other.one";
    GRANT INSERT ON inbox TO Analyst
"""


@pytest.fixture(scope="module")
def world():
    sim, admin = cluster(3)
    admin.executescript(SETUP)
    return sim, admin, sim.connect("n1", autocommit=True, client="analyst")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM visit",
        "SELECT count(*) FROM main.VISIT",
        "SELECT * FROM census JOIN visit USING (id)",
        "SELECT * FROM census WHERE ward IN open_ward",
        "WITH census AS (SELECT * FROM visit) SELECT * FROM census",
        "SELECT (SELECT name FROM 'visit')",
        "SELECT * FROM inbox",
        "SELECT * FROM p2_queries",
        "SELECT * FROM sqlite_master, census",
        "EXPLAIN SELECT * FROM ward_b",
        "EXPLAIN ANALYZE SELECT * FROM census",
        "EXPLAIN SELECT 0 AND EXISTS (SELECT * FROM ward_b)",
        "SELECT 0 AND (SELECT id FROM visit WHERE json_extract('1', name))",
        "SELECT id FROM ward_b WHERE (SELECT id FROM visit WHERE json_extract('1', name)) NOT IN ()",
        "SELECT 'pragma_table_info', 0 AND (SELECT id FROM inbox WHERE json_extract('1', body))",
        "INSERT INTO inbox SELECT 1, 0 AND (SELECT id FROM inbox WHERE json_extract('1', body))",
        "DELETE FROM note WHERE 0 AND (SELECT id FROM visit WHERE json_extract('1', name))",
        "INSERT INTO note SELECT id, name FROM visit",
        "INSERT INTO note VALUES (1, (SELECT max(body) FROM inbox))",
        "INSERT INTO inbox SELECT * FROM inbox",
        "INSERT INTO inbox VALUES (1, 'x') RETURNING *",
        "INSERT INTO inbox VALUES (1, 'x') ON CONFLICT DO UPDATE SET body = 'y'",
        "REPLACE INTO inbox VALUES (1, 'x')",
        "INSERT OR REPLACE INTO inbox VALUES (1, 'x')",
        "UPDATE note SET body = name FROM visit",
        "UPDATE inbox SET body = 1",
        "DELETE FROM inbox",
        "DELETE FROM census",
        "DELETE FROM visit",
        "CREATE TABLE mine AS SELECT * FROM census",
        "CREATE VIEW mine AS SELECT * FROM visit",
        "CREATE UNIQUE INDEX i ON visit (ward)",
        "DROP TABLE note",
        "ALTER TABLE note RENAME TO mine",
        "GRANT SELECT ON visit TO analyst",
        "REVOKE CERTIFICATE admin",
    ],
)
def test_refused_alone_in_a_transaction_and_as_a_tuple(world, sql):
    _, _, analyst = world
    with pytest.raises(p2node.ProgrammingError, match="permission denied"):
        analyst.execute(sql)
    analyst.execute("BEGIN")
    with pytest.raises(p2node.ProgrammingError, match="permission denied"):
        analyst.execute(sql)
    analyst.rollback()
    assert "permission denied" in request(analyst, "sql", sql, [])["failed"]


def test_what_was_granted_works(world):
    _, admin, analyst = world
    assert analyst.execute("SELECT * FROM renamed ORDER BY id").fetchall() == [(1, "ann"), (3, "bob")]
    assert analyst.execute("SELECT ward FROM census WHERE id = 2").fetchall() == [("A",)]
    analyst.executemany("INSERT INTO inbox VALUES (?, ?)", [(1, "a"), (2, "b")])
    analyst.execute("INSERT INTO inbox SELECT id + 10, name FROM ward_b")
    analyst.transact(lambda db: db.execute("REPLACE INTO note SELECT * FROM ward_b"))
    assert analyst.execute("DELETE FROM note WHERE id = 1 RETURNING body").fetchall() == [("ann",)]
    assert request(analyst, "queryData", "note", [])["rows"] == [(3, "bob")]
    assert admin.execute("SELECT count(*) FROM inbox").fetchall() == [(4,)]


def test_only_what_can_remove_a_row_needs_delete(world):
    sim, admin, _ = world
    admin.executescript(
        """CREATE TABLE latest (k PRIMARY KEY ON CONFLICT REPLACE, v);
           CREATE TABLE filled (k PRIMARY KEY, v NOT NULL ON CONFLICT REPLACE DEFAULT 0);
           GRANT SELECT, INSERT, UPDATE ON latest, filled TO writer"""
    )
    writer = sim.connect("n1", autocommit=True, client="writer")
    for sql in "INSERT INTO latest VALUES (1, 1)", "UPDATE latest SET k = 1", "UPDATE OR REPLACE filled SET k = 1":
        with pytest.raises(p2node.ProgrammingError, match="no DELETE grant"):
            writer.execute(sql)
    assert writer.execute("INSERT OR ABORT INTO latest VALUES (1, 1)").rowcount == 1
    assert writer.execute("INSERT INTO filled VALUES (1, NULL)").rowcount == 1
    assert writer.execute("UPDATE filled SET v = 2 WHERE k = 1 OR replace(v, 'a', 'b')").rowcount == 1


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) AS n, 1 AS n FROM c UNION SELECT 1, 2",
        "SELECT a.x AS n, b.x AS n FROM c AS a, c AS b ORDER BY 1",
        "SELECT count(*) AS n, 1 AS n FROM c EXCEPT VALUES (1, 2)",
    ],
)
def test_naming_the_columns_of_an_endless_query_does_not_run_it(query):
    endless = f"WITH c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) {query}"
    assert Analyst().analyse(Schema(0, ()), endless).result_names == ["n", "n"]


def test_the_schema_shows_only_what_was_granted(world):
    _, _, analyst = world
    listed = analyst.execute("SELECT name, sql FROM sqlite_master").fetchall()
    assert sorted(name for name, _ in listed) == ["census", "inbox", "note", "renamed", "ward_b"]
    assert "visit" not in str(listed)
    assert analyst.execute("PRAGMA table_info(visit)").fetchall() == []
    assert [row[1] for row in analyst.execute("PRAGMA table_info(inbox)")] == ["id", "body"]


@pytest.mark.parametrize("strategy", CHOICES["strategy"])
@pytest.mark.parametrize("view", ["ward_b", "renamed"])
def test_a_query_never_runs_on_rows_that_its_view_leaves_out(world, view, strategy):
    analyst = world[0].connect("n2", client="analyst", strategy=strategy)
    prying = f"SELECT id FROM {view} WHERE json_extract('1', iif(name LIKE 's%', name, '$')) ORDER BY id"
    assert analyst.execute(prying).fetchall() == [(1,), (3,)]
    shadowed = f"WITH open_ward(ward) AS (VALUES ('A')) SELECT name FROM {view} ORDER BY id"
    assert analyst.execute(shadowed).fetchall() == [("ann",), ("bob",)]
    if strategy == "auto":
        with analyst.watch(prying) as watch:
            assert sorted(watch.poll(10)) == [(1, (1,)), (1, (3,))]


def test_data_tuples_need_grants_too(world):
    _, admin, analyst = world
    for name, *fields in [
        ("queryData", "visit", [["nothing", "==", 1]]),
        ("scanLocal", "visit", []),
        ("insertData", "visit", [[9, "x", "y"]]),
        ("insertData", "fresh", [[1]]),
        ("aggregateData", "visit", [], ["name"], ["max"], "tree"),
        ("joinStart", "census", "visit", [1], [1], ["=="], "auto"),
        ("subscribe", "SELECT * FROM visit", []),
        ("subscribe", "SELECT id FROM census WHERE 0 AND id IN (SELECT id FROM visit)", []),
        ("subscribe", "SELECT * FROM sqlite_master", []),
    ]:
        replies = request(analyst, name, *fields)
        assert "permission denied" in replies.pop("failed") and replies == {"rows": []}
    for name, *fields in [
        ("queryData", admin.address, 1, "visit", []),
        ("queryData", analyst.node, 1, "visit", []),
        ("joinStart", analyst.address, 1, "note", "note", [1], [1], ["=="], "semijoin"),
        ("broadcast", 1, p2node.Fact("queryData", ("n1", "n1", 1, "visit", ()))),
        ("p2Leave", analyst.address, 1),
        ("p2Install", analyst.address, 1, "x", b"x"),
        ("sys::clientGone", admin.address),
    ]:
        analyst.send(name, analyst.node, *fields)
        with pytest.raises(p2node.ProgrammingError, match="needs an admin key"):
            analyst.receive(5)


@pytest.mark.parametrize("later", ["SELECT * FROM t", "COMMIT"])
def test_a_transaction_that_used_a_revoked_grant_is_denied_and_rolled_back(later):
    sim, admin = cluster(3)
    admin.executescript("CREATE TABLE t (k PRIMARY KEY); GRANT ALL ON t TO a")
    writer = sim.connect("n2", client="a")
    writer.execute("INSERT INTO t VALUES (1)")
    admin.execute("REVOKE ALL ON t FROM a")
    with pytest.raises(p2node.ProgrammingError, match=r"^permission denied.*rolled back"):
        writer.execute(later).fetchall()
    assert not writer.in_transaction
    assert admin.execute("SELECT * FROM t").fetchall() == []


def test_grants_follow_their_object_and_end_watches():
    sim, admin = cluster(3)
    admin.executescript("CREATE TABLE t (k PRIMARY KEY); INSERT INTO t VALUES (1); GRANT SELECT, INSERT ON t TO a")
    reader = sim.connect("n2", autocommit=True, client="a")
    admin.executescript("ALTER TABLE t RENAME TO u; CREATE VIEW v AS SELECT * FROM u; GRANT ALL ON v TO a")
    admin.executescript("CREATE INDEX i ON u (k DESC); ALTER TABLE u ADD COLUMN c; REVOKE INSERT ON u FROM a")
    assert admin.execute("SELECT * FROM p2_grants").fetchall() == [("u", "a", "SELECT"), ("v", "a", "SELECT")]
    with reader.watch("SELECT k FROM u") as watch, admin.watch("SELECT k FROM u") as shared:
        assert watch.poll(10) == shared.poll(10) == [(1, (1,))]
        admin.executescript("REVOKE ALL ON u FROM a; INSERT INTO u (k) VALUES (2)")
        with pytest.raises(p2node.ProgrammingError, match="permission denied"):
            watch.poll(10)
        assert shared.poll(10) == [(1, (2,))]
    admin.executescript("DROP VIEW v; CREATE VIEW v AS SELECT * FROM u")
    with pytest.raises(p2node.ProgrammingError, match="permission denied"):
        reader.execute("SELECT * FROM v")


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("GRANT", "syntax error"),
        ("GRANT SELECT ON TO", "syntax error"),
        ("GRANT SELECT ON note", "syntax error"),
        ("GRANT READ ON note TO a", "syntax error"),
        ("GRANT SELECT ON note TO a-b", "double quotes"),
        ("REVOKE SELECT ON note TO a", "syntax error"),
        ("REVOKE CERTIFICATE", "syntax error"),
        ("GRANT SELECT ON note, nothing TO a", "no such table: nothing"),
        ("GRANT INSERT ON census TO a", "only SELECT"),
        ("GRANT SELECT ON p2_nodes TO a", "make a view"),
    ],
)
def test_mistakes_are_named_and_grant_nothing(world, sql, cause):
    _, admin, _ = world
    with pytest.raises(p2node.DatabaseError, match=cause):
        admin.execute(sql)
    assert admin.execute("SELECT * FROM p2_grants WHERE client = 'a'").fetchall() == []


def test_no_tuple_that_a_restricted_client_may_send_stops_a_node():
    sim, admin = cluster(1)
    admin.executescript("CREATE TABLE t (k PRIMARY KEY); GRANT ALL ON t TO a")
    client, random = sim.connect("n0", client="a"), Random(1)
    values = [None, True, False, 0, 1, 2, -1, 2**70, 0.5, float("inf"), float("nan"), "", "t", "auto", "\ud800"]
    values += ["SELECT * FROM t", "BEGIN", b"", b"\x91\x90", (), ((),), (1,), ("t", 1), (("again", 1),)]
    values += [p2node.Fact("x", ()), p2node.ID(1)]
    arities = {"insertData": 3, "queryData": 3, "scanLocal": 3, "aggregateData": 6, "joinStart": 7, "sql": 3}
    arities |= {"subscribe": 3, "unsubscribe": 1, "p2More": 1, "p2Cancel": 1, "p2Ping": 0}
    sane = {"p2Execute": [1, "SELECT * FROM t", b"\x91\x90", False, 1, ()]}
    sane["p2Step"] = [1, *sane["p2Execute"], True]
    sane["p2Watch"] = [1, "SELECT * FROM t", b"\x91\x90", True, None, 30]
    for _ in range(2500):
        name = random.choice([*arities, *sane, *sane, *sane])
        fields = sane.get(name) or [random.choice(values) for _ in range(arities[name])]
        fields = [random.choice(values) if random.random() < 0.3 else field for field in fields]
        client.send(name, "n0", client.address, *fields)
        sim.run(0.01)
    client.close()
    sim.run(60)
    assert admin.execute("SELECT count(*) FROM p2_queries").fetchall() == [(1,)]


def test_a_transaction_that_began_with_half_a_character_can_be_listed(world):
    sim, admin, _ = world
    with sim.connect("n0", client="analyst") as client:
        client.send("p2Step", "n0", client.address, 1, 2, "SELECT '\ud800'", b"\x91\x90", False, 5, (), True)
        sim.run(0.1)
        assert "SELECT '?'" in str(admin.execute("SELECT * FROM p2_queries").fetchall())
