"""The short path for one key gives what the general path and SQLite give, and takes the statements that it should."""

import sqlite3
from random import Random

import pytest

import p2node
from dbops.storage.usage import WINDOW_S
from tests.dbops.clusters import cluster, settle
from tests.support import one_sqlite

TABLES = {
    "kv (k TEXT PRIMARY KEY COLLATE NOCASE, v INTEGER CHECK (v IS NOT 13), w DEFAULT 'w')": "",
    "ints (k INTEGER PRIMARY KEY, v REAL NOT NULL, w TEXT AS (v || 'x'))": "",
    "reals (k REAL PRIMARY KEY, v NUMERIC, w) WITHOUT ROWID": "PARTITION BY RANGE (k)",
    "loose (k PRIMARY KEY, v TEXT COLLATE RTRIM, w)": "",
    "pairs (k NUMERIC, v, w TEXT NOT NULL DEFAULT 'w', PRIMARY KEY (w, k))": "PARTITION BY HASH (k)",
}
KEYS = [1, 1.0, "1", 2, " 2", 2.5, "a", "A", b"a", 2**53 + 1, -1]
VALUES = [1, 1.0, "1", "x", "x ", None, 13, b"\0", 2**63 - 1, -(2**63), "é" * 20]
KEYED = "k = ? AND w = 'w'"
STATEMENTS = [  # With the kind of each parameter.
    ("SELECT * FROM {} WHERE k = ?", "k"),
    (f"SELECT v, typeof(v), v = ?, abs(v) AS a FROM {{}} t WHERE {KEYED} AND t.v IS NOT ?", "vkv"),
    (f"SELECT count(*), max(v) FROM {{}} WHERE {KEYED};", "k"),
    ("SELECT v || '' FROM {} WHERE ? = k AND v > ? ORDER BY 1 LIMIT 1", "kv"),
    ("INSERT INTO {} (v, k) VALUES (?, ?)", "vk"),
    ("INSERT OR REPLACE INTO {} (k, v) VALUES (?, ?)", "kv"),
    ("REPLACE INTO {} (k, v) VALUES (?, coalesce(?, 7)) RETURNING k, v", "kv"),
    ("INSERT OR IGNORE INTO {} (k, v) VALUES (?, ?)", "kv"),
    ("INSERT INTO {} (k, v) VALUES (?, ?) ON CONFLICT DO UPDATE SET v = v + excluded.v WHERE v < 20", "kv"),
    (f"UPDATE {{}} SET v = v + ? WHERE {KEYED}", "vk"),
    ("UPDATE OR IGNORE {} SET v = ? WHERE k = ? AND v IS NOT NULL RETURNING *", "vk"),
    (f"DELETE FROM {{}} WHERE {KEYED}", "k"),
    ("DELETE FROM {} WHERE k = ? AND v < ?", "kv"),
]


def spelt(value):
    return one_sqlite().execute("SELECT quote(?)", (value,)).fetchone()[0]


def outcome(db, sql, parameters):
    try:
        cursor = db.execute(sql, parameters)
        rows = cursor.fetchall()
    except (p2node.DatabaseError, sqlite3.DatabaseError) as error:
        return type(error).__name__, str(error)
    return repr(rows), [column[0] for column in cursor.description or ()], cursor.rowcount


def started(seed=1, **defines):
    sim, db = cluster(3, seed, defines={"BALANCE": False, **defines})
    for definition, placement in TABLES.items():
        db.execute(f"CREATE TABLE {definition} {placement}")
    return sim, db


def test_both_paths_answer_as_sqlite_does():
    random, oracle = Random(1), one_sqlite()
    (sim, short), (_, general) = started(), started(SHORT_PATH=False)
    answers = sim.watch("db::landed")
    for definition in TABLES:
        oracle.execute(f"CREATE TABLE {definition}")
    for _ in range(400):
        (sql, kinds), table = random.choice(STATEMENTS), random.choice(list(TABLES)).split()[0]
        sql, parameters = sql.format(table), [random.choice(KEYS if kind == "k" else VALUES) for kind in kinds]
        while parameters and random.random() < 0.3:
            sql = sql.replace("?", spelt(parameters.pop(0)), 1)
        expected = outcome(oracle, sql, parameters)
        assert outcome(short, sql, parameters) == outcome(general, sql, parameters) == expected, (sql, parameters)
        assert short._session.state == general._session.state, (sql, parameters)
    for table in TABLES:
        sql = f"SELECT * FROM {table.split()[0]} ORDER BY k, w"
        assert outcome(short, sql, ()) == outcome(oracle, sql, ())
    assert sum(bool(each.fields[-1]) for each in answers) > 250


