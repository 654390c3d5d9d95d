"""What the frameworks need of a connection."""

import sqlite3
from contextlib import closing
from unittest.mock import patch

import pytest

import p2node


@pytest.mark.parametrize("detect_types", range(4))
def test_converters_are_chosen_as_by_sqlite3(address, detect_types):
    def results(db):
        db.execute("DROP TABLE IF EXISTS marks")
        db.execute("CREATE TABLE marks (id INTEGER PRIMARY KEY, a Tag(3), b tag unsigned, c, d other)")
        db.executemany("INSERT INTO marks VALUES (?1, ?2, ?2, ?2, ?2)", enumerate([7, 1.5, "é", b"\0", "", None]))
        queries = [
            "SELECT * FROM marks ORDER BY id",
            'SELECT c AS "c [tag]", a AS "a [other]", b AS "b[unknown]", a || 1 FROM marks ORDER BY id',
            "SELECT x FROM (SELECT a AS x FROM marks WHERE id = 0)",
            "SELECT max(a) FROM marks WHERE id < 2",
        ]
        return [(cursor.description, cursor.fetchall()) for cursor in map(db.execute, queries)]

    converters = {"TAG": lambda data: ("tag", data), "OTHER": lambda data: ("other", data)}
    with (
        patch.dict(sqlite3.converters, converters),
        closing(sqlite3.connect(":memory:", detect_types=detect_types)) as expected,
        p2node.connect(address, detect_types=detect_types) as db,
    ):
        assert results(db) == results(expected)


def test_the_version_is_that_of_the_nodes(address):
    with p2node.connect(address) as db:
        assert db.execute("SELECT sqlite_version()").fetchall() == [(".".join(map(str, p2node.sqlite_version_info)),)]


def test_after_a_conflict_a_begun_transaction_refuses_all_and_its_retry_is_the_older():
    sim = p2node.Simulation(seed=1)
    sim.add("a")
    first, second, third = (sim.connect("a", autocommit=True) for _ in range(3))
    first.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 0), (2, 0)")

    def write(db, key):
        db.execute("UPDATE t SET v = v + 1 WHERE k = ?", (key,))

    for db, key in (first, 1), (second, 2):
        db.begin()
        write(db, key)
    write(first, 2)
    first.commit()
    for _ in range(2):
        with pytest.raises(p2node.Conflict):
            write(second, 1)
    second.rollback()

    third.begin()
    write(third, 1)
    second.begin()
    started = sim.now
    write(second, 1)
    second.commit()
    assert sim.now - started < 1
    with pytest.raises(p2node.Conflict):
        third.commit()
    assert first.execute("SELECT v FROM t ORDER BY k").fetchall() == [(2,), (1,)]
