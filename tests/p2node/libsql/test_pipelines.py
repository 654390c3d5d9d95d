import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.p2node.libsql.hrana import AUTOCOMMIT, CLOSE, Failed, execute, rows, stmt

COUNT_TO = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) "


def test_values_come_back_exactly(stream):
    values = (None, -(2**63), 2**63 - 1, 0.1, 1.0, -0.0, 5e-324, math.inf, -math.inf, "", 'ü\0"\n😀', b"", b"\0", b"ab")
    assert repr(stream.query("SELECT " + ", ".join("?" * len(values)), *values)) == repr([values])


def test_results_counts_and_codes_are_those_of_sqlite(stream):
    texts = [
        "CREATE TABLE a (k INTEGER PRIMARY KEY, v VARCHAR(9) UNIQUE CHECK (v != 'no'))",
        "INSERT INTO a (v) VALUES ('x'), ('y')",
        "INSERT INTO a VALUES (7, 'z')",
        "INSERT INTO a VALUES (8, 'z')",
        "INSERT INTO a VALUES (8, 'no')",
        "INSERT INTO a VALUES ('eight', 'e')",
        "UPDATE a SET v = v || '!' WHERE k < 7",
        "WITH old AS (SELECT 1) DELETE FROM a WHERE k IN old RETURNING v",
        "DELETE FROM a WHERE k = 99",
        "SELECT * FROM a WHERE k = 7",
        "SELECT k, last_insert_rowid(), total_changes() FROM a ORDER BY k",
        "SELECT missing FROM a",
        "COMMIT",
    ]
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as oracle:
        for sql in texts:
            (answer,), before = stream.pipeline(execute(sql)), oracle.total_changes
            try:
                cursor = oracle.execute(sql)
            except sqlite3.Error as error:
                assert getattr(error, "sqlite_errorname", "").startswith(answer["code"])
                assert answer["message"] == str(error)
                continue
            result = answer["result"]
            assert rows(result) == cursor.fetchall()
            assert [each["name"] for each in result["cols"]] == [each[0] for each in cursor.description or ()]
            assert result["affected_row_count"] == oracle.total_changes - before
            assert "INSERT" not in sql or result["last_insert_rowid"] == str(cursor.lastrowid)
    for sql in "SELECT * FROM a", "SELECT * FROM a WHERE k = 7":
        assert [each["decltype"] for each in stream.run(sql)["cols"]] == ["INTEGER", "VARCHAR(9)"]
    quiet = stream.ask({"type": "execute", "stmt": {"sql": "SELECT * FROM a", "want_rows": False}})
    assert quiet["rows"] == [] and len(quiet["cols"]) == 2


def test_arguments_bind_by_position_and_name(stream):
    assert stream.query("SELECT :a, @a, $b, :a, ?9", **{":a": 1, "@a": 2, "b": 3, "?9": 4}) == [(1, 2, 3, 1, 4)]
    assert stream.query("SELECT ?, :a, :b, ':c'", 1, 2, a=5, b=6) == [(1, 5, 6, ":c")]
    assert stream.query("SELECT ?2, :a, ?1", 1, 2, 3) == [(2, 3, 1)]
    for args, named in ((), {}), ((1, 2), {}), ((), {"b": 1}), ((), {"a": 1, "b": 1}), ((1, 2), {"a": 1}):
        with pytest.raises(Failed, match="ARGS_INVALID"):
            stream.run("SELECT :a", *args, **named)


def test_a_batch_follows_its_conditions(stream):
    ok, error, alone = {"type": "ok", "step": 0}, {"type": "error", "step": 1}, {"type": "is_autocommit"}
    conditions = [
        (error, True),
        (alone, False),
        ({"type": "or", "conds": [{"type": "ok", "step": 3}, {"type": "error", "step": 3}]}, False),
        ({"type": "and", "conds": [ok, {"type": "not", "cond": alone}]}, True),
    ]
    steps = [{"stmt": stmt("BEGIN TRANSACTION READONLY")}, {"stmt": stmt("CREATE TABLE never (k)")}]
    steps += [{"stmt": stmt("SELECT 1"), "condition": condition} for condition, _ in conditions]
    result = stream.ask({"type": "batch", "batch": {"steps": steps}})
    assert [each is not None for each in result["step_results"]] == [True, False, *(runs for _, runs in conditions)]
    assert [each and each["code"] for each in result["step_errors"]] == [None, "SQLITE_READONLY", *[None] * 4]


