"""The one parse of a statement."""

import random
import sqlite3

import pytest

from dbops.syntax.scripts import split
from dbops.syntax.statement import Kind, parse
from tests.dbops.clusters import cluster


def test_the_client_and_the_node_agree_on_where_a_statement_starts():
    _, db = cluster(1)
    db.execute("; /* a */ ;CREATE TABLE t (k)")
    db.execute(";BEGIN")
    assert db.execute("\ufeff;INSERT INTO t VALUES (1)").rowcount == 1
    db.execute(";COMMIT")
    assert db.execute(";SELECT 1 FROM t").fetchall() == [(1,)]


@pytest.mark.parametrize(
    ("sql", "on_conflict", "resolves"),
    [
        ("INSERT INTO t VALUES ('or replace', 0 OR replace(1, 2, 3))", None, False),
        ("WITH a AS (SELECT 1) REPLACE INTO t SELECT 1", "replace", True),
        ("update /* */ or ROLLBACK t set v = 1", "rollback", False),
        ("INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING", None, True),
    ],
)
def test_what_a_write_does_about_conflicts(sql, on_conflict, resolves):
    parsed = parse(sql)
    assert (parsed.kind, parsed.on_conflict, parsed.resolves_conflicts) == (Kind.WRITE, on_conflict, resolves)


def test_a_long_plain_insert_is_not_cut_into_words():
    parsed = parse("INSERT INTO t VALUES " + "(1, 'a'), " * 5000 + "(2, 'b')")
    assert not (parsed.resolves_conflicts or parsed.is_upsert or parsed.is_bookkeeping or parsed.markers)
    assert not {"words", "_outline"} & vars(parsed).keys()


def test_a_script_is_cut_where_sqlite_would_cut_it():
    rng = random.Random(1)
    starts = ["CREATE TRIGGER", "explain create temp trigger", "CREATE TABLE trigger", "SELECT"]
    for _ in range(300):
        script = " ".join([rng.choice(starts), *rng.choices(["x", ";", "END", "'end'", "/* ; */"], k=8), ";"])
        ends = [at + 1 for at in range(len(script)) if sqlite3.complete_statement(script[: at + 1])]
        assert split(script)[0] == script[: min(ends, default=None)]
