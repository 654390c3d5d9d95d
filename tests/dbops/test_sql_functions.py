"""Plugins' SQL functions and REGEXP, beside `sqlite3` with the same functions."""

import random
import re
import sqlite3
import statistics
import sys
import threading
from itertools import count
from unittest.mock import patch

import pytest

import p2node
from elements.runtime.node import Node
from elements.state import regexp
from elements.state.sql_functions import SQL_FUNCTIONS
from tests.dbops.clusters import cluster, settle
from tests.dbops.twin import Twin

CALLS_IN_STEPS = []


def watched(value):
    frame = sys._getframe()
    while frame:
        if frame.f_code is Node._step.__code__:
            CALLS_IN_STEPS.append(value)
        frame = frame.f_back
    return value


def flip(text, suffix=""):
    return watched(None if text is None else str(text)[::-1] + suffix)


class Spread(list):
    step, finalize = list.append, statistics.pvariance


class Product:
    product = 1.0

    def step(self, value):
        self.product *= watched(value)

    def inverse(self, value):
        self.product /= value

    def value(self):
        return self.product

    finalize = value


@pytest.fixture(autouse=True)
def registry():
    CALLS_IN_STEPS.clear()
    with patch.dict(SQL_FUNCTIONS):
        yield
    assert not CALLS_IN_STEPS


@pytest.fixture
def twin():
    p2node.sql_function(flip)
    p2node.sql_function(name="GLUE")(glue := lambda *parts: "-".join(map(str, parts)))
    p2node.sql_function(Spread)
    p2node.sql_function(Product)
    twin = Twin()
    twin.oracle = oracle = sqlite3.connect(":memory:", isolation_level=None)
    oracle.create_function("flip", -1, flip, deterministic=True)
    oracle.create_function("glue", -1, glue, deterministic=True)
    oracle.create_function("regexp", 2, lambda *two: None if None in two else bool(re.search(two[0], str(two[1]))))
    oracle.create_aggregate("spread", 1, Spread)
    oracle.create_window_function("product", 1, Product)
    twin.create("t (k INTEGER PRIMARY KEY, g, v TEXT)", rows=[(k, k % 4, f"v{k * 7}") for k in range(1, 41)])
    return twin


@pytest.mark.parametrize("strategy", ["auto", "central", "rehash"])
def test_queries(twin, strategy):
    twin.both("CREATE VIEW flipped AS SELECT k, flip(v) AS f FROM t")
    for sql in (
        "SELECT flip('abc'), glue(), glue(1, 2.5, NULL)",
        "SELECT flip(v, '!') FROM t WHERE k = 7",
        "SELECT v FROM t WHERE k = flip('21')",
        "SELECT k FROM flipped WHERE f REGEXP '^[0-4]\\d+v$' AND k NOT REGEXP '(?i)1\\Z'",
        "SELECT NULL REGEXP 'a', 'a' REGEXP NULL, 1.5 REGEXP '1\\.5'",
        "SELECT g, spread(k), product(DISTINCT g), count(*) FROM t GROUP BY g HAVING spread(k) > 0",
        "SELECT spread(k), product(k) FILTER (WHERE k < 5) FROM t",
        "SELECT spread(k) FROM t WHERE v = 'none'",
        "SELECT k, product(k) OVER (ORDER BY k ROWS 2 PRECEDING) FROM t",
        "SELECT a.k, b.k FROM t a JOIN t b ON flip(a.k) = CAST(b.k AS TEXT)",
    ):
        twin.check(sql, strategy=strategy)


def test_they_run_at_the_data(twin):
    assert twin.cluster.rows_moved("SELECT k FROM t WHERE flip(v) = '7v'") <= 2


def test_random_writes_to_a_table_that_is_declared_with_them(twin):
    twin.create("u (k INT PRIMARY KEY, v DEFAULT (flip('ab')) CHECK (flip(v) NOT REGEXP '^7'), f AS (flip(v)))")
    twin.create("w (k INT PRIMARY KEY, v, f AS (flip(v)) STORED)")
    twin.both("CREATE UNIQUE INDEX once ON w (flip(v))")
    rng = random.Random(1)
    for _ in range(60):
        table, k, v = rng.choice("uw"), rng.randrange(8), rng.randrange(20)
        sql = rng.choice(
            [
                f"INSERT INTO {table} (k) VALUES ({k})",
                f"REPLACE INTO {table} VALUES ({k}, flip({v}))",
                f"UPDATE {table} SET v = glue(k, {v}) WHERE k = {k}",
                f"UPDATE {table} SET v = flip(v) WHERE f REGEXP '{k}'",
                f"DELETE FROM {table} WHERE flip(k) = '{k}'",
                f"INSERT INTO {table} SELECT k + {v}, flip(v) FROM t WHERE k < 3",
            ]
        )
        try:
            twin.oracle.execute(sql)
        except sqlite3.IntegrityError:
            with pytest.raises(p2node.IntegrityError):
                twin.cluster.sql(sql)
        else:
            twin.cluster.sql(sql)
        twin.check(f"SELECT * FROM {table}")


@pytest.mark.parametrize(
    "query", ["SELECT flip(v) FROM t WHERE flip(k) REGEXP '^1'", "SELECT g, product(k) FROM t WHERE k < 12 GROUP BY g"]
)
def test_watches(twin, query):
    with twin.cluster.sim.connect("n1") as db, db.watch(query, initial=False) as watch:
        before = set(twin.oracle.execute(query))
        twin.both("UPDATE t SET v = 'new', g = 9 WHERE k = 11")
        after = set(twin.oracle.execute(query))
        assert set(watch.poll(5)) == {(-1, row) for row in before - after} | {(1, row) for row in after - before}


