"""Backups of a running cluster, and restoring them."""

import pytest

import p2node
from p2node._backup.contents import BackupError
from tests.dbops.clusters import cluster, settle
from tests.p2node.backup.copies import backup, exactly, names, read, restore, write

SCHEMA = """
CREATE TABLE "a, b" ("k`, 1" TEXT COLLATE NOCASE, n INT, v, PRIMARY KEY ("k`, 1", n)) WITHOUT ROWID
    PARTITION BY HASH ("k`, 1") WITH (fragments = 2, replicas = 2, max_nodes = 2);
CREATE TABLE beside (k TEXT COLLATE NOCASE PRIMARY KEY, at) WITH (colocate = 'a, b', ttl = 60, ttl_column = 'at');
CREATE TABLE ranged (k INTEGER PRIMARY KEY AUTOINCREMENT, twice AS (2 * k), u UNIQUE) PARTITION BY RANGE (k);
CREATE TABLE keyless (v ANY) STRICT REPLICATED;
CREATE TABLE born (k INTEGER PRIMARY KEY, v NOT NULL, w AS (v || '!')) LOCAL;
CREATE UNIQUE INDEX born_v ON born (v);
CREATE INDEX by_v ON "a, b" (v);
CREATE UNIQUE INDEX some ON ranged (abs(u)) WHERE k > 1;
CREATE VIEW whence AS SELECT _node, k FROM born;
CREATE VIEW dangling AS SELECT * FROM gone;
INSERT INTO beside VALUES ('x', NULL);
INSERT INTO ranged (k, u) VALUES (-5, 1), (7, -1);
ALTER TABLE beside ADD COLUMN late DEFAULT 1.0;
GRANT SELECT, INSERT ON "a, b" TO "ann@x", bob;
GRANT SELECT ON whence TO bob;
REVOKE CERTIFICATE eve, me;
"""
VALUES = [1, 1.0, "1", b"1", None, "", b"", "a\0ü", -(2**63), 2**63 - 1, 1e-320, float("inf"), -0.0, 1]
QUERIES = [
    *(f"SELECT * FROM {name}" for name in ('"a, b"', "beside", "ranged", "keyless", "whence", "p2_grants")),
    "SELECT k, v, w, _node FROM born",
]


def test_a_backup_keeps_schema_placement_values_and_grants(tmp_path):
    sim, db = cluster(2)
    db.executescript(SCHEMA)
    db.executemany('INSERT INTO "a, b" VALUES (?, ?, ?)', [(f"k{n}", n, value) for n, value in enumerate(VALUES)])
    db.executemany("INSERT INTO keyless VALUES (?)", [(value,) for value in VALUES])
    for node in "n0", "n1":
        sim.connect(node, autocommit=True).execute("INSERT INTO born VALUES (1, 'same')")
    backup(sim, file := tmp_path / "copy.db")
    assert read(file, "PRAGMA integrity_check") == [("ok",)]
    assert exactly(read(file, "SELECT * FROM keyless")) == exactly((value,) for value in VALUES)
    assert set(names(db)) <= {name for (name,) in read(file, "SELECT name FROM sqlite_master")}

    new_sim, new = cluster(2, seed=2)
    assert "not revoking me" in restore(new_sim, file, own_key="me")
    for query in QUERIES:
        assert exactly(read(file, query)) == exactly(db.execute(query)) == exactly(new.execute(query)), query
    for query in "SELECT type, name, sql FROM sqlite_master", "SELECT name, clause, max_nodes, ttl FROM p2_tables":
        assert exactly(new.execute(query)) == exactly(db.execute(query))
    assert new.execute("SELECT * FROM p2_revoked").fetchall() == [("eve",)]
    shared = "SELECT count(DISTINCT fragment) FROM p2_replicas WHERE table_name IN ('a, b', 'beside')"
    assert new.execute(shared).fetchall() == [(2,)]

    with pytest.raises(p2node.Error, match="permission denied"):
        backup(sim, tmp_path / "theirs.db", client="bob")


