"""`cursor.fetch_arrow_table()`."""

import datetime
import sqlite3
import sys

import duckdb
import polars
import pytest

import p2node

QUERY = "SELECT 1 AS n, 0 AS x, '' AS s, x'00' AS b UNION ALL SELECT 2, 2.0, NULL, NULL"
ROWS = [(1, 0.0, "", b"\0"), (2, 2.0, None, None)]


def test_it_feeds_pandas_polars_and_duckdb(db):
    table = db.execute(QUERY).fetch_arrow_table()
    assert list(map(str, table.schema.types)) == ["int64", "double", "string", "binary"]
    assert table.to_pandas().n.sum() == 3
    assert polars.from_arrow(table).rows() == duckdb.from_arrow(table).fetchall() == ROWS


def test_it_takes_the_remaining_rows_whatever_their_types(db):
    cursor = db.execute("SELECT column1 AS a, 1 AS a FROM (VALUES (0), (NULL), (1), ('1'))")
    cursor.fetchone()
    mixed = [None, {"integer": 1, "text": None}, {"integer": None, "text": "1"}]
    assert cursor.fetch_arrow_table().to_pydict() == {"a": mixed, "a:1": [1, 1, 1]}
    assert cursor.fetch_arrow_table().to_pydict() == {"a": [], "a:1": []}
    assert db.cursor().fetch_arrow_table().shape == (0, 0)


def test_converters_apply(db, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "DAY", lambda text: datetime.date.fromisoformat(text.decode()))
    with p2node.connect(db.node, detect_types=sqlite3.PARSE_COLNAMES) as typed:
        table = typed.execute("""SELECT '2024-02-29' AS "a [day]" """).fetch_arrow_table()
    assert table.to_pydict() == {"a": [datetime.date(2024, 2, 29)]}


async def test_under_trio(db):
    async with p2node.aconnect(db.node) as connection:
        cursor = await connection.execute(QUERY)
        assert polars.from_arrow(await cursor.fetch_arrow_table()).rows() == ROWS


def test_without_pyarrow_the_rows_stay(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    cursor = db.execute(QUERY)
    with pytest.raises(p2node.NotSupportedError, match=r"p2node\[arrow\]"):
        cursor.fetch_arrow_table()
    assert cursor.fetchall() == ROWS
