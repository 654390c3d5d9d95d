import random
import sqlite3

import pytest

from p2node import Error, OperationalError
from tests.dbops.twin import Cluster, Twin

MASTER = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE name != 'sqlite_sequence'"


def three_tables():
    cluster = Cluster()
    cluster.sql("CREATE TABLE base (k INTEGER PRIMARY KEY, v) WITH (replicas = 2, fragments = 5)")
    cluster.sql("CREATE TABLE heap (a, b) PARTITION BY HASH (b)")
    cluster.sql("CREATE TABLE here (a) LOCAL")
    return cluster


@pytest.fixture
def cluster():
    return three_tables()


@pytest.fixture(scope="module")
def unchanged():
    return three_tables()


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("", ("hash", "with, a", 3, None, 3)),
        ("partition by hash ([A]);", ("hash", "a", 3, None, 3)),
        ("STRICT, WITHOUT ROWID /* LOCAL */ REPLICATED WITH (replicas=5)", ("replicated", "with, a", 5, None, 1)),
        ("LOCAL -- WITH (replicas = 1)", ("local", None, 1, None, None)),
        ("WITH (fragments = 40, max_nodes = 4)", ("hash", "with, a", 3, 4, 40)),
        pytest.param("WITH (fragments = 1024)", ("hash", "with, a", 3, None, 1024), marks=pytest.mark.soak),
        ("PARTITION BY HASH (a) WITH (colocate = 'BASE')", ("hash", "a", 2, None, 5)),
    ],
)
def test_placement(cluster, rest, expected):
    cluster.sql(f"CREATE TABLE local (a INT, `with` TEXT DEFAULT ') LOCAL', PRIMARY KEY (`with`, a)) {rest}")
    described = "SELECT placement, partition_by, replicas, max_nodes, fragments FROM p2_tables WHERE name = 'local'"
    assert cluster.sql(described).rows == [expected]
    assert cluster.sql("INSERT INTO local (a) VALUES (1) RETURNING *").rows == [(1, ") LOCAL")]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TABLE t (a) PARTITION BY RANGE (a) WITH (fragments = 2)", "does not apply to a RANGE"),
        ("CREATE TABLE t (a) WITH (ttl = 5)", "need each other"),
        ("CREATE TABLE t (a) LOCAL WITH (ttl_column = a)", "need each other"),
        ("CREATE TABLE t (a) WITH (ttl = 5, ttl_column = 'b')", "no such column"),
        ("CREATE TABLE t (a) WITH (ttl = -5, ttl_column = 'a')", "whole number of seconds"),
        ("CREATE TABLE t (a) WITH (ttl = '1 day', ttl_column = 'a')", "whole number of seconds"),
        ("CREATE TABLE t (a) PARTITION BY (a)", "PARTITION BY HASH"),
        ("CREATE TABLE t (a) PARTITION BY HASH (b)", "no such column"),
        ("CREATE TABLE t (a) PARTITION BY HASH (a, A)", "twice"),
        ("CREATE TABLE t (a PRIMARY KEY, b) PARTITION BY HASH (b)", "part of the primary key"),
        ("CREATE TABLE t (a) LOCAL REPLICATED", 'near "REPLICATED"'),
        ("CREATE TABLE t (a) SHARDED", "unknown table option"),
        ("CREATE TABLE t (a) WITH (copies = 2)", "unknown table option copies"),
        ("CREATE TABLE t (a) WITH (replicas = 2, replicas = 2)", "twice"),
        *((f"CREATE TABLE t (a) WITH (replicas = {bad})", "whole number") for bad in ("0", "-1", "1.5", "'2'", "NULL")),
        ("CREATE TABLE t (a) WITH (fragments = 1025)", "from 1 to 1024"),
        ("CREATE TABLE t (a) WITH (max_nodes = 2)", "too few for replicas = 3"),
        ("CREATE TABLE t (a) WITH (replicas = 2", "incomplete"),
        ("CREATE TABLE t (a) LOCAL WITH (replicas = 2)", "does not apply to a LOCAL"),
        ("CREATE TABLE t (a) WITH (colocate = 'nope')", "no such table"),
        ("CREATE TABLE t (a) WITH (colocate = 'base')", "no primary key"),
        ("CREATE TABLE t (a PRIMARY KEY) WITH (colocate = here)", "LOCAL table"),
        ("CREATE TABLE t (a TEXT PRIMARY KEY) WITH (colocate = base)", r"\(number\).*\(text\)"),
        ("CREATE TABLE t (a INT PRIMARY KEY) WITH (colocate = base, replicas = 3)", "takes replicas from base"),
        ("CREATE TABLE t (a, PRIMARY KEY (a COLLATE NOCASE))", "COLLATE inside"),
        ("CREATE TABLE t (a DEFAULT (load_extension(1)))", "load_extension"),
        ("CREATE TABLE t (a); DROP TABLE base", "one statement"),
        ("CREATE TABLE t (a) LOCAL; DROP TABLE base", "one statement"),
        ("CREATE TABLE t (a\0)", "null character"),
        ("CREATE TABLE t (_p2_key)", "reserved"),
        ("CREATE TABLE t (_node) LOCAL", "reserved"),
        ("CREATE TABLE t (rowid, oid, _rowid_)", "needs a primary key"),
        ("CREATE TABLE P2_mine (a)", "reserved"),
        ("CREATE TABLE _p2_key_1 (a)", "reserved"),
        ("CREATE INDEX i ON p2_nodes (id)", "reserved"),
        ("DROP TABLE p2_nodes", "reserved"),
        ("ALTER TABLE p2_nodes ADD x", "reserved"),
        ("ALTER TABLE base RENAME TO p2_base", "reserved"),
        ("CREATE TEMP TABLE t (a)", "TEMP"),
        ("CREATE TABLE temp.t (a)", "TEMP"),
        ("CREATE VIEW temp.v AS SELECT 1", "TEMP"),
        ("CREATE TRIGGER temp.g AFTER INSERT ON base BEGIN SELECT 1; END", "TEMP"),
        ("CREATE VIRTUAL TABLE t USING fts5(a)", "virtual"),
        ("CREATE TABLE base (a)", "already exists"),
        ("CREATE TABLE t (a NOT NULL) WITH (formerly = here)", "differs only in its name"),
        ("CREATE TABLE t (a) WITH (formerly = nope)", "must name a table"),
        ("ALTER TABLE base ADD x CHECK (x < date('now'))", "non-deterministic"),
        ("ALTER TABLE here ADD x CHECK (x > 0)", "LOCAL table here cannot be locked"),
        ("ALTER TABLE base ADD x UNIQUE", "UNIQUE"),
        ("ALTER TABLE base DROP k", "PRIMARY KEY"),
        ("ALTER TABLE heap DROP b", "partitioned by it"),
        ("ALTER TABLE here RENAME a TO _node", "reserved"),
        ("ALTER TABLE base SET (fragments = 2)", "only when a table is created"),
        ("ALTER TABLE base SET (max_nodes = 1)", "too few"),
        ("ALTER TABLE base SET replicas = 1", r"SET \(replicas"),
        ("ALTER TABLE nope SET (replicas = 1)", "no such table"),
        *((sql, "incomplete|syntax") for sql in ("CREATE", "CREATE TABLE", "ALTER TABLE base", "ALTER TABLE main.")),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(unchanged, sql, message):
    before = unchanged.schema()
    with pytest.raises(Error, match=message):
        unchanged.sql(sql)
    assert unchanged.schema() == before