def bank(count=3):
    sim, db = cluster(count)
    for table in "a", "b":
        db.execute(f"CREATE TABLE {table} (k INTEGER PRIMARY KEY, n)")
        db.executemany(f"INSERT INTO {table} VALUES (?, 10)", [(k,) for k in range(30)])
    return sim, db


def transfer(db):
    db.execute_program(["UPDATE a SET n = n - 1", "UPDATE b SET n = n + 1"])


def test_writes_and_schema_changes_meanwhile_do_not_show(tmp_path):
    sim, db = bank()

    def meanwhile(table, rows):
        if table == "a":
            transfer(db)
            db.executescript("ALTER TABLE a ADD COLUMN late; DROP TABLE b; CREATE TABLE b (other); CREATE TABLE c (c)")
            sim.run(10)

    backup(sim, file := tmp_path / "copy.db", meanwhile)
    assert read(file, "SELECT * FROM a") == read(file, "SELECT * FROM b") == [(k, 10) for k in range(30)]
    assert read(file, "SELECT name FROM p2_schema") == [("a",), ("b",)]


@pytest.mark.parametrize("change", [transfer, lambda db: db.execute("CREATE TABLE c (c)")], ids=["rows", "schema"])
def test_a_lost_snapshot_starts_the_backup_again(tmp_path, change):
    sim, db = bank()
    notes = []

    def meanwhile(table, rows):
        if sim._host("n2").node:
            change(db)
            sim.crash("n2")
            sim.run(10)

    backup(sim, file := tmp_path / "copy.db", meanwhile, note=notes.append)
    assert len(notes) == 1 and [name for (name,) in read(file, "SELECT name FROM p2_schema")] == names(db)
    for table in "a", "b":
        assert read(file, f"SELECT * FROM {table}") == db.execute(f"SELECT * FROM {table} ORDER BY k").fetchall()


def test_a_local_table_that_is_made_anew_meanwhile_is_not_taken_for_empty(tmp_path):
    sim, db = cluster(1)
    anew = "CREATE TABLE b (v) LOCAL; INSERT INTO b VALUES (1)"
    db.executescript(f"CREATE TABLE a (v) LOCAL; INSERT INTO a VALUES (1); {anew}")
    changes = [f"DROP TABLE b; {anew}"]
    backup(sim, file := tmp_path / "copy.db", lambda *_: changes and db.executescript(changes.pop()))
    assert read(file, "SELECT * FROM b") == [(1, "n0")]


def test_the_timeout_bounds_each_wait_and_not_the_backup(tmp_path):
    sim, db = cluster(2, bandwidth=2_000_000)
    db.execute("CREATE TABLE big (k INTEGER PRIMARY KEY, v) WITH (replicas = 1, fragments = 2)")
    for k in range(0, 120, 10):
        db.executemany("INSERT INTO big VALUES (?, zeroblob(100000))", [(k + n,) for n in range(10)])
    seen, started = [], sim.now
    backup(sim, file := tmp_path / "copy.db", lambda _, rows: (seen.append(sim.now), sim.run(0.2)), timeout=2)
    assert seen[0] - started > 2 and seen[-1] - seen[0] > 2 and len(seen) > 30
    assert read(file, "SELECT count(*), sum(length(v)) FROM big") == [(120, 12_000_000)]
    assert sim.table("n0", "db::download") == []


@pytest.mark.soak
def test_a_backup_whose_snapshots_keep_being_lost_gives_up(tmp_path):
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
    db.executemany("INSERT INTO t VALUES (?, zeroblob(200000))", [(k,) for k in range(12)])

    def flap(table, rows):
        sim.crash("n2")
        sim.restart("n2")
        settle(sim, "n0")

    with pytest.raises(BackupError, match="3 tries"):
        backup(sim, tmp_path / "copy.db", flap)


