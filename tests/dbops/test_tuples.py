import re
from itertools import chain
from random import Random

import pytest

from dbops.executor import driver
from elements.values import ID, Fact
from p2node import Error
from tests.dbops.twin import Cluster, Twin, canonical

STRATEGIES = {
    "aggregateData": ("auto", "central", "distributed", "tree"),
    "joinStart": ("auto", "central", "broadcast", "rehash"),
}


def filled(big="LOCAL", small="LOCAL"):
    twin, random = Twin(nodes=4), Random(1)
    rows = [(random.choice(["a", "b", "ü", None]), i % 200, random.choice([None, -2, 7, 1.5])) for i in range(600)]
    twin.create("big (c1, c2 INT, c3)", big, rows)
    twin.create("small (c1 TEXT, c2)", small, [("5", "x"), (None, "y"), (190, "z")])
    return twin


@pytest.fixture(scope="module", params=[("LOCAL", "LOCAL"), ("", "REPLICATED"), ("LOCAL", ""), ("", "LOCAL")], ids=str)
def twin(request):
    return filled(*request.param)


def assert_same(twin, result, sql):
    assert canonical(result.rows) == canonical(twin.oracle.execute(sql))


def test_query(twin):
    result = twin.cluster.request("queryData", "BIG", [[2, ">=", "150"], ["C1", "!=", "a"]])
    assert_same(twin, result, "SELECT * FROM big WHERE c2 >= 150 AND c1 != 'a'")
    assert result.rows and result.bytes < twin.cluster.request("queryData", "big", []).bytes
    assert twin.cluster.request("queryData", "big", [[1, "==", None]]).rows == []


def test_the_shares_of_all_nodes_hold_each_row_once(twin):
    shares = [twin.cluster.request("scanLocal", "big", [[3, "<", 7]], at=at).rows for at in twin.cluster.addresses]
    assert all(shares)
    assert canonical(chain(*shares)) == canonical(twin.oracle.execute("SELECT * FROM big WHERE c3 < 7"))


@pytest.mark.parametrize("strategy", STRATEGIES["aggregateData"])
def test_aggregate(twin, strategy):
    kinds = ["count", "count", "sum", "avg", "min", "max", "countdistinct", "countdistinct"]
    results = "count(*), count(c3), sum(c3), avg(c3), min(c2), max(c2), count(DISTINCT c2), count(DISTINCT c3)"
    for key, sql in ([1], f"SELECT c1, {results} FROM big GROUP BY c1"), ([], f"SELECT {results} FROM big"):
        result = twin.cluster.request("aggregateData", "big", key, ["*", 3, 3, 3, 2, 2, 2, 3], kinds, strategy)
        assert_same(twin, result, sql)
    result = twin.cluster.request("aggregateData", "big", [1, 3], [], [], strategy)
    assert_same(twin, result, "SELECT DISTINCT c1, c3 FROM big")