def test_triggers_and_added_columns(twin):
    twin.create("log (v)")
    twin.both(
        "CREATE TRIGGER note AFTER UPDATE ON t WHEN new.v REGEXP '1' BEGIN INSERT INTO log VALUES (flip(new.v)); END"
    )
    twin.both("ALTER TABLE t ADD COLUMN f AS (flip(v)) CHECK (flip(f) = v)")
    twin.both("UPDATE t SET g = 0 WHERE k < 9")
    twin.check("SELECT * FROM log")
    twin.check("SELECT * FROM t")


def test_a_batch_step(twin):
    job = p2node.Job("flipping")

    @job.step(table="t", key="k")
    def change(tx, records):
        tx.executemany("UPDATE t SET v = flip(v) WHERE k = :k", records)

    job.run(twin.cluster.sim.connect("n0", autocommit=True), [{"k": k} for k in range(5)], run="once")
    twin.oracle.execute("UPDATE t SET v = flip(v) WHERE k < 5")
    twin.check("SELECT * FROM t")


def test_a_function_that_varies_is_called_once_for_each_row(twin):
    p2node.sql_function(count().__next__, name="ticket", arguments=0, deterministic=False)
    assert len(set(twin.cluster.sql("SELECT ticket() FROM t").rows)) == 40
    rows = twin.cluster.sql(
        "WITH d AS MATERIALIZED (SELECT k, ticket() n FROM t) SELECT a.n - b.n FROM d a JOIN d b USING (k)"
    ).rows
    assert rows == [(0,)] * 40
    with pytest.raises(p2node.OperationalError, match="non-deterministic"):
        twin.cluster.sql("CREATE INDEX i ON t (ticket())")


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT share(k) FROM t", r"share\(\) raised ZeroDivisionError: division by zero"),
        ("UPDATE t SET v = share(k)", "ZeroDivisionError"),
        ("UPDATE t SET v = share(k) WHERE k = 30", "ZeroDivisionError"),
        ("SELECT product(v) FROM t", r"product\(\) raised TypeError"),
        ("SELECT spread(v) FROM t GROUP BY g", r"spread\(\) raised TypeError"),
        ("SELECT listed(k) FROM t", "returned a list"),
        ("SELECT leave()", "SystemExit"),
        ("SELECT flip()", "wrong number of arguments"),
        ("SELECT v REGEXP '(' FROM t", "unterminated subpattern"),
        ("SELECT 'a' REGEXP '((a?){9999}){9999}'", "over the limit"),
    ],
)
def test_a_failure_is_the_statements(twin, sql, message):
    p2node.sql_function(lambda k: 1 / (k - 30), name="share")
    p2node.sql_function(lambda k: [k], name="listed")
    p2node.sql_function(sys.exit, name="leave")
    with pytest.raises(p2node.OperationalError, match=message):
        twin.cluster.sql(sql)
    twin.check("SELECT * FROM t")


def test_a_pattern_that_backtracks_gives_up_and_lets_other_threads_run(monkeypatch):
    monkeypatch.setattr(regexp, "_PATIENCE_S", 0.3)
    regexp.regexp("(a|aa)+$", "")
    errors, turns = [], 0

    def search():
        with pytest.raises(TimeoutError, match="limit") as raised:
            regexp.regexp("(a|aa)+$", "a" * 200 + "b")
        errors.append(raised.value)

    (thread := threading.Thread(target=search)).start()
    while thread.is_alive():
        thread.join(0.001)
        turns += 1
    assert errors and turns > 10


def test_built_in_functions_can_be_replaced_unless_the_database_relies_on_them():
    with pytest.raises(p2node.Error, match="relies on it"):
        p2node.sql_function(flip, name="SUBSTR")
    p2node.sql_function(lambda value: "mine", name="cosh")
    assert Twin(nodes=1).cluster.sql("SELECT cosh(1)").rows == [("mine",)]


def test_nodes_that_lack_one_are_named_before_anything_runs():
    sim, db = cluster(2)
    db.executescript("""
        CREATE TABLE t (k PRIMARY KEY, flip); CREATE TABLE door (k); CREATE TABLE hall (k);
        CREATE TRIGGER passing AFTER INSERT ON door BEGIN INSERT INTO hall VALUES (new.k); END;
        CREATE TRIGGER calling AFTER INSERT ON hall BEGIN SELECT flip(new.k); END""")
    calls = []
    p2node.sql_function(lambda value: calls.append(value), name="flip")
    sim.restart("n0")
    settle(sim, "n0")
    db = sim.connect("n0", autocommit=True)
    db.execute("INSERT INTO t (k, flip) VALUES (1, 2)")
    db.execute("DELETE FROM hall")
    for sql in [
        "SELECT flip(k) FROM t",
        "UPDATE t SET k = FLIP (k)",
        "CREATE TABLE u (k CHECK (flip(k)))",
        "INSERT INTO door VALUES (1)",
    ]:
        with pytest.raises(p2node.OperationalError, match="no such function: flip on n1; start each with"):
            db.execute(sql)
    assert not calls
    sim.restart("n1")
    settle(sim, "n0")
    assert db.execute("SELECT flip(k) FROM t").fetchall() == [(None,)]
