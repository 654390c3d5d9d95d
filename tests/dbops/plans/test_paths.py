"""What a key or an index makes cheap in SQLite reads few rows here, and locks what its answer depends on."""

import pytest

from tests.dbops.test_ranges import catalog, shift
from tests.dbops.twin import Twin, canonical

SALES = 3000
INDEXES = "(at)", "(customer, at DESC)", "(code)", "(lower(code))", "(amount) WHERE state = 'open'", "(state)"


@pytest.fixture(scope="module")
def twin():
    twin = Twin(2)
    twin.create("customer (id INTEGER PRIMARY KEY, name TEXT)", rows=[(k, f"c{k}") for k in range(300)])
    sales = [
        (k - 5, k % 300, k * 7919 % SALES or None, f"K{k:04}", "paid" if k % 100 else "open", k % 97)
        for k in range(SALES)
    ]
    twin.create("sale (id INTEGER PRIMARY KEY, customer INT, at INT, code TEXT, state TEXT, amount INT)", rows=sales)
    for number, index in enumerate(INDEXES):
        twin.both(f"CREATE INDEX i{number} ON sale {index}")
    twin.both("CREATE VIEW paid AS SELECT id, at AS time FROM sale WHERE state = 'paid'")
    current = catalog(twin.cluster)
    shift(twin.cluster, current.fragments_of(by_time(twin))[0], rows=SALES // 2)
    return twin


def by_time(twin):
    return next(table for table in catalog(twin.cluster).schema.tables if table.name == "sale(at)")


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT * FROM sale ORDER BY at DESC LIMIT 10 OFFSET 5", "15 rows of sale by at DESC through the index"),
        ("SELECT * FROM sale WHERE amount % 9 = 0 ORDER BY at LIMIT 5", "through the index on sale(at)"),
        ("SELECT * FROM sale ORDER BY at NULLS LAST LIMIT 3", "through the index on sale(at)"),
        ("SELECT * FROM sale WHERE (customer, at) > (7, 900) ORDER BY customer, at LIMIT 20", "sale(customer, at)"),
        ("SELECT * FROM sale WHERE state = 'paid' ORDER BY id LIMIT 9", "by id through the index on sale(state)"),
        ("SELECT * FROM sale ORDER BY state DESC, id DESC LIMIT 9", "through the index on sale(state)"),
        ("SELECT * FROM sale ORDER BY lower(code) DESC LIMIT 2", "through the index on sale(i3)"),
        ("SELECT * FROM paid ORDER BY time DESC LIMIT 4", "through the index on sale(at)"),
        ("SELECT min(at), max(at) FROM sale", "first row of sale by at DESC through the index"),
        ("SELECT max(id) FROM sale", "first row of sale by id DESC from each fragment"),
        ("SELECT * FROM sale WHERE at = (SELECT max(at) FROM sale)", "by the rows of sale"),
        ("SELECT customer, sum(amount) FROM sale GROUP BY 1 ORDER BY 1 LIMIT 3", "by customer through the index"),
        ("SELECT DISTINCT customer FROM sale ORDER BY 1 DESC LIMIT 3", "by customer DESC through the index"),
        ("SELECT name FROM sale s JOIN customer c ON c.id = customer ORDER BY at DESC LIMIT 20", "by the keys"),
        ("SELECT id FROM sale WHERE at IS NULL", "read sale through the index on sale(at) alone"),
        ("SELECT count(*), sum(at) FROM sale WHERE customer BETWEEN 5 AND 9", "sale(customer, at) alone"),
        ("SELECT * FROM sale WHERE at > 3000 - 5 ORDER BY id", "look up sale through the index on sale(at)"),
        ("SELECT * FROM sale WHERE code GLOB 'K012*' ORDER BY id", "look up sale through the index on sale(code)"),
        ("SELECT * FROM sale WHERE code LIKE 'k012_' ORDER BY id", "look up sale through the index on sale(code)"),
        ("SELECT * FROM sale WHERE at < 4 OR code = 'K0007' OR id = 3 ORDER BY id", "sale(code) and its key"),
        ("SELECT * FROM sale WHERE lower(code) = 'k0123'", "look up sale through the index on sale(i3)"),
        ("SELECT * FROM sale WHERE state = 'open' AND amount > 80 ORDER BY id", "through the index on sale(i4)"),
    ],
)
def test_few_rows_are_read_also_after_a_write(twin, sql, said):
    with twin.cluster.sim.connect("n0", autocommit=True) as db:
        for write in "SELECT 1", "INSERT INTO sale VALUES (9000, 7, 9000, 'K0120', 'open', 90)":
            for each in db, twin.oracle:
                each.execute("BEGIN")
                each.execute(write)
            try:
                assert said in "\n".join(line for (line,) in db.execute(f"EXPLAIN {sql}"))
                assert canonical(db.execute(sql), True) == canonical(twin.oracle.execute(sql), True)
                assert db.execute(f"EXPLAIN ANALYZE {sql}").fetchone()[3] < SALES
            finally:
                for each in db, twin.oracle:
                    each.execute("ROLLBACK")