@pytest.mark.parametrize(
    "sql", ["CREATE TABLE IF NOT EXISTS BASE (a) LOCAL", "DROP TABLE IF EXISTS nope", "DROP VIEW IF EXISTS nope"]
)
def test_doing_nothing_needs_a_fresh_schema(cluster, sql):
    before = cluster.schema()
    cluster.sql(sql)
    assert cluster.schema() == before
    cluster.sim.partition(["n2"])
    with pytest.raises(OperationalError):
        cluster.sql(sql, at="n2", timeout=5)


def test_colocated_tables_change_together_and_outlive_each_other(cluster):
    cluster.sql("CREATE TABLE child (k REAL, n, PRIMARY KEY (k, n)) PARTITION BY HASH (k) WITH (colocate = 'base')")
    for k in range(10):
        cluster.sql("INSERT INTO base VALUES (?, 1)", (k,))
        cluster.sql("INSERT INTO child VALUES (?, 1)", (k,))
    spread = "SELECT fragment, max(rows) FROM p2_replicas WHERE table_name = ? AND role = 'leader' GROUP BY 1"
    assert cluster.sql(spread, ["base"]).rows == cluster.sql(spread, ["child"]).rows
    cluster.sql("ALTER TABLE main.child SET (replicas = 1, max_nodes = 2)")
    assert cluster.sql("SELECT replicas FROM p2_tables WHERE placement != 'local'").rows == [(1,), (3,), (1,)]
    cluster.sql("DROP TABLE base")
    cluster.sql("ALTER TABLE child SET (max_nodes = NULL)")
    assert cluster.sql("SELECT count(*) FROM child").rows == [(10,)]