def test_what_each_aggregate_strategy_ships():
    twin = Twin(nodes=4)
    twin.create("big (c1, c2)", "LOCAL", [("abc"[i % 3] * 2000, i) for i in range(600)])
    strategies = STRATEGIES["aggregateData"]
    results = {each: twin.cluster.request("aggregateData", "big", [1], [2], ["sum"], each) for each in strategies}
    rows = {strategy: result.bytes // 2000 for strategy, result in results.items()}
    assert rows.pop("central") >= 450 and set(rows.values()) <= {9, 10}  # Three groups from each other node.
    assert twin.cluster.rows_moved("SELECT c1, sum(c2) FROM big GROUP BY 1", strategy="tree") == 3


@pytest.mark.parametrize("strategy", STRATEGIES["joinStart"])
@pytest.mark.parametrize("operator", ["==", "!=", "<", ">="])
def test_join(twin, strategy, operator):
    result = twin.cluster.request("joinStart", "big", "small", [2], [1], [operator], strategy)
    assert_same(twin, result, f"SELECT * FROM big JOIN small ON big.c2 {operator} small.c1")
    result = twin.cluster.request("joinStart", "small", "big", [1, 2], [2, 1], [operator, ">"], strategy)
    assert_same(twin, result, f"SELECT * FROM small s JOIN big b ON s.c1 {operator} b.c2 AND s.c2 > b.c1")
    result = twin.cluster.request("joinStart", "small", "small", [1], [1], [operator], strategy)
    assert_same(twin, result, f"SELECT * FROM small a JOIN small b ON a.c1 {operator} b.c1")


def test_auto_broadcasts_only_where_that_ships_less():
    cluster = filled().cluster
    cluster.sql("UPDATE big SET c3 = zeroblob(1000)", at="n1")
    sent = [cluster.request("joinStart", "big", "small", [2], [1], ["=="], each).bytes for each in ("auto", "central")]
    assert sent[0] < 30_000 and sent[1] > 150_000


def test_a_table_too_large_to_broadcast(monkeypatch):
    twin = filled()
    monkeypatch.setattr(driver, "MAX_ROW_BYTES", 10)
    with pytest.raises(Error, match=r"over the limit .* rehash or central"):
        twin.cluster.request("joinStart", "big", "small", [2], [1], ["=="], "broadcast")


def test_a_silent_member_is_named_once():
    cluster = filled().cluster
    cluster.sim.crash("n2")
    for strategy in STRATEGIES["joinStart"]:
        assert cluster.request("joinStart", "big", "small", [2], [1], ["=="], strategy).missed == ("n2",)


def test_insert_creates_a_local_table_that_sql_sees():
    cluster, name = Cluster(), 'it`s "odd"'
    assert cluster.request("insertData", name, [["tea", 3], ["3", 1.0]]).changed == 2
    assert cluster.request("insertData", name, [[b"x", True]], at="n1").changed == 1
    assert cluster.request("insertData", name, []).changed == 0
    rows = cluster.request("sql", 'SELECT * FROM [it`s "odd"] WHERE _node >= ?', ["n0"]).rows
    assert canonical(rows) == canonical([("tea", 3, "n0"), ("3", 1.0, "n0"), (b"x", 1, "n1")])
    assert cluster.request("aggregateData", name, ["_node"], ["*"], ["count"], "tree").rows == [("n0", 2), ("n1", 1)]


def test_views_and_system_tables_can_be_queried():
    cluster = filled().cluster
    cluster.sql("CREATE VIEW known AS SELECT c2 AS name FROM small WHERE c1 NOT NULL")
    assert cluster.request("queryData", "known", [["name", ">", "x"]]).rows == [("z",)]
    assert cluster.request("aggregateData", "p2_nodes", [], ["*"], ["count"], "auto").rows == [(4,)]


@pytest.fixture(scope="module")
def two_tables():
    cluster = Cluster()
    cluster.request("insertData", "big", [[1, 2, 3]])
    cluster.request("insertData", "small", [[1]])
    return cluster


@pytest.mark.parametrize(
    ("cause", "request_"),
    [
        ("nowhere", ("queryData", "nowhere", [])),
        ("nowhere", ("scanLocal", "nowhere", [])),
        ("nowhere", ("joinStart", "big", "nowhere", [1], [1], ["=="], "auto")),
        ("7 is not a table's name", ("queryData", 7, [])),
        ('"c9"', ("queryData", "big", [["c9", "==", 1]])),
        ("positions 1 to 3", ("queryData", "big", [[0, "==", 1]])),
        ("not true", ("queryData", "big", [[True, "==", 1]])),
        ('operator: "LIKE"', ("queryData", "big", [[1, "LIKE", 1]])),
        ("[field, op, value]", ("queryData", "big", [1, "==", 1])),
        ("cannot hold [1]", ("queryData", "big", [[1, "==", [1]]])),
        ("Where must be a list", ("queryData", "big", None)),
        ("has 5 fields, not 4", ("queryData", "big")),
        ("median", ("aggregateData", "big", [], [2], ["median"], "auto")),
        ("only with count", ("aggregateData", "big", [], ["*"], ["sum"], "auto")),
        ("same length", ("aggregateData", "big", [], [1, 2], ["sum"], "auto")),
        ("both empty", ("aggregateData", "big", [], [], [], "auto")),
        ('strategy: "broadcast"', ("aggregateData", "big", [], [2], ["sum"], "broadcast")),
        ('strategy: "tree"', ("joinStart", "big", "small", [1], [1], ["=="], "tree")),
        ("same length", ("joinStart", "big", "small", [1], [1], [], "auto")),
        ("row 2 has 1", ("insertData", "new", [[1, 2], [3]])),
        ("row 1 is not a list", ("insertData", "new", [1, 2])),
        ("row 2: SQL cannot hold", ("insertData", "new", [[1], [2**63]])),
        ("cannot hold", ("insertData", "new", [[ID(2**100)]])),
        ("cannot hold", ("insertData", "new", [[Fact("a")]])),
        ("cannot hold", ("insertData", "new", [[float("nan")]])),
        ("Unicode", ("insertData", "new", [["\ud800"]])),
        ("no row", ("insertData", "new", [])),
        ("3 columns but 2 values", ("insertData", "big", [[1, 2]])),
        ("p2_nodes", ("insertData", "p2_nodes", [[1, 2, 3, 4]])),
        ("Text must be a string", ("sql", 1, [])),
    ],
)
def test_a_bad_request_names_its_fault_and_changes_nothing(two_tables, cause, request_):
    before = two_tables.schema()
    with pytest.raises(Error, match=re.escape(cause)):
        two_tables.request(*request_)
    assert two_tables.schema() == before and two_tables.sql("SELECT * FROM big, small").rows == [(1, 2, 3, 1)]