@pytest.mark.parametrize(
    ("sql", "values", "said"),
    [
        ("SELECT * FROM sale WHERE at > ?", [2990], "through the index on sale(at)"),
        ("SELECT * FROM sale WHERE at > ?", [2500], "scan sale"),
        ("SELECT id FROM sale WHERE at > ?", [2500], "sale(at) alone"),
        ("SELECT * FROM sale WHERE state = ? AND at > ?", ["paid", 2990], "through the index on sale(at)"),
        ("SELECT * FROM sale WHERE state = ? AND at > ?", ["open", 10], "through the index on sale(state)"),
        ("SELECT * FROM sale WHERE state = ? AND amount = 3", ["open"], "through the index on sale(i4)"),
        ("SELECT * FROM sale WHERE state = ? AND amount = 3", ["paid"], "scan sale"),
        ("SELECT * FROM sale WHERE customer = ? ORDER BY code LIMIT 3", [5], "through the index on sale(customer, at)"),
        ("SELECT * FROM sale WHERE code LIKE ?", ["k012%"], "through the index on sale(code)"),
        ("SELECT * FROM sale WHERE code LIKE ?", ["%012"], "scan sale"),
        ("SELECT * FROM sale WHERE code GLOB ?", ["K*'12"], "scan sale"),
        ("UPDATE sale SET amount = amount WHERE at > ?", [2990], "through the index on sale(at)"),
        ("UPDATE sale SET amount = amount WHERE at > ?", [10], "scan sale"),
    ],
)
def test_the_cheapest_way_is_chosen_for_the_parameters(twin, sql, values, said):
    assert said in twin.cluster.explain(sql, values)
    assert canonical(twin.cluster.sql(sql, values).rows) == canonical(twin.oracle.execute(sql, values))


@pytest.mark.parametrize("test", ["LIKE '%'", "LIKE 'a%'", "GLOB 'a*'"])
def test_a_pattern_finds_text_that_is_no_utf8(test):
    twin, values = Twin(2), [b"\xff", b"a\xff", b"a\xff\xff", "a", "b", *(f"A{k}" for k in range(3)), *range(300)]
    twin.create("t (id INTEGER PRIMARY KEY, b)", rows=list(enumerate(values)))
    twin.both("CREATE INDEX i ON t (lower(b))")
    sql = f"SELECT id FROM t WHERE lower(b) {test} ORDER BY lower(b) DESC LIMIT 3"
    assert "index" in twin.cluster.explain(sql)
    twin.check(sql, ordered=True)


def test_a_walk_that_finds_too_little_ends_in_a_scan(twin):
    twin.check("SELECT id FROM sale WHERE at + 0 > 2000 ORDER BY at LIMIT 3", ordered=True)
    twin.check("SELECT at FROM sale s JOIN customer c ON c.id = at - 2500 ORDER BY at LIMIT 3", ordered=True)


def test_a_write_takes_the_first_row_of_a_queue(twin):
    first = "SELECT id FROM sale WHERE amount >= 0 ORDER BY at LIMIT 1"
    sql = f"UPDATE sale SET amount = -1 WHERE id = ({first}) RETURNING id"
    for _ in range(3):
        result = twin.cluster.sql(sql)
        assert result.rows == twin.oracle.execute(sql).fetchall()
    assert "take the first row" in twin.cluster.explain(sql)


