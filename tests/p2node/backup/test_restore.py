"""Importing ordinary SQLite files."""

import sqlite3
from contextlib import closing

import pytest

from p2node._backup.contents import BackupError
from tests.dbops.clusters import cluster
from tests.p2node.backup.copies import backup, exactly, names, read, restore, write

ORDINARY = """
PRAGMA encoding = 'UTF-16le'; PRAGMA journal_mode = WAL; PRAGMA user_version = 7;
CREATE TABLE "odd ""name""; --" ([select] TEXT PRIMARY KEY, "a`b?" , "") WITHOUT ROWID;
CREATE TABLE local (id INTEGER PRIMARY KEY AUTOINCREMENT, n REAL, half AS (n / 2) STORED, -- a comment
                    other REFERENCES local, e TEXT UNIQUE ON CONFLICT REPLACE);
CREATE TABLE twins (rowid, v);
CREATE VIEW top AS SELECT count(*) AS n FROM below;
CREATE VIEW below AS SELECT * FROM local WHERE n > 0;
CREATE INDEX part ON local (n) WHERE n > 1;
CREATE UNIQUE INDEX lowered ON local (lower(e));
INSERT INTO "odd ""name""; --" VALUES ('ü', x'00', 1.0), ('', '1', 1);
INSERT INTO local (n, e) VALUES (1, 'A'), (-2, NULL), (3, NULL);
INSERT INTO twins VALUES (1, 1), (1, 1);
ANALYZE;
"""
AWKWARD = """
CREATE TABLE t (k TEXT PRIMARY KEY, n CHECK (n > 0));
PRAGMA ignore_check_constraints = ON;
INSERT INTO t VALUES (NULL, 1), ('fine', 1), (NULL, 2), ('checked', 0), (CAST(x'ff' AS TEXT), 1), ('too', 2);
CREATE TRIGGER fire AFTER INSERT ON t BEGIN DELETE FROM t; END;
CREATE VIRTUAL TABLE search USING fts5(body);
CREATE VIEW found AS SELECT * FROM search;
CREATE VIEW numbered AS SELECT rowid FROM t;
CREATE TABLE p2_mine (k);
CREATE INDEX on_mine ON p2_mine (k);
CREATE TABLE sorted (k COLLATE backwards);
CREATE INDEX by_function ON t (mine(n));
"""


def test_an_ordinary_file_comes_in_whole_and_stays_as_it_was(tmp_path):
    sim, db = cluster(1)
    before = write(file := tmp_path / "odd ?#%.db", ORDINARY).read_bytes()
    assert not restore(sim, file)
    assert file.read_bytes() == before
    schema = "SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'"
    for query in (
        schema,
        "PRAGMA user_version",
        *(f"SELECT * FROM {name}" for name in ('"odd ""name""; --"', "local", "twins", "top")),
    ):
        assert exactly(db.execute(query)) == exactly(read(file, query))


def test_what_cannot_be_imported_is_named_before_any_change(tmp_path):
    sim, db = cluster(1)
    with closing(sqlite3.connect(file := tmp_path / "awkward.db")) as made:
        made.create_collation("backwards", lambda a, b: 0)
        made.create_function("mine", 1, abs, deterministic=True)
        made.executescript(AWKWARD)
    with pytest.raises(BackupError, match="nothing was changed") as refusal:
        restore(sim, file)
    assert names(db) == []
    notes = restore(sim, file, skips_unsupported=True)
    for named in (
        *("2 rows of t: NULL in the primary key", "1 row of t: CHECK", "1 row of t: text that is not valid UTF-8"),
        *("table search:", "table search_data:", "view found:"),
        *("table p2_mine:", "index on_mine:", "table sorted: no such collation", "index by_function: no such function"),
    ):
        assert named in str(refusal.value) and named in notes
    assert names(db) == ["fire", "numbered", "t"] and sorted(db.execute("SELECT * FROM t")) == [("fine", 1), ("too", 2)]


def two_tables(tmp_path):
    script = "CREATE TABLE a (k); CREATE TABLE b (k); CREATE INDEX i ON b (k); CREATE VIEW v AS SELECT * FROM a;"
    return write(tmp_path / "two.db", script + "INSERT INTO a VALUES (1); INSERT INTO b VALUES (2)")


def test_nothing_is_overwritten_unasked(tmp_path):
    sim, db = cluster(1)
    db.executescript(
        "CREATE TABLE A (old); CREATE VIEW b AS SELECT 1; CREATE TABLE other (k); INSERT INTO A VALUES (9)"
    )
    with pytest.raises(BackupError, match=r"(?s)already has table A, view b.*nothing was changed"):
        restore(sim, file := two_tables(tmp_path))
    assert db.execute("SELECT old FROM a").fetchall() == [(9,)]
    restore(sim, file, replaces=True)
    assert names(db) == ["a", "b", "i", "other", "v"] and db.execute("SELECT * FROM v, b").fetchall() == [(1, 2)]


