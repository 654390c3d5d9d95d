import random
import sqlite3
from collections import Counter

import pytest

from p2node import Error, IntegrityError, OperationalError
from tests.dbops.twin import Cluster, Twin, canonical


class WriteTwin(Twin):
    def write(self, sql, parameters=(), many=False):
        """Returns the result, or None if both failed."""
        self.oracle.execute("BEGIN")
        try:
            cursor = (self.oracle.executemany if many else self.oracle.execute)(sql, parameters)
            rows = cursor.fetchall()
        except sqlite3.Error as expected:
            self.oracle.rollback()
            with pytest.raises(Error) as failure:
                (self.cluster.many if many else self.cluster.sql)(sql, parameters)
            assert type(failure.value).__name__ == type(expected).__name__, (sql, parameters)
            return None
        self.oracle.commit()
        result = (self.cluster.many if many else self.cluster.sql)(sql, parameters)
        assert (result.changed, canonical(result.rows)) == (cursor.rowcount, canonical(rows)), (sql, parameters)
        assert result.names == (cursor.description and [column[0] for column in cursor.description])
        return result


@pytest.fixture
def twin():
    twin = WriteTwin()
    twin.create("t (k INTEGER PRIMARY KEY, v NOT NULL DEFAULT 0 CHECK (v < 1000))", rows=[(k, k) for k in range(200)])
    return twin


TABLES = [
    ("(k INTEGER PRIMARY KEY, g TEXT, v)", ""),
    ("(k INTEGER PRIMARY KEY AUTOINCREMENT, g TEXT NOT NULL DEFAULT 'd', v CHECK (v != 7))", "REPLICATED"),
    ("(k INTEGER, g, v REAL, PRIMARY KEY (k DESC) ON CONFLICT REPLACE)", "WITH (fragments = 16)"),
    ("(k INTEGER PRIMARY KEY ASC ON CONFLICT IGNORE, g, v, twice AS (v * 2))", "LOCAL"),
    ("(k INT PRIMARY KEY, g TEXT, v ANY, size INT AS (length(g)) STORED) STRICT", ""),
    ("(k TEXT COLLATE NOCASE PRIMARY KEY, g, v NUMERIC) WITHOUT ROWID", ""),
    ("(k REAL, g TEXT COLLATE RTRIM NOT NULL, v, PRIMARY KEY (g, k))", "PARTITION BY HASH (g)"),
    ("(k PRIMARY KEY, g, v UNIQUE)", ""),
    ("(k, g, v)", ""),
    ("(k, g, v, rowid DEFAULT 4)", "LOCAL"),
    ("(k INT, g TEXT COLLATE NOCASE, v)", "PARTITION BY HASH (g)"),
    ("(k INTEGER PRIMARY KEY, g TEXT UNIQUE, v)", "PARTITION BY RANGE (k)"),
    ("(k REAL, g TEXT COLLATE NOCASE NOT NULL, v, PRIMARY KEY (g, k))", "PARTITION BY RANGE (g, k)"),
    ("(k INT UNIQUE, g, v, half AS (v / 2))", "PARTITION BY HASH (half)"),
    ("(k INT, g TEXT NOT NULL, v, PRIMARY KEY (g, k), UNIQUE (g, v))", "PARTITION BY HASH (g)"),
    ("(k INTEGER PRIMARY KEY, g, v UNIQUE)", "REPLICATED"),
]
ROW = "(:k, :g, :v)"
WRITES = [
    f"INSERT INTO t (k, g, v) VALUES {ROW}",
    f"INSERT INTO t (k, g, v) VALUES {ROW}, (:j, 'b', 1) RETURNING *",
    f"INSERT OR FAIL INTO t (k, g, v) VALUES (:j, 'a', 0), {ROW}",
    f"INSERT OR ROLLBACK INTO t (k, g, v) VALUES (:j, 'a', 0), {ROW}",
    f"INSERT OR IGNORE INTO t (k, g, v) VALUES {ROW}, (:j, :g, 2) RETURNING k, v",
    f"REPLACE INTO t (k, g, v) VALUES {ROW}, (:j, :g, 3)",
    f"INSERT INTO t (k, g, v) VALUES {ROW} ON CONFLICT DO NOTHING",
    f"INSERT INTO t (k, g, v) VALUES {ROW} ON CONFLICT DO UPDATE SET v = :j",
    f"INSERT OR IGNORE INTO t (k, g, v) VALUES {ROW}, (:k, :g, :j)",
    f"INSERT INTO t (k, g, v) VALUES {ROW}, (:j, :g, 4) ON CONFLICT DO UPDATE SET v = v + excluded.v RETURNING v",
    f"INSERT INTO t (k, g, v) VALUES {ROW} ON CONFLICT DO UPDATE SET k = :j WHERE v > 1",
    f"INSERT INTO t (k, g, v) VALUES {ROW} ON CONFLICT DO UPDATE SET v = (SELECT count(*) FROM t)",
    "INSERT INTO t (k, g, v) VALUES (:k, :g, (SELECT count(*) FROM t))",
    "INSERT OR IGNORE INTO t (k, g, v) SELECT n + :j, :g || n, n + :j + 20 FROM other WHERE n < 3",
    "INSERT INTO t (k, g, v) SELECT :j, g, 30 + :j FROM t WHERE k = :k ORDER BY g COLLATE BINARY, typeof(g) LIMIT 1",
    "WITH new (k) AS (VALUES (:k)) INSERT INTO t (k, g, v) SELECT k, :g, :v FROM new",
    "UPDATE t SET v = :v WHERE k = :k",
    "UPDATE t SET v = v * 1.0 WHERE k = :k AND g = :g RETURNING *",
    "UPDATE t SET v = -abs(v) WHERE k IN (:k, :j) OR g = :g",
    "UPDATE t AS x SET g = :g WHERE x.k = :k",
    "UPDATE t SET g = upper(g) WHERE g = :g AND k = :k",
    "UPDATE t SET k = :j WHERE k = :k AND g = :g",
    "UPDATE OR REPLACE t SET k = :j WHERE k = :k AND g = :g",
    "UPDATE OR IGNORE t SET k = :j, v = :v WHERE k = :k AND g = :g",
    "UPDATE t SET v = n + 50 FROM other WHERE other.n = t.k AND n = :j",
    "UPDATE t SET v = (SELECT count(*) FROM t AS u WHERE u.g = t.g) WHERE k = :k AND g = :g",
    "UPDATE t SET v = abs(-9223372036854775807 - 1) WHERE k = :k",
    "DELETE FROM t WHERE k = :k RETURNING *",
    "DELETE FROM t WHERE g = :g AND v > 2",
    "DELETE FROM t WHERE k IN (SELECT n FROM other WHERE n > :j)",
    "WITH most AS (SELECT max(v) AS v FROM t) DELETE FROM t WHERE v = (SELECT v FROM most)",
]


