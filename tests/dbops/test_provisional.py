"""Write sets that are shown to their leaders, or staged there. Slices are tiny here, so that small tables need many."""

import sqlite3
from random import Random

import pytest

import p2node
from dbops.executor import demands, updates
from dbops.storage import batches, layout, seen
from dbops.txn import slices
from tests.dbops.twin import Twin, canonical

SPLIT = "WITH (fragments = 2)"


@pytest.fixture(autouse=True)
def tiny_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 400)
    monkeypatch.setattr(batches, "BATCH_BYTES", 200)
    monkeypatch.setattr(updates, "_FEW_ROWS", 5)
    monkeypatch.setattr(demands, "_MAX_VALUES", 20)
    monkeypatch.setattr(seen, "MOST_IN_MEMORY", 10)


def leftovers(sim, addresses):
    """Rows of slices and overlays, and memos of them."""
    found = []
    for address in addresses:
        found += [memo for memo in sim.table(address, "db::memo") if memo[2] in ("staged", "settling")]
        store = sim._host(address).node.store.read()
        query = "SELECT number FROM stored_tables WHERE owner LIKE 'overlay %' OR owner != 'trash' AND table_id < 0"
        for (number,) in layout._directory(store, query, ()):
            found += store.execute(f"SELECT * FROM rows_{number}").fetchall()
    return found


def shop(nodes=3, seed=1, rows=60):
    twin = Twin(nodes, seed)
    twin.create("a (k INTEGER PRIMARY KEY, n INT, s TEXT)", SPLIT, [(k, k % 7, f"s{k}") for k in range(rows)])
    twin.create("b (k TEXT COLLATE NOCASE, j INT, u INT UNIQUE, n REAL, PRIMARY KEY (k, j))", SPLIT)
    twin.create("c (n INT, s TEXT)", SPLIT)
    twin.create("r (k INTEGER PRIMARY KEY, n INT)", "REPLICATED", [(k, k) for k in range(7)])
    twin.create("l (k INTEGER PRIMARY KEY, n INT)", "LOCAL")
    twin.both("CREATE INDEX by_n ON b (n)")
    twin.create("d (k INTEGER PRIMARY KEY, n INT, x DEFAULT 'x')", SPLIT, [(k, k % 7, k) for k in range(30)])
    twin.create("child (k INTEGER PRIMARY KEY, up REFERENCES parent ON DELETE CASCADE)", SPLIT)
    twin.create("parent (k INTEGER PRIMARY KEY)", SPLIT, [(k,) for k in range(40)])
    twin.both("CREATE TRIGGER noted AFTER DELETE ON child BEGIN INSERT INTO c VALUES (old.k % 7, 'gone'); END")
    twin.oracle.execute("PRAGMA foreign_keys = ON")
    return twin


