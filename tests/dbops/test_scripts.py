"""A script's writes travel together, yet it stops where one SQLite would, and keeps what that would."""

import random
from contextlib import nullcontext, suppress

import pytest

import p2node
from tests.dbops.twin import LATENCY_S, Twin, canonical

SCHEMA = """
CREATE TABLE parent (k INTEGER PRIMARY KEY, name UNIQUE, n CHECK (n < 90));
CREATE TABLE child (k INTEGER PRIMARY KEY, parent REFERENCES parent DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE note (text NOT NULL);
CREATE TABLE guarded (k INTEGER PRIMARY KEY, n);
CREATE TRIGGER guard AFTER INSERT ON guarded BEGIN
    INSERT INTO note VALUES (new.n);
    SELECT CASE new.n WHEN 13 THEN RAISE(FAIL, 'failed') WHEN 14 THEN RAISE(ROLLBACK, 'rolled back') END;
END;
"""
TABLES = "parent", "child", "note", "guarded"
WRITES = [
    "INSERT INTO parent VALUES ({k}, 'p{j}', {n})",
    "INSERT OR IGNORE INTO parent VALUES ({n}, 'p{j}', 1)",
    "INSERT OR ROLLBACK INTO parent VALUES ({k}, NULL, {n})",
    "INSERT INTO child VALUES ({k}, nullif({n} / 80 * {n}, 0))",
    "INSERT INTO child VALUES ({k}, {n}); \nINSERT OR IGNORE INTO parent (k) VALUES ({n})",
    "INSERT INTO note VALUES ('{n}')",
    "INSERT INTO note VALUES (changes() || ' ' || total_changes() * 0)",
    "INSERT INTO guarded VALUES ({k}, {n})",
    "UPDATE parent SET n = n + {n} WHERE k = {n}",
    "UPDATE note SET text = text || '.'",
    "DELETE FROM parent WHERE k = {n}",
    "REPLACE INTO child VALUES ({n}, NULL) RETURNING k",
]


def script(rng):
    lines = ["INSERT INTO note VALUES ('first')", *["BEGIN"] * (rng.random() < 0.5)]
    for write in rng.choices(WRITES, k=4):
        for _ in range(rng.choice([1, 2, 9])):
            lines += write.format(k=rng.randrange(3000), j=rng.randrange(900), n=rng.randrange(93)).split("; \n")
    return lines


@pytest.fixture
def twin():
    twin = Twin(nodes=2)
    twin.db = twin.cluster.sim.connect("n0", autocommit=True)
    twin.db.executescript(SCHEMA)
    twin.oracle.executescript(f"PRAGMA foreign_keys = ON; {SCHEMA}")
    return twin


def contents(db):
    return [canonical(db.execute(f"SELECT * FROM {table}")) for table in TABLES]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 12))])
def test_random_scripts_stop_where_sqlite_does(twin, seed):
    rng, db, oracle, failures = random.Random(seed), twin.db, twin.oracle, 0
    for _ in range(14):
        lines, expected, found = script(rng), None, None
        for number, line in enumerate(lines, 1):
            try:
                oracle.execute(line).fetchall()
            except Exception as error:
                expected = str(error), [f"at line {number} of the script"]
                break
        try:
            db.executescript(";\n".join(lines))
        except p2node.Error as error:
            found = str(error).removesuffix("; the transaction was rolled back"), error.__notes__
        assert (found, db.in_transaction) == (expected, oracle.in_transaction), lines
        assert contents(db) == contents(oracle), lines
        if db.in_transaction:
            db.rollback()
            oracle.execute("ROLLBACK")
        failures += bool(found)
    assert 0 < failures < 14


@pytest.mark.parametrize("begin", ["", "BEGIN;"])
def test_many_writes_take_few_round_trips_and_leave_no_gap_in_keys(twin, begin):
    sim, db = twin.cluster.sim, twin.db
    lines = [
        f"INSERT INTO parent (name, n) VALUES ('p{k}', {99 if k == 700 else 'NULL' if k % 2 else -1.5});"
        for k in range(999)
    ]
    started = sim.now
    with pytest.raises(p2node.IntegrityError, match=r"^CHECK constraint failed") as caught:
        db.executescript(begin + "\n".join(lines))
    assert caught.value.__notes__ == ["at line 701 of the script"]
    assert sim.now - started < 200 * 2 * LATENCY_S
    assert db.execute("SELECT count(*), max(k), last_insert_rowid(), total_changes() FROM parent").fetchall() == [
        (700,) * 4
    ]
    assert db.execute("INSERT INTO parent (n) VALUES (1)").lastrowid == 701


@pytest.mark.parametrize(("begin", "slip"), [("", ""), ("BEGIN;", ""), ("", "0, 41"), ("BEGIN;", "0, '41.0'")])
def test_inserts_into_tables_in_turn_go_together_but_no_child_finds_a_later_parent(twin, begin, slip):
    sim, db, oracle = twin.cluster.sim, twin.db, twin.oracle
    lines = ["CREATE TABLE part (k INTEGER PRIMARY KEY, parent REFERENCES parent)"]
    for k in range(1, 200):
        lines += [f"INSERT INTO parent (n, k) VALUES (1, {k})", f"INSERT INTO child VALUES ({k + 500}, {k})"]
        lines += [f"INSERT INTO part VALUES ({slip if slip and k == 40 else f'{k}, {k}'})"]
    script, started = begin + ";\n".join([*lines, "INSERT INTO parent (n, k) VALUES (1, 900)"]), sim.now
    with pytest.raises(p2node.IntegrityError) if slip else nullcontext():
        db.executescript(script)
    assert slip or sim.now - started < 200 * 2 * LATENCY_S
    with suppress(Exception):
        oracle.executescript(script)
    state = "SELECT count(*), last_insert_rowid(), total_changes() FROM part"
    assert (contents(db), db.execute(state).fetchall()) == (contents(oracle), oracle.execute(state).fetchall())


def test_a_transaction_repeats_its_bursts_after_a_change_of_the_schema(twin):
    db, other = twin.db, twin.cluster.sim.connect("n1", autocommit=True)
    with pytest.raises(p2node.IntegrityError):
        db.executescript("BEGIN;" + "".join(f"INSERT INTO note VALUES ({k or 'NULL'});" for k in (1, 2, 3, 0, 4)))
    other.execute("ALTER TABLE note RENAME COLUMN text TO words")
    db.commit()
    assert other.execute("SELECT rowid, words FROM note ORDER BY 1").fetchall() == [(1, 1), (2, 2), (3, 3)]
