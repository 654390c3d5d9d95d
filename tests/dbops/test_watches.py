"""Continuous queries on simulated nodes, beside one SQLite."""

import random
from collections import Counter

import pytest

import p2node
from dbops.watches import journals
from tests.dbops.clusters import cluster
from tests.dbops.twin import canonical
from tests.support import one_sqlite

INCREMENTAL = """
SELECT * FROM sale WHERE amount > 3
SELECT DISTINCT lower(city) FROM shop
SELECT count(*), sum(amount), avg(amount), min(amount), count(DISTINCT amount) FROM sale
SELECT lower(city), total(amount), max(amount) FILTER (WHERE shop > 2) FROM sale JOIN shop s ON s.id=shop GROUP BY city
SELECT shop % 3, sum(DISTINCT amount) FROM sale GROUP BY 1 HAVING count(*) > 2
SELECT a.id, b.id FROM sale a JOIN sale b ON a.shop = b.shop AND a.amount < b.amount
SELECT id, amount FROM sale ORDER BY amount DESC NULLS FIRST, id LIMIT 3 OFFSET 1
SELECT twice, count(*) FROM doubled GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 2
SELECT id, shop FROM sale WHERE amount > 3 AND shop < 4
""".strip().splitlines()
AGAIN = """
SELECT id FROM shop s WHERE NOT EXISTS (SELECT 1 FROM sale WHERE shop = s.id)
SELECT s.id, count(amount) FROM shop s LEFT JOIN sale ON s.id = shop GROUP BY 1
""".strip().splitlines()


class Copy:
    def __init__(self, db, sql):
        self.sql, self.watch, self.rows = sql, db.watch(sql), Counter()

    def take(self, timeout):
        changes = self.watch.poll(timeout)
        for diff, row in changes:
            self.rows[repr(row), row] += diff  # Python takes 1 and 1.0 for the same.
        assert min(self.rows.values(), default=0) >= 0
        return changes

    @property
    def state(self):
        return canonical(row for _, row in self.rows.elements())

    def catch_up(self):
        while self.take(0.05):
            pass
        return self.state


class Shop:
    def __init__(self, placement="", seed=1):
        (self.sim, self.db), self.oracle = cluster(4, seed), one_sqlite()
        self.rng = random.Random(seed)
        self.both("CREATE TABLE shop (id INTEGER PRIMARY KEY, city TEXT COLLATE NOCASE)")
        self.both("CREATE TABLE sale (id INTEGER PRIMARY KEY, shop INT, amount)", placement)
        self.both("CREATE VIEW doubled AS SELECT amount * 2 AS twice FROM sale WHERE shop > 0")
        self.trade(20)

    def both(self, sql, placement=""):
        self.db.execute(f"{sql} {placement}")
        self.oracle.execute(sql)

    def trade(self, count):
        for _ in range(count):
            key, shop, pick = self.rng.randrange(20), self.rng.randrange(6), self.rng.choice
            self.both(
                pick(
                    [
                        *[f"REPLACE INTO sale VALUES ({key}, {shop}, {pick(['NULL', 1, 5, 0.1, 2.5, repr('7')])})"] * 3,
                        f"DELETE FROM sale WHERE id BETWEEN {key} AND {key + 1}",
                        f"REPLACE INTO shop VALUES ({shop}, '{pick('aAb')}')",
                    ]
                )
            )

    def check(self, copies, wait_s=2):
        self.sim.run(wait_s)
        for copy in copies:
            assert copy.catch_up() == canonical(self.oracle.execute(copy.sql)), copy.sql


@pytest.mark.parametrize("placement", ["", "LOCAL"])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 30))])
def test_copies_stay_exact_through_joins_and_crashes(placement, seed):
    shop = Shop(placement, seed)
    copies = [Copy(shop.sim.connect("n1"), sql) for sql in INCREMENTAL + AGAIN]
    ways = dict(shop.db.execute("SELECT sql, runs FROM p2_streams"))
    assert [ways[sql] for sql in INCREMENTAL + AGAIN] == ["incrementally"] * len(INCREMENTAL) + ["again"] * len(AGAIN)
    for _ in range(3):
        shop.trade(10)
        shop.check(copies)
    for disturb in lambda: shop.sim.add("n4", join="n0"), lambda: shop.sim.crash("n2"):
        disturb()
        shop.trade(15)
        shop.check(copies, wait_s=20)


