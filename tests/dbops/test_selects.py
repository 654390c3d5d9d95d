import sqlite3
import threading

import pytest

import p2node
from dbops.executor import cached_tables
from dbops.executor.scratch import Scratch
from dbops.storage.batches import BATCH_BYTES
from p2node import Error, NotSupportedError
from p2node._local_cluster import LocalCluster
from tests.dbops.twin import Cluster, Twin

PLACEMENTS = ["", "REPLICATED", "LOCAL"]
INFINITY = float("inf")
ROW_BYTES = 30  # At most, in the shop.


def shop(placement=""):
    twin = Twin(nodes=4)
    rows = [(k, k % 5, f"{'sS'[k % 2]}{k % 7}", k / 4 if k % 9 else None) for k in range(-50, 350)]
    twin.create("t (k INTEGER PRIMARY KEY, g INT, s TEXT COLLATE NOCASE, x REAL)", placement, rows)
    twin.create("u (g INT PRIMARY KEY, name TEXT)", placement, [(g, f"g{g}") for g in range(1, 8)])
    return twin


@pytest.fixture(scope="module", params=PLACEMENTS)
def twin(request):
    twin = shop(request.param)
    twin.create('odd ("end" INT, "a ""b" TEXT, "left" INT, k INT)', request.param, [(i, i, -i, i) for i in range(9)])
    twin.create("empty (a, b)", request.param)
    twin.both("CREATE VIEW big AS SELECT * FROM t WHERE k > 300")
    twin.both("CREATE INDEX by_g ON t (g)")
    return twin


@pytest.fixture(scope="module")
def hashed():
    return shop()


