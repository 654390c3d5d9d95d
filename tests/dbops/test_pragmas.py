"""What tools ask of a database, beside one SQLite."""

import sqlite3

import pytest

import p2node
from dbops.planner import statistics
from tests.dbops.twin import Twin

SCHEMA = """
    CREATE TABLE t (k INTEGER PRIMARY KEY, v TEXT NOT NULL DEFAULT 'x' UNIQUE, g AS (k + 1))
    CREATE TABLE "a b" (x, y COLLATE NOCASE REFERENCES t (v) ON DELETE CASCADE, PRIMARY KEY (y, x)) WITHOUT ROWID
    CREATE TABLE wanted (name TEXT) STRICT
    CREATE TABLE counted (k INTEGER PRIMARY KEY AUTOINCREMENT)
    CREATE TABLE also_counted (k INTEGER PRIMARY KEY AUTOINCREMENT)
    CREATE TRIGGER quiet AFTER DELETE ON counted BEGIN SELECT 1; END
    CREATE INDEX by_x ON "a b" (x DESC, y)
    CREATE INDEX some ON t (lower(v)) WHERE k > 3
    CREATE VIEW joined AS SELECT k, x + 1 AS next FROM t, "a b"
    CREATE VIEW outer_view AS SELECT * FROM joined
    INSERT INTO wanted VALUES ('t'), ('a b'), ('missing'), (NULL)
"""
QUESTIONS = """
    PRAGMA table_info(T)
    PRAGMA main.table_xinfo("t");
    PRAGMA table_info = 'a b'
    PRAGMA temp.table_info(t)
    PRAGMA table_info(missing)
    PRAGMA table_info(outer_view)
    PRAGMA table_info(sqlite_master)
    PRAGMA index_list([a b])
    PRAGMA index_info(by_x)
    PRAGMA index_xinfo(some)
    PRAGMA index_xinfo(sqlite_autoindex_t_1)
    PRAGMA index_info("a b")
    PRAGMA "main".foreign_key_list("a b")
    PRAGMA table_list
    PRAGMA temp.table_list
    PRAGMA table_list(wanted)
    PRAGMA database_list
    PRAGMA collation_list
    PRAGMA compile_options
    PRAGMA encoding
    PRAGMA synchronous
    PRAGMA cache_size
    PRAGMA temp.user_version
    SELECT name FROM sqlite_temp_master UNION ALL SELECT name FROM temp.sqlite_temp_schema
    SELECT sql FROM (SELECT * FROM sqlite_master UNION ALL SELECT * FROM sqlite_temp_master) WHERE name = 't'
    SELECT type, name, tbl_name, sql FROM main.sqlite_schema
    SELECT m.name, c.* FROM sqlite_master m JOIN pragma_table_info(m.name) c WHERE m.type IN ('table', 'view')
    SELECT m.name, c.name FROM pragma_table_info c, sqlite_master m WHERE c.arg = m.name
    SELECT w.name, count(c.cid) FROM wanted w LEFT JOIN pragma_table_xinfo(w.name, 'main') c GROUP BY 1
    SELECT l.name, i.name FROM pragma_table_list t, pragma_index_list(t.name) l, pragma_index_info(l.name) i
    SELECT * FROM pragma_user_version, pragma_encoding, pragma_database_list
    SELECT name, narg FROM pragma_function_list WHERE name IN ('regexp', 'substr')
"""


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


@pytest.fixture(scope="module")
def twin():
    twin = Twin()
    for sql in lines(SCHEMA):
        twin.both(sql)
    return twin


@pytest.fixture
def db(twin):
    with twin.cluster.sim.connect("n1", autocommit=True) as db:
        yield db


def test_questions_get_sqlites_answers(twin):
    twin.oracle.execute("PRAGMA synchronous = FULL")
    for sql in lines(QUESTIONS):
        if sql == "PRAGMA database_list" or "pragma_database_list" in sql:  # It lists temp once that has been used.
            assert twin.cluster.sql(sql).rows[0][-3:] == (0, "main", "")
        else:
            twin.check(sql, at="n1")


def test_orphans_are_found_by_the_pragma_and_by_its_function(twin, db):
    for each in db, twin.oracle:
        each.executescript("""
            PRAGMA foreign_keys = OFF; CREATE TABLE child (id INTEGER PRIMARY KEY, k REFERENCES t);
            INSERT INTO child VALUES (1, 5), (2, NULL); INSERT INTO "a b" VALUES (1, 'nobody')
        """)
    twin.check("PRAGMA foreign_key_check")
    twin.check("PRAGMA foreign_key_check(CHILD)")
    twin.check("SELECT k, parent FROM pragma_foreign_key_check('child') c JOIN child ON id = c.rowid")
    twin.check("SELECT count(*) FROM pragma_foreign_key_check")


def test_a_write_can_select_from_the_schema(twin):
    twin.both("CREATE TABLE columns (owner, name)")
    for _ in range(2):
        twin.both("INSERT INTO columns SELECT m.name, c.name FROM sqlite_master m, pragma_table_info(m.name) c")
    twin.check("SELECT * FROM columns")


@pytest.mark.parametrize(
    "setting",
    [
        *("read_uncommitted = true", "cache_size = -64000", "busy_timeout = +250", "temp_store = MEMORY"),
        *("foreign_keys = OFF", "recursive_triggers(1)", "legacy_alter_table = 'on'", "encoding = 'utf8'"),
        *("query_only = no", "trusted_schema = 0"),
    ],
)
def test_a_setting_reads_back_on_its_connection_alone(twin, db, setting):
    oracle, question = sqlite3.connect(":memory:"), "PRAGMA " + setting.replace("(", " ").split()[0]
    before = db.execute(question).fetchall()
    for sql in f"PRAGMA {setting}", question:
        assert db.execute(sql).fetchall() == oracle.execute(sql).fetchall()
    assert twin.cluster.sql(question, at="n1").rows == before


