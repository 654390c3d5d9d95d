"""The PEP 249 connection beside sqlite3, on a simulated node."""

import datetime
import decimal
import enum
import itertools
import sqlite3
from collections import defaultdict

import numpy
import pandas
import pytest

import p2node

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i, zeroblob(1000) FROM n"


@pytest.fixture(scope="module")
def sim():
    sim = p2node.Simulation()
    sim.add("a")
    sim.run(5)
    with sim.connect("a") as db:
        db.execute("CREATE TABLE big (k INTEGER PRIMARY KEY, v TEXT)")
        db.executemany("INSERT INTO big VALUES (?, ?)", ((k, f"v{k}") for k in range(20000)))
    return sim


@pytest.fixture
def db(sim):
    with sim.connect("a", autocommit=True) as connection:
        yield connection


def running(db):
    return [sql for (sql,) in db.execute("SELECT sql FROM p2_queries") if "p2_queries" not in sql]


def test_cursors_behave_as_sqlite3s_do(db):
    def story(connection):
        cursor = connection.cursor()
        yield cursor.description, cursor.rowcount, cursor.lastrowid, cursor.fetchone(), cursor.fetchall()
        for method, *arguments in [
            ("execute", "CREATE TABLE story (k INTEGER PRIMARY KEY, v)"),
            ("execute", "INSERT INTO story VALUES (7, 'x')"),
            ("executemany", "INSERT INTO story VALUES (:k, :v)", [{"k": k, "v": k / 2} for k in range(5)]),
            ("executemany", "DELETE FROM story WHERE k = ?", []),
            ("execute", "SELECT k, v AS value FROM story ORDER BY k"),
            ("execute", "SELECT k FROM story WHERE 0"),
            ("execute", "UPDATE story SET v = 1 WHERE k = 7 RETURNING v"),
            ("execute", "DELETE FROM story WHERE k < 2"),
            ("execute", "-- nothing"),
        ]:
            assert getattr(cursor, method)(*arguments) is cursor
            yield cursor.description, cursor.fetchone(), cursor.fetchmany(), cursor.fetchmany(2), list(cursor)
            yield cursor.rowcount, arguments[0].startswith("INSERT") and cursor.lastrowid
        connection.executescript("INSERT INTO story VALUES (8, ';'); -- ;\n DELETE FROM story WHERE k < 7")
        yield connection.execute("SELECT * FROM story ORDER BY k").fetchall()

    assert list(story(db)) == list(story(sqlite3.connect(":memory:")))


class Level(enum.IntEnum):
    HIGH = 3