def test_a_sequence_stops_at_its_first_error_and_stays_in_its_transaction(stream):
    inserts = "".join(f"INSERT INTO s VALUES ({k});" for k in [*range(5000), 0, 9999])
    with pytest.raises(Failed, match="SQLITE_CONSTRAINT"):
        stream.script("CREATE TABLE s (k PRIMARY KEY) PARTITION BY HASH (k); SELECT ';';" + inserts)
    stream.run("BEGIN")
    stream.script("DELETE FROM s WHERE k = 1; DELETE FROM s WHERE k = 2")
    assert stream.query("SELECT count(*) FROM s") == [(4998,)]
    stream.run("ROLLBACK")
    assert stream.query("SELECT count(*) FROM s") == [(5000,)]


def test_describe_runs_nothing(stream):
    def describe(sql):
        result = stream.ask({"type": "describe", "sql": sql})
        listed = [each["name"] for each in result["params"]], [tuple(each.values()) for each in result["cols"]]
        return *listed, result["is_explain"], result["is_readonly"]

    stream.script("BEGIN; CREATE TABLE d (k INT, v)")
    assert describe("SELECT k, ? AS p FROM d WHERE v IN (?3, :x)") == (
        *([None, None, "?3", ":x"], [("k", "INT"), ("p", None)], False, True),
    )
    assert describe("INSERT INTO d VALUES (1, 2) RETURNING v") == ([], [("v", None)], False, False)
    assert describe("DROP TABLE d") == ([], [], False, False)
    assert describe("ROLLBACK") == describe("") == ([], [], False, True)
    assert describe("EXPLAIN SELECT 1") == ([], [("plan", None)], True, True)
    assert describe("PRAGMA table_info(d)")[1][1] == ("name", None)
    with pytest.raises(Failed, match="no such table"):
        describe("SELECT * FROM missing")
    assert stream.query("SELECT * FROM d") == [] and stream.pipeline(CLOSE) == [CLOSE]


def test_stored_sql_and_all_other_state_belong_to_one_stream(stream):
    def store(number, sql="SELECT 5"):
        return {"type": "store_sql", "sql_id": number, "sql": sql}

    use = {"type": "execute", "stmt": {"sql_id": 1}}
    stream.script(
        "CREATE TABLE own (k INTEGER PRIMARY KEY); INSERT INTO own VALUES (3); PRAGMA foreign_keys = 0; BEGIN"
    )
    answers = stream.pipeline(store(1), store(1), use, store(2, " " * 2**20), *map(store, range(2, 1002)), CLOSE, use)
    assert rows(answers[2]["result"]) == [(5,)] and stream.baton is None
    codes = ["SQL_ID_IN_USE", "SQL_STORE_TOO_MANY", "SQL_STORE_TOO_MANY", "STREAM_CLOSED"]
    assert [each["code"] for each in answers if "code" in each] == codes
    assert stream.pipeline(use)[0]["code"] == "SQL_NOT_FOUND" and stream.ask(AUTOCOMMIT)["is_autocommit"]
    assert stream.query("SELECT last_insert_rowid()") + stream.query("PRAGMA foreign_keys") == [(0,), (1,)]


def test_nothing_commits_by_itself_after_the_node_has_ended_a_transaction(streams):
    older, younger = streams(), streams()
    older.script("CREATE TABLE c (k PRIMARY KEY, v); INSERT INTO c VALUES (1, 0); BEGIN; SELECT * FROM c WHERE k = 1")
    younger.script("BEGIN; UPDATE c SET v = 2 WHERE k = 1")
    older.script("UPDATE c SET v = 1 WHERE k = 1; COMMIT")
    insert = execute("INSERT INTO c VALUES (2, 0)")
    answers = [(each["code"], "send ROLLBACK" in each["message"]) for each in younger.pipeline(insert, insert)]
    assert answers == [("SQLITE_BUSY", False), ("SQLITE_BUSY", True)]
    *failed, before, commit, after = younger.pipeline(insert, AUTOCOMMIT, execute("COMMIT"), AUTOCOMMIT)
    assert failed[0]["code"] == commit["code"] == "SQLITE_BUSY" and after["is_autocommit"] > before["is_autocommit"]

    *failed, _ = older.pipeline(execute("BEGIN NONSENSE"), insert, AUTOCOMMIT)
    assert all("code" in each for each in failed) and older.ask(AUTOCOMMIT)["is_autocommit"]
    assert older.query("SELECT * FROM c") == [(1, 1)]


