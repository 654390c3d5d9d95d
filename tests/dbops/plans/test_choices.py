"""Which plan is chosen, and how much it moves."""

import apsw
import pytest

from p2node import Error
from tests.dbops.twin import Twin


def shop(nodes=4):
    twin = Twin(nodes)
    twin.create("kind (id INTEGER PRIMARY KEY, name TEXT)", "REPLICATED", [(i, f"k{i}") for i in range(5)])
    twin.create("item (id INTEGER PRIMARY KEY, kind INT, code INT)", rows=[(i, i % 5, -i) for i in range(4000)])
    twin.create("sale (id INTEGER PRIMARY KEY, item INT, code INT)", rows=[(i, i * 7 % 4000, -i) for i in range(8000)])
    placement = "PARTITION BY HASH (sale) WITH (colocate = 'sale')"
    twin.create("line (sale INT, n INT, PRIMARY KEY (sale, n))", placement, [(i // 2, i % 2) for i in range(9000)])
    return twin


@pytest.fixture(scope="module")
def twin():
    return shop()


@pytest.fixture
def twin_to_copy(twin):
    yield twin
    twin.both("DROP TABLE copy")


@pytest.mark.parametrize(
    ("sql", "said", "most"),
    [
        ("SELECT count(*) FROM sale JOIN line ON sale = id", "joined in place", 4),
        ("SELECT name, count(*) FROM item JOIN kind k ON kind = k.id GROUP BY 1", "broadcasts to 4 fragments", 40),
        ("SELECT count(*) FROM sale s JOIN item i ON item = i.id WHERE i.code > -9", "broadcasts", 44),
        ("SELECT sum(kind) FROM sale s JOIN item i ON item = i.id WHERE s.id < 2000", "of item by item", 2004),
        ("SELECT count(*) FROM sale JOIN item USING (code)", "borrowed nodes by sale.code", 12_004),
        (
            "SELECT id, (SELECT sum(code) FROM sale WHERE item = i.id) FROM item i WHERE code > -9",
            "for a semijoin",
            100,
        ),
        ("SELECT count(*) FROM sale s WHERE NOT EXISTS (SELECT * FROM line WHERE sale = s.id)", "in place", 4),
        ("SELECT count(*) FROM sale WHERE code < (SELECT avg(code) FROM item)", "evaluated once", 12),
        ("SELECT code, count(*) FROM sale GROUP BY 1 HAVING count(*) > 1", "in many groups", 8000),
        ("SELECT id FROM sale ORDER BY code", "merge the sorted rows", 8000),
        ("SELECT * FROM sale s JOIN item i ON item = i.id JOIN line ON sale = s.id WHERE s.id = 5", "by the keys", 4),
    ],
)
def test_a_plan_says_what_it_does_and_moves_little(twin, sql, said, most):
    assert said in twin.cluster.explain(sql)
    twin.check(sql, ordered="ORDER BY" in sql)
    assert twin.cluster.rows_moved(sql) <= most


@pytest.mark.parametrize(
    ("strategy", "said"),
    [("broadcast", "broadcasts"), ("rehash", "borrowed"), ("lookup", "by item"), ("semijoin", "for a semijoin")],
)
def test_a_strategy_can_be_forced(twin, strategy, said):
    assert said in twin.cluster.explain("SELECT count(*) FROM sale s JOIN item i ON item = i.id", strategy=strategy)


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT 1 FROM sale s JOIN item ON item = item.id", ["scan sale AS s", "item = item.id"]),
        ("SELECT id FROM sale WHERE code < (SELECT avg(code) FROM item)", ["(SELECT avg(item.code) FROM stage 2)"]),
        (
            "SELECT id FROM sale ORDER BY -code DESC LIMIT 3 OFFSET 2",
            ["- code DESC", "limit 3 + 2", "limit 3 offset 2"],
        ),
        (
            "SELECT kind, count(*) FROM item GROUP BY 1 HAVING avg(code) < 0 ORDER BY sum(id), 2",
            ["having (avg(code) < 0)", "sort by sum(id), count(*)"],
        ),
        ("SELECT code FROM sale WHERE id < (SELECT max(id) FROM kind)", ["about 1 row,"]),
    ],
)
def test_a_plan_is_told_in_the_statements_terms(twin, sql, said):
    text = twin.cluster.explain(sql)
    assert all(each in text for each in said), text


def test_the_gather_plan_says_why(twin):
    assert "differs from node to node" in twin.cluster.explain("SELECT id FROM sale WHERE code > -5 ORDER BY random()")
    assert twin.cluster.bytes_moved("SELECT id FROM sale WHERE code > -5 ORDER BY random()") < 50  # Five rows.


def test_the_clock_is_read_once_and_travels(twin):
    sql = "SELECT count(*), max(date()) FROM sale WHERE id < unixepoch('now') - 86390"
    twin.cluster.set_time(86400.999)  # It is the next second by the time the other nodes hear of it.
    assert (twin.cluster.sql(sql).rows, twin.cluster.rows_moved(sql)) == ([(10, "1970-01-02")], 4)


def test_analyze_counts_what_each_stage_sent(twin):
    result = twin.cluster.sql("EXPLAIN ANALYZE SELECT count(*) FROM sale JOIN item USING (code)")
    assert result.names == ["plan", "rows", "messages", "bytes", "seconds"]
    assert sorted(row[1] for row in result.rows if row[1]) == [1, 4, 4000, 8000]


def test_sites_keep_a_replicated_table_until_it_changes():
    twin, sql = shop(), "SELECT max(substr(name, 1, 2) || code) FROM item JOIN kind k ON kind = k.id"
    for letter in "yz":
        twin.both(f"UPDATE kind SET name = '{letter * 5000}' WHERE id = 1")
        first, second = (twin.check(sql).bytes for _ in range(2))
        assert first > 3 * 5000 and first - second > 2.5 * 5000


def test_statistics_follow_the_table():
    twin, sql = shop(), "SELECT count(*) FROM sale JOIN extra USING (code)"
    twin.create("extra (code INT)", rows=[(-1,)])
    twin.check(sql)
    assert twin.cluster.rows_moved(sql) < 10
    twin.both("INSERT INTO extra SELECT code FROM sale")
    twin.check(sql)
    assert twin.cluster.rows_moved(sql) <= 16_010  # Not four copies of it.


def test_partial_aggregates_are_combined_on_the_way_in_a_large_cluster():
    twin = Twin(nodes=16)
    twin.create("t (k INTEGER PRIMARY KEY, g)", "WITH (fragments = 16)", [(k, k % 3) for k in range(400)])
    assert "sends up a tree to this node" in twin.cluster.explain("SELECT g, sum(k) FROM t GROUP BY g")
    twin.check("SELECT g, sum(k) FROM t GROUP BY g")


@pytest.mark.parametrize(
    "definition",
    [
        "(a INTEGER PRIMARY KEY, b TEXT, c DEFAULT 7)",
        "(a INT PRIMARY KEY, b, twice AS (b * 2))",
        "(a, b CHECK (b <= 0))",
    ],
)
def test_insert_select_passes_through_no_node(twin_to_copy, definition):
    twin, sql = twin_to_copy, "INSERT INTO copy (a, b) SELECT id, code FROM sale"
    twin.create(f"copy {definition}")
    plan, result = twin.cluster.explain(sql), twin.cluster.sql(sql)
    twin.oracle.execute(sql)
    assert result.changed == 8000 and "sends to this node" not in plan and "fragments of copy" in plan, plan
    twin.check("SELECT a, b FROM copy")
    twin.check("SELECT b FROM copy WHERE a = 77")


def test_insert_select_that_generates_keys_numbers_them_at_the_gateway(twin_to_copy):
    twin, sql = twin_to_copy, "INSERT INTO copy (a) SELECT id FROM sale"
    twin.create("copy (id INTEGER PRIMARY KEY, a)")
    assert "sends to this node" in twin.cluster.explain(sql)
    twin.both(sql)
    twin.check("SELECT min(id), max(id), count(DISTINCT a) FROM copy")


@pytest.mark.parametrize(
    ("query", "cause"),
    [("item, code FROM sale", "UNIQUE"), ("id + 1, -code FROM sale", "CHECK"), ("id, code FROM sale", "UNIQUE")],
)
def test_insert_select_keeps_constraints(twin_to_copy, query, cause):
    twin = twin_to_copy
    twin.create("copy (a INTEGER PRIMARY KEY, b CHECK (b <= 0))", rows=[(7999, 0)] if query[:3] == "id," else [])
    with pytest.raises(Error, match=cause):
        twin.cluster.sql(f"INSERT INTO copy SELECT {query}")
    twin.check("SELECT * FROM copy")


def test_create_table_as():
    twin, query = shop(), "SELECT id, code + ? AS x, CAST(item AS TEXT), id FROM sale"
    result = twin.cluster.sql(f'CREATE TABLE "a b" PARTITION BY HASH (x) WITH (replicas = 1) AS {query}', (1,))
    twin.oracle.execute(f'CREATE TABLE "a b" AS {query}', (1,))
    assert not result.rows
    twin.check('SELECT * FROM "a b"')
    twin.check("SELECT name, type FROM pragma_table_info('a b')")
    twin.cluster.sql('CREATE TABLE IF NOT EXISTS "a b" AS SELECT 1')
    twin.both('CREATE TABLE "Main".c AS SELECT 1 AS one')
    twin.check("SELECT one FROM c")
    for sql, cause in [
        ("sale AS SELECT 1", "already exists"),
        ("bad AS SELECT json(id || 'x') FROM sale", "JSON"),
        ("other.bad AS SELECT 1", "unknown database other"),
        ("temp.bad AS SELECT 1", "TEMP tables"),
        ("main. AS SELECT 1", "syntax error"),
    ]:
        with pytest.raises(Error, match=cause):
            twin.cluster.sql(f"CREATE TABLE {sql}")
    assert twin.cluster.sql("SELECT count(*) FROM p2_tables").rows == [(6,)]


@pytest.fixture(scope="module")
def counted():
    """A shop, and how many instructions each statement of its nodes' SQLite has taken."""
    instructions = []

    def note(event):
        instructions.append(event["stmt_status"]["SQLITE_STMTSTATUS_VM_STEP"])

    apsw.connection_hooks.append(lambda connection: connection.trace_v2(apsw.SQLITE_TRACE_PROFILE, note, id=note))
    yield shop(), instructions
    apsw.connection_hooks.pop()


@pytest.mark.parametrize("strategy", ["auto", "rehash", "lookup"])
@pytest.mark.parametrize("join", ["RIGHT", "FULL"])
@pytest.mark.parametrize("on", ["item b ON a.code = b.code", "item b ON a.item = b.id", "line b ON a.id = b.sale"])
def test_an_outer_join_on_an_equality_does_not_try_every_pair(counted, on, join, strategy):
    twin, instructions = counted
    sql = f"SELECT count(*), count(a.id) FROM sale a {join} JOIN {on}"
    instructions.clear()
    found = twin.cluster.sql(sql, strategy=strategy).rows
    assert 8000 < sum(instructions) < 2_000_000
    expected = {"code": (4000, 8000), "id": (8000, 8000), "sale": (9000, 12_500)}[on.split(".")[-1]][join == "FULL"]
    assert found == [(expected, expected)]


def test_an_exists_waits_for_the_join_that_leaves_few_rows(counted):
    twin, instructions = counted
    join = "SELECT count(*) FROM sale s JOIN item i ON s.code = i.code WHERE i.id % 100 = 0"
    work = []
    for sql in join, f"{join} AND NOT EXISTS (SELECT 1 FROM line WHERE sale = s.id AND n > s.item)":
        twin.check(sql)
        instructions.clear()
        twin.cluster.sql(sql)
        work.append(max(instructions))
    assert work[1] < 1.2 * work[0]


def test_repeats_in_the_start_of_a_key_are_expected(twin):
    twin.check(sql := "SELECT sale, count(*) FROM line GROUP BY sale")
    twin.cluster.sql("ANALYZE")
    assert "about 4,500 rows" in twin.cluster.explain(sql)


def test_a_semijoin_counts_the_keys_that_several_sites_send():
    twin, sql = Twin(8), "SELECT count(*), max(a.id + b.id) FROM a JOIN b USING (k)"
    twin.create("a (id INTEGER PRIMARY KEY, k INT)", rows=[(i, i % 200) for i in range(8000)])
    twin.create("b (id INTEGER PRIMARY KEY, k INT)", rows=[(i, i) for i in range(600)])
    moved = {}
    for strategy in "auto", "broadcast", "semijoin":
        twin.check(sql, strategy=strategy)
        moved[strategy] = twin.cluster.rows_moved(sql, strategy=strategy)
    assert moved["auto"] <= moved["broadcast"] < moved["semijoin"]


def test_an_or_of_equalities_on_one_column_is_looked_up():
    twin = Twin(4)
    twin.create("t (k INTEGER PRIMARY KEY, n INT)", rows=[(k, -k) for k in range(1000)])
    twin.both("CREATE INDEX by_n ON t (n)")
    for where, said in [
        ("n = -1 OR (-2 = n OR n IN (-2, '-3'))", "through the index"),
        ("k = 1 OR k = 2 OR k = 1.0", "look up t"),
        ("k = 1 OR n = -2", "through its key and the index"),
        ("k = 1 OR k = 2 AND n = 0 OR k > 998", "scan t"),
    ]:
        assert said in twin.cluster.explain(f"SELECT * FROM t WHERE {where}")
        twin.check(f"SELECT * FROM t WHERE {where}")
        twin.both(f"UPDATE t SET n = n - 1000 WHERE {where}")
        twin.check("SELECT * FROM t")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT name, count(*), sum(code), avg(code * 2), min(code) FROM wide w JOIN item ON kind = w.id GROUP BY 1",
        "SELECT w.id, count(code), total(code), max(code) FROM wide w LEFT JOIN item ON kind = w.id GROUP BY 1",
        "SELECT name, max(code), kind FROM wide w JOIN item ON kind = w.id AND code < -7 WHERE kind <> w.id % 2",
    ],
)
def test_one_side_of_a_join_is_grouped_first(wide_twin, sql):
    wide_twin.check(sql)
    assert "group by kind" in wide_twin.cluster.explain(sql)
    assert wide_twin.cluster.rows_moved(sql) < 50


@pytest.mark.parametrize("call", ["count(*) + sum(code)", "sum(code IS NULL)", "count(DISTINCT code % 7)"])
def test_an_outer_join_counts_its_rows_of_nulls(wide_twin, call):
    wide_twin.check(f"SELECT name, {call} FROM wide w LEFT JOIN item ON kind = w.id GROUP BY 1")


@pytest.fixture(scope="module")
def wide_twin(twin):
    twin.create("wide (id INTEGER PRIMARY KEY, name TEXT)", rows=[(i, str(i % 3) * 5000) for i in range(1, 7)])
    return twin
