"""The short path for one key gives what the general path and SQLite give, and takes the statements that it should."""

import sqlite3
from random import Random

import p2node
from tests.dbops.clusters import cluster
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