def test_a_fragment_out_of_reach_fails_the_backup(tmp_path):
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k PRIMARY KEY) WITH (replicas = 1)")
    sim.crash("n2")
    with pytest.raises(p2node.Unavailable):
        backup(sim, tmp_path / "copy.db", allows_missing=True, timeout=5)


def test_local_rows_need_their_node_or_a_choice(tmp_path):
    sim, db = cluster(3)
    db.execute("CREATE TABLE born (k PRIMARY KEY, v) LOCAL")
    for node in "n0", "n1", "n2":
        sim.connect(node, autocommit=True).executemany("INSERT INTO born VALUES (?, ?)", [(1, node), (node, node)])
    sim.crash("n2")
    sim.run(15)
    with pytest.raises(BackupError, match=r"born lacks the rows of n2.*--allow-missing"):
        backup(sim, file := tmp_path / "copy.db")
    backup(sim, file, allows_missing=True)

    sim, db = cluster(1)
    with pytest.raises(BackupError, match=r"(?s)n1, for rows of born.*--move-node.*nothing was changed"):
        restore(sim, file)
    with pytest.raises(BackupError, match="no LOCAL rows of n9"):
        restore(sim, file, skipped_nodes=["n9"])
    with pytest.raises(BackupError, match="1 row of born on n0: UNIQUE"):
        restore(sim, file, moves={"n1": "n0"})
    assert names(db) == []
    assert "born lacks the rows of n2" in restore(sim, file, skipped_nodes=["n0"], moves={"n1": "n0"})
    assert db.execute("SELECT _node, k, v FROM born ORDER BY k").fetchall() == [("n0", 1, "n1"), ("n0", "n1", "n1")]


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        ("UPDATE p2_backup SET value = 2 WHERE name = 'format'", "format version 2.*upgrade"),
        ("DROP TABLE p2_schema", "damaged backup"),
        ("INSERT INTO p2_grants VALUES ('born', 'x', 'SELECT ON mine TO y --')", "damaged backup"),
        ("UPDATE p2_schema SET sql = 'DROP TABLE mine'", "table born: its text does not declare it"),
        ("UPDATE p2_schema SET sql = 'CREATE TABLE other (k)'", "table born: its text does not declare it"),
        ("UPDATE p2_schema SET sql = 'CREATE TABLE born AS SELECT * FROM mine'", "does not declare it"),
        ("UPDATE p2_schema SET clause = 'LOCAL; DROP TABLE mine'", "one statement at a time"),
        ("ALTER TABLE born ADD COLUMN more", "columns were changed"),
    ],
)
def test_a_backups_own_tables_are_not_trusted(tmp_path, edit, error):
    sim, db = cluster(1)
    db.execute("CREATE TABLE born (k) LOCAL")
    backup(sim, file := tmp_path / "copy.db")
    db.executescript("DROP TABLE born; CREATE TABLE mine (k)")
    with pytest.raises(BackupError, match=error):
        restore(sim, write(file, edit))
    assert names(db) == ["mine"]


def test_rows_keep_their_hidden_keys_or_at_least_their_order(tmp_path):
    sim, db = cluster(2)
    queries = ["SELECT _rowid_, * FROM kept ORDER BY 1", "SELECT * FROM ordered ORDER BY _rowid_"]
    for name, placement in ("kept", ""), ("ordered", "PARTITION BY HASH (rowid)"):
        db.execute(f"CREATE TABLE {name} (rowid) {placement}")
        db.executemany(f"INSERT INTO {name} VALUES (?)", [(-n,) for n in range(20)])
        db.execute(f"DELETE FROM {name} WHERE rowid % 3 = 0")
    before = [db.execute(query).fetchall() for query in queries]
    backup(sim, file := tmp_path / "copy.db")
    restore(sim, file, replaces=True)
    assert [read(file, query) for query in queries] == [db.execute(query).fetchall() for query in queries] == before
    assert db.execute("INSERT INTO kept VALUES (0)").lastrowid == 21
