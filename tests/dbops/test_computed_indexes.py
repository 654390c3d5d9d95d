"""Indexes on expressions and on some rows, against one SQLite."""

import random
import sqlite3
from functools import partial

import pytest

import p2node
from dbops.model.positions import ordered_value, ordered_values
from tests.dbops.twin import Twin

INDEXES = [
    "(lower(b))",
    "(a) WHERE c > 1",
    "(a % 7 DESC, b COLLATE NOCASE) WHERE t.c IS NOT NULL",
    "((b || 'x') COLLATE NOCASE)",
    "(a = '3', c, k % 3)",
    "((1)) WHERE a = '5'",
    "(c) WHERE rowid > 20",
    "(CAST(b AS text), text)",
]


def outcome(run, *arguments):
    try:
        run(*arguments)
    except Exception as error:
        return type(error).__name__, str(error) if "UNIQUE" not in str(error) else ""
    return None


def agree(twin, sql, *, is_exact=False):
    if is_exact:
        with pytest.raises(sqlite3.DatabaseError) as expected:
            twin.oracle.execute(sql)
        with pytest.raises(p2node.DatabaseError) as found:
            twin.cluster.sql(sql)
        assert str(found.value) == str(expected.value)
    else:
        assert outcome(twin.cluster.sql, sql) == outcome(twin.oracle.execute, sql), sql


def random_write(pick):
    def row():
        return f"({pick(range(40))}, {pick([*range(9), 'NULL'])}, '{pick('aAbBcCdefg')}', {pick([1, 2, 3, 'NULL'])}, 0)"

    verb = pick(["INSERT", "INSERT", "INSERT OR IGNORE", "REPLACE"])
    change = pick(["a = a + 1", "b = upper(b)", "b = 'z'", "c = 2", "c = NULL"])
    one_key = f"SELECT min(k) FROM t WHERE k > {pick(range(40))}"
    return pick(
        [
            f"{verb} INTO t VALUES {row()}",
            f"{verb} INTO t VALUES {row()}, {row()}",
            f"INSERT INTO t VALUES {row()} ON CONFLICT DO UPDATE SET text = text + 1",
            f"UPDATE {pick(['', 'OR REPLACE'])} t SET {change} WHERE k = ({one_key})",
            f"DELETE FROM t WHERE k % 11 = {pick(range(11))}",
        ]
    )


@pytest.mark.parametrize("seed", range(len(INDEXES)))
def test_a_unique_one_refuses_what_sqlite_refuses(seed):
    twin, pick = Twin(2), random.Random(seed).choice
    twin.create("t (k INTEGER PRIMARY KEY, a INTEGER, b TEXT, c, text)", ["", "REPLICATED", ""][seed % 3])
    if seed % 2:
        twin.create("child (k REFERENCES t ON DELETE CASCADE)")
        twin.oracle.execute("PRAGMA foreign_keys = ON")
    for step in range(36):
        if step in (3, 9):
            agree(twin, f"CREATE UNIQUE INDEX IF NOT EXISTS i ON t {INDEXES[seed]}")
        if step == 20:
            twin.both("ALTER TABLE t RENAME a TO [a b]")
            twin.both("ALTER TABLE t RENAME [a b] TO a")
        if seed % 2 and step % 4 == 0:
            twin.both("INSERT INTO child SELECT k FROM t")
        agree(twin, random_write(pick))
    twin.check("SELECT * FROM t")
    if seed % 2:
        twin.check("SELECT * FROM child")


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_write_does_not_fetch_the_table(is_linked):
    twin = Twin(2)
    twin.create("t (k INTEGER PRIMARY KEY, b)", rows=[(k, f"{k:0200}") for k in range(500)])
    twin.both("CREATE UNIQUE INDEX i ON t (lower(b)) WHERE k >= 0")
    if is_linked:
        twin.both("CREATE TRIGGER noted AFTER INSERT ON t BEGIN SELECT 1; END")
    for sql in "INSERT INTO t VALUES (900, 'a')", "REPLACE INTO t VALUES (901, 'A')", "UPDATE t SET b = 1 WHERE k = 1":
        assert twin.cluster.sql(sql).bytes < 10_000
        twin.oracle.execute(sql)
    twin.check("SELECT * FROM t")


def test_errors_are_sqlites():
    twin = Twin(2)
    twin.create("t (a, b, CHECK (a != 'bad'))", rows=[("1", "now"), ("1", "x")])
    refused = partial(agree, twin, is_exact=True)
    for index in "(a + 0)", "(a) WHERE b NOT NULL", "(b ->> 'x')", "(date(b))":
        refused(f"CREATE UNIQUE INDEX [it's] ON t {index}")
    refused("CREATE INDEX i ON t (b ->> 'x')")
    twin.both("CREATE UNIQUE INDEX i ON t (a ->> '$', b)")
    twin.both("CREATE TRIGGER noted AFTER INSERT ON t BEGIN SELECT 1; END")
    for value in "'bad'", "'{'", "' 1'":
        refused(f"INSERT INTO t VALUES ({value}, 'x')")
    twin.check("SELECT name FROM sqlite_master")


@pytest.mark.parametrize("collation", ["BINARY", "NOCASE", "RTRIM"])
def test_a_column_is_encoded_as_each_of_its_values_is(collation):
    kinds = [0, 7, 2**48], [-1, 0.0, -2.5], [-0.0], [9e999], [2**53 + 1], [-(2**63)], ["", "Aé ", "ÿ"], ["a\0B"]
    pick = random.Random(1)
    for _ in range(200):
        values = pick.choices([value for kind in pick.choices([*kinds, [None], [b"\0"]], k=2) for value in kind], k=150)
        assert ordered_values(values, collation) == [ordered_value(value, collation) for value in values]


@pytest.mark.parametrize("unique", ["", "UNIQUE"])
def test_a_term_may_be_text_that_is_not_unicode(unique):
    twin = Twin(2)
    twin.create("t (k INTEGER PRIMARY KEY, a)", rows=[(1, b"\xff"), (2, "b"), (3, 3)])
    twin.both(f"CREATE {unique} INDEX i ON t (CAST(a AS TEXT))")
    for sql in "INSERT INTO t VALUES (4, x'fe')", "INSERT INTO t VALUES (5, x'ff')", "DELETE FROM t WHERE k = 1":
        agree(twin, sql)
    twin.check("SELECT k FROM t WHERE CAST(a AS TEXT) > 'c'")
