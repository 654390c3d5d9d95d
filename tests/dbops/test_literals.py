"""Statements that differ only in their literals share a plan, and still mean what they say."""

import random
import re

import apsw
import apsw.ext
import pytest

import p2node
from dbops.model.schema import Schema
from dbops.planner.analysis import Analyst
from dbops.syntax.definitions import describe
from dbops.syntax.literals import template_of
from dbops.syntax.statement import parse
from tests.dbops.twin import Twin, canonical

TABLE = "t (k INTEGER PRIMARY KEY, a, s TEXT, r REAL)"
ROWS = [(k, [k, str(k), k / 2, None, b"\x01"][k % 5], ["1", "a", "it's", "-1"][k % 4], k / 4) for k in range(-3, 12)]
LITERALS = str.split(
    r"0 1 2 3 -1 -0 007 1.0 -0.0 0.0 .5 2. 1e0 -2E+1 0.1 1e999 4.35e-310 0x2 1_0 9223372036854775807 "
    r"9223372036854775808 "
    r"-9223372036854775808 -9223372036854775809 '1' 'a' '' 'it''s' 'k' 't' '?' '--' 'é' x'01' X'' NULL null "
    r"unistr('\u0061') replace('a\n','\n',char(10))"
)
WRONG = ["1a", "x'1'", "'a", "1.2.3", "1 2", "'a'1", "'t'.k", "?", r"unistr('\u')", "- 0.0", "(1)", '"a"', "'\0'"]
CONDITIONS = str.split(
    "k = #;a = #;# = s;s <> #;r > #;a<#;k IN (#, #);a NOT IN (#);k BETWEEN # AND #;a IS #;(k, s) > (#, #);k + # = #;"
    "(k, a) IN ((#, #), (#, #));(k, a) IN (VALUES (#, #));s LIKE #;s = # COLLATE NOCASE;a = # || #;k-#>=#;a = -#;#;"
    "k IN (SELECT # FROM t WHERE a > #);k = (SELECT k FROM t WHERE k > # ORDER BY 1 LIMIT 1);coalesce(a, #) = #;"
    "a IS DISTINCT FROM #;CASE WHEN k > # THEN # ELSE a END = #;k = # /* = 1 ' */;k=#and 1;s GLOB #",
    ";",
)
STATEMENTS = [
    "SELECT k, # FROM t WHERE @",
    "SELECT k = #, a IS DISTINCT FROM # = #, (SELECT count(*) FROM t WHERE @) FROM t WHERE @ OR @",
    "SELECT * FROM (SELECT k, k > # FROM t WHERE @) WHERE k < #",
    "SELECT k > #, count(*) FROM t WHERE @ GROUP BY 1 HAVING count(*) > # ORDER BY 2, 1",
    "SELECT k, s FROM t WHERE @ AND @ ORDER BY 2, k = #, 1 LIMIT 3 OFFSET #",
    "SELECT x.k, y.k FROM t x LEFT JOIN t y ON y.k = # AND x.a = # WHERE x.k <= #",
    "WITH c AS (SELECT k FROM t WHERE @) SELECT * FROM c UNION VALUES (#), (#)",
    "VALUES (#, -#, (#), # + #)",
    "INSERT INTO t VALUES (#, #, #, #)",
    "INSERT INTO t (k, a) VALUES (#, #), (20, #) ON CONFLICT (k) DO UPDATE SET a = a - # WHERE @ RETURNING k = #, #",
    "UPDATE t SET a = #, r = r - #, s = t.s || # WHERE @",
    "UPDATE t SET (a, s) = (#, #), r = - # WHERE @ RETURNING a, k > #",
    "DELETE FROM t WHERE @ AND @",
]


def statement(rng):
    sql = re.sub("@", lambda _: rng.choice(CONDITIONS), rng.choice(STATEMENTS))
    return re.sub("#", lambda _: rng.choice(WRONG if rng.random() < 0.02 else LITERALS), sql)


def outcome(connection, sql, values=()):
    """Exactly, with the signs of zeros."""
    connection.execute("SAVEPOINT s")
    try:
        rows = [*connection.execute(sql, values)]
        return repr(
            (apsw.ext.query_info(connection, sql, values).description, rows, connection.execute("SELECT * FROM t").get)
        )
    except (apsw.Error, ValueError) as error:
        return type(error)
    finally:
        connection.execute("ROLLBACK TO s; RELEASE s")