# A quick run gives each table a short turn, and every other one an index.
RUNS = [(*table, number % 2 == 1, number, 60) for number, table in enumerate(TABLES)] + [
    pytest.param(*table, is_indexed, seed, 250, marks=pytest.mark.soak)
    for table in TABLES
    for is_indexed in (False, True)
    for seed in range(1, 10)
]


@pytest.mark.parametrize(("columns", "placement", "is_indexed", "seed", "turns"), RUNS)
def test_random_writes_match_sqlite(columns, placement, is_indexed, seed, turns):
    twin, rng = WriteTwin(seed=seed), random.Random(seed)
    twin.create(f"t {columns}", placement)
    twin.create("other (n INTEGER PRIMARY KEY)", rows=[(n,) for n in range(8)])
    if is_indexed:
        twin.both("CREATE INDEX by_v ON t (v, g)")

    def parameters():
        k = rng.choice([int, int, float, str])(rng.randrange(10)) if rng.random() < 0.9 else rng.choice("xX")
        g, v = rng.choice(["a", "A", "a ", "b"]), rng.choice([None, 1, 1.0, "2", b"", *range(9)])
        return {"k": k, "j": rng.randrange(10), "g": g, "v": v}

    outcomes, watch = [], twin.cluster.sim.connect("n1").watch("SELECT * FROM t")
    for _ in range(turns):
        sql = rng.choice(WRITES)
        if rng.random() < 0.25 and "RETURNING" not in sql:
            outcomes.append(twin.write(sql, [parameters() for _ in range(rng.randrange(4))], many=True))
        else:
            outcomes.append(twin.write(sql, parameters()))
        twin.check("SELECT * FROM t")
        if is_indexed:
            twin.check("SELECT * FROM t WHERE v = :v", parameters())
    watched = Counter()
    while change := watch.poll(1):  # It follows the log's old and new rows, so those must be exact.
        for diff, row in change:
            watched[canonical([row])[0]] += diff
    assert watched == Counter(canonical(twin.oracle.execute("SELECT * FROM t")))
    for address in twin.cluster.addresses:  # Every copy has applied the same changes.
        twin.check("SELECT * FROM t", at=address, reads="stale")
    assert sum(bool(outcome and outcome.changed > 0) for outcome in outcomes) > 0.16 * turns


