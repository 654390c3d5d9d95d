"""`rowid` on each kind of table."""

import pytest

import p2node
from dbops.executor.counters import Ledger
from dbops.executor.key_makers import KeyMaker
from tests.dbops.keys.scripts import play
from tests.dbops.twin import Cluster
from tests.p2node.backup.copies import backup, read

COUNTED = [
    "(id INTEGER PRIMARY KEY, g, v)",
    "(id INTEGER PRIMARY KEY, g, v) /*REPLICATED*/",
    "(id, g, v)",
    "(id, g, v) /*PARTITION BY HASH (g)*/",
]
HASHED = ["(id TEXT PRIMARY KEY, g, v)", "(id INT, g, v, PRIMARY KEY (g, id)) /*PARTITION BY RANGE (g)*/"]
FILL = "INSERT INTO t VALUES " + ", ".join(f"({k}, {k % 3}, {k % 4})" for k in range(1, 13))


@pytest.mark.parametrize("table", COUNTED)
@pytest.mark.parametrize("strategy", ["auto", "central"])
def test_counted_rowids_are_those_of_one_sqlite(db, table, strategy):
    db.strategy = strategy
    play(
        db,
        f"""
        CREATE TABLE t {table}
        CREATE TABLE u (oid, w)
        CREATE VIEW IF NOT EXISTS numbered AS SELECT rowid AS n, v FROM t
        {FILL}
        INSERT INTO u SELECT rowid, v FROM t WHERE _rowid_ > 9 ORDER BY oid DESC RETURNING rowid, oid
        SELECT rowid, * FROM t ORDER BY rowid DESC LIMIT 3
        SELECT t.*, "ROWID" FROM t WHERE rowid IN (2, '3', 4.0, 77)
        SELECT t.oid, u.oid, u.rowid FROM t JOIN u ON t.rowid = u.oid
        SELECT a.rowid, b.rowid FROM t a LEFT JOIN t b ON b.rowid = a.rowid + 11
        SELECT rowid FROM (SELECT rowid FROM t WHERE v = 1)
        SELECT rowid FROM t, u
        SELECT rowid FROM numbered
        SELECT * FROM numbered WHERE n BETWEEN 3 AND 5
        SELECT v AS rowid FROM t WHERE rowid = 5
        SELECT g, min(rowid), count(DISTINCT oid) FROM t GROUP BY g
        UPDATE t SET g = g + 1 WHERE rowid % 2
        UPDATE t SET v = rowid WHERE rowid = 4
        UPDATE t SET v = u.rowid FROM u WHERE u.oid = t.rowid
        UPDATE t SET rowid = 40 WHERE rowid = 3 RETURNING rowid
        UPDATE t SET rowid = 40 WHERE rowid = 5
        INSERT INTO t (rowid, g) VALUES (40, 5)
        REPLACE INTO t (rowid, g) VALUES (6, 5), (50, 6)
        INSERT INTO t (g) VALUES (7) RETURNING rowid
        BEGIN
        DELETE FROM t WHERE rowid NOT IN (SELECT min(rowid) FROM t GROUP BY g) RETURNING rowid
        SELECT rowid, * FROM t
        COMMIT
        DELETE FROM t WHERE rowid = 2
        SELECT rowid, * FROM t
        """,
    )


@pytest.mark.parametrize("table", HASHED)
@pytest.mark.parametrize("strategy", ["auto", "central"])
def test_a_hashed_rowid_identifies_its_row(db, table, strategy):
    db.strategy = strategy
    db.executescript(f"""
        CREATE TABLE t {table.replace("/*", "").replace("*/", "")}; CREATE TABLE log (n); {FILL};
    """)
    before = dict(db.execute("SELECT rowid, id FROM t"))
    assert len(before) == 12
    cursor = db.execute("INSERT INTO t VALUES (20, 0, 0) RETURNING rowid, t.oid + 0 oid")
    assert cursor.fetchall() == [(rowid := cursor.lastrowid, rowid)]
    assert db.execute("UPDATE t SET v = rowid WHERE rowid = ?", (str(rowid),)).rowcount == 1
    assert db.execute("SELECT v, id + 0 FROM t WHERE rowid = last_insert_rowid()").fetchall() == [(rowid, 20)]
    db.execute("""
        CREATE TRIGGER note AFTER INSERT ON t BEGIN
            UPDATE t SET v = 'new' WHERE rowid = new.rowid; INSERT INTO log VALUES (new.rowid);
        END
    """)
    rowid = db.execute("INSERT INTO t VALUES (21, 0, 0)").lastrowid
    assert db.execute("SELECT t.rowid, v FROM t JOIN log ON n = t.rowid").fetchall() == [(rowid, "new")]
    db.execute("DELETE FROM t WHERE rowid NOT IN (SELECT min(rowid) FROM t WHERE id + 0 < 13 GROUP BY g)")
    after = dict(db.execute("SELECT rowid, id FROM t"))
    assert len(after) == 3 and after.items() <= before.items()
    for sql in "UPDATE t SET rowid = 1", "INSERT INTO t (rowid, id, g) VALUES (1, 30, 0)":
        with pytest.raises(p2node.NotSupportedError, match="the rowid of t follows from its key"):
            db.execute(sql)


