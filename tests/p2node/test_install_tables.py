"""`install` knows the schema, so it can tell a SQL table from a client's event."""

from p2node import connect
from tests.p2node.processes import cli


def test_a_body_cannot_match_a_sql_table(nodes):
    address = nodes.start().address

    def install(name, text, *options, status=0):
        return cli("install", nodes.file(name, text), "--node", address, *options, status=status).stderr

    assert "warning" not in install("early.olg", "seen(@N, X) :- orders(@N, X).")
    with connect(address, autocommit=True) as db:
        db.executescript("CREATE TABLE Sales (item); CREATE TABLE orders (item)")
    for options in [], ["--all"]:
        error = install("late.olg", "sold(@N, X) :- sales(@N, X).", *options, status=1)
        assert "late.olg:1:16: error: sales is a SQL table" in error and "queryData" in error and "subscribe" in error
    rules = "event sales(@Node, Item). sold(@N, X) :- sales(@N, X). never free :- sales(@_, 0)."
    assert "warning: never free is not checked" in install("late.olg", rules)
