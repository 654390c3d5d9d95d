"""Body terms, locations and the built-in relations."""

import pytest

from p2node import Fact
from tests.support import outputs, rows, start, tables

NUMBERS = tables("t 2", "u 2,3") + "t(@Me, 1). t(@Me, 2). t(@Me, 3). u(@Me, 1, 1). u(@Me, 1, 2). u(@Me, 2, [5, 6]).\n"


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("u(@N, X, X)", [1]),
        ("u(@N, 1, X)", [1, 2]),
        ("u(@N, X, X + 1)", [1]),
        ("u(@N, Y - 1, X), t(@N, Y), Y < 3", [1, 2]),
        ("u(@N, _, [X, _])", [5]),
        ("u(@N, _, [X, X + 1])", [5]),
        ("u(@N, _, [X])", []),
        ("ping(_, [X, 2]) := ping(@N, [1, 2])", [1]),
        ("pong(_, X) := ping(@N, 1)", []),
        ("t(@N, X), notin u(@N, X, _)", [3]),
        ("notin u(@N, X, Unused), t(@N, X)", [3]),
        ("t(@N, X), notin u(@N, X, [Y, Y])", [1, 2, 3]),
        ("t(@N, X), notin u(@N, X, [_, 6])", [1, 3]),
        ("t(@N, X), notin t(@N, X + 1)", [3]),
        ("X := 1, notin u(@N, Y, Y)", []),
        ("X = Y + 1, Y = 2", [3]),
        ("t(@N, X), X := 2", [2]),
        ("t(@N, X), X = 2.0", [2]),
        ("for X in [1, 5, 1]", [1, 5, 1]),
        ("for [X, 0] in [[1, 0], [2, 1], 3]", [1]),
        ("t(@N, X), X in [1, 5]", [1, 2, 3]),
        ("for X in [0, 2], X != 0, 4 / X > 1", [2]),
        ("6 / Y > 2, t(@N, X), Y := X", [1, 2]),
    ],
)
def test_body(body, expected, fused):
    sim = start(f"{NUMBERS} out(@N, X) :- go(@N), {body}.", fused=fused)
    assert outputs(sim, ("go",)) == [(value,) for value in expected]
    assert not sim.errors


def test_a_failing_field_of_notin_drops_the_derivation():
    sim = start(tables("t 2") + "out(@N, X) :- go(@N, X), notin t(@N, 1, 6 / X).")
    assert outputs(sim, ("go", 0), ("go", 1)) == [(1,)]
    assert len(sim.errors) == 1


@pytest.mark.parametrize(
    ("body", "draws"),
    [
        ("R := f_rand(), go(@N), t(@N, X), t(@N, Y)", 1),
        ("go(@N), t(@N, X), R := f_rand(), t(@N, Y)", 3),
        ("go(@N), t(@N, X), t(@N, Y), R := f_rand()", 9),
        ("go(@N), t(@N, X), R := f_rand() + X, u(@N, 1, Y)", 3),
        ('go(@N), t(@"b", X), R := f_rand()', 3),
    ],
)
def test_a_random_function_runs_once_for_each_match_of_the_atoms_before_it(body, draws):
    assert len(set(outputs(start(f"{NUMBERS} out(@N, R) :- {body}.", "ab"), ("go",)))) == draws


def test_table_changes_are_events():
    sim = start("""
        materialize(t, 10, 2, keys(2)).
        out(@N, "insert", K, V) :- t#insert(@N, K, V).
        out(@N, "delete", K, V) :- t#delete(@N, K, V).
        out(@N, "expire", K, V) :- t#expire(@N, K, V).
    """)
    assert outputs(sim, ("t", 1, "x"), ("t", 1, "x")) == [("insert", 1, "x")]
    assert outputs(sim, ("t", 1, "y")) == [("delete", 1, "x"), ("insert", 1, "y")]
    assert outputs(sim, ("t", 2, "x"), ("t", 3, "x")) == [("insert", 2, "x"), ("delete", 1, "y"), ("insert", 3, "x")]
    assert sorted(outputs(sim, seconds=20)) == [(kind, key, "x") for kind in ("delete", "expire") for key in (2, 3)]


def firings(arguments, seconds=10):
    sim = start(f"out(@N, E) :- periodic(@N, E, {arguments}).")
    seen = sim.watch("out")
    sim.run(seconds)
    assert all(type(each.fields[1]) is int and each.fields[1] >= 0 for each in seen)
    assert len({each.fields for each in seen}) == len(seen)
    return [each.time for each in seen]


@pytest.mark.parametrize(
    ("arguments", "times"),
    [("3", [3, 6, 9]), ("3, 0", [3, 6, 9]), ("2 * 1.5, 2", [3, 6]), ("4, 0, 0", [0, 4, 8]), ("0, 2", [0, 0])],
)
def test_periodic(arguments, times):
    assert firings(arguments) == times