@pytest.mark.parametrize(
    ("write", "waits"),
    [
        ("INSERT INTO sale VALUES (7000, 1, 7000, 'new', 'paid', 2)", True),
        ("UPDATE sale SET amount = amount + 1 WHERE id = {skipped}", True),
        ("DELETE FROM sale WHERE id = {first}", True),
        ("INSERT INTO sale VALUES (7001, 1, -1, 'old', 'paid', 2)", False),
    ],
)
def test_a_limited_read_locks_what_could_change_its_answer(twin, write, waits):
    sim, sql = twin.cluster.sim, "SELECT id FROM sale WHERE amount % 2 = 0 ORDER BY at DESC LIMIT 3"
    (skipped,) = twin.oracle.execute("SELECT id FROM sale WHERE amount % 2 ORDER BY at DESC LIMIT 1").fetchone()
    with sim.connect("n0", autocommit=True) as db:
        db.execute("BEGIN")
        db.execute("UPDATE customer SET name = name || '!' WHERE id = 1")  # Or it would move to a snapshot.
        rows = db.execute(sql).fetchall()
        write = write.format(skipped=skipped, first=rows[0][0])
        pending = sim.submit("n1", write)
        sim.run(0.3)
        assert pending.done != waits
        assert db.execute(sql).fetchall() == rows
        db.execute("COMMIT")
    assert sim.run(5, until=lambda: pending.done) and not pending.error
    twin.oracle.execute(write)
    twin.check(sql, ordered=True)


def test_a_new_schema_fences_the_indexes_of_its_table(twin):
    """A gateway that has not heard of it may ask none of the table's own fragments."""
    twin.both("ALTER TABLE sale RENAME COLUMN code TO label")
    current, sim = catalog(twin.cluster), twin.cluster.sim
    sim.run(1)
    fences = {group: value for _, group, kind, _, value in sim.table("n0", "db::memo") if kind == "fence"}
    assert {fences[group] for group in current.fragments_of(by_time(twin))} == {current.schema.version}
    twin.both("ALTER TABLE sale RENAME COLUMN label TO code")


def test_rows_that_tie_with_the_first_do_not_mislead_a_follower():
    """Whichever row the subquery picks, two rows match it."""
    twin = Twin(2)
    rows = [(k, 0, k % 300, (k + 7) % 300) for k in range(600)]
    twin.create("t (id INTEGER PRIMARY KEY, rank INT, a INT, b INT)", rows=rows)
    twin.both("CREATE INDEX by_rank ON t (rank)")
    twin.both("CREATE INDEX by_b ON t (b)")
    for order in "rank", "rank DESC":
        for start in 0, 100:
            first = f"SELECT a FROM t WHERE id >= {start} ORDER BY {order} LIMIT 1"
            twin.check(f"SELECT count(*) FROM t WHERE b IN ({first})")


def test_rows_and_entries_that_outgrow_memory_give_the_same_answers(twin, monkeypatch):
    monkeypatch.setattr("dbops.planner.costs.MAX_HELD_BYTES", 100)
    twin.check("SELECT * FROM sale WHERE customer > 6 ORDER BY customer, code DESC LIMIT 3", ordered=True)
    twin.check("SELECT customer, sum(amount) FROM sale GROUP BY 1 ORDER BY 1 LIMIT 3", ordered=True)
    twin.check("SELECT at FROM sale WHERE at < 30")


@pytest.mark.parametrize("value", [7, "7", 6.5, "x", b"7", None, 2**63 - 1])
def test_keys_may_be_arithmetic(twin, value):
    for condition in "id IN (?1, ?1 + 1)", "id = -(?1 * 2)", "id = ?1 / 0", "id = ?1 + 0.5 OR at = 5":
        sql = f"SELECT * FROM sale WHERE {condition}"
        assert "look up sale" in twin.cluster.explain(sql, (value,))
        twin.check(sql, (value,))
    twin.both("UPDATE sale SET amount = amount + 1 WHERE id IN (3 + 4, 9)")
    twin.check("SELECT * FROM sale WHERE id < 10")


def test_a_far_page_is_walked_if_that_is_cheaper(twin):
    ending = "FROM sale ORDER BY at LIMIT 5 OFFSET 600"
    for results, is_walked in ("at", True), ("*", False):
        assert ("through the index" in twin.cluster.explain(f"SELECT {results} {ending}")) == is_walked
        twin.check(f"SELECT {results} {ending}", ordered=True)
