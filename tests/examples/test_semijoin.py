"""A join strategy that a user's rule file adds."""

import random
import sqlite3

import pytest

from tests.dbops.clusters import cluster, request


@pytest.mark.parametrize("placement", [pytest.param("LOCAL", marks=pytest.mark.soak), "PARTITION BY HASH (k)"])
def test_semijoin_gives_sqlites_answer_and_moves_less(placement):
    sim, db = cluster(6, rules="examples/semijoin.olg")
    rng, oracle = random.Random(1), sqlite3.connect(":memory:")
    for table, count in ("wanted", 2), ("stock", 300):
        db.execute(f"CREATE TABLE {table} (k, v) {placement}")
        oracle.execute(f"CREATE TABLE {table} (k, v)")
        for number in range(6):
            rows = [(rng.choice([None, *range(200)]), f"{table} at n{number}") for _ in range(count)]
            for each in sim.connect(f"n{number}", autocommit=True), oracle:
                each.executemany(f"INSERT INTO {table} VALUES (?, ?)", rows)
    expected = sorted(oracle.execute("SELECT * FROM wanted JOIN stock ON wanted.k = stock.k"))
    costs = {}
    for strategy in "central", "semijoin":
        before = sim.bytes
        replies = request(db, "joinStart", "wanted", "stock", [1], [1], ["=="], strategy)
        assert sorted(replies["rows"]) == expected and replies["done"] == len(expected) > 0
        costs[strategy] = sim.bytes - before
    assert costs["semijoin"] < costs["central"] / 2
    db.execute(f"CREATE TABLE empty (k) {placement}")
    for tables in ("empty", "stock"), ("wanted", "empty"):
        assert request(db, "joinStart", *tables, [1], [1], ["=="], "semijoin") == {"rows": [], "done": 0}
    assert "nowhere" in request(db, "joinStart", "wanted", "nowhere", [1], [1], ["=="], "semijoin")["failed"]
    assert "sideways" in request(db, "joinStart", "wanted", "stock", [1], [1], ["=="], "sideways")["failed"]
    for on, op in (["k"], "=="), ([9], "=="), ([1], ">"):
        assert "invalid" in request(db, "joinStart", "wanted", "stock", on, [1], [op], "semijoin")["failed"]
    assert "semijoin" in request(db, "aggregateData", "stock", [], [1], ["sum"], "semijoin")["failed"]