SCHEMA = """
CREATE TABLE t (k INTEGER PRIMARY KEY, v TEXT, n NUMERIC, u, at DEFAULT (date('now')));
CREATE INDEX by_u ON t (u);
CREATE TABLE parent (k PRIMARY KEY, v);
CREATE TABLE child (k PRIMARY KEY, up REFERENCES parent ON DELETE CASCADE);
CREATE TABLE fired (k PRIMARY KEY, v);
CREATE TRIGGER note AFTER UPDATE ON fired BEGIN UPDATE parent SET v = new.v; END;
CREATE TABLE stamped (k INTEGER PRIMARY KEY, at DEFAULT (date('now') IS NOT NULL), v);
CREATE TABLE stored_tables (number PRIMARY KEY, layout);
INSERT INTO t (k, v, n, u, at) VALUES (1, 'a', 0, 1, 0), (2, printf('%.*c', 40000, 'a'), 0, 2, 0);
INSERT INTO parent VALUES (1, 0), (2, 0);
INSERT INTO child VALUES (1, 1);
INSERT INTO fired VALUES (1, 0);
INSERT INTO stored_tables VALUES (1, 'mine');
"""
SHORT = [
    "SELECT v, n + 1 FROM t WHERE k = 1 AND v LIKE 'A%'",
    "SELECT * FROM t WHERE k = 7",
    "UPDATE t SET n = n + 1 WHERE k = 1",
    "UPDATE parent SET v = 5 WHERE k = 1",
    "INSERT INTO fired VALUES (2, 0)",
    "INSERT INTO stamped (k, v) VALUES (70, random() IS NULL)",
    "SELECT layout FROM stored_tables WHERE number = 1",
]
GENERAL = [
    "INSERT INTO stamped (v) VALUES (1) RETURNING k",
    "SELECT layout FROM main.stored_tables WHERE number = 1",
    "SELECT length(v), v GLOB '*b' FROM t WHERE k = 2",
    "UPDATE t SET n = instr(v, 'b') + 1 WHERE k = 2",
    "SELECT n FROM t WHERE k IN (1, 2) ORDER BY k",
    "SELECT (SELECT count(*) FROM t) FROM t WHERE k = 1",
    "SELECT rowid, changes() FROM t WHERE k = 1",
    "UPDATE parent SET v = 1 WHERE k = CURRENT_DATE",
    "UPDATE t SET u = 9 WHERE k = 1",
    "UPDATE stamped SET k = 3 WHERE k = 70",
    "UPDATE fired SET v = 8 WHERE k = 1",
    "INSERT INTO child VALUES (2, 3)",
    "DELETE FROM parent WHERE k = 1",
    "INSERT INTO fired VALUES (2, 1)",
    "INSERT INTO fired VALUES (3, 1), (4, 1)",
]


@pytest.fixture(scope="module")
def shop():
    sim, db = cluster(3, defines={"BALANCE": False})
    db.executescript(SCHEMA)
    settle(sim, "n0")
    for address in "n0", "n1", "n2":  # Each then knows the leaders.
        for table in "t", "parent", "fired", "stamped", "stored_tables":
            sim.connect(address).execute(f"SELECT count(*) FROM {table} WHERE random()").fetchall()
    return sim, db


