"""Plugins' SQL functions on real nodes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import p2node
from tests.p2node.processes import eventually

PLUGIN = """
import pathlib, time, p2node

@p2node.sql_function
def wait(folder, k):
    with open(f"{folder}/calls", "a") as calls:
        calls.write(".")
    while not pathlib.Path(folder, "go").exists():
        time.sleep(0.01)
    return k

@p2node.sql_function
def twice(k):
    return 2 * k
"""


@pytest.mark.parametrize("strategy", ["central", "distributed"])
def test_a_stuck_function_holds_up_nothing_and_is_not_called_after_its_statement(nodes, strategy):
    node = nodes.start("--plugin", nodes.file("slow.py", PLUGIN))
    db, calls = nodes.enter_context(p2node.connect(node.address, autocommit=True)), nodes.folder / "calls"
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY)")
    db.executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(100)])

    def stuck():
        with p2node.connect(node.address, timeout=1, strategy=strategy) as other:
            other.execute("SELECT sum(wait(?, k)) FROM t", (str(nodes.folder),)).fetchall()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(stuck)
        eventually(calls.exists)
        assert db.execute("SELECT twice(k) FROM t WHERE k = 4").fetchall() == [(8,)]
        with pytest.raises(p2node.OperationalError):
            future.result()
    eventually(lambda: db.execute("SELECT count(*) FROM p2_queries").fetchall() == [(1,)])
    nodes.file("go", "")
    assert db.execute("SELECT sum(twice(k)) FROM t").fetchall() == [(9900,)]
    assert calls.read_text() == "."


def test_a_node_without_the_plugin_is_named_and_can_read_its_tables(nodes):
    first = nodes.start("--plugin", nodes.file("slow.py", PLUGIN))
    db = nodes.enter_context(p2node.connect(first.address, autocommit=True))
    db.executescript("CREATE TABLE t (k PRIMARY KEY, d AS (twice(k))); INSERT INTO t VALUES (4)")
    second = nodes.start("--join", first.address)
    other = nodes.enter_context(p2node.connect(second.address, autocommit=True))
    for each in db, other:
        for sql in "SELECT twice(1)", "INSERT INTO t VALUES (5)":
            with pytest.raises(p2node.OperationalError, match=f"no such function: twice on {second.address};"):
                each.execute(sql)
    assert other.execute("SELECT * FROM t").fetchall() == [(4, 8)]
    assert other.execute("SELECT name FROM pragma_table_xinfo('t')").fetchall() == [("k",), ("d",)]
    other.execute("DROP TABLE t")