WRITES = [
    "INSERT INTO a VALUES ({x}, {d}, 'new')",
    "REPLACE INTO a VALUES ({x}, {d}, 'again')",
    "INSERT INTO a SELECT k + {x}, n, s FROM a WHERE n < {d} AND k < 100",
    "INSERT OR IGNORE INTO a SELECT k + {d}, n + 1, s FROM a WHERE k < 100",
    "INSERT INTO a SELECT 500 + k / 2, n, s FROM a WHERE k < 60",
    "UPDATE a SET n = (n + {d}) % 7",
    "UPDATE a SET s = s || '{d}' WHERE n = {d}",
    "UPDATE a SET n = {d} WHERE k = {x}",
    "UPDATE a SET k = k + 1000 WHERE n = {d} AND k < 1000",
    "UPDATE a SET s = (SELECT count(*) FROM c WHERE c.n = a.n)",
    "UPDATE a SET n = abs(-9223372036854775807 - (k = {x})) % 7",
    "DELETE FROM a WHERE n = {d} AND k % 2",
    "DELETE FROM a WHERE k = {x}",
    "INSERT INTO b SELECT 'K' || n, k, k, n FROM a WHERE n != {d}",
    "INSERT OR REPLACE INTO b SELECT 'k' || n, k, k + {d}, {d} FROM a WHERE k < {x} ORDER BY k",
    "INSERT INTO b VALUES ('k{d}', {x}, {x}, 1)",
    "UPDATE b SET n = n + 1",
    "UPDATE b SET u = -u - 1 WHERE u >= 0 AND n <= {d}",
    "DELETE FROM b WHERE n > {d}",
    "DELETE FROM b WHERE k = 'k{d}'",
    "INSERT INTO c SELECT n, s FROM a WHERE n <= {d}",
    "INSERT INTO c VALUES ({d}, 'one')",
    "WITH i (v) AS (SELECT 1 UNION ALL SELECT v + 1 FROM i WHERE v < {x}) INSERT INTO c SELECT v % 7, v FROM i",
    "UPDATE c SET n = (n + 1) % 7",
    "DELETE FROM c WHERE n >= {d}",
    "UPDATE r SET n = n + 1 WHERE k <= {d}",
    "REPLACE INTO l SELECT k, n FROM a WHERE n = {d}",
    "DELETE FROM l WHERE n = {d}",
    "INSERT OR IGNORE INTO child SELECT k, k % (37 + {d}) FROM a",
    "DELETE FROM parent WHERE k % 7 = {d}",
    "INSERT OR IGNORE INTO parent SELECT k FROM a WHERE k < 45",
    "UPDATE d SET n = n + 1 WHERE k % 7 <= {d}",
    "UPDATE d SET n = 0 WHERE k = {d}",
    "UPDATE d SET x = k + {x}",
    "REPLACE INTO d (k, n) VALUES ({x}, {d})",
    "ALTER TABLE d ADD COLUMN x INT DEFAULT {d}",
    "ALTER TABLE d ADD COLUMN x TEXT DEFAULT {x}",
    "ALTER TABLE d DROP COLUMN x",
    "CREATE TABLE e AS SELECT * FROM d",
    "INSERT INTO e (k) SELECT k FROM a WHERE n < {d}",
    "DROP TABLE e",
    "DELETE FROM b",
    "INSERT INTO b SELECT 'by', k, k + 1000 * {d}, n FROM a ORDER BY n, s",
    "INSERT INTO c (s, n) SELECT s, n FROM a ORDER BY k",
    "UPDATE b SET u = u + 10000, n = (SELECT count(*) FROM r WHERE r.k < b.n) WHERE u < 10000 RETURNING j, n",
    "DELETE FROM a WHERE k > 300 RETURNING *",
    "DELETE FROM c",
    "UPDATE OR IGNORE b SET n = nullif(n + {d}, 3) WHERE j % 3 OR random() IS NULL",
    "DELETE FROM b WHERE j % 3 = {d} OR random() IS NULL",
    "INSERT INTO b SELECT 'all', k, k + 100 * {d}, n + 0.5 FROM a",
]
QUERIES = [
    "SELECT * FROM a WHERE k = {x}",
    "SELECT * FROM a ORDER BY n, k LIMIT 5",
    "SELECT n, count(*), sum(k) FROM a GROUP BY n",
    "SELECT * FROM b WHERE k = 'K{d}'",
    "SELECT * FROM b WHERE u = '{x}'",
    "SELECT * FROM b WHERE n = {d}",
    "SELECT a.k, b.u FROM a JOIN b ON b.j = a.k WHERE a.n = {d}",
    "SELECT r.n, count(*) FROM c JOIN r ON r.k = c.n GROUP BY 1",
    "SELECT count(*), sum(l.n) FROM l JOIN a USING (k)",
    "SELECT count(*), max(k) FROM l",
    "SELECT * FROM d WHERE k = {d}",
    "SELECT * FROM d",
    "SELECT * FROM e",
]
EVERYTHING = [f"SELECT * FROM {name}" for name in [*"abcdrl", "parent", "child"]]


def outcome(db, sql):
    try:
        cursor = db.execute(sql)
        return canonical(cursor.fetchall()), None if sql.startswith(("WITH", "CREATE")) else cursor.rowcount
    except (p2node.Error, sqlite3.Error) as error:
        return type(error).__name__