def test_only_a_statement_that_needs_nothing_but_its_row_takes_the_short_path(shop):
    (sim, db), oracle = shop, one_sqlite()
    for sql in ["PRAGMA foreign_keys = ON", *SCHEMA.strip().split("\n")]:
        oracle.execute(sql)
    statements = sim.watch("db::accepted")
    for sql in SHORT + GENERAL:
        statements.clear()
        assert outcome(db, sql, ()) == outcome(oracle, sql, ()), sql
        assert any(each.fields[2] == db.address for each in statements) == (sql in GENERAL), sql
    assert not sim.errors
    for table in "t", "parent", "child", "fired", "stamped":
        sql = f"SELECT * FROM {table} ORDER BY k"
        assert outcome(db, sql, ()) == outcome(oracle, sql, ())


@pytest.mark.parametrize("key", [None, float("nan")])
def test_no_key_is_null(shop, key):
    with pytest.raises(p2node.IntegrityError, match="NOT NULL"):
        shop[1].execute("INSERT INTO parent VALUES (?, 0)", [key])


def test_puts_of_a_hot_key_share_entries(shop):
    sim, db = shop
    db.execute("INSERT INTO stored_tables VALUES (2, 0)")
    entries, statements, puts = sim.watch("db::putting"), sim.watch("db::accepted"), []
    for number in range(60):
        sql = "UPDATE stored_tables SET layout = layout + 1 WHERE number = 2 RETURNING layout"
        puts.append(sim.submit(f"n{number % 3}", sql))
        sim.run(0.0002)
    sim.run(1)
    assert sorted(put.rows for put in puts) == [[(count,)] for count in range(1, 61)]
    assert len({each.fields for each in entries}) < 15
    assert not statements


def test_gets_count_as_heat_at_their_leader(shop):
    sim, db = shop
    statements, began = sim.watch("db::accepted"), sim.now
    while sim.now < began + 2 * WINDOW_S:
        sim.submit("n0", "SELECT * FROM stored_tables WHERE number = 2")
        sim.run(0.1)
    assert not statements
    hot = db.execute("SELECT table_name, role, round(heat) FROM p2_replicas WHERE heat > 1").fetchall()
    assert hot == [("stored_tables", "leader", 10)]


def test_grants_and_declared_types_hold_on_the_short_path(shop):
    sim, db = shop
    get, answers = "SELECT k, v, v || '' FROM t WHERE k = 1", sim.watch("db::landed")
    db.execute("GRANT SELECT ON t TO reader")
    sim.run(1)
    with sim.connect("n1", autocommit=True, client="reader") as reader:
        reader._session.detecting(sqlite3.PARSE_DECLTYPES)
        assert reader.execute(get).fetchall() == [(1, "a", "a")]
        assert answers[-1].fields[3][0][1] == (("k", "INTEGER"), ("v", "TEXT"), ("v || ''", None))
        with pytest.raises(p2node.ProgrammingError, match="no UPDATE grant"):
            reader.execute("UPDATE t SET n = 0 WHERE k = 1")
        db.execute("REVOKE SELECT ON t FROM reader")
        with pytest.raises(p2node.ProgrammingError, match="permission denied"):
            reader.execute(get)


def test_a_busy_key_returns_to_the_short_path_after_a_transaction_has_locked_it():
    sim, db = cluster(3, latency=0.001, defines={"BALANCE": False})
    db.executescript("CREATE TABLE hot (k PRIMARY KEY, n) WITH (fragments = 1); INSERT INTO hot VALUES (1, 0)")
    writers, sent = dict.fromkeys(range(9)), []

    def keep_busy():
        for number, pending in writers.items():
            if not pending or pending.done:
                writers[number] = sim.submit(f"n{number % 3}", "UPDATE hot SET n = n + 1 WHERE k = ?", (1,))
                sent.append(writers[number])

    sim.run(0.02, until=keep_busy)
    program = sim.submit("n1", ["SELECT n FROM hot WHERE k = 1", "UPDATE hot SET n = n + 1 WHERE k = 1"])
    sim.run(0.15, until=keep_busy)
    fallbacks, earlier = sim.watch("db::passOn"), len(sent)
    sim.run(0.04, until=keep_busy)
    assert program.done and len(sent) > earlier and not list(fallbacks)
    sim.run(1)
    assert db.execute("SELECT n FROM hot").fetchall() == [(len(sent) + 1,)]