@pytest.mark.parametrize("table", HASHED)
def test_a_trigger_tells_its_row_from_the_others(db, table):
    tests = [
        "rowid = new.rowid",
        "old.rowid = t.oid",
        "v NOT NULL AND rowid = new.rowid",
        "(new.rowid <> rowid)",
        "rowid IS NOT old.rowid",
        "rowid IN (0, new.rowid)",
        "new.rowid = old.rowid",
        "new.rowid IN (SELECT rowid FROM t WHERE g = 1)",
        "id IN (SELECT x.id FROM t AS x WHERE x.rowid = new.rowid)",
    ]
    body = " ".join(f"UPDATE t SET v = v || ' {n}' WHERE {test};" for n, test in enumerate(tests))
    play(
        db,
        f"""
        CREATE TABLE t {table}
        CREATE TRIGGER before_insert BEFORE INSERT ON t BEGIN DELETE FROM t WHERE rowid = new.rowid; END
        CREATE TRIGGER after_insert AFTER INSERT ON t BEGIN {body.replace("old.", "new.")} END
        CREATE TRIGGER before_move BEFORE UPDATE OF id ON t BEGIN {body} END
        CREATE TRIGGER after_move AFTER UPDATE OF id ON t BEGIN {body} END
        INSERT INTO t VALUES (1, 1, ''), (2, 2, '')
        INSERT INTO t VALUES (3, 1, ''), (2, 2, '') ON CONFLICT DO NOTHING
        UPDATE t SET id = 4 WHERE id = 1
        SELECT * FROM t
        """,
    )


def test_a_trigger_finds_rows_of_another_table_by_the_hash(db):
    db.executescript("""
        CREATE TABLE t (k TEXT PRIMARY KEY); CREATE TABLE shadow (id INTEGER PRIMARY KEY, v);
        CREATE TRIGGER note AFTER INSERT ON t BEGIN
            INSERT INTO shadow VALUES (new.rowid, 0); UPDATE shadow SET v = 1 WHERE v = 0 AND rowid = new.rowid;
        END;
        INSERT INTO t VALUES ('tea')""")
    assert db.execute("SELECT k, v FROM t JOIN shadow ON id = t.rowid").fetchall() == [("tea", 1)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT rowid, k FROM t WHERE rowid = new.rowid",
        "SELECT x.oid + 0, k FROM t AS x WHERE k = new.k",
        "SELECT rowid, k FROM (SELECT k, rowid FROM t) WHERE k = new.k",
        "SELECT rowid, k FROM listed WHERE rowid = new.rowid",
        "VALUES ((SELECT max(t.rowid) FROM t WHERE k = new.k), new.k)",
    ],
)
def test_a_trigger_can_store_a_rowid_that_it_reads(db, query):
    db.executescript(f"""
        CREATE TABLE t (k TEXT PRIMARY KEY); CREATE TABLE link (target, k);
        CREATE VIEW listed AS SELECT rowid, k FROM t ORDER BY rowid;
        CREATE TRIGGER added AFTER INSERT ON t BEGIN INSERT INTO link {query}; END;
        CREATE TRIGGER moved AFTER UPDATE ON t BEGIN INSERT INTO link {query}; END;
        INSERT INTO t VALUES ('tea'), ('jam');
        UPDATE t SET k = 'rye' WHERE k = 'jam';
        DROP VIEW listed""")
    found = db.execute("SELECT link.k FROM link JOIN t ON target = t.rowid AND link.k = t.k")
    assert sorted(found) == [("rye",), ("tea",)]


def test_a_trigger_can_store_the_last_rowid(db):
    db.executescript("""
        CREATE TABLE t (k TEXT PRIMARY KEY, v); CREATE TABLE link (id INTEGER PRIMARY KEY, what, target);
        CREATE VIEW entry AS SELECT k FROM t;
        CREATE TRIGGER note AFTER INSERT ON t BEGIN INSERT INTO link VALUES (NULL, 'own', last_insert_rowid()); END;
        CREATE TRIGGER enter INSTEAD OF INSERT ON entry BEGIN
            INSERT INTO t VALUES (new.k, 0);
            UPDATE t SET v = 1 WHERE rowid = last_insert_rowid();
            INSERT INTO link VALUES (NULL, 'hashed', last_insert_rowid());
            INSERT INTO link VALUES (NULL, 'counted', last_insert_rowid());
        END;
        INSERT INTO entry VALUES ('tea');
        DROP VIEW entry""")
    ((rowid, v),) = db.execute("SELECT rowid, v FROM t")
    assert v == 1 and sorted(db.execute("SELECT * FROM link")) == [
        (1, "own", rowid),
        (2, "hashed", rowid),
        (3, "counted", 2),
    ]


