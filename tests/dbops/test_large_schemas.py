"""A statement costs the same whatever else the schema holds."""

import random
import sqlite3

import apsw
import pytest

import p2node
from dbops.planner.analysis import Analyst
from tests.dbops.twin import Twin

STATEMENTS = [
    "INSERT INTO t VALUES (NULL, 'a')",
    "UPDATE t SET v = v || 'b' RETURNING k > 0",
    "SELECT count(*) FROM v JOIN u USING (v)",
    "SELECT v FROM t WHERE k = 0",
    "PRAGMA table_info(t)",
    "SELECT sql FROM sqlite_master WHERE name = 't'",
]


@pytest.fixture
def twin():
    twin = Twin(nodes=1)
    for definition in "t (k INTEGER PRIMARY KEY, v)", "u (v, w)", *(f"other{n} (k PRIMARY KEY)" for n in range(10)):
        twin.create(definition)
    twin.both("CREATE VIEW v AS SELECT v FROM t")
    return twin


def test_statements_declare_only_the_tables_that_they_involve(twin, monkeypatch):
    twin.cluster.sql("SELECT * FROM sqlite_master")
    twin.both("CREATE TABLE unrelated (k)")
    declared = []

    def spy(connection):
        connection.exec_trace = lambda _, sql, __: declared.append(sql) or True

    monkeypatch.setattr(apsw, "connection_hooks", [*apsw.connection_hooks, spy])
    for sql in STATEMENTS:
        twin.cluster.sql(sql)
    created = [sql for sql in declared if sql.startswith("CREATE")]
    assert created and not [sql for sql in created if "other" in sql]


def test_a_statement_is_prepared_again_only_if_its_own_objects_change(twin, monkeypatch):
    prepared, prepare = [], Analyst._prepare
    monkeypatch.setattr(Analyst, "_prepare", lambda *given: prepared.append(given[2].sql) or prepare(*given))
    twin.both("INSERT INTO t VALUES (1, 'a')")
    twin.check("SELECT * FROM v")
    for change, is_related in [
        ("CREATE TABLE unrelated (k)", False),
        ("ALTER TABLE u ADD COLUMN x", False),
        ("DROP TABLE other3", False),
        ("ALTER TABLE t RENAME COLUMN v TO renamed", True),
        ("CREATE INDEX by_name ON t (renamed)", True),
    ]:
        twin.both(change)
        prepared.clear()
        twin.check("SELECT * FROM v")
        assert prepared == ["SELECT * FROM v"] * is_related, change
        twin.check("SELECT type, name, sql FROM sqlite_master")
        twin.check("SELECT name FROM pragma_table_info('u')")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 20))])
def test_cached_statements_follow_random_changes_of_the_schema(seed):
    twin, rng = Twin(nodes=1), random.Random(seed)
    questions = [f"SELECT * FROM {name}" for name in "abc"] + [f"PRAGMA table_xinfo({name})" for name in "abc"]
    questions += ["SELECT type, name, sql FROM sqlite_master", "SELECT * FROM pragma_index_info('i')"]
    db = twin.cluster.sim.connect("n0", autocommit=True)

    def outcome(connection, sql):
        try:
            return sorted(connection.execute(sql).fetchall(), key=repr)
        except (sqlite3.Error, p2node.Error):
            return "fails"

    for n in range(60):
        one, other = rng.sample("abc", 2)
        change = rng.choice(
            [
                *(f"CREATE TABLE {one} (x DEFAULT {n})", f"CREATE VIEW {one} AS SELECT *, {n} FROM {other}"),
                *(f"DROP TABLE {one}", f"DROP VIEW {one}", f"ALTER TABLE {one} ADD COLUMN c{n} DEFAULT {n}"),
                *(f"CREATE INDEX i ON {one} (x)", "DROP INDEX i", f"INSERT INTO {one} DEFAULT VALUES"),
                *(f"ALTER TABLE {one} RENAME TO {other}", "BEGIN", "ROLLBACK", "COMMIT"),
            ]
        )
        for sql in change, *questions:
            assert outcome(db, sql) == outcome(twin.oracle, sql), (change, sql)
