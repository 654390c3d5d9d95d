"""The status page shows what runs, but none of its values."""

from http.client import HTTPConnection

import pytest

import p2node
from p2node._pages.redaction import redacted
from tests.p2node.processes import await_log

SECRETS = "hunter2", "73519", "c0ffee"
STATEMENT = """SELECT 'it''s hunter2', x'c0ffee', "hunter2", 73519, 1.73519e3, 0xc0ffee /* hunter2 */ -- hunter2
               FROM t WHERE v IN ('a
               hunter2', .73519)"""


@pytest.mark.parametrize(
    ("sql", "shown"),
    [
        (STATEMENT, "SELECT ?, ?, ?, ?, ?, ? FROM t WHERE v IN (?, ?)"),
        ("SELECT t1.c2, [a b], `c`, :name, ?2, NULL FROM t1", "SELECT t1.c2, [a b], `c`, :name, ?2, NULL FROM t1"),
        ("SELECT 1_73519, -2+3, $a('hunter2')", "SELECT ?, -?+?, ?"),
        ("SELECT 1; SELECT 'hunter2'", "SELECT ?; SELECT ?"),
        ("SELECT 1 -- first; SELECT 'a\nhunter2'", "SELECT ? ?"),
        ("SELECT 'open; SELECT 'hunter2'", "SELECT ?"),
        ("SELECT [open; SELECT 'a] hunter2'", "SELECT ?"),
        ("SELECT '" + "hunter2 " * 1000 + "'", "SELECT ?"),
    ],
)
def test_values_become_question_marks(sql, shown):
    assert redacted(sql) == shown


def test_a_text_may_be_cut_anywhere():
    for end in range(len(STATEMENT)):
        shown = redacted(STATEMENT[:end])
        assert not any(secret[:2] in shown for secret in SECRETS), shown


def test_no_page_of_a_node_shows_a_value(nodes):
    node = nodes.start("--http", "0")
    await_log(node, "status page at")
    port = int(next(line for line in node.log if "status page at" in line).rstrip("/\n").rpartition(":")[2])

    def get(path):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.read().decode()

    with p2node.connect(node.address) as db:
        db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v DEFAULT 'hunter2')")
        _watch = db.watch("SELECT k FROM t WHERE v IN ('hunter2', x'c0ffee', ?) -- hunter2", ("hunter2",))
        db.execute("BEGIN")
        db.execute(f"INSERT INTO t VALUES (1, '{'hunter2 ' * 1000}')")
        db.send("insertData", db.node, db.address, 1, "t", [[1, "hunter2"]])  # These wait for the transaction.
        db.send("sql", db.node, db.address, 2, "UPDATE t SET v = 'hunter2' || ?", ["hunter2"])
        pages = [get(path) for path in ("/", "/metrics", "/health")]
    for text in "v IN (?, ?, ?)", "INSERT INTO t VALUES (?, ?", "insertData t", "UPDATE t SET v = ? || ?":
        assert text in pages[0]
    assert not any("hunter2" in page or "c0ffee" in page for page in pages)
