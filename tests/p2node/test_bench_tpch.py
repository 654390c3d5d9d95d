import json
import os
import sqlite3
from contextlib import closing

import pytest

from p2node._bench.harness.report import Report
from p2node._bench.tpch.answers import Expected
from p2node._bench.tpch.growth import scale_up
from tests.p2node.processes import cli


def measure(folder, *arguments):
    environment = {**os.environ, "TMPDIR": str(folder)}
    result = cli("bench", "tpch", "--json", "--scale=0.001", "--rounds=1", *arguments, env=environment)
    assert not list(folder.iterdir())
    return json.loads(result.stdout)["measures"]


@pytest.mark.soak
def test_all_22_answers_are_right_and_compared_with_sqlite_and_duckdb(tmp_path):
    right, _, placed, _, faster, default, _, _, plain, _, duckdb = measure(tmp_path, "--only=queries")
    assert right["figure"] == "22 of 22"
    for values in placed["values"], default["values"], plain["values"], duckdb["values"]:
        assert values["ratio"] == values["p2node_s"] / values["baseline_s"]
    assert duckdb["values"]["p2node_s"] == default["values"]["p2node_s"]
    assert faster["values"]["baseline_s"] <= min(placed["values"]["baseline_s"], plain["values"]["baseline_s"])


def test_an_answer_may_differ_only_in_ties_and_last_digits():
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE t AS SELECT 'a' AS name, 3.0 AS score UNION VALUES ('b', 2.0), ('c', 2.0), ('d', 1.0)")
        expected = Expected(db, "SELECT name, score FROM t\nORDER BY score DESC\nLIMIT 2")
    assert expected.matches([("a", 3.0), ("b", 2.0)]) and expected.matches([("a", 3 + 1e-12), ("c", 2.0)])
    for last in [], [("a", 3.0)], [("d", 1.0)], [("e", 2.0)], [("b", 2.00001)], [("b", 2.0), ("c", 2.0)]:
        assert not expected.matches([("a", 3.0), *last])
    assert not expected.matches([("b", 2.0), ("a", 3.0)])


@pytest.mark.soak
def test_speed_up_and_memory(tmp_path):
    speed, memory = (each["values"] for each in measure(tmp_path, "--only=speedup", "--only=memory"))
    assert speed["ratio"] == speed["one_node_s"] / speed["two_nodes_s"]
    assert memory["peak_mb"] >= memory["loading_mb"] > 0


@pytest.mark.soak
def test_scale_up_counts_rows_and_both_kinds_of_bytes():
    scale_up(report := Report(), (2, 4), 200)
    (table,) = report.tables.values()
    for row in table:
        assert row["rows scanned or received"] >= 200
        assert row["bytes of all messages"] > row["bytes that carry rows"] > 0
