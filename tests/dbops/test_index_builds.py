"""What others see of an index that is not finished, or never will be."""

import pytest

import p2node
from dbops.ddl import index_borders, index_builds, index_runs
from dbops.ddl import index_builds as building
from dbops.executor import updates
from dbops.model.packing import pack
from dbops.txn import slices
from tests.dbops.clusters import cluster, settle

UNIQUE = "CREATE UNIQUE INDEX i ON t (v)"


@pytest.fixture
def table():
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(10)])
    return sim, db


def indexes(db):
    listed = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'index'")]
    assert sorted(row[1] for row in db.execute("PRAGMA index_list(t)")) == sorted(listed)
    return listed


def test_an_entry_over_the_limit_is_refused(table, monkeypatch):
    _, db = table
    monkeypatch.setattr("dbops.txn.index_entries.MAX_ROW_BYTES", 1500)
    db.execute("UPDATE t SET v = zeroblob(1000) WHERE k = 3")
    with pytest.raises(p2node.DataError, match="an entry of an index on t is over the limit"):
        db.execute("CREATE INDEX i ON t (v)")
    assert indexes(db) == []


def start(sim, sql):
    builder = sim.connect("n2", autocommit=True)
    builder.send("p2Execute", builder.node, builder.address, 900, sql, pack([()]), False, 600, ())
    return lambda: builder.send("p2Cancel", builder.node, builder.address, 900)


def held_up(sim):
    """Starts a build that cannot finish, and returns what ends it."""
    holder = sim.connect("n1")
    holder.execute("UPDATE t SET v = -1 WHERE k = 9")
    cancel = start(sim, UNIQUE)
    sim.run(1)
    return lambda: (cancel(), holder.rollback())


@pytest.mark.parametrize(
    "retry", [UNIQUE, "CREATE UNIQUE INDEX IF NOT EXISTS i ON t (v)", UNIQUE.replace(" i ", " j ")]
)
def test_a_build_that_timed_out_can_be_repeated_at_once(table, retry):
    sim, db = table
    holder = sim.connect("n1")
    holder.execute("UPDATE t SET v = -1 WHERE k = 9")
    with pytest.raises(p2node.Unavailable, match="nothing changed"):
        sim.connect("n0", timeout=2).execute(UNIQUE)
    holder.commit()
    assert not indexes(db)
    db.execute(retry)
    sim.run(40)
    assert len(indexes(db)) == 1
    with pytest.raises(p2node.IntegrityError):
        db.execute("INSERT INTO t VALUES (50, 0)")


def test_an_unfinished_index_is_not_listed_and_does_not_keep_its_name(table):
    sim, db = table
    db.execute("CREATE TABLE other (v)")
    end = held_up(sim)
    assert not indexes(db)
    assert "entering rows in a new index" in str(db.execute("SELECT sql FROM p2_queries").fetchall())
    rival = sim.submit("n0", "CREATE INDEX IF NOT EXISTS i ON other (v)")
    sim.run(1)
    end()
    sim.run(until=lambda: rival.done)
    assert db.execute("SELECT tbl_name FROM sqlite_master WHERE name = 'i'").fetchall() == [("other",)]


def test_a_build_that_is_interrupted_at_any_moment_leaves_nothing(table):
    sim, db = table
    for moment in range(0, 60, 2):
        cancel = start(sim, UNIQUE)
        sim.run(moment / 1000)
        cancel()
        sim.run(0.5)
        if indexes(db):
            db.execute("DROP INDEX i")
        started = sim.now
        db.execute("INSERT INTO t VALUES (50, 0), (51, 0)")
        assert sim.now - started < 3
        db.execute("DELETE FROM t WHERE k >= 50")


@pytest.mark.parametrize("verb", ["INSERT", "INSERT OR IGNORE", "REPLACE"])
def test_a_write_is_not_judged_by_an_index_that_comes_to_nothing(table, verb):
    sim, db = table
    end = held_up(sim)
    first = sim.submit("n0", "INSERT INTO t VALUES (50, 50)")
    sim.run(1)
    second = sim.submit("n0", f"{verb} INTO t VALUES (51, 50)")
    sim.run(1)
    end()
    sim.run(until=lambda: first.done and second.done)
    assert db.execute("SELECT k FROM t WHERE v = 50 ORDER BY k").fetchall() == [(50,), (51,)]


def test_a_build_that_is_bound_to_fail_never_starts(table):
    sim, db = table
    db.execute("INSERT INTO t VALUES (50, 0)")
    changes = sim.watch("db::build")
    with pytest.raises(p2node.IntegrityError, match=r"UNIQUE constraint failed: t\.v"):
        db.execute(UNIQUE)
    assert not changes