def test_a_view_that_names_node_follows_a_rename(cluster):
    cluster.sql("INSERT INTO here VALUES (1)")
    cluster.sql("CREATE VIEW v AS SELECT _node, a FROM here")
    cluster.sql("ALTER TABLE here RENAME TO there")
    cluster.sql("ALTER TABLE there RENAME a TO b")
    assert cluster.sql("SELECT * FROM v").rows == [("n0", 1)]
    assert cluster.sql("SELECT sql FROM sqlite_master WHERE name = 'there'").rows == [('CREATE TABLE "there" (b)',)]


def test_old_rows_hold_a_default_as_the_column_would_store_it(cluster):
    cluster.sql("INSERT INTO base VALUES (1, 1)")
    cluster.sql("ALTER TABLE base ADD flag TEXT DEFAULT TRUE")
    assert cluster.sql("SELECT typeof(flag) FROM base WHERE typeof(flag) = 'text'").rows == [("text",)]


def test_odd_names():
    twin = Twin()
    twin.both("""CREATE TABLE "a ""b"" `c`" ([primary key] INTEGER PRIMARY KEY, "" TEXT, 'ü?' DEFAULT ':x', ß$)""")
    twin.both("""INSERT INTO [a "b" `c`] ("primary key", "") VALUES (1, 2)""")
    twin.both('''UPDATE [a "b" `c`] SET ß$ = "ü?"''')
    twin.check('SELECT * FROM [a "b" `c`]')
    twin.check(MASTER)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 20))])
def test_random_schema_changes_match_sqlite(seed):
    twin, rng = Twin(), random.Random(seed)
    added = ["", "TEXT DEFAULT 5", "REAL NOT NULL DEFAULT -1", "INT DEFAULT '7'", "COLLATE NOCASE DEFAULT 'it''s'"]
    templates = [
        "CREATE TABLE IF NOT EXISTS {t} (a, b TEXT, k INTEGER PRIMARY KEY AUTOINCREMENT, c)",
        "CREATE TABLE {t} (a INT, b, c, k UNIQUE)",
        *["INSERT INTO {t} (k, {c}) VALUES ({n}, {n})"] * 6,
        *["ALTER TABLE {t} ADD COLUMN {c} {added}", "UPDATE {t} SET {c} = {n} WHERE k % 2"] * 2,
        *("ALTER TABLE {t} DROP {c}", "ALTER TABLE {t} RENAME COLUMN {c} TO {d}", "ALTER TABLE {t} RENAME TO {u}"),
        *("CREATE VIEW v AS SELECT {c} FROM {t}", "DROP VIEW v", "CREATE INDEX i ON {t} ({c})", "DROP INDEX i"),
    ]
    for n in range(150):
        (t, u), (c, d) = rng.sample(["t1", "t2", "t3"], 2), rng.sample("abcde", 2)
        template = rng.choice(templates) if rng.random() < 0.98 else "DROP TABLE {t}"
        sql = template.format(t=t, u=u, c=c, d=d, n=n, added=rng.choice(added))
        try:
            twin.oracle.execute(sql)
        except sqlite3.Error as error:
            with pytest.raises(Error) as failure:
                twin.cluster.sql(sql)
            assert str(failure.value) == str(error)
            continue
        twin.cluster.sql(sql)
        for kind, name, *_ in twin.check(MASTER).rows:
            if kind == "table":
                twin.check(f"SELECT * FROM {name}")


def test_dropped_columns_count_towards_the_stores_limit():
    cluster = Cluster()
    cluster.sql(f"CREATE TABLE wide ({', '.join(f'c{n}' for n in range(1998))})")
    cluster.sql("ALTER TABLE wide DROP COLUMN c0")
    cluster.sql("ALTER TABLE wide ADD COLUMN again")
    with pytest.raises(Error, match="limit"):
        cluster.sql("ALTER TABLE wide ADD COLUMN more")
