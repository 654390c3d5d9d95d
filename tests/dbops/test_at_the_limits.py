"""Statements at and past the documented limits, through the real rules. Each succeeds or fails alone."""

import random

import pytest

import p2node
from dbops.executor import pieces
from dbops.executor.scratch import Scratch
from dbops.model import brief
from tests.dbops.clusters import cluster
from tests.support import one_sqlite

MIB = 2**20
PLACEMENTS = "", "REPLICATED", "LOCAL", "WITH (fragments = 1)"


def names(count):
    return ", ".join(f"c{number}" for number in range(count))


def ones(count, value=1):
    return f"({', '.join([str(value)] * count)})"


def wide_key(count):
    yield f"CREATE TABLE t ({names(count)}, PRIMARY KEY ({names(count)})) PLACED"
    yield f"INSERT INTO t VALUES {', '.join(ones(count, value) for value in range(20))}"
    yield from (f"REPLACE INTO t VALUES {ones(count)}", "UPDATE t SET c0 = 77 WHERE c0 = 1", "DELETE FROM t")


def wide_table(count):
    yield from (f"CREATE TABLE t ({names(count)}) PLACED", f"INSERT INTO t VALUES {ones(count)}")
    yield from ("ALTER TABLE t DROP COLUMN c1", "ALTER TABLE t ADD late", "UPDATE t SET c0 = 2", "SELECT * FROM t")
    yield from (f"CREATE INDEX i ON t ({names(count).replace('c1,', '')})", "DELETE FROM t")


def repeated_index(count):
    yield from ("CREATE TABLE t (k INTEGER PRIMARY KEY, v) PLACED", "INSERT INTO t VALUES (1, zeroblob(600000))")
    yield from (f"CREATE INDEX i ON t (k{', v' * (count - 1)})", "UPDATE t SET v = zeroblob(600001)")


def on_a_row(expression):
    yield from ("CREATE TABLE t (k INTEGER PRIMARY KEY, v) PLACED", "INSERT INTO t VALUES (1, '{}'), (2, '[]')")
    yield from (f"SELECT length({expression}) FROM t{where}" for where in ("", " WHERE k = 1"))
    yield from (f"UPDATE t SET v = {expression}{where}" for where in (" WHERE k = 1", ""))
    yield from (f"DELETE FROM t WHERE k = 2 AND {expression} IS NULL", f"CREATE UNIQUE INDEX i ON t (({expression}))")
    yield f"CREATE TABLE u (v CHECK ({expression} NOT NULL), w AS ({expression})) PLACED"
    yield from ("INSERT INTO u (v) SELECT v FROM t", "DELETE FROM u")


def many_terms(count):
    yield from ("CREATE TABLE t (k INTEGER PRIMARY KEY) PLACED", "INSERT INTO t VALUES (1)")
    yield " UNION ALL ".join(["SELECT k FROM t"] * count)


def many_tables(count):
    yield from ("CREATE TABLE t (k INTEGER PRIMARY KEY) PLACED", "INSERT INTO t VALUES (1)")
    yield "SELECT count(*) FROM t" + "".join(f" JOIN t AS t{number} USING (k)" for number in range(1, count))


def many_parameters(count):
    yield "CREATE TABLE t (k INTEGER PRIMARY KEY) PLACED"
    yield f"DELETE FROM t WHERE k IN ({', '.join('?' * count)})", list(range(count))


def large_parameter(size):
    yield "CREATE TABLE t (k PRIMARY KEY, v UNIQUE) PLACED"
    yield from (("INSERT INTO t VALUES (1, ?)", [bytes(size)]), ("INSERT INTO t VALUES (?, 2)", ["k" * size]))
    yield from ("UPDATE t SET v = v || 'x'", "DELETE FROM t")


QUICK = {
    "a wide key": (1000, wide_key),
    "a wide table": (2000, wide_table),
    "an index that repeats a column": (2000, repeated_index),
    "operators": (1000, lambda count: on_a_row(" + ".join(["v"] * count))),
    "parentheses": (1000, lambda count: on_a_row("abs(" * count + "v" + ")" * count)),
    "arguments": (1000, lambda count: on_a_row(f"coalesce({', '.join(['v'] * count)})")),
    "a pattern": (50_000, lambda count: on_a_row(f"(v LIKE '{'%' * count}')")),
    "an error that is not UTF-8": (1, lambda _: on_a_row("json_set(v, x'24e9', 1)")),
    "text that is not UTF-8": (1, lambda _: on_a_row("(v || CAST(x'e9' AS TEXT))")),
    "an overflow": (1, lambda _: on_a_row("abs(-9223372036854775806 - length(v))")),
    "terms": (500, many_terms),
    "tables": (64, many_tables),
    "parameters": (32_766, many_parameters),
}
SLOW = {
    "a value": (24 * MIB, lambda size: on_a_row(f"zeroblob({size} + 0 * length(v))")),
    "a frame": (32 * MIB, large_parameter),
    "a row": (24 * MIB, large_parameter),
    "half a row": (12 * MIB, large_parameter),
    "a text": (4 * MIB, lambda size: [f"SELECT 1 {'/**/ ' * (size // 5)}"]),
    "fragments": (1024, lambda count: [f"CREATE TABLE t (k) WITH (fragments = {count})", "INSERT INTO t VALUES (1)"]),
}


def assert_healthy(sim):
    sim.run(6)
    assert not sim.errors
    for name in "n0", "n1", "n2":
        assert sim.connect(name).execute("SELECT live FROM p2_cluster").fetchall() == [(3,)]


