"""Keyed updates that run at their leaders as a program commits, beside SQLite; and what such a commit costs."""

import sqlite3
from collections import Counter
from random import Random

import pytest

import p2node
from tests.dbops.twin import LATENCY_S, Twin, canonical

KEYS = 12
TABLES = {
    "a (k INTEGER PRIMARY KEY, v CHECK (v < 40))": "WITH (fragments = 3)",
    "b (k INTEGER, name TEXT COLLATE NOCASE, v REAL NOT NULL, w AS (v * 2), PRIMARY KEY (k, name))": (
        "PARTITION BY HASH (k) WITH (colocate = 'a')"
    ),
}


@pytest.fixture
def twin():
    twin = Twin()
    for definition, placement in TABLES.items():
        twin.create(definition, placement)
    for k in range(KEYS):
        twin.both(f"INSERT INTO a VALUES ({k}, 0)")
        twin.both(f"INSERT INTO b VALUES ({k}, 'x', 0)")
    return twin


def random_statement(rng):
    k, keys = rng.randrange(KEYS + 1), [rng.randrange(KEYS) for _ in range(rng.randint(1, 4))]
    choices = [
        (8, "UPDATE a SET v = v + ? WHERE k = ?", [(rng.randint(-5, 9), str(each)) for each in keys]),
        (3, f"UPDATE a SET v = -v WHERE k = {k}", ()),
        (2, "UPDATE a SET v = v * 1.0 WHERE k = :k + 0", {"k": k}),
        (1, "UPDATE a SET v = 1 WHERE k = ? AND v > 0", (k,)),
        (1, "UPDATE a SET v = v + 1 WHERE k IN (?, ?)", (k, keys[0])),
        (1, "UPDATE a SET v = 40 WHERE k = ?", (k,)),
        (6, "UPDATE b SET v = w + rowid % 1 + ? WHERE k = ? AND name = 'X'", [(1, each) for each in keys]),
        (1, "UPDATE b SET v = NULL WHERE k = ? AND name = 'x'", (k,)),
        (2, "DELETE FROM b WHERE k = ? AND name = ?", (k, "y")),
        (4, "INSERT INTO b VALUES (?, ?, 1)", (k, rng.choice("yyzuvw"))),
        (1, "SELECT sum(v) FROM a", ()),
        (1, "SELECT changes()", ()),
    ]
    return rng.choices(choices, [weight for weight, *_ in choices])[0][1:]


def on_sqlite(oracle, program):
    oracle.execute("SAVEPOINT program")
    try:
        return [(oracle.executemany if isinstance(sets, list) else oracle.execute)(sql, sets) for sql, sets in program]
    except sqlite3.Error:
        oracle.execute("ROLLBACK TO program")
        raise
    finally:
        oracle.execute("RELEASE program")


def test_random_programs_do_what_sqlite_does(twin):
    rng, db, ends = Random(1), twin.cluster.sim.connect("n1", autocommit=True), Counter()
    for _ in range(60):
        program = [random_statement(rng) for _ in range(rng.randint(1, 4))]
        program = [each for at, each in enumerate(program) if at or "changes" not in each[0]] or [("SELECT 1", ())]
        try:
            expected = [each.rowcount for each in on_sqlite(twin.oracle, program)]
        except sqlite3.IntegrityError:
            with pytest.raises(p2node.IntegrityError):
                db.execute_program(program)
            ends["failed"] += 1
        else:
            assert [each.rowcount for each in db.execute_program(program)] == expected, program
            ends["committed"] += 1
    assert min(ends["failed"], ends["committed"]) > 5
    for query in "SELECT * FROM a", "SELECT * FROM b":
        assert canonical(db.execute(query)) == canonical(twin.oracle.execute(query))


def test_a_program_of_keyed_writes_reads_nothing_and_logs_once_at_its_home(twin):
    sim = twin.cluster.sim
    db = sim.connect("n1", autocommit=True)
    program = [("UPDATE a SET v = v + 1 WHERE k = ?", [(k,) for k in range(KEYS)])]
    db.execute_program(program)
    sim.run(1)
    scans, entries = sim.watch("db::scan"), sim.watch("db::log")
    db.execute_program([*program, "INSERT INTO b VALUES (1, 'y', 1)"])
    sim.run(1000 * LATENCY_S)
    logged = {each.fields[1:3]: each.fields[4].fields[2].name for each in entries if each.kind == "insert"
              if each.fields[4].name == "db::entry"}  # fmt: skip
    assert not scans
    assert Counter(logged.values()) == {"db::prepare": 2, "db::commitHome": 1, "db::finishAll": 2, "db::forgetAll": 1}
    assert db.execute("SELECT min(v), max(v), (SELECT count(*) FROM b) FROM a").fetchall() == [(2, 2, KEYS + 1)]
