"""A program for PyPI's libsql. Each step's result, or its error, is recorded under the step's name."""

import json
import os
import re
import signal
from pathlib import Path

import libsql

TARGET = json.loads(os.environ["SUITE_TARGET"])
VALUES = None, 0, 2**31 - 1, 0.1, 3.0, 5e-324, "", "ü 日本 🙂 '\"\\\n", b"", b"\xff", b"\0\xfb", b"\xfb\xff\xfe"
MISTAKES = {
    "SELECT * FROM absent": "no such table: absent",
    "INSERT INTO note (id, body) VALUES (1, 'new')": "UNIQUE constraint failed: note.id",
    "INSERT INTO note (body) VALUES (NULL)": "NOT NULL constraint failed: note.body",
    "INSERT INTO tag VALUES (999)": "FOREIGN KEY constraint failed",
}
results = {}


def connect(node=0, **options):
    return libsql.connect(TARGET["urls"][node].removeprefix("file:"), auth_token=TARGET["token"] or "", **options)


def step(work, *arguments):
    name = " ".join([work.__name__, *map(ascii, arguments)])
    try:
        results[name] = repr(work(*arguments))
    except Exception as error:
        results[name] = f"unexpected {error!r}"


def seen(sql="SELECT * FROM note ORDER BY id"):
    """What another connection finds, at another node."""
    return connect(1).execute(sql).fetchall()


def script():
    connect().executescript("""
        CREATE TABLE note (id INTEGER PRIMARY KEY, body TEXT NOT NULL); -- a; comment
        CREATE TABLE tag (note INTEGER REFERENCES note);
        CREATE TABLE kinds (k INTEGER PRIMARY KEY, v);
        INSERT INTO note (body) VALUES ('semi;colon');
    """)
    return seen()


def value(given):
    db = connect()
    db.execute("REPLACE INTO kinds VALUES (1, ?)", (given,))
    db.commit()
    return db.execute("SELECT ?", (given,)).fetchall(), seen("SELECT v, typeof(v) FROM kinds")


def query(sql, *arguments):
    cursor = connect().execute(sql, arguments)
    return [column[0] for column in cursor.description], cursor.fetchall()


def write(sql):
    db = connect()
    cursor = db.execute(sql)
    told = cursor.rowcount, cursor.lastrowid if sql.startswith("INSERT") else None
    db.commit()
    return told, seen()


def returning():
    db = connect()
    rows = db.execute("UPDATE note SET body = body || '!' WHERE id = 1 RETURNING *").fetchall()
    db.commit()
    return rows, seen()


def mistake(sql):
    """Over HTTP the client wraps the message in words of its own."""
    db = connect()
    try:
        return db.execute(sql).fetchall()
    except ValueError as error:
        return MISTAKES[sql] in str(error)
    finally:
        db.rollback()


def transaction(ending):
    db = connect()
    db.execute("INSERT INTO note VALUES (20, ?)", (ending,))
    during = db.in_transaction, db.execute("SELECT count(*) FROM note").fetchall(), seen()
    getattr(db, ending)()
    return during, db.in_transaction, seen()


def savepoints():
    db = connect(isolation_level=None)
    db.execute("BEGIN")
    for sql in "INSERT INTO note VALUES (30, 'kept')", "SAVEPOINT a", "DELETE FROM note", "ROLLBACK TO a", "RELEASE a":
        db.execute(sql)
    db.execute("COMMIT")
    return seen()


def autocommit():
    db = connect(isolation_level=None)
    db.execute("INSERT INTO note VALUES (40, 'at once')")
    return db.in_transaction, seen()


def many_rows():
    db = connect()
    db.execute("CREATE TABLE many (k INTEGER PRIMARY KEY, v TEXT)")
    db.executemany("INSERT INTO many VALUES (?, ?)", [(k, f"row {k}") for k in range(150)])
    db.commit()
    cursor = connect(1).execute("SELECT a.k, b.v FROM many a, many b ORDER BY a.k, b.k")
    first, rest = cursor.fetchone(), cursor.fetchall()
    return first, len(rest), rest[::1000]


def a_node_dies_under_two_transactions():
    doomed, victim = connect(2), TARGET["victim"]
    doomed.execute("UPDATE many SET v = 'lost' WHERE k = 0")
    if not victim:
        doomed.rollback()  # A file has no node to lose, and only one writer at a time.
    for _ in range(20):
        db = connect()
        try:
            db.execute("UPDATE many SET v = v || ' before' WHERE k = 1")
            if victim:
                victim = os.kill(victim, signal.SIGKILL)
            db.execute("UPDATE many SET v = v || ' after' WHERE k IN (0, 2)")
            db.commit()
            break
        except ValueError as error:
            if not re.search(r"\bSQLITE_BUSY\b", str(error)):
                raise
    return seen("SELECT * FROM many WHERE k < 4 ORDER BY k")


step(script)
for each in VALUES:
    step(value, each)
step(query, "SELECT id, body AS words, id + 1 FROM note")
step(query, "SELECT * FROM note WHERE id = ?", 99)
step(query, "SELECT ?2, ?1, '?'", "a", "b")
step(query, "PRAGMA table_info(note)")
step(query, "SELECT 9223372036854775807, -9223372036854775807 - 1")
step(write, "INSERT INTO note (body) VALUES ('a'), ('b')")
step(write, "UPDATE note SET body = upper(body) WHERE id > 1")
step(write, "DELETE FROM note WHERE id = 2")
step(returning)
for each in MISTAKES:
    step(mistake, each)
step(transaction, "rollback")
step(transaction, "commit")
for each in savepoints, autocommit, many_rows, a_node_dies_under_two_transactions:
    step(each)
Path(os.environ["SUITE_OUTCOMES"]).write_text(json.dumps(results, indent=1))