def test_a_clash_with_a_row_that_will_be_skipped_is_no_error(twin):
    twin.create("u (k PRIMARY KEY, v UNIQUE)", rows=[(1, 1)])
    assert twin.write("INSERT INTO u VALUES (1, 5), (2, 5) ON CONFLICT (k) DO NOTHING")


def test_a_plain_insert_reads_nothing(twin):
    for k in range(500, 506):
        result = twin.write("INSERT INTO t VALUES (?, 1)", (k,))
        assert result.round_trips <= 2 and result.last_key == k  # To the leader, and from there to its followers.
    few, many = ([(k,) for k in keys] for keys in (range(900, 920), range(1000, 2000)))
    few, many = (twin.write("INSERT INTO t VALUES (?, 1)", rows, many=True) for rows in (few, many))
    assert few.round_trips <= 4  # Prepare, and decide.
    assert many.bytes < 1000 * 40  # No lock for each key.


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t VALUES (5, 1)",
        "REPLACE INTO t VALUES (5, 1)",
        "INSERT INTO t VALUES (5, 1) ON CONFLICT DO UPDATE SET v = 2",
        "INSERT INTO t VALUES (5, NULL) ON CONFLICT DO UPDATE SET v = 2",
        "UPDATE t SET v = 1 WHERE k = 5",
        "UPDATE t SET k = 500 WHERE k = 5",
        "UPDATE t SET k = 6 WHERE k = 5",
        "DELETE FROM t WHERE k IN (5, 6)",
    ],
)
def test_a_keyed_write_locks_only_keys(twin, sql):
    with twin.cluster.sim.connect("n1") as older:
        older.execute("BEGIN")
        for k in range(100, 112):  # Some are in each fragment.
            older.execute("UPDATE t SET v = v WHERE k = ?", (k,))
        began = twin.cluster.sim.now
        twin.write(sql)
        assert twin.cluster.sim.now - began < 0.5
    twin.check("SELECT * FROM t")


@pytest.mark.parametrize(
    ("key", "sql"),
    [
        (500, "INSERT INTO t VALUES (500, 1)"),
        (500, "INSERT INTO t SELECT k + 400, v FROM t WHERE k = 100"),
        (500, "UPDATE t SET k = 500 WHERE k = 5"),
        (5, "UPDATE t SET k = 500 WHERE k = 5"),
        (5, "REPLACE INTO t VALUES (5, 1)"),
        (5, "INSERT INTO t VALUES (5, 1) ON CONFLICT DO UPDATE SET v = 2"),
        (5, "UPDATE t SET v = 1 WHERE k = 5"),
        (5, "UPDATE t SET v = 1 WHERE v = 5"),
        (5, "DELETE FROM t"),
    ],
)
def test_a_write_locks_each_row_that_it_changes(twin, key, sql):
    twin.create("other (k)")
    sim = twin.cluster.sim
    with sim.connect("n1") as older:
        older.execute("INSERT INTO other VALUES (1)")  # One that has only read would let go of its locks.
        older.execute("SELECT * FROM t WHERE k = ?", (key,))
        write = sim.submit("n0", sql)
        assert not sim.run(1, until=lambda: write.done)
        older.rollback()
    assert sim.run(1, until=lambda: write.done) and not write.error


def test_a_filtered_write_fetches_only_its_rows(twin):
    twin.create("wide (k INTEGER PRIMARY KEY, v, text)", rows=[(k, k, "x" * 1000) for k in range(200)])
    twin.cluster.sim.run(1)
    assert twin.write("UPDATE wide SET v = 0 WHERE v > 196").bytes < 30_000


@pytest.mark.parametrize("sql", ["UPDATE t SET v = v + 999 WHERE k = 5", "INSERT INTO t VALUES (5, 1)"])
def test_an_error_that_rests_on_rows_waits_for_them_to_be_confirmed(twin, sql):
    assert twin.write(sql) is None
    sim = twin.cluster.sim
    sim.partition(*twin.cluster.addresses)
    for pending in [sim.submit(address, sql) for address in twin.cluster.addresses]:  # One of them led the row.
        sim.run(until=lambda pending=pending: pending.done)
        assert isinstance(pending.error, OperationalError)


def test_a_dry_run_that_fails_for_lack_of_rows_is_not_the_last_word(twin):
    assert twin.write("INSERT INTO t VALUES (5, 999), (5, 1) ON CONFLICT DO UPDATE SET v = v + 1")
    twin.check("SELECT * FROM t")