def test_jitter_puts_each_firing_off_without_drift():
    delays = [time - 2 * number for number, time in enumerate(firings("2, 50, 0, 0.5", 200))]
    assert len(set(delays)) == 50 and all(0 <= delay <= 0.5 for delay in delays)


def test_each_periodic_is_its_own_timer_and_each_firing_its_own_step():
    rule = "n(@N, C + 1) :- periodic(@N, E, 0, 2), n(@N, C)."
    assert rows(start(tables("n 1") + f"n(@Me, 0). {rule} {rule}"), "n") == [(4,)]


def test_the_location_may_be_any_field():
    sim = start(tables("t 1") + 't(1, "b"). t(2, "a"). out(X, @From) :- go(@From, To), t(X, @To).', "ab")
    seen = sim.watch("out")
    sim.send("go", "a", "b")
    sim.send("t", 3, "b", at="b")
    sim.run(1)
    assert [(each.node, each.fields, each.source) for each in seen] == [("a", (1, "a"), "b"), ("a", (3, "a"), "b")]


@pytest.mark.parametrize("destination", [None, "nowhere", 7, ("a",)])
def test_a_tuple_for_no_node_is_dropped_and_counted(destination):
    sim = start("lost out(@To) :- go(@N, To).")
    assert outputs(sim, ("go", destination), seconds=10) == []
    assert [error.rule.label for error in sim.errors] == ["lost"]


def test_bindings_travel_from_the_event_to_each_further_location():
    sim = start(
        tables("next 1", "t 2")
        + """
        next("a", "b"). next("b", "c"). t("c", 1). t("c", 2). t("a", 2).
        out(@A, K, X) :- t(@C, X), next(@B, C), notin t(@A, X), next(@A, B), go(@A, K).
        """,
        "abc",
    )
    assert outputs(sim, ("go", "k")) == [("k", 1)]


def test_a_change_at_any_location_of_a_standing_body_takes_effect():
    sim = start(tables("next 1", "t 2") + "out(@A, X) :- t(@B, X), next(@A, B).", "abc")
    seen = sim.watch("out")
    for change in ("t", "b", 1), ("t", "c", 2), ("next", "a", "b"), ("t", "b", 3), ("next", "a", "c"), ("t", "b", 4):
        sim.send(*change)
        sim.run(1)
    assert [each.fields for each in seen] == [("a", 1), ("a", 3), ("a", 2)]


def test_tuples_arrive_in_order_and_at_most_once():
    sim = start('out(@"b", X) :- go(@N, X).', "ab", latency=(0.001, 0.5))
    sent = [("go", number) for number in range(50)]
    assert outputs(sim, *sent) == [(number,) for number in range(50)]
    sim.loss = 0.05
    arrived = outputs(sim, *sent)
    assert arrived == sorted(set(arrived)) and len(arrived) < 50


def test_delete_reaches_another_node():
    sim = start(NUMBERS + "delete u(@To, K, _) :- go(@N, To, K).", "ab")
    sim.send("go", "a", "b", 1)
    assert (rows(sim, "u", "b"), len(sim.table("a", "u"))) == ([(2, (5, 6))], 3)


def test_emit_sets_the_location_field():
    sim = start(tables("t 1") + 't(0, @"z"). sys::emit(@To, T) :- go(@N, To, T).', "ab")
    for value in Fact("t", (1, None)), Fact("t", (1,)), 5, Fact("sys::linkReset", ("a", "b")):
        sim.send("go", "a", "b", value)
    sim.run(1)
    assert sim.table("b", "t") == [(1, "b")]
    assert len(sim.errors) == 3


def test_after_is_reset_or_cancelled_by_its_key():
    sim = start("sys::after(@N, Key, Seconds, out(@N, Key, Seconds)) :- arm(@N, Key, Seconds).")
    arms = ("x", 9), ("y", 3), ("z", 1), ("x", 2), ("z", None), ("far", 10**400), ("bad", "soon"), ("now", 0)
    assert outputs(sim, *(("arm", *arm) for arm in arms), seconds=20) == [("now", 0), ("x", 2), ("y", 3)]
    assert len(sim.errors) == 1


def test_a_fact_can_set_a_timer():
    sim = start('sys::after(@Me, "key", 5, out(@Me, 1)).')
    assert (outputs(sim, seconds=4), outputs(sim, seconds=2)) == ([], [(1,)])


def test_both_ends_hear_of_a_broken_connection():
    sim = start('hello(@"b") :- go(@N). out(@N, Peer) :- sys::linkReset(@N, Peer).', "ab")
    assert outputs(sim, ("go",)) == []
    sim.partition("a", "b")
    assert sorted(outputs(sim, seconds=30)) == [("a",), ("b",)]
