"""What a plugin does with the store has the outcome that it has with Python's sqlite3."""

import decimal
import sqlite3

import pytest

from tests.support import one_sqlite


class Longest:
    best = ""

    def step(self, value):
        self.best = max(self.best, str(value), key=len)

    def finalize(self):
        return self.best


def about(cursor):
    return cursor.description, cursor.rowcount, cursor.fetchone(), cursor.fetchmany(1), cursor.fetchall()


def named_rows(db):
    db.row_factory = sqlite3.Row
    return [(row["V"], row[0], row.keys()) for row in db.execute('SELECT k AS "a ""b", v FROM t')]


def own_rows(db):
    cursor = db.cursor()
    cursor.row_factory = lambda cursor, row: dict(zip([each[0] for each in cursor.description], row, strict=True))
    return cursor.execute("SELECT * FROM t").fetchall()


def functions(db):
    db.create_function("twice", 1, lambda value: value * 2)
    db.create_aggregate("longest", 1, Longest)
    db.create_collation("backwards", lambda a, b: (a < b) - (a > b))
    return db.execute("SELECT twice(v), (SELECT longest(v) FROM t) FROM t ORDER BY v COLLATE backwards").fetchall()


def bad_text(db):
    with pytest.raises(db.OperationalError):
        db.execute("SELECT CAST(x'e9' AS TEXT)").fetchall()


def copied(db):
    db.backup(copy := sqlite3.connect(":memory:"))
    return list(copy.iterdump()), list(db.iterdump())


USES = {
    "rows": lambda db: about(db.execute("SELECT * FROM t; -- all")),
    "no rows": lambda db: about(db.execute("SELECT k AS key FROM t WHERE v = :v", {"v": 0, "other": 1})),
    "insert": lambda db: (about(cursor := db.execute("INSERT INTO t (v) VALUES (?)", ["x"])), cursor.lastrowid),
    "many": lambda db: (about(db.executemany("UPDATE t SET v = v || ?", iter(["a", "b"]))), db.total_changes),
    "last row": lambda db: (
        (kept := db.execute("SELECT 1 FROM t LIMIT 1")).fetchone(),
        about(db.execute("DROP TABLE t")),
        kept.fetchone(),
    ),
    "bad text": bad_text,
    "definition": lambda db: about(db.execute("CREATE TABLE u (k)")),
    "adapter": lambda db: db.execute("SELECT ?, ?", (decimal.Decimal("1.50"), True)).fetchall(),
    "clash": lambda db: db.execute("INSERT INTO t VALUES (1, 0)"),
    "syntax": lambda db: db.execute("SELEC 1"),
    "two statements": lambda db: db.execute("SELECT 1; DELETE FROM t"),
    "too few values": lambda db: db.execute("SELECT ?, ?", [1]),
    "odd value": lambda db: db.execute("SELECT ?", [object()]),
    "late error": lambda db: db.execute("SELECT abs(-9223372036854775805 - k) FROM t").fetchall(),
    "named rows": named_rows,
    "own rows": own_rows,
    "functions": functions,
    "copies": copied,
}


def outcome(use, db):
    db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 'a'), (2, 'ccc'), (3, 'bb')")
    try:
        return use(db)
    except sqlite3.Error as error:
        return type(error), isinstance(error, sqlite3.ProgrammingError) or error.sqlite_errorname


@pytest.mark.parametrize("use", USES)
def test_it_is_as_with_sqlite3(use, monkeypatch):
    monkeypatch.setitem(sqlite3.adapters, (decimal.Decimal, sqlite3.PrepareProtocol), str)
    assert outcome(USES[use], one_sqlite()) == outcome(USES[use], sqlite3.connect(":memory:", isolation_level=None))
