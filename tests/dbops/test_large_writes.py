"""Writes that become patches, each against one SQLite. Slices are tiny here, so that small tables need many."""

from contextlib import closing
from types import SimpleNamespace

import apsw
import pytest

from dbops.executor import updates
from dbops.executor.scratch import Blueprint, Scratch
from dbops.model.schema import Schema
from dbops.storage import batches
from dbops.storage.room import Room
from dbops.txn import slices
from p2node import OperationalError
from tests.dbops.test_provisional import leftovers, outcome
from tests.dbops.twin import Twin

ODD = [None, 1, 1.0, 2.5, "3", "x", b"b"]
TABLES = {
    "plain": "(k INTEGER PRIMARY KEY, n INT NOT NULL, r REAL, s TEXT, v)",
    "named": "(k TEXT COLLATE NOCASE PRIMARY KEY, n INT, r REAL, s TEXT, v) WITHOUT ROWID",
    "keyless": "(k, n INT CHECK (n < r + 900), r REAL, s TEXT, v)",
    "typed": "(k INT, n INT, r REAL, s TEXT, v ANY, PRIMARY KEY (n, k)) STRICT",
}
WRITES = [
    "INSERT INTO {} SELECT * FROM source",
    "INSERT INTO {} SELECT k + 100, n, r, v, v FROM source",
    "UPDATE {} SET v = 1.0, s = r WHERE k % 3 OR random() IS NULL",
    "UPDATE {} SET n = nullif(n, 3)",
    "UPDATE {} SET n = r + 1000 WHERE k = 5 OR random() IS NULL",
    "UPDATE {} SET r = 'text' WHERE k % 2",
    "UPDATE {} SET r = k + 0.5",
    "INSERT INTO {} SELECT k / 2 + 500, n, r, s, v FROM source",
    "DELETE FROM {} WHERE k % 4 = 1 OR random() IS NULL",
    "UPDATE {} SET r = r + (SELECT count(*) FROM source WHERE source.k < 4), v = NULL RETURNING k, r",
    "UPDATE {} SET k = k + 2000",
    "SAVEPOINT before",
    "DELETE FROM {}",
    "INSERT INTO {} SELECT * FROM source ORDER BY n, k",
    "ROLLBACK TO before",
    "UPDATE {} SET s = upper(s)",
    "RELEASE before",
    "DELETE FROM {}",
]


@pytest.fixture
def twin(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 300)
    monkeypatch.setattr(batches, "_VALUES_AT_ONCE", 12)
    monkeypatch.setattr(updates, "_FEW_ROWS", 5)
    twin = Twin(1)
    twin.create(
        f"source {TABLES['plain']}", "WITH (fragments = 2)", [(k, k % 7, k, f"s{k}", ODD[k % 7]) for k in range(40)]
    )
    twin.writer = twin.cluster.sim.connect("n0", autocommit=True, strategy="distributed")
    return twin


def typed(db, sql):
    return sorted(map(repr, db.execute(sql).fetchall()))


@pytest.mark.parametrize("name", TABLES)
def test_patches_give_what_one_sqlite_does(twin, name):
    twin.create(f"{name} {TABLES[name]}", "WITH (fragments = 2)")
    twin.both(f"CREATE INDEX by_r ON {name} (r)")
    for sql in WRITES:
        assert outcome(twin.writer, sql.format(name)) == outcome(twin.oracle, sql.format(name)), sql
        for query in f"SELECT * FROM {name}", f"SELECT k FROM {name} WHERE r IN (4, 4.5, 9, 9.5)":
            assert typed(twin.writer, query) == typed(twin.oracle, query), sql
    twin.cluster.sim.run(2)
    assert leftovers(twin.cluster.sim, ["n0"]) == []


def test_generated_keys_follow_the_order_of_the_query(twin):
    twin.create("t (s TEXT UNIQUE, k INTEGER PRIMARY KEY, n DEFAULT 7)", "WITH (fragments = 2)", [("first", 10, 0)])
    for sql in "INSERT INTO t (s) SELECT s FROM source ORDER BY s DESC", "INSERT INTO t (s) VALUES ('last')":
        assert twin.writer.execute(sql).lastrowid == twin.oracle.execute(sql).lastrowid
    for sql in "INSERT INTO t (s) SELECT s FROM source", "INSERT INTO t (s) SELECT 'same' || n FROM source":
        assert outcome(twin.writer, sql) == "IntegrityError"
    twin.check("SELECT * FROM t")


def test_an_update_of_the_rowid_moves_its_rows(twin):
    twin.both("UPDATE source SET rowid = rowid + 1000")
    twin.check("SELECT * FROM source")
    twin.check("SELECT * FROM source WHERE k = 1005")


def test_an_update_is_refused_if_the_columns_that_it_leaves_alone_make_a_row_too_long(twin, monkeypatch):
    for module in batches, updates:
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 400_000)
    twin.create("t (k INTEGER PRIMARY KEY, a, b)", "WITH (fragments = 1)", [(1, bytes(300_000), None), (2, None, None)])
    assert outcome(twin.writer, "UPDATE t SET b = zeroblob(300000)") == "DataError"
    twin.both("UPDATE t SET b = zeroblob(300000 * (k - 1))")
    twin.check("SELECT * FROM t")


@pytest.mark.parametrize("source", ["endless", "endless CROSS JOIN source"])
def test_an_endless_insert_fails_before_it_fills_the_disk(twin, source, monkeypatch):
    require = Room.require

    def shrink_and_require(room):
        Room.free_bytes //= 2
        require(room)

    monkeypatch.setattr(Room, "free_bytes", 2**30)
    monkeypatch.setattr(Room, "require", shrink_and_require)
    twin.create("t (n)")
    endless = "WITH RECURSIVE endless(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM endless)"
    with pytest.raises(OperationalError, match="before temporary files could fill a node's disk"):
        twin.cluster.sql(f"INSERT INTO t {endless} SELECT i FROM {source}")
    twin.check("SELECT * FROM t")


def test_deleting_all_rows_sends_as_much_for_any_number():
    def sent(count):
        twin = Twin(3)
        twin.create("t (k INTEGER PRIMARY KEY, n UNIQUE)", "WITH (fragments = 1)", [(k, k) for k in range(count)])
        sim = twin.cluster.sim
        sim.run(1)
        before = sim.bytes
        assert sim.connect("n0", autocommit=True).execute("DELETE FROM t").rowcount == count
        assert sim.connect("n1", autocommit=True).execute("SELECT count(*) FROM t").fetchall() == [(0,)]
        return sim.bytes - before

    assert sent(3000) < 1.5 * sent(200)


def test_a_watch_hears_that_all_rows_are_gone(twin):
    watch = twin.cluster.sim.connect("n0", autocommit=True).watch("SELECT count(*) FROM source")
    assert list(watch.poll(1)) == [(1, (40,))]
    twin.both("DELETE FROM source")
    assert sorted(watch.poll(5)) == [(-1, (40,)), (1, (0,))]


def test_what_would_undo_a_write_in_scratch_spills_to_disk():
    scratch = Scratch(SimpleNamespace(address="n0"), Blueprint(Schema(), ("CREATE TABLE t (n, pad)",)))
    with closing(scratch.connection) as connection:
        apsw.memory_high_water(reset=True)
        before = apsw.memory_used()
        connection.execute("BEGIN")
        connection.executemany("INSERT INTO t VALUES (0, zeroblob(3000))", [()] * 12_000)
        connection.execute("SAVEPOINT run; UPDATE t SET n = 1")
        assert apsw.memory_high_water() - before < 24 * 2**20