class Point:
    def __conform__(self, protocol):
        return "1;2"


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -(2**63),
        1.0,
        float("nan"),
        float("inf"),
        "é\0",
        b"\xff",
        bytearray(b"a"),
        memoryview(b"b"),
        Level.HIGH,
        Point(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_parameters_are_adapted_as_by_sqlite3(db, value):
    for sql, parameters in ("SELECT ?1, typeof(?1)", [value]), ("SELECT :v, ':w'", {"v": value, "w": object(), 1: 2}):
        expected = sqlite3.connect(":memory:").execute(sql, parameters).fetchall()
        assert repr(db.execute(sql, parameters).fetchall()) == repr(expected)


def test_dates_numpy_numbers_and_registered_adapters(db, monkeypatch):
    monkeypatch.setitem(sqlite3.adapters, (decimal.Decimal, sqlite3.PrepareProtocol), str)
    values = (
        p2node.Date(2024, 2, 29),
        datetime.datetime(2024, 1, 2, 3),
        numpy.int32(5),
        numpy.float64(1.5),
        decimal.Decimal("1.10"),
    )
    assert db.execute("SELECT ?, ?, ?, ?, ?", values).fetchone() == (
        "2024-02-29",
        "2024-01-02 03:00:00",
        5,
        1.5,
        "1.10",
    )
    assert db.execute("SELECT :missing", defaultdict(int)).fetchone() == (0,)


@pytest.mark.parametrize(
    "sql, parameters",
    [
        ("SELECT ?", ()),
        ("SELECT ?", (1, 2)),
        ("SELECT ?", 1),
        ("SELECT ?", {1}),
        ("SELECT ?", None),
        ("SELECT ?, ?", (1, [2])),
        ("SELECT ?", (2**63,)),
        ("SELECT :a", {"b": 1}),
        ("SELECT ?", {"a": 1}),
        ("SELECT 1; SELECT 2", ()),
        ("SELECT nope", ()),
        ("SELECT abs(-9223372036854775808)", ()),
    ],
)
def test_errors_are_sqlite3s(db, sql, parameters):
    with pytest.raises((sqlite3.Error, OverflowError)) as expected:
        sqlite3.connect(":memory:").execute(sql, parameters)
    with pytest.raises(getattr(p2node, expected.typename, expected.type)) as raised:
        db.execute(sql, parameters)
    assert str(raised.value) == str(expected.value) and isinstance(raised.value, p2node.Error)


def test_requests_that_cannot_be_sent_say_why(db):
    with pytest.raises(p2node.DataError, match="limit"):
        db.executemany("INSERT INTO big VALUES (NULL, ?)", itertools.repeat([bytes(2**20)]))
    with pytest.raises(p2node.DataError, match="Unicode"):
        db.execute("SELECT ?", ["\ud800"])
    with pytest.raises(p2node.ProgrammingError, match="str"):
        db.execute(b"SELECT 1")
    assert db.execute("SELECT count(*) FROM big").fetchone() == (20000,)


def test_cursors_and_tuples_share_a_connection(db):
    up, down = (db.execute(f"SELECT k, zeroblob(500) FROM big ORDER BY k {order}") for order in ("ASC", "DESC"))
    db.send("sql", db.node, db.address, 1, "SELECT 42", ())
    assert [a + b for (a, _), (b, _) in zip(up, down, strict=True)] == [19999] * 20000
    assert [db.receive(1).fields[2] for _ in range(2)] == [((42,),), 1]


def test_a_result_waits_for_its_reader_however_long(sim, db):
    cursor, credits = db.execute(ENDLESS), sim.watch("p2More")
    sim.run(100)
    assert not credits and running(db) == [ENDLESS]
    assert cursor.fetchmany(30000)[-1][0] == 30000 and credits


@pytest.mark.parametrize("end", [lambda held: held[0].close(), list.clear, lambda held: held[0].execute("SELECT 1")])
def test_closing_dropping_or_reusing_a_cursor_cancels(db, end):
    held = [db.execute(ENDLESS)]
    end(held)
    assert not running(db)


def test_a_late_error_comes_after_the_rows_before_it(db):
    cursor = db.execute(f"SELECT iif(i < 20000, i, abs(-9223372036854775807 - (i > 0))), * FROM ({ENDLESS})")
    assert cursor.fetchmany(10000)[-1][0] == 10000
    for _ in range(2):
        with pytest.raises(p2node.OperationalError, match="overflow"):
            cursor.fetchall()


def test_a_write_is_complete_when_execute_returns(db):
    cursor = db.execute("UPDATE big SET v = v RETURNING k, zeroblob(500)")
    assert cursor.rowcount == 20000 and not running(db) and len(cursor.fetchall()) == 20000


def test_warnings_are_messages(db):
    cursor = db.execute("REVOKE SELECT ON big FROM nobody")
    ((kind, warning),) = cursor.messages
    assert kind is p2node.Warning and "no such grant" in str(warning)
    assert not cursor.execute("SELECT 1").messages


def test_use_after_close_is_refused(db):
    closed, orphan = db.execute("SELECT 1"), db.execute("SELECT 1")
    closed.close()
    with pytest.raises(p2node.ProgrammingError, match="cursor is closed"):
        closed.fetchone()
    db.close()
    for use in db.cursor, db.commit, db.receive, orphan.fetchall, orphan.__next__, lambda: db.execute("SELECT 1"):
        with pytest.raises(p2node.InterfaceError, match="connection is closed"):
            use()


def test_unread_tuples_are_bounded_and_their_loss_is_reported(db, monkeypatch):
    monkeypatch.setattr("p2node._client.session.MAX_UNREAD_TUPLES", 3)
    for number in range(4):
        db.send("sql", db.node, db.address, number, "SELECT 1", ())
    db.execute("SELECT count(*) FROM big")
    assert len([db.receive(0) for _ in range(3)]) == 3
    with pytest.raises(p2node.OperationalError, match="dropped"):
        db.receive(0)


@pytest.mark.filterwarnings("ignore:pandas only supports")
def test_pandas_reads(db):
    frame = pandas.read_sql("SELECT * FROM big WHERE k < ? ORDER BY k", db, params=(2,))
    assert frame.to_dict("list") == {"k": [0, 1], "v": ["v0", "v1"]}
    assert [len(chunk) for chunk in pandas.read_sql("SELECT * FROM big", db, chunksize=15000)] == [15000, 5000]


def test_a_row_factory_is_refused_rather_than_ignored(db):
    with pytest.raises(p2node.NotSupportedError, match="row_factory"):
        db.row_factory = dict
