"""Savepoints, changes of the schema and foreign keys, mixed with writes, against one SQLite."""

import random

import pytest

import p2node
from dbops.executor import scope
from dbops.gateway import history
from tests.dbops.clusters import cluster
from tests.dbops.twin import canonical
from tests.support import one_sqlite

MASTER = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE name != 'sqlite_sequence'"
ADDED = [
    *("", "TEXT DEFAULT 5", "NOT NULL", "DEFAULT (1 + 1)", "REAL NOT NULL DEFAULT -1", "CHECK (k < {n} - 40)"),
    *("DEFAULT 3 CHECK (k % 7 > 0)", "AS (k * 2)", "AS (nullif(k % 5, 0)) NOT NULL", "INT AS (k + 1) STORED"),
    "REFERENCES {u} ON DELETE SET NULL",
]
ACTIONS = ["", "ON DELETE CASCADE", "ON DELETE SET NULL", "DEFERRABLE INITIALLY DEFERRED"]
BROKEN_KEY = "foreign key mismatch", "no such table: main."  # SQLite says so even of a key that no row touches.
TEMPLATES = {
    "CREATE TABLE {t} (k INTEGER PRIMARY KEY, a, b TEXT)": 3,
    "CREATE TABLE {t} (k, a UNIQUE, c)": 2,
    "CREATE TABLE {t} (k INTEGER PRIMARY KEY, a REFERENCES {u} {action}, b)": 4,
    "CREATE TABLE {t} AS SELECT k, k % 3 AS a FROM {u}": 2,
    "INSERT INTO {t} (k, {c}) VALUES ({n}, {n} % 4)": 10,
    "INSERT INTO {t} (k) VALUES ({n}), (1000 + {n})": 6,
    "INSERT INTO {t} (k) SELECT k + 2000 * {n} FROM {u} ORDER BY k LIMIT 3": 2,
    "INSERT INTO {t} (k, a) SELECT 3 * {n} + k % 3, max(k) FROM {u} GROUP BY k % 3": 4,
    "PRAGMA foreign_key_check": 0.5,
    "UPDATE {t} SET {c} = k WHERE k % 2": 4,
    "DELETE FROM {t} WHERE k % 3 = 0": 2,
    "SELECT k FROM {t} WHERE {c} = {n} % 4": 4,
    "SELECT x.k, count(*) FROM {t} AS x JOIN {u} AS y ON x.k % 3 = y.k % 3 GROUP BY 1": 2,
    "ALTER TABLE {t} ADD COLUMN {c} {added}": 6,
    "ALTER TABLE {t} DROP COLUMN {c}": 2,
    "ALTER TABLE {t} RENAME COLUMN {c} TO {d}": 1,
    "ALTER TABLE {t} RENAME TO {u}": 2,
    "CREATE INDEX i{c} ON {t} ({c})": 2,
    "CREATE UNIQUE INDEX i{c} ON {t} ({c})": 2,
    "DROP INDEX i{c}": 1,
    "CREATE VIEW v AS SELECT k FROM {t}": 0.5,
    "DROP VIEW v": 1,
    "DROP TABLE {t}": 1.5,
    "PRAGMA user_version = {n}": 0.5,
    **{"SAVEPOINT {s}": 5, "ROLLBACK TO {s}": 4, "RELEASE {s}": 3, "BEGIN": 1, "COMMIT": 2, "ROLLBACK": 1},
}


def go_on(db, script):
    """`executescript` would commit first."""
    for sql in script.split(";"):
        db.execute(sql)


def outcome(db, sql):
    try:
        return canonical(db.execute(sql).fetchall())
    except Exception as error:
        return str(error)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 40))])
def test_random_migrations_match_sqlite(seed, monkeypatch):
    """Another client changes the schema now and then, so the transaction has to run again."""
    monkeypatch.setattr(scope, "_MAX_UNPLACED_BYTES", [2**20, 0][seed % 2])
    (sim, db), oracle, rng = cluster(2, seed), one_sqlite(), random.Random(seed)
    oracle.isolation_level, other = None, sim.connect("n1", autocommit=True)
    oracle.execute("PRAGMA foreign_keys = ON")
    other.execute("CREATE TABLE unrelated (k) LOCAL")
    for n in range(250):
        (t, u), (c, d) = rng.sample(["t1", "t2", "t3"], 2), rng.sample("abcd", 2)
        (template,) = rng.choices(list(TEMPLATES), list(TEMPLATES.values()))
        added, action = rng.choice(ADDED).format(n=n, u=u), rng.choice(ACTIONS)
        sql = template.format(t=t, u=u, c=c, d=d, n=n, s=rng.choice("xXy"), added=added, action=action)
        if sql.startswith("INSERT") and "mismatch" in outcome(oracle, "PRAGMA foreign_key_check"):
            continue  # SQLite then lets a lone row into the parent, but not several.
        expected = outcome(oracle, sql)
        oracle.execute("PRAGMA writable_schema = RESET")  # It may otherwise remember a column that it has refused.
        if sql.startswith(("INSERT", "PRAGMA", "DELETE", "DROP TABLE")) and str(expected).startswith(BROKEN_KEY):
            continue
        assert outcome(db, sql) == expected, sql
        assert db.in_transaction == oracle.in_transaction, sql
        if rng.random() < 0.04:
            other.execute(f"GRANT SELECT ON unrelated TO client{n}")
        if rng.random() < 0.1:
            reader = db if db.in_transaction else other
            queries = [f"{MASTER} AND name != 'unrelated'", "PRAGMA user_version"]
            for query in *queries, *(f"SELECT * FROM t{number}" for number in (1, 2, 3)):
                assert outcome(reader, query) == outcome(oracle, query), (sql, query)