def test_a_template_means_to_sqlite_what_its_statement_does():
    rng, connection, shared = random.Random(1), apsw.Connection(":memory:"), 0
    connection.execute(f"CREATE TABLE {TABLE}")
    connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", ROWS)
    for _ in range(2000):
        if template := template_of(Schema(), parse(sql := statement(rng))):
            assert outcome(connection, *template) == outcome(connection, sql), (sql, template)
            shared += 1
    assert shared > 1500


@pytest.fixture(scope="module")
def twin():
    twin = Twin(nodes=2)
    twin.create(TABLE, rows=ROWS)
    return twin


def test_random_statements_give_sqlites_rows_names_and_errors(twin):
    rng, db = random.Random(2), twin.cluster.sim.connect("n0", autocommit=True)

    def run(connection, sql):
        connection.execute("BEGIN")
        try:
            cursor = connection.execute(sql)
            names, rows = [column[0] for column in cursor.description or ()], canonical(cursor.fetchall())
            return names, rows, canonical(connection.execute("SELECT * FROM t WHERE k < 12")) if sql[0] in "UD" else ()
        except Exception as error:
            return str(error)
        finally:
            connection.execute("ROLLBACK")

    for _ in range(120):
        if "?" not in (sql := statement(rng)) and "\0" not in sql and not sql.startswith("INSERT"):
            assert run(db, sql) == run(twin.oracle, sql), sql


def test_twins_are_analysed_once(twin, monkeypatch):
    analysed, prepare = [], Analyst._prepare
    monkeypatch.setattr(Analyst, "_prepare", lambda *given: analysed.append(given[2].sql) or prepare(*given))
    for k in 100, 101, -102:
        twin.both(f"INSERT INTO t (k, a, s, r) VALUES ({k}, {'NULL' if k < 0 else k / 3}, 'it''s {k}', 0)")
        twin.both(f"UPDATE t SET r = r + {k * 2}.5 WHERE k = {k}")
        twin.check(f"SELECT a, s, r FROM t WHERE k = {k}")
        twin.both(f"DELETE FROM t WHERE k IN ({k}, 999)")
    assert len(set(analysed)) == 4 and len(analysed) <= 1 + 3 * 3, analysed  # On the short path, leaders do so too.


def test_an_error_is_about_the_users_own_words(twin):
    with pytest.raises(p2node.OperationalError, match=r'^near "5": syntax error'):
        twin.cluster.sql("UPDATE t SET a = 1 WHERE k IN (4) BETWEEN 1 AND 2 5")
    with pytest.raises(p2node.ProgrammingError, match="uses 0, and there are 1 supplied"):
        twin.cluster.sql("SELECT a FROM t WHERE k = 1", (1,))


def test_the_literals_of_an_index_stay(twin):
    twin.both("CREATE INDEX open ON t (a) WHERE s = 'a' AND r > -1.0")
    twin.check("SELECT k FROM t INDEXED BY open WHERE s = 'a' AND r > -1.0 AND a = 5")
    schema = Schema(
        tables=(
            describe(1, "t", f"CREATE TABLE {TABLE}")._replace(
                indexes=(("i", "CREATE INDEX i ON t (a) WHERE s = 'a' AND r > -1.0"),)
            ),
        )
    )
    template = template_of(schema, parse("SELECT k FROM t WHERE s = 'a' AND r > -1.0 AND a = 5"))
    assert template == ("SELECT k FROM t WHERE s = 'a' AND r > -1.0 AND a = ?1", [5])
    twin.both("DROP INDEX open")


def test_a_plan_for_a_rare_value_is_not_kept_for_a_common_one():
    twin = Twin()
    for name, count in ("big", 3000), ("small", 200):
        rows = [(k, int(k < 3), k % 200, f"{k:0100}") for k in range(count)]
        twin.create(f"{name} (k INTEGER PRIMARY KEY, kind, other, pad)", rows=rows)
    query = "SELECT max(big.pad || small.pad) FROM big JOIN small USING (other) WHERE big.kind = {}"
    twin.check(query.format(1))
    assert twin.check(query.format(0)).bytes < 100_000  # The big table takes 300 kB.
