import json
import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from p2node import Error
from p2node._bench.everyday.pair import Pair
from tests.p2node.processes import cli


@pytest.mark.soak
def test_every_part_reports_its_measures(tmp_path):
    small = "--rows=1000", "--rows=2000", "--nodes=1", "--seconds=0", "--inserts=20", "--rounds=1"
    result = cli("bench", "everyday", "--json", *small, env={**os.environ, "TMPDIR": str(tmp_path)})
    report = json.loads(result.stdout)
    assert len(report["measures"]) == 13 and not list(tmp_path.iterdir())
    assert all(each["values"].get("ratio", 1) > 0 for each in report["measures"])
    assert sum(row["nodes' CPU"] for row in report["tables"]["Writes of 2,000 rows, in ms"]) > 0


def test_a_wrong_row_or_order_fails_the_benchmark():
    with closing(sqlite3.connect(":memory:")) as ours, closing(sqlite3.connect(":memory:")) as theirs:
        pair = Pair(SimpleNamespace(cpu_s=lambda: 0.0), ours, theirs)
        pair.create("t (a, b)")
        ours.execute("INSERT INTO t VALUES (1, 1), (2, 2)")
        theirs.execute("INSERT INTO t VALUES (2, 0), (1, 1)")
        assert pair.query("SELECT a FROM t") == [(1,), (2,)]
        for sql in "SELECT b FROM t", "SELECT a FROM t ORDER BY b":
            with pytest.raises(Error, match="differs"):
                pair.query(sql)