def test_a_long_statement_starts_again_as_work(twin):
    count = "WITH RECURSIVE n (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n LIMIT 20000)"
    result = twin.write(f"INSERT OR IGNORE INTO t {count} SELECT i, 1 FROM n RETURNING k, printf('%20d', k)")
    assert len(result.rows) == 19_900
    assert twin.write(f"UPDATE t SET v = ({count} SELECT count(*) / 100 FROM n) WHERE k = 5")
    twin.check("SELECT * FROM t")


def test_an_endless_write_ends_and_changes_nothing(twin):
    endless = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    with pytest.raises(Error, match="timeout"):
        twin.cluster.sql(f"UPDATE t SET v = ({endless}) WHERE k = 5", timeout=0.05)
    twin.check("SELECT * FROM t")


@pytest.mark.parametrize("key", ["k INTEGER PRIMARY KEY, v", "k INTEGER, v, CONSTRAINT c PRIMARY KEY (k)", "k, v"])
def test_generated_keys_are_unique_across_nodes_at_one_instant(key):
    cluster = Cluster()
    cluster.sql(f"CREATE TABLE t ({key}) REPLICATED")
    insert = [("INSERT INTO t (v) VALUES (?)", [(0,)] * 1500)]
    writers = [cluster.sim.submit(address, insert) for address in cluster.addresses * 2]
    cluster.sim.run(until=lambda: all(each.done for each in writers))
    assert [each.error for each in writers] == [None] * 6
    assert cluster.sql("SELECT count(*), coalesce(max(k), 0) < 1 << 53 FROM t").rows == [(9000, 1)]


def test_a_generated_key_is_reported_and_ascends():
    cluster = Cluster()
    cluster.sql("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    results = [cluster.sql("INSERT INTO t VALUES (NULL, ?) RETURNING k", (v,)) for v in range(20)]
    reported = [result.last_key for result in results]
    assert [result.rows for result in results] == [[(k,)] for k in reported]
    assert cluster.sql("SELECT k FROM t ORDER BY k").rows == [(k,) for k in reported]
    assert cluster.sql("INSERT OR IGNORE INTO t VALUES (?, 0)", reported[:1]).last_key is None
    assert cluster.sql("REPLACE INTO t (v) VALUES (0)").last_key > reported[-1]


@pytest.mark.parametrize("sql", ["INSERT OR IGNORE INTO p VALUES (NULL, 1)", "UPDATE p SET b = NULL"])
def test_null_in_a_primary_key_is_refused(twin, sql):
    twin.create("p (a, b, PRIMARY KEY (a, b))", rows=[(1, 1)])
    with pytest.raises(IntegrityError, match=r"NOT NULL constraint failed: p\."):
        twin.cluster.sql(sql)


def test_a_local_write_touches_only_its_own_node():
    cluster = Cluster()
    cluster.sql("CREATE TABLE t (k INTEGER PRIMARY KEY, v) LOCAL")
    for address in cluster.addresses:
        cluster.sql("INSERT INTO t VALUES (1, 0)", at=address)
    assert cluster.sql("UPDATE t SET v = _node RETURNING v", at="n1").rows == [("n1",)]
    assert cluster.sql("DELETE FROM t WHERE _node = 'n1'", at="n2").changed == 0
    assert cluster.sql("DELETE FROM t", at="n2").changed == 1
    assert cluster.sql("SELECT v, _node FROM t ORDER BY 2").rows == [(0, "n0"), ("n1", "n1")]


def test_executemany_drops_what_it_returns(twin):
    result = twin.cluster.many("UPDATE t SET v = 0 WHERE k < ? RETURNING k", [(2,), (3,)])
    assert (result.changed, result.names) == (5, None)


@pytest.mark.parametrize("parameters", [(), (1, 2), (2**63,), ("\ud800",), ([],), {"k": 1}])
@pytest.mark.parametrize("sql", ["INSERT INTO t VALUES (500, ?)", "DELETE FROM t WHERE k = ?"])
def test_bad_parameters_change_nothing(twin, sql, parameters):
    with pytest.raises(Error):
        twin.cluster.many(sql, [(1,), parameters])
    twin.check("SELECT * FROM t")


def test_replace_reads_nothing_first(twin):
    twin.cluster.sim.run(0.1)  # The commit that filled the table still holds its locks.
    assert all(twin.write("INSERT OR REPLACE INTO t VALUES (?, 1)", (k,)).round_trips <= 2 for k in (5, 6, 7, 900))
    twin.check("SELECT * FROM t")