@pytest.mark.parametrize(
    "sql",
    """
    SELECT 1, 'a' AS b;
    VALUES (1, 2), (3, 4)
    SELECT * FROM t JOIN u USING (g)
    SELECT count(*) FROM t NATURAL JOIN u WHERE g > 1 AND name != 'g3'
    SELECT u.g, count(k) FROM u LEFT JOIN t ON t.g = u.g WHERE k IS NULL OR k > 340 GROUP BY 1
    SELECT u.g FROM u LEFT OUTER JOIN t ON t.g = u.g WHERE k IS NULL
    SELECT u.g FROM t RIGHT JOIN u ON t.g = u.g WHERE k IS NULL
    SELECT a.k, b.k FROM t a, t b WHERE a.k = 1 AND b.k = 2
    SELECT k, (SELECT count(*) FROM t AS o WHERE o.k < t.k) FROM t WHERE k = 7
    SELECT k FROM t WHERE k > 340 AND x > (SELECT avg(x) FROM 't')
    SELECT t.k, (SELECT count(*) FROM big) FROM t WHERE t.k = 1
    SELECT k FROM t WHERE k IN (1, 2) UNION SELECT k FROM t WHERE k = 9
    WITH t AS (SELECT g + 1 AS k FROM u) SELECT * FROM t WHERE k = 3
    SELECT * FROM main.t WHERE main.t.k = 3
    SELECT k FROM t INDEXED BY by_g WHERE g = 2
    SELECT k + 1 AS z FROM t WHERE "z" = 3
    SELECT k FROM t WHERE s = "s1"
    SELECT g + 1 AS z, count(*) FROM t GROUP BY z HAVING sum("z") > 200
    SELECT k FROM t WHERE k = 1 OR k = 2 AND g = 2
    SELECT k FROM t WHERE g BETWEEN 0 AND k = 1
    SELECT k FROM t WHERE NOT k = 1 AND (g = 1 AND (k < 12))
    SELECT k FROM t WHERE k = 1 = 0
    SELECT k FROM t WHERE k NOT IN (1, 2)
    SELECT k FROM t WHERE k IN (1, '1', 1.0, -2, 0x10, NULL, 1e1, .5)
    SELECT k FROM t WHERE k IN ()
    SELECT k FROM t WHERE k = 1 AND k = 2
    SELECT k FROM t WHERE x IS NOT DISTINCT FROM NULL
    SELECT k FROM t WHERE CASE WHEN g = 1 AND k = 6 AND x THEN 0 ELSE 1 END
    SELECT * FROM odd WHERE CASE WHEN end > 1 AND k = 5 AND 1 THEN 0 ELSE 1 END
    SELECT "a ""b", [left] FROM odd WHERE "a ""b" = 3 -- no more
    SELECT count(*) AND 0 FROM t
    SELECT count(*), sum(a), total(a), avg(a), min(a), b FROM empty
    SELECT avg(DISTINCT 87), count(*) FROM empty
    SELECT a, count(*) FROM empty GROUP BY a
    SELECT k, max(x) FROM t
    SELECT g, k, min(x), count(*) FROM t GROUP BY g
    SELECT k, count(*) FROM t WHERE x = 0.25
    SELECT lower(min(s)), lower(max(+s)), max(s COLLATE BINARY), max(k, 3) > 0 FROM t
    SELECT count(DISTINCT s), count(DISTINCT 1), sum(DISTINCT g), avg(DISTINCT x), count() FROM t
    SELECT count(*) FILTER (WHERE s LIKE '_1'), count(DISTINCT g) FILTER (WHERE k = 1) FROM t
    SELECT length(group_concat(s)), json_array_length(json_group_array(k)) FROM t
    SELECT g, rank() OVER (ORDER BY sum(k)) FROM t GROUP BY g
    SELECT DISTINCT count(*) FROM t GROUP BY s
    SELECT DISTINCT g % 2, lower(s) FROM t
    SELECT sum( k /* all */ ) / 7, -sum(k) % 7 FROM t
    SELECT key, value FROM u, json_each(json_object('a', g, 'b', json_array(name))) WHERE g = 1
    SELECT json_array(json_object('k', k)), json_object('k', k) ->> '$.k' FROM t WHERE g = 0
    SELECT type, name, tbl_name, sql FROM sqlite_master
    SELECT name, (SELECT count(*) FROM t) FROM sqlite_schema WHERE type = 'view'
    SELECT name, type, pk FROM pragma_table_info('t')
    PRAGMA table_info(t)
    """.strip().splitlines(),
)
def test_same_answer_as_one_sqlite(twin, sql):
    twin.check(sql)


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SELECT k, ? FROM t WHERE g = ? ORDER BY k DESC LIMIT ? OFFSET ?", ("?", 1, 3, "2")),
        ("SELECT k FROM t ORDER BY x DESC, 1 LIMIT ?2, ?1", (3, 5)),
        ("SELECT k FROM t ORDER BY k LIMIT ? OFFSET ?", (-1, 395)),
        ("SELECT k FROM t ORDER BY k LIMIT ? OFFSET ?", (2**63 - 1, 395)),
        ("SELECT -k AS g FROM t ORDER BY g LIMIT 2 OFFSET -1", ()),
        ("SELECT g * :a, sum(k * @b) FROM t WHERE k > $c GROUP BY g * :a ORDER BY 2", {"a": 2, "b": 0.5, "c": 9}),
        ("SELECT DISTINCT g FROM t ORDER BY g DESC LIMIT 2 OFFSET 1", ()),
        ("SELECT ':no', s FROM t /* ? */ WHERE k=:k", {"k": "5", "other": 1}),
    ],
)
def test_order_and_parameters(twin, sql, parameters):
    twin.check(sql, parameters, ordered=True)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_sums_are_as_exact_as_sqlites(placement):
    twin = Twin(nodes=2)
    groups = {1: [2**62, 1, 1, -(2**62)], 2: [INFINITY, 1, -INFINITY, 1], 3: ["3", "x", None, 1], 4: [None] * 4}
    twin.create("t (g, v)", placement, [(g, v) for g, values in groups.items() for v in values])
    twin.check("SELECT g, sum(v) FROM t GROUP BY g")
    twin.check("SELECT g, avg(v), total(v) FROM t WHERE g > 1 GROUP BY g")
    twin.create("huge (v)", placement, [(2**62,)] * 2)
    with pytest.raises(Error, match="integer overflow"):
        twin.cluster.sql("SELECT sum(v) FROM huge")