@pytest.mark.parametrize(
    ("limit", "seed"),
    [(limit, 1) for limit in QUICK]
    + [pytest.param(limit, seed, marks=pytest.mark.soak) for limit in QUICK | SLOW for seed in range(2, 8)],
)
def test_a_statement_near_a_limit_fails_alone_if_at_all(limit, seed):
    (sim, _), rng, (size, script) = cluster(3, seed), random.Random(f"{limit} {seed}"), (QUICK | SLOW)[limit]
    for near in size - rng.choice([0, 1, 2, size // 50]), size + rng.choice([0, 1, 1, size]):
        db, placement = sim.connect(rng.choice(["n0", "n1", "n2"]), autocommit=True), rng.choice(PLACEMENTS)
        db.executescript("DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS u")
        for each in script(near):
            sql, *parameters = [each] if isinstance(each, str) else each
            try:
                db.execute(sql.replace("PLACED", placement), *parameters).fetchall()
            except p2node.Error as error:
                assert not isinstance(error, p2node.InternalError | p2node.Unavailable), (sql[:80], error)
    assert_healthy(sim)


def test_a_wide_key_can_be_deleted():
    sim, db = cluster(3)
    for sql in wide_key(1000):
        count = db.execute(sql.replace("PLACED", "")).rowcount
    assert (count, db.execute("SELECT count(*) FROM t").fetchall()) == (20, [(0,)])
    assert_healthy(sim)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("size", "error", "said"), [(14, p2node.IntegrityError, "UNIQUE"), (17, p2node.DataError, "15 MiB")]
)
def test_a_huge_unique_value_is_checked_or_refused_at_once(size, error, said):
    sim, _ = cluster(3)
    db = sim.connect("n1", autocommit=True)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v UNIQUE) WITH (fragments = 1)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(1, "v" * size * MIB), (2, "w")])
    assert db.execute("UPDATE t SET v = v || 'x'").rowcount == 2
    with pytest.raises(error, match=said):
        db.execute("UPDATE t SET v = printf('%.*c', ?, 'v') || 'x' WHERE k > 1", [size * MIB])
    assert db.execute("SELECT length(v) FROM t ORDER BY k").fetchall() == [(size * MIB + 1,), (2,)]
    assert_healthy(sim)


def test_a_schema_cannot_outgrow_its_limit_but_can_always_shrink(monkeypatch):
    sim, db = cluster(3)
    for name in "abc":
        db.execute(f"CREATE VIEW {name} AS SELECT '{'x' * MIB}'")
    monkeypatch.setattr("dbops.cluster.changes.MAX_CATALOG_BYTES", MIB)
    with pytest.raises(p2node.DataError, match=r"schema.*limit of 1 MiB"):
        db.execute("CREATE TABLE t (k)")
    db.executescript("DROP VIEW a; DROP VIEW b; DROP VIEW c; CREATE TABLE t (k) WITH (fragments = 2)")
    assert_healthy(sim)


@pytest.mark.parametrize(
    "call",
    ["v LIKE ?", "v GLOB ?", "instr(v, ?)", "trim(v, ?) = ''", "\"REPLACE\"/**/(v, ?, '') = ''", "json_valid(v || ?)"],
)
def test_a_large_value_meets_a_function_only_outside_the_step(call, monkeypatch):
    db, oracle = cluster(1, defines={"SHORT_PATH": False})[1], one_sqlite()
    for each in db, oracle:
        each.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v, n)")
        each.executemany("INSERT INTO t VALUES (?, ?, 0)", [(1, "a" * 40_000), (2, "a" * 3000), (3, "a")])
    in_step, evaluate = [], Scratch._work
    monkeypatch.setattr(Scratch, "_work", lambda *arguments: in_step.clear() or evaluate(*arguments))
    at_once = pieces.at_once
    monkeypatch.setattr(
        "dbops.executor.reflection.at_once", lambda *given: in_step.append(at_once(*given)) or in_step[-1]
    )
    for key, text, is_small in (1, "a", False), (2, "%" + "a" * 5000, "json" in call), (3, "a", True):
        for sql in f"SELECT k FROM t WHERE k = {key} AND {call}", f"UPDATE t SET n = 1 WHERE k = {key} AND {call}":
            in_step.clear()
            got, expected = db.execute(sql, [text]), oracle.execute(sql, [text])
            assert (got.fetchall(), got.rowcount) == (expected.fetchall(), expected.rowcount)
            assert sql.startswith("UPDATE") or any(each is not None for each in in_step) == is_small, (sql, key)


@pytest.mark.parametrize(
    ("sql", "is_linear"),
    [
        ("REPLACE INTO t VALUES (trim(name), length(liked))", True),
        ("SELECT trim(a /*)*/, b)", False),
        ("a like b", False),
    ],
)
def test_only_functions_that_compare_much_tighten_the_budget(sql, is_linear):
    assert (brief.budget_for(sql) == brief.LINEAR) == is_linear


@pytest.mark.parametrize(
    "doubled",
    [
        lambda levels: f"SELECT x FROM {'(SELECT x + x AS x FROM ' * levels}(SELECT k AS x FROM t){')' * levels}",
        lambda levels: (
            "WITH c0 AS (SELECT k AS x FROM t)"
            + "".join(
                f", c{at + 1} AS NOT MATERIALIZED (SELECT x FROM c{at} UNION ALL SELECT x FROM c{at})"
                for at in range(levels)
            )
            + f" SELECT sum(x) FROM c{levels}"
        ),
    ],
)
def test_a_short_statement_cannot_expand_without_limit(doubled):
    db = cluster(1)[1]
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)")
    assert db.execute(doubled(5)).fetchall() == [(32,)]
    with pytest.raises(p2node.OperationalError, match="expand beyond the limit"):
        db.execute(doubled(24))
    assert db.execute("SELECT length(zeroblob(20000000) || '')").fetchall() == [(0,)]