def compare(seed, strategy, steps):
    twin, random = shop(seed=seed), Random(seed)
    sim, oracle, savepoints = twin.cluster.sim, twin.oracle, 0
    db, other = sim.connect("n0", autocommit=True, strategy=strategy), sim.connect("n1", autocommit=True)
    for _ in range(steps):
        if not oracle.in_transaction:
            committed, savepoints = canonical(oracle.execute(EVERYTHING[0])), 0
        if (chance := random.random()) < 0.75:
            sql = random.choice(WRITES if chance < 0.45 else QUERIES + EVERYTHING)
        elif not oracle.in_transaction:
            sql = "BEGIN"
        elif chance < 0.84:
            sql, savepoints = f"SAVEPOINT s{savepoints}", savepoints + 1
        elif chance < 0.93 and savepoints:
            savepoints = random.randrange(savepoints) + 1
            sql = f"ROLLBACK TO s{savepoints - 1}"
        else:
            assert canonical(other.execute(EVERYTHING[0])) == committed
            sql = random.choice(["COMMIT", "COMMIT", "ROLLBACK"])
        sql = sql.format(x=random.randrange(90), d=random.randrange(7))
        assert outcome(db, sql) == outcome(oracle, sql), sql
    for each in db, oracle:
        each.commit()
    for sql in EVERYTHING:
        twin.check(sql)
    sim.run(2)
    assert leftovers(sim, twin.cluster.addresses) == []


@pytest.mark.parametrize(("seed", "strategy"), [(1, "auto"), (2, "rehash")])
def test_random_transactions_give_what_one_sqlite_does(seed, strategy):
    compare(seed, strategy, 120)


@pytest.mark.soak
@pytest.mark.parametrize("slice_bytes", [400, 4000, slices.SLICE_BYTES])
@pytest.mark.parametrize("seed", range(3, 7))
def test_many_random_transactions(seed, slice_bytes, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", slice_bytes)
    compare(seed, ["auto", "rehash", "distributed", "central"][seed % 4], 250)


def test_a_copy_that_runs_again_keeps_its_hidden_keys():
    db = shop().cluster.sim.connect("n0", strategy="distributed")
    db.execute("INSERT INTO c SELECT n, s FROM a")
    with pytest.raises(p2node.IntegrityError):  # To find out why, the transaction runs again.
        db.execute("INSERT INTO a SELECT k + 10, n, s FROM a")
    assert db.execute("SELECT count(*) FROM c").fetchall() == [(60,)]


def test_a_query_after_a_write_keeps_its_plan_and_its_rounds(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 2**19)
    sim, query = shop(rows=2000).cluster.sim, "SELECT n, count(*) FROM a GROUP BY n"

    def cost(db):
        began, sent = sim.now, sim.bytes
        return dict(db.execute(query)), round(sim.now - began, 4), sim.bytes - sent

    with sim.connect("n2") as db:
        plan = db.execute(f"EXPLAIN {query}").fetchall()
        db.execute("BEGIN")
        before, seconds, _ = cost(db)
        db.execute("INSERT INTO a VALUES (5000, 3, 'new')")
        after, later_seconds, size_bytes = cost(db)
        assert db.execute(f"EXPLAIN {query}").fetchall() == plan
    assert after == before | {3: before[3] + 1}
    assert later_seconds <= seconds and size_bytes < 3000


@pytest.mark.parametrize("column", ["k", "u"])
def test_a_wrong_guess_is_found_when_it_is_shown(column):
    twin = shop(rows=0)
    twin.both("INSERT INTO b VALUES ('k', 1, 1, 0)")
    row = "'K', 1, 2" if column == "k" else "'other', 1, 1"
    program = twin.cluster.sim.submit("n0", [f"INSERT INTO b VALUES ({row}, 5)", "SELECT sum(n) FROM b"])
    twin.cluster.sim.run(until=lambda: program.done)
    assert isinstance(program.error, p2node.IntegrityError)
    twin.check("SELECT * FROM b")


def test_the_rows_of_a_whole_table_write_stay_at_their_leaders(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 20_000)
    twin = Twin(3)
    rows = [(k, "x" * 300) for k in range(200)]
    twin.create("t (k INTEGER PRIMARY KEY, s)", "WITH (fragments = 3, replicas = 1)", rows)
    sim = twin.cluster.sim
    sim.run(1)
    sent = sim.bytes
    with sim.connect("n0") as db:
        assert db.execute("UPDATE t SET s = upper(s) || s").rowcount == 200
        assert db.execute("SELECT DISTINCT s FROM t").fetchall() == [("X" * 300 + "x" * 300,)]
    assert sim.bytes - sent < 200 * 300 / 2


def test_a_watch_gets_a_large_commit_whole():
    twin = shop()
    sim = twin.cluster.sim
    query = "SELECT count(*), sum(n) FROM a"
    watch = sim.connect("n1", autocommit=True).watch(query)
    ((_, before),) = watch.poll(1)
    twin.both("UPDATE a SET n = n + 100")
    assert sorted(watch.poll(5)) == [(-1, before), (1, twin.oracle.execute(query).fetchone())]