@pytest.mark.parametrize("sql", ["SELECT * FROM t WHERE k = ?", "SELECT x + 1 FROM t AS a WHERE g >= 0 AND ? = a.k"])
def test_a_key_lookup_locks_and_reads_only_its_key(hashed, sql):
    assert "look up t" in hashed.cluster.explain(sql, (7,))
    assert hashed.check(sql, (7,)).round_trips <= 2  # To the leader, which confirms that it still leads.
    sim = hashed.cluster.sim
    with sim.connect("n1") as reader:
        reader.execute("UPDATE u SET name = name WHERE g = 1")  # One that has only read would let go of its locks.
        reader.execute(sql, (7,))
        others = [sim.submit("n0", "UPDATE t SET g = g WHERE k = ?", (k,)) for k in range(8, 20)]
        same = sim.submit("n0", "UPDATE t SET g = g WHERE k = 7")
        assert sim.run(0.5, until=lambda: all(each.done for each in others)) and not same.done
    assert sim.run(1, until=lambda: same.done)


def test_a_partition_key_picks_the_fragment():
    twin = Twin(nodes=4)
    rows = [(a, b) for a in "abcdef" for b in range(9)]
    twin.create("t (a TEXT COLLATE NOCASE, b INT, PRIMARY KEY (b, a))", "PARTITION BY HASH (a)", rows)
    for where, fragments in ("a = 'C'", 1), ("a = 'C' COLLATE BINARY", 4):
        twin.check(sql := f"SELECT count(*) FROM t WHERE {where}")
        assert twin.cluster.fragments_planned(sql) == fragments
    twin.check(sql := "SELECT * FROM t WHERE a IN ('A', 'b') AND b IN (1, '2')")
    assert twin.cluster.rows_moved(sql) == 4


@pytest.mark.parametrize(
    ("sql", "most"),
    [
        ("SELECT k FROM t WHERE x > 85", 9),
        ("SELECT g, count(*), sum(k * 0.5), max(length(s)) FROM t GROUP BY g HAVING avg(x) > 0 ORDER BY 2", 20),
        ("SELECT count(DISTINCT g) FROM t", 20),
        ("SELECT DISTINCT g FROM t", 20),
        ("SELECT 1 FROM t LIMIT 3", 12),
        ("SELECT * FROM t ORDER BY x DESC LIMIT 3", 12),
        ("SELECT * FROM t JOIN u ON t.g = u.g WHERE x > 85 AND name = 'g1'", 12),
    ],
)
def test_work_is_done_at_the_data(twin, sql, most):
    twin.check(sql)
    if "JOIN" in sql and twin.cluster.sql("SELECT placement FROM p2_tables").rows[0] == ("replicated",):
        assert twin.check(sql).bytes < 3000  # The node has kept both tables, which take twice that.
    else:
        assert twin.cluster.bytes_moved(sql) <= most * ROW_BYTES