@pytest.mark.parametrize("before", ["SELECT 1", "INSERT INTO tried VALUES (1)"])
def test_a_batch_that_clashes_runs_again_unless_part_of_it_has_committed(streams, before):
    def run_batches(stream, keys):
        updates = [f"UPDATE pair SET n = n + 1 WHERE k = {k}" for k in keys]
        steps = [{"stmt": stmt(sql)} for sql in (before, "BEGIN IMMEDIATE", *updates, "COMMIT")]
        asked = {"type": "batch", "batch": {"steps": steps}}
        return [stream.ask(asked)["step_errors"][-1] for _ in range(5)]

    (stream := streams()).script(
        "DROP TABLE IF EXISTS pair; CREATE TABLE pair (k PRIMARY KEY, n); INSERT INTO pair VALUES (1, 0), (2, 0);"
        "CREATE TABLE IF NOT EXISTS tried (k)"
    )
    with ThreadPoolExecutor(6) as pool:
        outcomes = pool.map(run_batches, [streams() for _ in range(6)], [(1, 2), (2, 1)] * 3)
        codes = [error["code"] for errors in outcomes for error in errors if error]
    assert stream.query("SELECT n FROM pair") == [(30 - len(codes),)] * 2
    if before == "SELECT 1":
        assert codes == []
    else:
        assert set(codes) <= {"SQLITE_BUSY"} and stream.query("SELECT count(*) FROM tried") == [(30,)]


def test_a_baton_works_once(streams):
    stream, other = streams(), streams()
    stream.run("BEGIN")
    other.baton = stream.baton
    stream.run("SELECT 1")
    with pytest.raises(Failed, match="BATON_REUSED"):
        other.run("SELECT 1")
    other.baton = stream.baton
    stream.pipeline(execute("COMMIT"), CLOSE)
    with pytest.raises(Failed, match=r"BATON_(INVALID|REUSED)"):  # It has committed, so it must not look safe.
        other.pipeline(execute("COMMIT"), CLOSE)
    for other.baton in "", "é.é":
        with pytest.raises(Failed, match="BATON_INVALID"):
            other.run("SELECT 1")


def test_a_response_over_the_limit_says_what_took_effect(stream):
    large = COUNT_TO.format(60) + "SELECT zeroblob(1000000) FROM n"
    with pytest.raises(Failed, match=r"RESPONSE_TOO_LARGE.*64 MiB"):
        stream.run(large)
    stream.script("CREATE TABLE r (k); BEGIN; INSERT INTO r VALUES (1)")
    answers = stream.pipeline(execute(large), execute("INSERT INTO r VALUES (2)"), execute("COMMIT"))
    assert all("rolled back" in each["message"] for each in answers) and stream.query("SELECT * FROM r") == []
    (answer,) = stream.pipeline(execute(COUNT_TO.format(60) + "INSERT INTO r SELECT i FROM n RETURNING zeroblob(1e6)"))
    assert answer["code"] == "OUTCOME_UNKNOWN" or stream.query("SELECT * FROM r") == []


def test_short_results_that_fill_a_response_end_their_transaction_but_not_a_commit(stream):
    stream.run("CREATE TABLE filled (k)")
    most, short = execute("SELECT zeroblob(1000000)"), execute("SELECT zeroblob(30000)")
    write = [execute("BEGIN"), execute("INSERT INTO filled VALUES (1)")]
    errors = [execute("SELECT " + "x" * 300)] * 200  # Their messages take the rest of the room.
    answers = stream.pipeline(
        *write, *[most] * 50, *[short] * 20, execute("COMMIT"), *errors, *write, execute("COMMIT")
    )
    assert answers[72]["code"] == "RESPONSE_TOO_LARGE" and "rolled back" in answers[72]["message"]
    assert all("result" in each for each in answers[-3:]) and stream.query("SELECT * FROM filled") == [(1,)]


@pytest.mark.parametrize("opening", ["SELECT 1", "BEGIN"])
def test_a_cursor_gives_every_row_and_each_step_its_end(stream, opening):
    entries = list(stream.cursor(opening, COUNT_TO.format(20_000) + "SELECT i, zeroblob(99) FROM n", "SELECT x"))
    assert [int(each["row"][0]["value"]) for each in entries[-20_002:-2]] == list(range(1, 20_001))
    kinds = [each["type"] for each in entries if each["type"] != "row"]
    assert kinds == ["step_begin", "step_end", "step_begin", "step_end", "step_error"] and entries[-1]["step"] == 2
    assert stream.pipeline(AUTOCOMMIT, CLOSE)[0]["is_autocommit"] == (opening != "BEGIN")