@pytest.mark.parametrize(
    "script",
    [
        "RELEASE a; ROLLBACK TO a; SAVEPOINT; SAVEPOINT a b; SAVEPOINT select",
        "SAVEPOINT a; BEGIN; SAVEPOINT 'A'; RELEASE a; ROLLBACK TRANSACTION TO SAVEPOINT [a]; RELEASE a b; RELEASE a",
        "SAVEPOINT a; SAVEPOINT b; ROLLBACK TO a; RELEASE b; COMMIT; RELEASE a",
        "BEGIN; SAVEPOINT a; RELEASE a; ROLLBACK TO a; ROLLBACK",
    ],
)
def test_names_and_errors(script):
    (_, db), oracle = cluster(1), one_sqlite()
    oracle.isolation_level = None
    for sql in script.split("; "):
        assert (outcome(db, sql), db.in_transaction) == (outcome(oracle, sql), oracle.in_transaction), sql


@pytest.fixture
def pair():
    sim, db = cluster(2)
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 1)")
    return sim, db, sim.connect("n1", autocommit=True)


COPY = "CREATE TABLE u AS SELECT * FROM t; SELECT * FROM u"
KEYED = "CREATE TABLE u (k INTEGER PRIMARY KEY)"


@pytest.mark.parametrize(
    "script",
    [
        f"{COPY}; SAVEPOINT s; DROP TABLE u; ROLLBACK TO s",
        f"SAVEPOINT s; {COPY}; ROLLBACK TO s; {KEYED}; ROLLBACK TO s; {KEYED}",
        f"SAVEPOINT s; {KEYED}; INSERT INTO u VALUES (9); ROLLBACK TO s; {KEYED}; INSERT INTO u VALUES (NULL)",
        f"{KEYED}; SAVEPOINT s; INSERT INTO u VALUES (NULL); ROLLBACK TO s; INSERT INTO u VALUES (NULL)",
    ],
)
def test_a_rollback_leaves_nothing_of_a_new_table(pair, script):
    (_, db, other), oracle = pair, one_sqlite()
    oracle.executescript(f"CREATE TABLE t (k, v); INSERT INTO t VALUES (1, 1); BEGIN; {script}; COMMIT")
    db.executescript(f"BEGIN; {script}")
    other.execute("GRANT SELECT ON t TO ann")
    db.execute("COMMIT")
    assert outcome(other, "SELECT * FROM u") == outcome(oracle, "SELECT * FROM u")


def test_what_was_read_before_a_rollback_must_still_hold(pair):
    _, db, other = pair
    db.executescript("SAVEPOINT a; SELECT v FROM t WHERE k = 1; ROLLBACK TO a")
    other.execute("UPDATE t SET v = 2")
    with pytest.raises(p2node.Conflict):
        db.execute("INSERT INTO t VALUES (2, 1)")


def test_work_that_read_nothing_is_not_kept_after_a_rollback(pair, monkeypatch):
    _, db, other = pair
    monkeypatch.setattr(history, "MAX_HISTORY_BYTES", 5000)
    db.executescript("BEGIN; INSERT INTO t VALUES (2, 2)")
    for _ in range(10):
        go_on(db, "SAVEPOINT a; CREATE TABLE u (k); INSERT INTO u VALUES (1); ROLLBACK TO a; RELEASE a")
    other.execute("CREATE TABLE u (k)")
    db.execute("COMMIT")
    assert other.execute("SELECT count(*) FROM t").fetchall() == [(2,)]


def test_a_transaction_that_is_too_long_to_repeat_commits_unless_it_must_be(pair, monkeypatch):
    _, db, other = pair
    monkeypatch.setattr(history, "MAX_HISTORY_BYTES", 1000)
    script = "BEGIN; UPDATE t SET v = v + 1; SAVEPOINT a; DELETE FROM t; ROLLBACK TO a; UPDATE t SET v = v + 1"
    db.executescript(f"{script}; COMMIT; {script}")
    other.execute("CREATE TABLE u (k)")
    with pytest.raises(p2node.Conflict, match="cannot repeat"):
        db.execute("COMMIT")
    assert other.execute("SELECT v FROM t").fetchall() == [(3,)]
