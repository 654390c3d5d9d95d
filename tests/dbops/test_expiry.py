"""ttl and ttl_column."""

import pytest

import p2node
from dbops.expiry import probes
from dbops.storage.times import seconds_of
from dbops.txn import edits
from tests.dbops.clusters import cluster
from tests.support import one_sqlite

TIMES = {
    **{5: 5, 2.5: 2.5, -1: -1, 9e999: 9e999, "1970-01-02": 86400, "1970-01-01 00:01": 60, "1970-01-01T00:00:07Z": 7},
    **{"1970-01-01 00:00:01.25": 1.25, "1970-01-01T02:00:01.5+02:00": 1.5, "1970-01-01 00:00-01:00": 3600},
    **{2440587.5: 0, 2440588: 43200, 2440586.5: -86400, 1_700_000_000: 1_700_000_000, 1_000_000: 1_000_000},
    **dict.fromkeys([None, "now", "NOW", "now\0", "subsec", "", "5", "00:01", "1970-13-01", "1970-01-01 now"]),
    **dict.fromkeys([b"now", b"1970-01-01", "1970-01-01 00:00:01.5e3"]),
}


def test_any_value_can_be_indexed_by_its_time():
    db = one_sqlite()
    db.executescript(f"CREATE TABLE t (c); CREATE INDEX i ON t ({seconds_of('c')})")
    db.executemany("INSERT INTO t VALUES (?)", [(value,) for value in TIMES])
    assert dict(db.execute(f"SELECT c, {seconds_of('c')} FROM t")) == TIMES


@pytest.fixture(scope="module")
def shared():
    return cluster(3)


@pytest.fixture
def three(shared):
    yield shared
    shared[1].execute("DROP TABLE t")
    assert not shared[0].errors


def keys(db, table="t"):
    return [key for (key,) in db.execute(f"SELECT k FROM {table} ORDER BY k")]


@pytest.mark.parametrize(
    "definition",
    [
        "(k INTEGER PRIMARY KEY, at)",
        "(at, k)",
        "(k, at, PRIMARY KEY (at, k)) PARTITION BY RANGE (at)",
        "(k PRIMARY KEY, at COLLATE NOCASE) REPLICATED",
        "(k, at) LOCAL",
    ],
)
def test_rows_go_when_their_time_is_up(three, definition):
    sim, db = three
    db.execute(f"CREATE TABLE t {definition} WITH (ttl = 4, ttl_column = 'AT')")
    db.execute("INSERT INTO t (k, at) VALUES (1, ?), (2, datetime('now', '+3 seconds')), (3, 'now')", (sim.now,))
    db.execute("INSERT INTO t (k, at) VALUES (4, ?)", (sim.now,))
    sim.run(3.5)
    assert keys(db) == [1, 2, 3, 4]
    db.execute("UPDATE t SET at = at + 100 WHERE k = 4")
    sim.run(2)
    assert keys(db) == [2, 3, 4]
    sim.run(3)
    assert keys(db) == [3, 4]


def test_a_backlog_goes_in_bounded_transactions_that_keep_indexes(three, monkeypatch):
    sim, db = three
    monkeypatch.setattr(edits, "_MANY_ROWS", 30)
    monkeypatch.setattr(probes, "_MAX_ROWS", 50)
    monkeypatch.setattr(probes, "_MAX_BYTES", 5000)
    db.execute("CREATE TABLE t (k UNIQUE, at, body) WITH (fragments = 1)")
    db.executemany("INSERT INTO t VALUES (?, ?, ?)", [(k, k - 999, "x" * 9000 * (k == 70)) for k in range(200)])
    found = sim.watch("db::overdue")
    db.execute("ALTER TABLE t SET (ttl = 0, ttl_column = at)")
    sim.run(2)
    assert keys(db) == [] and len(found) == 6
    assert db.execute("SELECT sum(rows) FROM p2_replicas").fetchall() == [(0,)]


def test_a_row_that_is_renewed_under_a_lock_stays(three):
    sim, db = three
    db.execute("CREATE TABLE t (k PRIMARY KEY, at) WITH (ttl = 1, ttl_column = at, fragments = 1)")
    db.execute("INSERT INTO t VALUES (1, ?)", (sim.now,))
    other = sim.connect("n1")
    other.execute("UPDATE t SET at = NULL WHERE k = 1")
    sim.run(2.5)
    other.commit()
    sim.run(2)
    assert keys(db) == [1]


def test_the_options_follow_changes_of_the_schema(three):
    sim, db = three
    options = "SELECT ttl, ttl_column FROM p2_tables ORDER BY name"
    db.execute("CREATE TABLE t (spare, k PRIMARY KEY)")
    db.execute("INSERT INTO t VALUES (0, 1)")
    db.execute("ALTER TABLE t ADD COLUMN at DEFAULT 0")
    db.execute("ALTER TABLE t SET (ttl = 9999, ttl_column = 'at')")
    db.execute("CREATE TABLE u (k PRIMARY KEY, at) WITH (colocate = 't')")
    db.execute("INSERT INTO u VALUES (1, 0)")
    db.execute("ALTER TABLE t RENAME at TO seen")
    db.execute("ALTER TABLE t DROP spare")
    with pytest.raises(p2node.Error, match="it is the ttl_column"):
        db.execute("ALTER TABLE t DROP seen")
    db.execute("ALTER TABLE t SET (ttl = 1)")
    assert db.execute(options).fetchall() == [(1, "seen"), (None, None)]
    sim.run(2)
    assert (keys(db), keys(db, "u")) == ([], [1])
    db.execute("ALTER TABLE t SET (ttl = NULL)")
    db.execute("INSERT INTO t VALUES (2, 0)")
    sim.run(2)
    assert keys(db) == [2] and db.execute(options).fetchall() == [(None, None)] * 2
    db.execute("ALTER TABLE t DROP seen")
    db.execute("DROP TABLE u")


def test_looking_and_deleting_read_no_other_rows(three):
    sim, db = three
    db.execute("CREATE TABLE t (k, at) LOCAL WITH (ttl = 1000, ttl_column = at)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, sim.now if k else -1000) for k in range(5000)])
    store, hundreds, submitted = sim._host("n0")._disk(), [], sim.watch("db::submit")
    store.set_progress_handler(lambda: bool(hundreds.append(1)), 100)
    sim.run(5)
    store.set_progress_handler(None, 0)
    assert len(hundreds) < 50 and len(submitted) == 1


def test_expiry_outlasts_a_partition_and_a_restart():
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k, at) LOCAL WITH (ttl = 3, ttl_column = at)")
    db.execute("CREATE TABLE u (k PRIMARY KEY, at) WITH (ttl = 3, ttl_column = at)")
    for table in "tu":
        db.executemany(f"INSERT INTO {table} VALUES (?, ?)", [(k, sim.now) for k in range(20)])
    sim.partition(["n0"], ["n1", "n2"])
    sim.crash("n0")
    sim.restart("n0")
    sim.run(10)
    assert sim.connect("n0", autocommit=True).execute("DELETE FROM t").rowcount == 0
    assert keys(sim.connect("n1", autocommit=True), "u") == []
