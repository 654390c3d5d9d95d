"""Joins, subqueries and writes follow the rows that they have to the rows that they need."""

from unittest.mock import Mock

import pytest

from dbops.executor import searches
from dbops.planner import itineraries
from tests.dbops.twin import Twin, canonical

CUSTOMERS, SALES = 600, 3000
SCAN_BYTES = 2 * SALES  # Less than any one column of `sale` takes.


@pytest.fixture(scope="module")
def twin():
    twin = Twin(2)
    twin.create("kind (id INTEGER PRIMARY KEY, name TEXT)", "REPLICATED", [(k, f"k{k}") for k in range(300)])
    customers = [(k, f"c{k}", k // 2 or None, 0) for k in range(CUSTOMERS)]
    twin.create("customer (id INTEGER PRIMARY KEY, name TEXT UNIQUE, boss, total INT)", rows=customers)
    sales = [(k, k % (CUSTOMERS - 9), k % 300, f"C{k % 500}") for k in range(SALES)]
    twin.create("sale (id INTEGER PRIMARY KEY, customer INT, kind INT, code TEXT COLLATE NOCASE)", rows=sales)
    lines = [(k // 2, k % 2, k % 7) for k in range(2 * SALES)]
    twin.create("line (sale INT, n INT, amount INT, PRIMARY KEY (sale, n))", "PARTITION BY HASH (sale)", lines)
    twin.create("tag (sale INT, n INT, PRIMARY KEY (sale, n))", rows=[each[:2] for each in lines[:3000]])
    twin.create("note (sale INT, text TEXT)", rows=[(k // 2, str(k)) for k in range(1000)])
    twin.both("CREATE INDEX by_customer ON sale (customer)")
    twin.both("CREATE INDEX by_sale ON note (sale)")
    twin.both("CREATE VIEW sold AS SELECT customer AS buyer, amount FROM sale JOIN line ON line.sale = sale.id")
    return twin


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM sale s JOIN line ON line.sale = s.id WHERE customer = 5",
        "SELECT name, amount FROM customer c JOIN sale s ON customer = c.id JOIN line ON sale = s.id WHERE name = 'c7'",
        "SELECT c.id, s.id FROM customer c LEFT JOIN sale s ON customer = c.id WHERE c.id IN (3, 599, 9999)",
        "SELECT * FROM line WHERE sale IN (SELECT id FROM sale WHERE customer = 5)",
        "SELECT * FROM line WHERE EXISTS (SELECT 1 FROM sale WHERE id = line.sale AND customer = 5)",
        "SELECT id FROM customer c WHERE id IN (1, 598) AND NOT EXISTS (SELECT 1 FROM sale WHERE customer = c.id)",
        "SELECT id, (SELECT sum(amount) FROM line WHERE sale = s.id) FROM sale s WHERE customer IN (5, 6)",
        "SELECT n FROM sale JOIN tag ON sale = id WHERE id IN (7, 8, 9)",
        "SELECT kind FROM tag JOIN sale ON id = n WHERE sale = 7",
        "SELECT b.id FROM sale a JOIN sale b USING (customer) WHERE a.id = 17",
        "SELECT c.name FROM customer a, customer b, customer c WHERE a.id = 9 AND b.id = a.boss AND c.id = b.boss",
        "SELECT b.text FROM note a JOIN note b ON b.sale = a.sale WHERE a.sale = 4",
        "SELECT name, amount FROM customer JOIN sold ON buyer = id WHERE name = 'c8'",
        "SELECT s.id FROM kind k JOIN sale s ON customer = k.id WHERE name = 'k4'",
        "SELECT s.id FROM customer c JOIN sale s ON customer = c.id WHERE name || '' = 'c4'",
        "SELECT (SELECT id FROM sale WHERE customer = (c.id) ORDER BY kind, id LIMIT 1) FROM customer c WHERE id = 5",
        "SELECT id FROM customer c WHERE EXISTS (SELECT 1 FROM sale WHERE customer = (c.id) LIMIT 1) AND id = 598",
        "SELECT amount FROM line, sale WHERE (sale, n) IN (VALUES (7, 1), ('8', 0)) AND id = sale",
    ],
)
def test_a_query_looks_its_rows_up(twin, sql):
    assert "fetch the rows" in twin.cluster.explain(sql)
    twin.check(sql)
    assert twin.cluster.bytes_moved(sql) < SCAN_BYTES


@pytest.mark.parametrize("join", ["JOIN", "LEFT JOIN"])
def test_a_join_in_parentheses_looks_its_rows_up(twin, join):
    nested = "(sale s JOIN line ON sale = id AND amount > 2)"
    sql = f"SELECT c.id, s.id, n FROM customer c {join} {nested} ON customer = c.id WHERE c.id IN (5, 599)"
    twin.check(sql)
    assert twin.cluster.bytes_moved(sql) < SCAN_BYTES


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM sale s LEFT JOIN (customer c JOIN tag ON n = c.id) ON tag.sale = s.id AND s.id = 3",
        "SELECT count(*) FROM kind k JOIN (customer c LEFT JOIN note ON sale = c.id AND c.id = 5) ON c.id = k.id",
        "SELECT count(*) FROM customer c JOIN (sale JOIN kind k ON name = 'k4' AND k.id = kind) ON customer = c.id",
        "SELECT count(*) FROM tag WHERE (sale, n) NOT IN (VALUES (7, 1), (8, 0))",
        "SELECT id FROM customer WHERE id IN (boss) OR EXISTS (SELECT 1 FROM sale WHERE id = (boss) LIMIT 1 OFFSET 1)",
        "SELECT id FROM sale s WHERE id < 9 AND NOT EXISTS (SELECT 1 FROM customer WHERE id = 5 AND id = s.customer)",
        "SELECT count(*) FROM sale s WHERE EXISTS (SELECT count(*) FROM customer WHERE id = 5 AND id = s.customer)",
        "SELECT count(*) FROM sale WHERE customer NOT IN (SELECT id FROM customer WHERE id = 5)",
        "SELECT count(*) FROM sale WHERE kind = 1 OR customer IN (SELECT id FROM customer WHERE id = 5)",
        "SELECT count(*) FROM sale s LEFT JOIN customer c ON c.id = 5 AND c.id = s.customer",
        "SELECT count(*) FROM customer c RIGHT JOIN sale s ON c.id = s.customer AND c.id = 5",
        "SELECT c.id FROM sale s JOIN customer c ON s.code = c.name WHERE s.id = 3",
        "SELECT n.text FROM sale s JOIN note n ON n.text = s.kind WHERE s.id = 3",
        "SELECT s.id FROM customer c, (SELECT * FROM sale ORDER BY id LIMIT 9) s ON customer = c.id WHERE name = 'c5'",
        "SELECT s.id FROM customer c JOIN sale s ON kind = c.boss WHERE c.id IN (0, 1, 8)",
        "SELECT count(*) FROM sale a JOIN sale b ON b.kind = a.customer WHERE a.id = 3",
    ],
)
def test_no_row_that_matters_is_left_out(twin, sql):
    twin.check(sql, strategy="central")


@pytest.mark.parametrize(
    ("sql", "is_small"),
    [
        ("UPDATE customer SET total = (SELECT count(*) FROM sale WHERE customer = customer.id) WHERE id = 5", True),
        ("UPDATE customer SET total = (SELECT sum(id) FROM sale WHERE kind = customer.id) WHERE id IN (5, 6)", True),
        ("UPDATE line SET amount = kind FROM sale WHERE sale.id = line.sale AND customer = 6", True),
        ("DELETE FROM line WHERE sale IN (SELECT id FROM sale WHERE customer = 7)", True),
        ("DELETE FROM note WHERE EXISTS (SELECT 1 FROM sale WHERE id = note.sale AND customer = 8)", True),
        ("UPDATE customer SET total = (SELECT b.boss FROM customer b WHERE b.id = customer.boss) WHERE id = 40", True),
        ("DELETE FROM tag WHERE sale IN (SELECT id FROM sale WHERE customer = 9)", True),
        (
            "INSERT INTO tag VALUES ((SELECT kind FROM sale WHERE id = 5), 7) RETURNING (SELECT max(id) FROM sale)",
            False,
        ),
        ("UPDATE customer SET boss = 9 WHERE id = 2 RETURNING (SELECT sum(id) FROM sale WHERE customer = boss)", False),
        ("UPDATE customer SET total = (SELECT sum(id) FROM sale WHERE customer = customer.id)", False),
        ("UPDATE customer SET total = (SELECT max(id) FROM sale WHERE kind = customer.id)", False),
    ],
)
def test_a_write_does_so_too(twin, sql, is_small):
    twin.cluster.explain(sql)  # Which takes the samples.
    result, table = twin.cluster.sql(sql), sql.split()[1 if sql.startswith("UPDATE") else 2]
    assert canonical(result.rows) == canonical(twin.oracle.execute(sql))
    assert result.bytes < 2 * SCAN_BYTES or not is_small
    twin.check(f"SELECT * FROM {table}")


def test_a_transaction_follows_its_own_rows(twin):
    sql = "SELECT s.id, amount FROM customer c JOIN sale s ON customer = c.id JOIN line ON sale = s.id WHERE c.id = 11"
    writes = (
        "INSERT INTO sale VALUES (-1, 11, 0, ''); INSERT INTO line VALUES (-1, 0, 9); DELETE FROM sale WHERE id = 11"
    )
    with twin.cluster.sim.connect("n0", autocommit=True) as db:
        for each in db, twin.oracle:
            for statement in "BEGIN", *writes.split(";"):
                each.execute(statement)
        assert canonical(db.execute(sql)) == canonical(twin.oracle.execute(sql))
        for each in db, twin.oracle:
            each.execute("ROLLBACK")


@pytest.mark.parametrize(("first", "second", "times"), [("", "", 1), ("", "AND kind > 9", 1), ("AND kind > 9", "", 2)])
def test_rows_that_one_use_of_a_table_has_fetched_serve_the_next(twin, monkeypatch, first, second, times):
    monkeypatch.setattr(searches, "locate", locate := Mock(wraps=searches.locate))
    total = "SELECT sum(kind) FROM sale WHERE customer = c.id"
    twin.check(f"SELECT ({total} {first}), ({total} {second}) FROM customer c WHERE id IN (5, 6)")
    assert sum(call.args[1].table.name == "sale" for call in locate.call_args_list) <= times


def test_lookups_give_way_to_sections_when_the_sample_has_misled(twin, monkeypatch):
    monkeypatch.setattr(itineraries, "_LEAST_BUDGET", 0)  # Or these tables would be too small for it to matter.
    sql = "SELECT count(*) FROM sale s JOIN tag ON tag.sale = s.id JOIN note ON note.sale = s.id WHERE s.kind = -1"
    assert "fetch the rows" in twin.cluster.explain(sql)
    twin.both("UPDATE sale SET kind = -1 WHERE id >= 1000")
    twin.check(sql)
    assert "stage 1" in str(twin.cluster.sql(f"EXPLAIN ANALYZE {sql}").rows)