@pytest.mark.parametrize("name", ["user_version", "application_id"])
def test_a_header_value_is_part_of_the_schema(twin, db, name):
    def read():
        return db.execute(f"PRAGMA {name}").fetchone()[0], twin.cluster.sql(f"PRAGMA main.{name}", at="n2").rows[0][0]

    before = db.execute("PRAGMA schema_version").fetchone()
    db.execute(f"PRAGMA {name} = -7")
    assert read() == (-7, -7) and db.execute("PRAGMA schema_version").fetchone() > before
    db.executescript(f"BEGIN; PRAGMA {name} = '8'; SAVEPOINT s; PRAGMA {name} = 9; ROLLBACK TO s")
    assert read() == (8, -7)
    db.execute("ROLLBACK")
    assert read() == (-7, -7)
    db.executescript(f"BEGIN; PRAGMA {name}(0x10); CREATE TABLE {name} (k); COMMIT; DROP TABLE {name}")
    assert read() == (16, 16)


def test_settings_of_the_stores_stay_as_they_are(db):
    assert db.execute("PRAGMA journal_mode = OFF").fetchall() == [("wal",)]
    assert db.execute("PRAGMA synchronous = OFF").description is None
    assert db.execute("PRAGMA synchronous").fetchall() == [(2,)]


def test_foreign_keys_cannot_be_set_in_a_transaction(db):
    db.executescript("BEGIN; PRAGMA foreign_keys = OFF; COMMIT")
    assert db.execute("SELECT * FROM pragma_foreign_keys").fetchall() == [(1,)]


@pytest.mark.parametrize(
    ("sql", "name"),
    [
        ("PRAGMA case_sensitive_like = ON", "case_sensitive_like"),
        ("PRAGMA ignore_check_constraints = 1", "ignore_check_constraints"),
        ("PRAGMA query_only = 1", "query_only"),
        ("PRAGMA encoding = 'UTF-16'", "encoding"),
        ("PRAGMA schema_version = 9", "schema_version"),
        ("PRAGMA hard_heap_limit = 1", "hard_heap_limit"),
        ("PRAGMA integrity_check", "p2node verify"),
        ("EXPLAIN ANALYZE PRAGMA writable_schema = ON", "PRAGMA"),
        ("VACUUM INTO 'copy.db'", "p2node backup"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(db, sql, name):
    with pytest.raises(p2node.NotSupportedError, match=name):
        db.execute(sql).fetchall()


@pytest.mark.parametrize(
    "sql",
    [
        *("PRAGMA", "PRAGMA table_info(t", "PRAGMA other.table_info(t)", "PRAGMA cache_size = 1 2"),
        *("ANALYZE missing", "ANALYZE other.t", "REINDEX missing", "VACUUM other", "ANALYZE t t"),
        "SELECT * FROM pragma_table_info('t', 'other')",
    ],
)
def test_errors_are_sqlites(db, sql):
    with pytest.raises(sqlite3.Error) as expected:
        sqlite3.connect(":memory:").execute(sql).fetchall()
    with pytest.raises(p2node.OperationalError) as raised:
        db.execute(sql).fetchall()
    assert str(raised.value) == str(expected.value)


def test_a_restricted_client_sees_other_tables_only_through_a_granted_view(twin, db):
    db.executescript("""
        CREATE VIEW names AS SELECT name FROM sqlite_master JOIN pragma_table_list USING (name);
        GRANT SELECT ON wanted, names TO guest
    """)
    with twin.cluster.sim.connect("n1", autocommit=True, client="guest") as guest:
        for _ in range(2):
            assert ("t",) in guest.execute("SELECT * FROM names").fetchall()
            listed = guest.execute("SELECT name FROM sqlite_master JOIN pragma_table_list USING (name)")
            assert sorted(listed) == [("names",), ("wanted",)]
        assert guest.execute("SELECT * FROM pragma_index_info('by_x')").fetchall() == []
        with pytest.raises(p2node.ProgrammingError, match="permission denied"):
            guest.execute("ANALYZE")
    db.execute("DROP VIEW names")


def test_maintenance_succeeds(db):
    db.executescript("""
        ANALYZE; ANALYZE main; ANALYZE main."a b"; ANALYZE by_x; REINDEX; REINDEX nocase; REINDEX t; REINDEX main.some;
        VACUUM; VACUUM main; PRAGMA optimize; BEGIN; ANALYZE; REINDEX
    """)
    with pytest.raises(p2node.OperationalError, match="cannot VACUUM from within a transaction"):
        db.execute("VACUUM")
    db.execute("COMMIT")


def test_analyze_has_every_node_sample_again(twin, monkeypatch):
    sampled, take = [], statistics._take

    def noting(attempt, tables, is_last):
        sampled.extend(table.name for table in tables)
        return take(attempt, tables, is_last)

    monkeypatch.setattr(statistics, "_take", noting)

    def plan():
        sampled.clear()
        twin.cluster.sql("SELECT count(*) FROM wanted JOIN t ON name = v", at="n2", strategy="rehash")
        return sorted(sampled)

    assert (plan(), plan()) == (["t", "wanted"], [])
    twin.cluster.sql("ANALYZE wanted")
    assert plan() == ["wanted"]
    twin.cluster.sql("ANALYZE")
    assert plan() == ["t", "wanted"]