@pytest.mark.parametrize(
    ("values", "clashes"), [("(1), (2), (1)", True), ("(1), (NULL), (NULL)", False), ("(1)", False)]
)
def test_a_build_finds_duplicates_that_came_after_its_first_look(monkeypatch, values, clashes):
    monkeypatch.setattr(building, "refuse_duplicates", lambda *_: iter(()))
    sim, db = cluster(2)
    db.execute("CREATE TABLE t (v)")
    db.execute(f"INSERT INTO t VALUES (0), (9), {values}")
    build = sim.submit("n1", UNIQUE)
    sim.run(until=lambda: build.done)
    assert (isinstance(build.error, p2node.IntegrityError), bool(indexes(db))) == (clashes, not clashes)


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(index_builds, "_LONG_RUN_ROWS", 12)
    monkeypatch.setattr(index_builds, "_SHORT_RUN_ROWS", 4)
    monkeypatch.setattr(slices, "SLICE_ROWS", 12)
    monkeypatch.setattr(index_runs, "PIECE_ROWS", 4)
    monkeypatch.setattr(index_runs, "_BOUND_BYTES", 3)
    monkeypatch.setattr(index_borders, "_LEAST_ENTRIES", 15)


def stored_entries(db):
    """Through the one way in which a user meets every entry: each keeps its values from being taken."""
    return [v for v in range(-5, 130) if db.execute("INSERT OR IGNORE INTO t (v) VALUES (?)", (v,)).rowcount == 0]


@pytest.mark.parametrize(
    ("definition", "index"),
    [
        ("(k INTEGER PRIMARY KEY, v)", "(v)"),
        ("(k, v)", "(v + 0) WHERE v NOT NULL"),
        ("(k TEXT PRIMARY KEY DEFAULT (random()), v) PARTITION BY RANGE (k)", "(v)"),
    ],
)
def test_writes_go_on_while_runs_are_entered(short_runs, definition, index):
    sim, db = cluster(3)
    db.execute(f"CREATE TABLE t {definition}")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k - 9, k * 37 % 120) for k in range(120)])
    commits = sim.watch("db::commitAll")
    build = sim.submit("n1", f"CREATE UNIQUE INDEX i ON t {index}")
    sim.run(until=lambda: len(commits) > 1)
    writes = ["DELETE FROM t WHERE v > 110", "UPDATE t SET v = -2 WHERE v = 105", "INSERT INTO t VALUES (500, 119)"]
    for sql in writes:
        db.execute(sql)
    assert not build.done
    sim.run(until=lambda: build.done)
    assert build.error is None
    assert stored_entries(db) == [-2, *range(105), *range(106, 111), 119]


@pytest.mark.parametrize("write", ["DELETE FROM t", "DELETE FROM t WHERE k % 9", "UPDATE t SET v = v + 1000"])
def test_a_write_of_the_whole_table_goes_on_too(short_runs, monkeypatch, write):
    monkeypatch.setattr(updates, "_SMALL_SHARE", 2**20)
    monkeypatch.setattr(updates, "_FEW_ROWS", 1)
    monkeypatch.setattr(index_builds, "_LONG_RUN_ROWS", 4)
    sim, db = cluster(2)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(120)])
    commits = sim.watch("db::commitAll")
    build = sim.submit("n1", "CREATE INDEX i ON t (v)")
    sim.run(until=lambda: len(commits) > 1)
    db.execute(write)
    assert not build.done
    sim.run(until=lambda: build.done)
    db.executemany("INSERT OR IGNORE INTO t VALUES (?, 500)", [(k,) for k in range(120)])
    sim.run(1)
    counts = "SELECT table_name, sum(rows) FROM p2_replicas WHERE table_name GLOB 't*' AND role = 'leader' GROUP BY 1"
    assert db.execute(counts).fetchall() == [("t", 120), ("t(v)", 120)]


@pytest.mark.parametrize("width", [1, 300])
def test_a_transaction_indexes_its_own_rows_with_the_stored_ones(short_runs, width):
    _, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(60)])
    index = f"CREATE UNIQUE INDEX i ON t (printf('%{width}d', v))"
    db.executescript(f"BEGIN; DELETE FROM t WHERE v < 9; INSERT INTO t VALUES (99, 99); {index}; COMMIT")
    assert db.execute("SELECT count(*) FROM p2_fragments WHERE contents = 't(i)'").fetchone() > (1,)
    assert stored_entries(db) == [*range(9, 60), 99]


def test_a_build_that_makes_progress_outlasts_the_default_timeout(short_runs):
    sim, db = cluster(2, latency=0.4)
    sim.run(10)
    settle(sim, "n0")
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 1)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(300)])
    builder, started, seen = sim.connect("n0", autocommit=True), sim.now, []
    builder._session.on_progress = seen.append
    builder.execute(UNIQUE)
    assert sim.now - started > 35 and max(each.rows for each in seen if each.phase == "indexing") > 250