def test_a_replicated_table_travels_again_only_once_it_has_changed(monkeypatch):
    twin, sql = Twin(nodes=4), "SELECT max(u.text) > '', max(t.text) > '' FROM t JOIN u USING (k) WHERE t.k > 5"
    for name, count in ("t", 8), ("u", 7):
        twin.create(f"{name} (k INTEGER PRIMARY KEY, text)", "REPLICATED", [(k, "x" * 10_000) for k in range(count)])
    leaders = twin.cluster.sql("SELECT node FROM p2_replicas WHERE role = 'leader' AND table_name IN ('t', 'u')").rows
    gateway = next(address for address in twin.cluster.addresses if (address,) not in leaders)

    def rows_sent_twice():
        twin.cluster.sim.run(1)
        return [twin.check(sql, at=gateway).bytes // 10_000 for _ in range(2)]

    assert rows_sent_twice() == [15, 0]
    twin.both("DELETE FROM u")
    assert rows_sent_twice() == [0, 0]
    twin.both("INSERT INTO u SELECT * FROM t WHERE k = 7")
    assert rows_sent_twice() == [1, 0]
    monkeypatch.setattr(cached_tables, "_MAX_TABLE_BYTES", 100)
    twin.both("DELETE FROM t WHERE k = 0")
    assert rows_sent_twice() == [7, 2]


def test_local_rows_know_their_node():
    cluster = Cluster()
    cluster.sql("CREATE TABLE t (k INTEGER PRIMARY KEY) LOCAL")
    cluster.sql("CREATE VIEW placed AS SELECT _node AS at FROM t")
    for address in cluster.addresses:
        cluster.sql("INSERT INTO t VALUES (1)", at=address)
    assert cluster.sql("SELECT * FROM t WHERE k = 1").rows == [(1,)] * 3
    assert cluster.sql("SELECT * FROM t WHERE _node > 'n1'").rows == [(1, "n2")]
    assert cluster.sql("SELECT max(at) FROM placed JOIN p2_nodes ON address = at").rows == [("n2",)]
    cluster.sim.crash("n1")
    for sql in "SELECT _node, count(*) FROM t GROUP BY 1", "SELECT _node, k FROM t", "SELECT at, 1 FROM placed":
        with pytest.warns(p2node.Warning, match="n1 did not answer"):
            result = cluster.sql(sql)
        assert sorted(result.rows) == [("n0", 1), ("n2", 1)] and len(result.warnings) == 1


def test_columns_that_were_added_later_read_as_their_default():
    twin = shop()
    twin.both("ALTER TABLE u ADD COLUMN tag TEXT COLLATE NOCASE DEFAULT '5a'")
    twin.both("ALTER TABLE u ADD COLUMN n INT DEFAULT 5")
    twin.both("INSERT INTO u VALUES (9, 'g9', 'b', 6)")
    twin.check("SELECT tag, sum(n) FROM u WHERE tag IN ('5A', 'B') AND n >= '5' GROUP BY tag")


@pytest.mark.parametrize(("sql", "rows"), [("SELECT a FROM t", []), ("SELECT name FROM sqlite_master", [("t",)])])
def test_a_node_that_missed_a_new_table_refreshes_its_catalog(sql, rows):
    cluster = Cluster(4)
    cluster.sim.partition(["n3"])
    cluster.sql("CREATE TABLE t (a) WITH (fragments = 1)")
    cluster.sim.heal()
    assert cluster.sql(sql, at="n3").rows == rows


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("SELECT nope FROM t", ()),
        ("SELECT * FROM nowhere", ()),
        ("please list the rows", ()),
        ("SELECT 1; SELECT 2", ()),
        ("SELECT * FROM t WHERE k = ?", ()),
        ("SELECT * FROM t WHERE k = ?", {"k": 1}),
        ("SELECT * FROM t WHERE k = :k", {"j": 1}),
        ("SELECT * FROM t WHERE k = ?", (2**64,)),
        ("SELECT * FROM t WHERE k = ?", ((1,),)),
        ("SELECT ?0", ()),
        ("SELECT k FROM t LIMIT 'few'", ()),
        ("SELECT json(s) FROM t", ()),
        ("SELECT '\0'", ()),
    ],
)
def test_errors_are_sqlites_own(hashed, sql, parameters):
    oracle = hashed.oracle
    if "= " in sql:  # The words for bad parameters are those of Python's module.
        oracle = sqlite3.connect(":memory:").execute("CREATE TABLE t (k)")
    with pytest.raises((sqlite3.Error, OverflowError)) as expected:
        oracle.execute(sql, parameters).fetchall()
    with pytest.raises(Error) as raised:
        hashed.cluster.sql(sql, parameters)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize(
    ("sql", "name"),
    [
        ("ATTACH ':memory:' AS other", "ATTACH"),
        ("PRAGMA writable_schema = ON", "writable_schema"),
        ("SELECT * FROM pragma_page_count", "pragma_page_count"),
        ("SELECT count(*) FROM dbstat", "dbstat"),
        ("SELECT load_extension('none')", "load_extension"),
        ("SELECT * FROM p2_nodes ORDER BY oid", "rowid"),
        ("DELETE FROM p2_nodes", "p2_nodes"),
    ],
)
def test_refusals_name_their_cause(hashed, sql, name):
    with pytest.raises(NotSupportedError, match=name):
        hashed.cluster.sql(sql)


