"""Corners of SQLite's language, and statements that are costly to plan."""

import pytest

import p2node
from dbops.planner.joins import Joins
from tests.dbops.twin import Twin


@pytest.fixture(scope="module")
def twin():
    twin = Twin(4)
    rows = [(k, k % 5 or None, k * 7 % 11, "aBcDeF"[k % 6] + str(k)) for k in range(30)]
    twin.create("t (k INTEGER PRIMARY KEY, a INT, b INT, s TEXT)", rows=rows)
    twin.create('u (k INTEGER PRIMARY KEY, a INT, rows, "true")', rows=[(k, k % 7, k % 4, k % 2) for k in range(20)])
    return twin


@pytest.mark.parametrize("strategy", ["auto", "rehash"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT s COLLATE NOCASE FROM t ORDER BY s",
        "SELECT *, -k AS k FROM t ORDER BY k",
        "SELECT k, -k AS k FROM t UNION SELECT k, -k FROM u ORDER BY k",
        "SELECT u.k FROM t LEFT JOIN u USING (k) ORDER BY k",
        "SELECT k FROM t WHERE a IN (2, b NOT IN (SELECT k FROM u))",
        "SELECT a, count(*) c FROM t GROUP BY a HAVING (SELECT c) > 1",
        "SELECT json_object('a', (SELECT json_array(max(k)) FROM u)) FROM t",
        "SELECT json_array(max(json_array(k))) FROM t",
        "SELECT count(*) FROM (SELECT a + 1 FROM t) NATURAL JOIN (SELECT a + 2 FROM u)",
        "SELECT * FROM (SELECT a, k FROM t) JOIN (SELECT a, k AS a FROM u) USING (a)",
        "SELECT strftime('now', '2020-01-01') FROM t",
        'SELECT k, (WITH c AS (SELECT "b" AS z) SELECT z FROM c) FROM t',
        "SELECT sum(k) OVER (PARTITION BY rows) FROM u",
        "SELECT * FROM t FULL JOIN u ON t.k = u.k AND t.a > 2 FULL JOIN t v ON v.k = u.k LEFT JOIN u w ON w.k = t.b",
        "SELECT * FROM t x FULL JOIN t y ON x.k = y.k AND x.a > 2 WHERE x.b = '3' OR y.s = 'B1' OR y.a < '2'",
        "SELECT * FROM t FULL JOIN (SELECT a + 0 AS n, a FROM u) v ON t.a = v.a WHERE n IS NOT '1'",
        "SELECT * FROM t RIGHT JOIN (SELECT a + 0 AS n, a FROM u) v ON t.a = v.a JOIN u ON u.k = n",
        "SELECT * FROM (SELECT true FROM u) WHERE true",
    ],
)
def test_a_corner_has_sqlites_answer(twin, sql, strategy):
    twin.check(sql, ordered="ORDER BY" in sql, strategy=strategy)


def test_a_now_inside_an_expression_is_the_statements_time(twin):
    twin.cluster.set_time(86400)
    assert twin.cluster.sql("SELECT DISTINCT date(coalesce(NULL, 'now')) FROM t").rows == [("1970-01-02",)]


@pytest.mark.parametrize("count", [5, 9, 12])
def test_few_joins_are_tried(twin, count, monkeypatch):
    tried, combine = [], Joins._combine
    monkeypatch.setattr(Joins, "_combine", lambda *arguments: tried.append(1) or combine(*arguments))
    sql = "SELECT count(*) FROM t" + "".join(f" JOIN t t{at} USING (s)" for at in range(1, count))
    twin.check(sql, strategy="distributed")
    assert 0 < len(tried) <= 250


def test_many_tables_are_not_cross_joined_in_their_written_order(twin):
    tables = ", ".join(f"t t{at}" for at in [*range(0, 12, 2), *range(1, 12, 2)])
    links = " AND ".join(f"t{at}.k = t{at + 1}.k" for at in range(11))
    twin.check(sql := f"SELECT count(*) FROM {tables} WHERE {links}")
    assert twin.cluster.rows_moved(sql) <= 4  # A count from each fragment.


@pytest.mark.parametrize("group", ["", "GROUP BY k"])
def test_views_that_double_at_each_level_are_gathered(twin, group):
    def ending(at):  # A newer SQLite refuses to flatten more than 200 tables into one query.
        return group or "LIMIT 9" * (at == 4)

    views = ", ".join(f"v{at + 1} AS (SELECT k FROM v{at} JOIN v{at} y USING (k) {ending(at)})" for at in range(9))
    assert "its size" in twin.cluster.sql(f"EXPLAIN WITH v0 AS (SELECT k FROM t), {views} SELECT * FROM v9").rows[0][0]


@pytest.mark.parametrize("join", ["RIGHT", "FULL"])
@pytest.mark.parametrize("strategy", ["auto", "broadcast", "rehash"])
def test_an_outer_join_ignores_trailing_spaces_under_rtrim(join, strategy):
    twin = Twin(2)
    for name, spaces in ("a", ""), ("b", "  "):
        twin.create(f"{name} (s TEXT COLLATE RTRIM)", rows=[(f"{k}{spaces}",) for k in range(50)])
    twin.check(f"SELECT count(*), count(a.s) FROM a {join} JOIN b ON a.s = b.s", strategy=strategy)


@pytest.mark.parametrize("strategy", ["auto", "rehash"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM t GROUP BY CAST(x'ff' AS TEXT) || a",
        "SELECT hex(max(s || x'ff')), count(DISTINCT a || x'fe') FROM t",
        "SELECT t.k, u.k FROM t JOIN u ON t.a || x'ff' = u.a || x'ff'",
        "SELECT k FROM t ORDER BY s || x'ff' LIMIT 3",
        "SELECT k FROM t ORDER BY k, s || x'ff' LIMIT 3",
    ],
)
def test_text_that_is_not_utf_8_may_stand_within_a_query(twin, sql, strategy):
    twin.check(sql, strategy=strategy)


def test_text_that_is_not_utf_8_cannot_be_a_result(twin):
    with pytest.raises(p2node.DataError, match="not valid Unicode"):
        twin.cluster.sql("SELECT s || x'ff' FROM t")