def test_a_restore_shows_nothing_until_it_ends_and_one_that_stops_leaves_the_old_tables(tmp_path):
    sim, db = cluster(2)
    db.executescript("CREATE TABLE a (old); INSERT INTO a VALUES (9)")
    file, reader = two_tables(tmp_path), sim.connect("n1", autocommit=True)

    def is_old(*_):
        assert names(reader) == ["a"] and reader.execute("SELECT old FROM a").fetchall() == [(9,)]

    def interrupt(label, rows):
        if label == "b":
            raise KeyboardInterrupt

    for stop in interrupt, lambda label, rows: label == "a" and sim.restart("n0"):
        with pytest.raises(BackupError, match=r"\nnothing was changed"):
            restore(sim, file, stop, replaces=True)
        sim.run(5)
        is_old()
    restore(sim, file, is_old, replaces=True)
    assert reader.execute("SELECT * FROM v, b").fetchall() == [(1, 2)]


LINKED = """
PRAGMA user_version = 12; PRAGMA application_id = 34;
CREATE TABLE child (id INTEGER PRIMARY KEY AUTOINCREMENT, parent REFERENCES parent ON DELETE CASCADE);
CREATE TABLE parent (id INTEGER PRIMARY KEY);
CREATE TABLE audit (id);
CREATE VIEW family AS SELECT * FROM child;
INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1, 1), (2, 404), (50, 1); DELETE FROM child WHERE id = 50;
CREATE TRIGGER audit AFTER INSERT ON child BEGIN INSERT INTO audit VALUES (new.id); END;
CREATE TRIGGER keep INSTEAD OF DELETE ON family BEGIN SELECT RAISE(ABORT, 'no'); END;
"""


def test_triggers_versions_counters_and_orphans_go_round(tmp_path):
    sim, db = cluster(2)
    restore(sim, file := write(tmp_path / "linked.db", LINKED))
    backup(sim, copy := tmp_path / "copy.db")
    restore(sim, copy, replaces=True)
    for query in (
        *("PRAGMA user_version", "PRAGMA application_id", "PRAGMA foreign_key_check"),
        *(f"SELECT * FROM {name}" for name in ("child", "audit", "sqlite_sequence")),
        "SELECT name, sql FROM sqlite_master WHERE type = 'trigger'",
    ):
        assert exactly(db.execute(query)) == exactly(read(copy, query)) == exactly(read(file, query))
    db.execute("INSERT INTO child (parent) VALUES (1)")
    assert db.execute("SELECT * FROM audit").fetchall() == [(51,)]


def test_other_nodes_local_rows_are_replaced_with_the_rest(tmp_path):
    sim, db = cluster(2)
    db.executescript(
        "CREATE TABLE own (k CHECK (own.k > 0)) LOCAL; CREATE UNIQUE INDEX i ON own (k); CREATE TABLE z (k)"
    )
    other = sim.connect("n1", autocommit=True)
    other.executescript("INSERT INTO own VALUES (1); INSERT INTO z VALUES (1)")
    backup(sim, file := tmp_path / "own.db")
    other.execute("UPDATE own SET k = 2")

    def interrupt(label, rows):
        if label == "z":
            raise KeyboardInterrupt

    with pytest.raises(BackupError, match=r"\nnothing was changed$"):
        restore(sim, file, interrupt, replaces=True)
    assert names(db) == ["i", "own", "z"] and db.execute("SELECT k FROM own").fetchall() == [(2,)]
    restore(sim, file, replaces=True)
    assert names(db) == ["i", "own", "z"] and db.execute("SELECT _node, k FROM own").fetchall() == [("n1", 1)]


def test_a_file_that_is_not_a_sound_database_changes_nothing(tmp_path):
    sim, db = cluster(1)
    rows = "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT 50) SELECT zeroblob(500) FROM c"
    whole = write(file := tmp_path / "file", f"CREATE TABLE t (v); INSERT INTO t {rows}").read_bytes()
    for content, error in (
        (b"", "not a SQLite database"),
        (b"a,b\n1,2\n", "not a SQLite database"),
        (whole[:16] + bytes(200), "cannot read"),
        (whole[:-4096], "malformed"),
        (whole[:-4096] + b"\xff" * 4096, "malformed"),
    ):
        file.write_bytes(content)
        with pytest.raises(BackupError, match=error):
            restore(sim, file)
    for path, error in (tmp_path, "not a plain file"), (tmp_path / "absent", "No such file"):
        with pytest.raises(BackupError, match=error):
            restore(sim, path)
    assert names(db) == [] and not (tmp_path / "absent").exists()


def test_a_check_that_rows_have_outlived_is_left_out_and_the_rows_are_kept(tmp_path):
    script = """
        CREATE TABLE offer (made CHECK (made < CURRENT_TIMESTAMP || 'z'), ends CHECK (ends > CURRENT_TIMESTAMP));
        PRAGMA ignore_check_constraints = ON; INSERT INTO offer VALUES ('1960', '1961')
    """
    sim, db = cluster(1)
    assert "CHECK (ends > CURRENT_TIMESTAMP) reads the clock" in restore(sim, write(tmp_path / "old.db", script))
    assert db.execute("SELECT * FROM offer").fetchall() == [("1960", "1961")]
    assert db.execute("SELECT sql LIKE '%CHECK (made%' FROM sqlite_master").fetchall() == [(1,)]