@pytest.mark.parametrize("sql", ["SELECT zeroblob(1e9)", "SELECT zeroblob(1e9) FROM t", "SELECT randomblob(1e9)"])
def test_a_value_too_large_to_send_is_never_made(hashed, sql):
    with pytest.raises(Error, match="too big"):
        hashed.cluster.sql(sql)


def test_a_tuple_cannot_begin_a_transaction(hashed):
    with pytest.raises(Error, match="BEGIN"):
        hashed.cluster.request("sql", "/* first */ begin", [])


def test_no_statement_is_no_error(hashed):
    assert [hashed.cluster.sql(sql)[:3] for sql in ("", " ; ", "-- nothing")] == [(None, [], -1)] * 3


COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n {}) "


def test_long_work_is_done_and_endless_work_ends(hashed):
    hashed.check(COUNTING.format("LIMIT 50000") + "SELECT count(*), (SELECT sum(g) FROM u) FROM n")
    with pytest.raises(Error, match="timeout"):
        hashed.cluster.sql(COUNTING.format("") + "SELECT count(*) FROM n", timeout=0.02)


def test_cancelling_stops_work():
    """On a real node, since the simulator runs a background job at once."""
    with LocalCluster() as nodes:
        nodes.start(1)
        db = p2node.connect(nodes.addresses)
        threading.Timer(0.2, db.interrupt).start()
        with pytest.raises(Error, match="interrupted"):
            db.execute(COUNTING.format("") + "SELECT count(*) FROM n")


@pytest.mark.parametrize("sql", ["SELECT * FROM wide", "SELECT * FROM wide ORDER BY k"])
def test_results_come_in_bounded_batches(sql):
    twin = Twin()
    twin.create("wide (k INTEGER PRIMARY KEY, s TEXT)", rows=[(k, "x" * (k // 500 * 3000)) for k in range(1000)])
    twin.check(sql)
    db, sizes = twin.cluster.sim.connect("n0"), []
    db.send("sql", db.node, db.address, 1, sql, [])
    while (reply := db.receive(30)).name == "rows":
        sizes.append(sum(len(text) for _, text in reply.fields[2]))
    assert len(sizes) > 3 and max(sizes) <= 2 * BATCH_BYTES


def test_chance_and_time_come_from_the_node():
    sql = "SELECT random(), randomblob(4), current_timestamp, date('now', '+1 day'), strftime('%s'), date('2001-02-03')"
    clusters = [Cluster(1, seed) for seed in (1, 1, 2)]
    for cluster in clusters:
        cluster.set_time(86400.5)
    first, again, other = (cluster.sql(sql).rows[0] for cluster in clusters)
    assert first == again != other
    assert first[2:] == ("1970-01-02 00:00:00", "1970-01-03", "86400", "2001-02-03")


def test_a_blob_literal_need_not_be_text():
    twin = Twin()
    twin.create("t (k INTEGER PRIMARY KEY, v)", rows=[(1, b"\xff"), (2, b"a")])
    assert twin.check("SELECT k FROM t WHERE v = x'ff'").rows == [(1,)]


@pytest.mark.parametrize("placement", ["", "REPLICATED"])
def test_a_large_input_is_loaded_outside_the_step(placement, monkeypatch):
    twin, in_step, load = Twin(), [], Scratch.load
    twin.create("wide (k INTEGER PRIMARY KEY, s TEXT)", placement, [(k, f"{k:04}" * 1000) for k in range(400)])
    twin.create("few (k INTEGER PRIMARY KEY, s TEXT)", rows=[(k, "") for k in range(3)])
    monkeypatch.setattr(
        Scratch, "load", lambda self, sql, rows, size=0: (in_step.append(size), load(self, sql, rows, size))
    )
    for _ in range(2):  # The second time, a REPLICATED table is cached.
        twin.check("SELECT k, lag(s) OVER (ORDER BY s), (SELECT count(*) FROM sqlite_master) FROM wide")
        twin.both("UPDATE few SET s = (SELECT max(s) FROM wide WHERE wide.k % 3 = few.k)")
        twin.check("SELECT * FROM few")
    assert in_step and sum(in_step) < BATCH_BYTES
