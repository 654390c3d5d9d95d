"""Slips that compile, and their innocent neighbours."""

import re

import pytest

from overlog import RuleError, Source, compile_sources
from p2node._programs import BUNDLED_FOLDERS

PRELUDE = """
table promised(@Node, Ballot). table price(@Node, Item, Cost). table paused(@Node). table idle(@Node, Item).
table busy(@Node, Item) lifetime(5). table lately(@Node, Item) lifetime(5). event accept(@Node, Ballot, Value).
"""
DATABASE = '#include "chord.olg"\n'


def warnings(text, *sql_tables):
    return compile_sources([Source("test.olg", PRELUDE + text)], {}, BUNDLED_FOLDERS, *sql_tables).warnings


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ok(@N, Ballot, V) :- accept(@N, Ballot, V), promised(@N, Balot).", "Balot is used only once.*mean Ballot"),
        ("ok(@N, Value) :- accept{@N, Ballot, Value}.", "4:29: .*Ballot is used only once.*_Ballot"),
        ("ok(@N), no(@N) :- go(@N), notin promised(@N, B).", "B is used only once"),
        ("ok(@N, A, B) :- go(@N), A := max<X> of (promised(@N, X)), B := count<*> of (idle(@N, X)).", "X is used only"),
        ("ok(@N) :- go(@N). paused(@N).", "4:17: .*paused is a fact for every node.*comma"),
        ("ok(@N) :- go(@N).\n\n    paused{@N}.", "paused is a fact for every node"),
        ("best(@N, min<C>) :- go(@N), notin paused(@N), price(@N, _, C).", "still fires, with null.*X := min"),
        ("a(@N), b(@N, count<*>) :- go(@N, I), notin idle{@N, Item: I}, price{@N}.", "still fires, with 0"),
        ("idle(@N, I) :- price(@N, I, _), notin busy(@N, I).", "busy is soft state, so this is no view.*busy#delete"),
        ("a(@N), idle{@N, Item} :- price{@N, Item}, notin busy{@N, Item}.", "no view"),
        ("total(@N, count<*>) :- item(@N, _).", "item is not a table.*materialize"),
        ("total(@N, sum<X>), b(@N) :- item(@N, X), X > 0.", "item is not a table"),
        (DATABASE + "idle(@N, I) :- sales(@N, I, 0).", "nothing declares or derives sales.*queryData.*subscribe"),
    ],
)
def test_a_slip_draws_one_warning(text, words):
    (warning,) = warnings(text)
    assert re.search(f"(?s){words}", warning)


@pytest.mark.parametrize(
    "text",
    [
        "ok(@N, V) :- accept(@N, _Ballot, V).",
        "pong(@From) :- ping(@N, From). tick(@N) :- periodic(@N, E, 1).",
        "a(@N, Ballot), b(@N, Value) :- accept{@N, Ballot, Value}.",
        "ok(@N, S) :- go(@N, Item), S := sum<Cost> of (price{@N, Item, Cost}).",
        "#define ANY price(@N, Item, Cost)\nok(@N) :- go(@N), ANY.",
        "ok(@N) :- go(@N). paused(@Me).",
        "ok(@N) :- go(@N).\n\npaused(@N).",
        "best(@N, min<C>) :- go(@N), price(@N, I, C), notin idle(@N, I).",
        "best(@N, I, min<C>) :- go(@N), notin paused(@N), price(@N, I, C).",
        "best(@N, Least) :- go(@N), notin paused(@N), Least := min<C> of (price(@N, _, C)).",
        "isRunning(@N, count<*>) :- go(@N), notin paused(@N).",
        "idle(@N, I) :- price#insert(@N, I, _), notin busy(@N, I).",
        "lately(@N, I) :- busy(@N, I), notin lately(@N, I).",
        "total(@N, count<*>) :- items(@N, List), for _ in List.",
        DATABASE + "pong(@Client, X) :- ping(@N, Client, X).",
        DATABASE + "event sales(@Node, Item). idle(@N, I) :- sales(@N, I).",
    ],
)
def test_no_false_alarm(text):
    assert warnings(text) == ()


@pytest.mark.parametrize("body", ["go(@N), sales(@N, I)", "idle(@N, I), notin sales(@N, I)", "sales#insert(@N, I)"])
def test_what_may_be_a_sql_table_cannot_be_joined(body):
    with pytest.raises(RuleError, match=r"queryData.*subscribe"):
        warnings(f"{DATABASE}out(@N, I) :- {body}.")


def test_a_node_that_knows_the_schema_does_not_guess():
    text = "idle(@N, I) :- sales(@N, I)."
    with pytest.raises(RuleError, match=r"(?s)sales is a SQL table.*queryData.*subscribe"):
        warnings(text, {"sales"})
    assert warnings(DATABASE + text, set()) == ()
