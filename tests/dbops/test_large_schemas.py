"""A statement costs the same whatever else the schema holds."""

import apsw
import pytest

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
