"""What the nodes' SQLite knows and the planner might not is run whole or refused, never half read."""

import pytest

import p2node
from dbops.syntax.schema_clock import without_clock
from tests.dbops.clusters import cluster
from tests.dbops.twin import Twin


@pytest.fixture(scope="module")
def twin():
    twin = Twin()
    twin.create("t (k INTEGER PRIMARY KEY, km, name TEXT)", rows=[(k, k / 3, f"n{k % 4}") for k in [*range(30), 1000]])
    return twin


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT km * 1_000, 0x1_f, 1_0.2_5e0_1, .5_5 FROM t",
        "SELECT k FROM t WHERE k IN (1_000, -1_0) OR k = 1_2",
        "SELECT k FROM t ORDER BY k LIMIT 1_0 OFFSET 0_2",
        "SELECT name, group_concat(k, '-' ORDER BY k DESC), string_agg(k, ',' ORDER BY km) FROM t GROUP BY name",
        "SELECT json_group_array(DISTINCT name ORDER BY name DESC), count(ORDER BY k) FROM t",
        "SELECT name, median(k), percentile(k, 25), percentile_disc(km, 0.5) FROM t GROUP BY name",
        "SELECT if(k > 5, 'a', k > 2, 'b'), concat_ws('-', k, name), octet_length(name), unhex('4a') FROM t",
        "SELECT value FROM t, jsonb_each(jsonb_array(k, name)) WHERE k < 3",
        "SELECT json_array_insert('[1]', '$[0]', (SELECT json_array(max(k)) FROM t)) FROM t WHERE k < 2",
        "SELECT timediff(date(2460000 + k), '2020-01-01'), datetime(2460000 + km, 'subsec') FROM t",
        "SELECT km || '' FROM t; -- and a comment",
    ],
)
@pytest.mark.parametrize("strategy", ["auto", "distributed"])
def test_a_query_means_what_it_means_to_sqlite(twin, sql, strategy):
    twin.check(sql, strategy=strategy)


@pytest.mark.parametrize("tail", ["", "FROM t WHERE k = 1", "FROM t WHERE km > 100"])
def test_every_way_to_say_now_is_the_statements_time(twin, tail):
    sql = f"SELECT unixepoch('subsec'), timediff('now', '1970-01-01'), strftime('%f', 'subsecond'), date() {tail}"
    twin.cluster.set_time(86400.0001)
    assert twin.cluster.sql(sql).rows == [(86400.0, "+0000-00-01 00:00:00.000", "00.000", "1970-01-02")]


@pytest.mark.parametrize(
    "action",
    [
        "ALTER COLUMN km SET NOT NULL",
        "ALTER km DROP NOT NULL",
        "ADD CONSTRAINT c CHECK (k)",
        "ADD CHECK (k)",
        "DROP CONSTRAINT c",
    ],
)
def test_a_change_of_constraints_is_refused(twin, action):
    with pytest.raises(p2node.Error, match="is not supported"):
        twin.cluster.sql(f"ALTER TABLE t {action}")


@pytest.mark.parametrize(
    "first", ["SELECT 1", "DELETE FROM t WHERE 0", "CREATE VIEW v AS SELECT 1", "CREATE TABLE u (k)"]
)
def test_a_second_statement_never_runs(twin, first, tmp_path):
    with pytest.raises(p2node.Error):
        twin.cluster.sql(f"{first}; VACUUM INTO '{tmp_path}/copy'")
    assert not list(tmp_path.iterdir())


CLOCKED = {
    "CREATE TABLE u (a CHECK (a > datetime('now')) NOT NULL)": "CREATE TABLE u (a NOT NULL)",
    "CREATE TABLE u (a, CONSTRAINT c CHECK (date() < a), CHECK (date(a)))": "CREATE TABLE u (a, CHECK (date(a)))",
    "CREATE TABLE u (a, b INT GENERATED ALWAYS AS (strftime('%s') - a) STORED)": "CREATE TABLE u (a, b INT )",
    "CREATE TABLE u (a, b AS (timediff(a, 'NOW')), c CHECK (date(a, 'localtime')))": "CREATE TABLE u (a, b , c )",
    "CREATE TABLE u (a, b AS (date(ifnull(a, 'now'))), CHECK (date([utc], 'subsec')), utc)": (
        "CREATE TABLE u (a, b , CHECK (date([utc], 'subsec')), utc)"
    ),
    "CREATE INDEX i ON t (km) WHERE name > date('now', '-1 day')": "",
}


@pytest.mark.parametrize("sql", CLOCKED)
def test_the_clock_is_refused_in_a_schema_and_can_be_taken_out(twin, sql):
    with pytest.raises(p2node.Error, match=r"non-deterministic use of \w+\(\) in a"):
        twin.cluster.sql(sql)
    assert without_clock(sql)[0].split() == CLOCKED[sql].split()


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO d (k, at) VALUES (2, 'now')",
        "UPDATE d SET at = 'now' WHERE k = 1",
        "UPDATE d SET at = 'Now'",
        "INSERT INTO d (k, at) SELECT k + 1, 'now' FROM d",
    ],
)
def test_a_row_cannot_bring_the_clock_to_a_schema(sql):
    db = cluster(1)[1]
    db.execute("CREATE TABLE d (k INTEGER PRIMARY KEY, at, note DEFAULT (datetime('now')), day AS (date(at)))")
    db.execute("INSERT INTO d VALUES (1, '2020-01-01 10:00', 'now')")
    with pytest.raises(p2node.OperationalError, match="non-deterministic use of date"):
        db.execute(sql)
    assert db.execute("DELETE FROM d RETURNING day").fetchall() == [("2020-01-01",)]


def test_a_row_that_no_longer_passes_its_check_can_be_changed_and_deleted():
    sim, db = cluster(1)
    db.execute("CREATE TABLE offer (k INTEGER PRIMARY KEY, ends CHECK (ends > CURRENT_TIMESTAMP), n)")
    db.execute("INSERT INTO offer VALUES (1, '2999', 0), (2, datetime('now', '+5 seconds'), 0), (3, '2999', 0)")
    sim.run(10)
    assert db.execute("UPDATE offer SET n = 1").rowcount == 3
    with pytest.raises(p2node.IntegrityError):
        db.execute("UPDATE offer SET ends = ends WHERE k = 2")
    assert db.execute("DELETE FROM offer RETURNING n").fetchall() == [(1,)] * 3


@pytest.mark.parametrize(
    ("word", "code"),
    [
        ("Robert", "R163"),
        ("Ashcraft", "A226"),
        ("Pfister", "P236"),
        (" 7 tymczak", "T522"),
        ("Müller", "M246"),
        (None, "?000"),
    ],
)
def test_soundex_is_there_for_the_schemas_that_call_it(twin, word, code):
    assert twin.cluster.sql("SELECT soundex(?)", [word]).rows == [(code,)]
