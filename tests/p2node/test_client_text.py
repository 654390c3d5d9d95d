"""What the client reads from SQL text."""

import random

import pytest

from dbops.syntax.scripts import is_complete, split, steps_in
from dbops.syntax.statement import Kind, parse

STATEMENTS = [
    "SELECT ';', 'it''s;\n.tables\n';",
    'SELECT "a;" /* ; \' */, [;], `;` -- ;\n;',
    "SELECT 1 -\n-1,\n.5 / 2;",
    "CREATE TRIGGER t AFTER INSERT ON a BEGIN SELECT 1;\nSELECT 2; END;",
]


@pytest.mark.parametrize("seed", range(10))
def test_a_script_is_cut_back_into_its_statements(seed):
    rng, script, expected = random.Random(seed), "", []
    for statement in rng.choices(STATEMENTS, k=8):
        script += rng.choice(["", "\n", " ;; ", "-- it's\n", "/* ;\n */"])
        expected.append((script.count("\n") + 1, statement))
        script += statement
    assert list(steps_in(script.splitlines(keepends=True))) == expected
    assert split(script + "SELECT 'open;") == [*(sql for _, sql in expected), "SELECT 'open;"]


def test_dot_commands_stand_between_statements():
    assert list(steps_in(["SELECT 1; -- x\n", " .tables\n", "SELECT 2"])) == [
        (1, "SELECT 1;"),
        (2, ".tables"),
        (3, "SELECT 2"),
    ]
    assert all(map(is_complete, ["", ".schema t", "SELECT 1; -- x", ".help\nSELECT 1;"]))
    assert not any(map(is_complete, ["SELECT 1", "SELECT ';", "SELECT 1; /* ;", "SELECT 1 -- ;"]))


@pytest.mark.parametrize(
    "kind, texts",
    [
        ("BEGIN", ["begin", "/* x */ BEGIN IMMEDIATE;"]),
        ("COMMIT", ["commit;", "END TRANSACTION"]),
        ("ROLLBACK", ["rollback -- to the start"]),
        ("WRITE", ["replace into t values (1)", "WITH a AS (SELECT 1) DELETE FROM t"]),
        ("QUERY", ["WITH a AS (SELECT 'delete') SELECT 1", "; select 1"]),
        ("DEFINITION", ["DROP TABLE t"]),
        ("EXPLAIN", ["EXPLAIN DELETE FROM t"]),
        ("EMPTY", ["", "; -- x"]),
    ],
)
def test_kinds(kind, texts):
    assert {parse(text).kind.name for text in texts} == {kind}


def test_rolling_back_to_a_savepoint_is_told_apart():
    assert (parse("ROLLBACK TO a").kind, parse("rollback -- to the start").kind) == (Kind.SAVEPOINT, Kind.ROLLBACK)


def test_only_sure_reads_are_taken_for_reads():
    reads = [
        "/* x */ select 1",
        "VALUES (1)",
        "WITH a AS (SELECT 'delete', :update) SELECT replace(1, 2, 3)",
        "EXPLAIN DELETE FROM t",
    ]
    writes = [
        "-- select\ninsert into t values (1)",
        "WITH a AS (SELECT 1) REPLACE INTO t SELECT 1",
        "with a as (select 1)delete from t",
        "EXPLAIN ANALYZE UPDATE t SET v = 1",
        "DROP TABLE t",
        "NEWFANGLED",
    ]
    assert not any(parse(sql).may_write for sql in reads) and all(parse(sql).may_write for sql in writes)