def test_no_change_shows_part_of_a_transaction():
    sim, db = cluster(4)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) PARTITION BY RANGE (k)")
    db.executemany("INSERT INTO t VALUES (?, 1)", [(k,) for k in range(2000)])
    watch, rng = db.watch("SELECT sum(v), count(*) FROM t"), random.Random(1)
    assert watch.poll(1) == [(1, (2000, 2000))]
    for _ in range(100):  # Meanwhile the table is split and spread.
        one, other = rng.sample(range(2000), 2)
        sim.submit(f"n{one % 4}", "UPDATE t SET v = v + iif(k = ?1, 1, -1) WHERE k IN (?1, ?2)", (one, other))
        assert watch.poll(0.1) == []


def test_streams_are_shared_and_stop():
    shop = Shop()
    join = "FROM sale JOIN shop s ON s.id = shop"
    texts = [f"SELECT city, amount {join}", f"select city, amount {join.upper()} /* too */"]
    copies = [
        Copy(shop.sim.connect(f"n{n}"), sql) for n, sql in enumerate([*texts, f"SELECT count(*) {join} AND amount > 1"])
    ]
    query = "SELECT feeds_from, subscribers FROM p2_streams ORDER BY 1"
    assert shop.db.execute(query).fetchall() == [(None, 3), (texts[0], 1)]
    shop.trade(20)
    shop.check(copies)
    for copy in copies:
        copy.watch.close()
    shop.sim.run(1)
    assert shop.db.execute(query).fetchall() == []


def test_a_silent_member_is_named_and_its_rows_stay():
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (v) LOCAL")
    for name in "n0", "n1", "n2":
        sim.connect(name, autocommit=True).execute("INSERT INTO t VALUES (1)")
    watch = db.watch("SELECT count(*) FROM t")
    assert watch.poll(1) == [(1, (3,))]
    for silent in "n1", "n2":
        sim.crash(silent)
        assert watch.poll(20) == [] and list(watch.missed) == [silent]
        sim.restart(silent)
        assert watch.poll(20) == [] and not watch.missed


@pytest.mark.parametrize(
    "sql", ["", "CREATE TABLE z (a)", "EXPLAIN SELECT 1", "selct 1", "WITH c AS (SELECT 1) DELETE FROM t"]
)
def test_only_a_select_can_be_watched(sql):
    _, db = cluster(1)
    db.execute("CREATE TABLE t (v)")
    with pytest.raises(p2node.ProgrammingError, match="only a SELECT"):
        db.watch(sql)


def test_a_dropped_table_and_a_slow_reader_end_the_watch(monkeypatch):
    monkeypatch.setattr(journals, "MAX_BEHIND_BYTES", 5000)
    shop = Shop()
    slow, quick = (shop.sim.connect("n1").watch("SELECT * FROM sale") for _ in range(2))
    for _ in range(40):
        shop.trade(2)
        quick.poll(0.3)
    with pytest.raises(p2node.OperationalError, match="fell behind"):
        list(slow)
    shop.db.execute("DROP TABLE sale")
    with pytest.raises(p2node.OperationalError, match="no such table"):
        list(quick)


def test_the_clock_and_the_first_result():
    shop = Shop()
    ticking = shop.db.watch("SELECT unixepoch('now')", initial=False, every=1)
    assert all(ticking.poll(1.5) for _ in range(3))
    first = shop.db.watch("SELECT * FROM shop")
    shop.both("INSERT INTO shop VALUES (77, 'x')")
    assert shop.db.watch("SELECT * FROM shop", initial=False).poll(1) == [] and first.poll(1)


def test_a_rule_can_subscribe():
    shop = Shop()
    db = shop.sim.connect("n2")
    db.send("subscribe", db.node, db.address, 7, "SELECT id FROM shop WHERE id > ?", [50])
    assert db.receive(5).fields[1:] == (7, (), True)
    shop.both("INSERT INTO shop VALUES (77, 'x')")
    assert db.receive(5).fields[2] == ((1, (77,)),)
    db.send("subscribe", db.node, db.address, 8, "DELETE FROM shop", [])
    assert db.receive(5).fields[2] == "invalid: only a SELECT can be watched, not DELETE"


def test_watches_have_limits():
    _, db = cluster(1, defines={"MAX_WATCHES": 2})
    with pytest.raises(p2node.ProgrammingError, match="limit of 256 KiB"):
        db.watch("SELECT 1 IN (" + "1," * 2**17 + "1)")
    first, _ = db.watch("SELECT 1"), db.watch("SELECT 2")
    with pytest.raises(p2node.Unavailable, match="limit of 2 watches"):
        db.watch("SELECT 3")
    first.close()
    assert db.watch("SELECT 3").poll(1) == [(1, (3,))]