def test_the_hash_is_frozen(db):
    db.execute("CREATE TABLE t (k TEXT PRIMARY KEY)")
    assert db.execute("INSERT INTO t VALUES ('tea')").lastrowid == 627437238247503962


def test_without_rowid_has_none(db):
    play(
        db,
        """
        CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITHOUT ROWID
        INSERT INTO t VALUES (5, 1)
        SELECT last_insert_rowid()
        SELECT rowid FROM t
        DELETE FROM t WHERE oid = 5
        INSERT INTO t (rowid, k) VALUES (1, 1)
        """,
    )


def test_a_watch_shows_rowids(db):
    db.executescript("CREATE TABLE t (v); INSERT INTO t VALUES ('a'), ('b')")
    with db.watch("SELECT rowid, v FROM t WHERE rowid > 1") as watch:
        assert next(watch) == (1, (2, "b"))
        db.execute("INSERT INTO t VALUES ('c')")
        assert next(watch) == (1, (3, "c"))


def test_the_rowids_of_a_local_table_differ_between_nodes(three, db):
    db.execute("CREATE TABLE t (v) LOCAL")
    rowids = {three.sql("INSERT INTO t VALUES (1)", at=address).last_key: address for address in three.addresses}
    for strategy in "auto", "central":
        assert dict(three.sql("SELECT rowid, _node FROM t", strategy=strategy).rows) == rowids
    assert len(rowids) == 3


@pytest.mark.parametrize("table", [COUNTED[0], *COUNTED[2:], HASHED[0]])
def test_a_triggers_own_row_costs_a_keyed_write(table):
    cluster = Cluster(3)
    cluster.sql(f"CREATE TABLE t {table.replace('/*', '').replace('*/', '')}")
    cluster.many("INSERT INTO t VALUES (?, ?, ?)", [(k, k % 3, "x" * 200) for k in range(1, 600)])
    cluster.sql("CREATE TRIGGER stamp AFTER INSERT ON t BEGIN UPDATE t SET v = 'new' WHERE rowid = new.rowid; END")
    with cluster.sim.connect("n1") as other:  # A scan would wait for its lock.
        other.execute("INSERT INTO t VALUES (700, 0, 0)")
        result = cluster.sql("INSERT INTO t VALUES (701, 0, 0)")
        assert result.bytes < 20_000 and result.round_trips < 12
    assert cluster.sql("SELECT id + 0 FROM t WHERE v = 'new' ORDER BY 1").rows == [(700,), (701,)]


def test_a_hidden_key_that_is_given_is_looked_up_alone(three, db):
    db.execute("CREATE TABLE t (v)")
    db.execute("INSERT INTO t VALUES (1), (2)")
    with three.sim.connect("n1") as other:  # A scan would wait for its lock.
        other.execute("INSERT INTO t VALUES (3)")
        for start in "SELECT 1", "BEGIN":
            db.execute(start)
            with pytest.raises(p2node.IntegrityError, match=r"UNIQUE constraint failed: t\.rowid"):
                db.execute("INSERT INTO t (rowid, v) VALUES (9, 0), (1, 0)")
            db.execute("REPLACE INTO t (rowid, v) VALUES (2, 'new'), (8, 8)")
        db.commit()
    assert sorted(db.execute("SELECT rowid, v FROM t")) == [(1, 1), (2, "new"), (3, 3), (8, 8)]


def test_rows_that_share_a_hidden_key_can_be_written_together(three, db, monkeypatch, tmp_path):
    """Format 1 kept hidden keys apart only within a fragment."""
    db.execute("CREATE TABLE t (g, v) PARTITION BY HASH (g) WITH (fragments = 8)")
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "floor", lambda *_: 0)
        patch.setattr(KeyMaker, "is_settled", True)
        for g in "ab":
            assert db.execute("INSERT INTO t VALUES (?, 0)", (g,)).lastrowid == 1
    assert db.execute("UPDATE t SET v = v + (SELECT count(*) FROM t) RETURNING v").fetchall() == [(2,), (2,)]
    assert sorted(db.execute("SELECT rowid, * FROM t")) == [(1, "a", 2), (1, "b", 2)]
    backup(three.sim, file := tmp_path / "copy.db")
    assert read(file, "SELECT * FROM t ORDER BY g") == [("a", 2), ("b", 2)]


@pytest.mark.parametrize("table", COUNTED + HASHED)
def test_rows_that_go_straight_to_their_fragments_set_the_last_rowid(db, table):
    db.execute("CREATE TABLE u (id INTEGER PRIMARY KEY)")
    db.execute("CREATE TABLE t " + table.replace("/*", "").replace("*/", ""))
    db.executemany("INSERT INTO u VALUES (?)", [(k,) for k in range(-1500, 0)])
    db.execute("INSERT INTO t VALUES (7, 0, 'earlier')")
    rowid = db.execute("INSERT INTO t SELECT id, id % 3, 'copied' FROM u").lastrowid
    assert db.execute("SELECT rowid, v FROM t WHERE rowid = last_insert_rowid()").fetchall() == [(rowid, "copied")]
