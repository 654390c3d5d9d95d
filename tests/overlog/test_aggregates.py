import pytest

from p2node import Fact
from tests.support import outputs, rows, start, tables

BAG = tables("t", "result 1") + "t(@Me, 3). t(@Me, null). t(@Me, 1). t(@Me, 3). t(@Me, 5).\n"
RESULTS = [
    ("min<X>", 1, None),
    ("a_MAX<X>", 5, None),
    ("SUM<X>", 12, None),
    ("a_avg<X>", 3.0, None),
    ("count<*>", 5, 0),
    ("Count<X>", 4, 0),
    ("a_COUNTDISTINCT<X>", 3, 0),
    ("list<X>", (1, 3, 3, 5), ()),
    ("a_MKLIST<X>", (1, 3, 3, 5), ()),
    ("set<X>", (1, 3, 5), ()),
    ("a_MKSET<X>", (1, 3, 5), ()),
    ("max<[X, N]>", (5, "a"), None),
]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("aggregate", "full", "empty"), RESULTS)
def test_over_an_event_and_maintained(aggregate, full, empty, fused):
    sim = start(
        f"""{BAG}
        out(@N, "asked", {aggregate}) :- ask(@N), t(@N, X).
        out(@N, "changed", {aggregate}) :- t(@N, X).
        result(@N, {aggregate}) :- t(@N, X).
        delete t(@N, _) :- clear(@N).
        """,
        fused=fused,
    )
    assert repr(outputs(sim, ("ask",))) == repr([("changed", full), ("asked", full)])
    assert rows(sim, "result") == [(full,)]
    assert outputs(sim, ("clear",), ("ask",)) == [("changed", empty), ("asked", empty)]
    assert rows(sim, "result") == []


def test_one_total_order():
    ordered = (False, 0.5, 2, "a", "b", b"a", (), (1,), ("a",), Fact("a", (1,)))
    sim = start("out(@N, min<X>, max<X>, list<X>) :- go(@N, L), for X in L.")
    assert outputs(sim, ("go", ordered[::-1])) == [(False, ordered[-1], ordered)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("out(@N, K, count<*>) :- go(@N, K), t(@N, K).", [(9, 0)]),
        ("out(@N, J + 1, count<*>) :- go(@N, K), t(@N, K), J := K + 1.", [(11, 0)]),
        ("out(@N, K, count<*>) :- go(@N, K), t(@N, X), X > K.", [(9, 0)]),
        ("out(@N, K, count<*>) :- go(@N, K), notin t(@N, 1).", [(9, 0)]),
        ('out(@N, K, count<*>) :- go(@N, K), t(@"b", K).', [(9, 0)]),
        ("out(@N, K, choose<X>) :- go(@N, K), t(@N, X), X > K.", [(9, None)]),
        ("out(@N, K, count<*>) :- go(@N, K), t(@N, K), K < 5.", []),
        ("out(@N, 0, count<*>) :- go(@N, 8), t(@N, 9).", []),
        ("out(@N, X, count<*>) :- go(@N, K), t(@N, X), X > K.", []),
        ("out(@N, X, count<*>) :- go(@N, K), t(@N, X), X > 1.", [(3, 2), (5, 1)]),
    ],
)
def test_no_match_gives_a_tuple_only_if_the_event_binds_the_group(rule, expected):
    assert outputs(start(BAG + rule, "ab"), ("go", 9)) == expected


def test_choose_picks_at_random():
    sim = start(BAG + "out(@N, choose<X>) :- go(@N), t(@N, X).")
    assert set(outputs(sim, *[("go",)] * 60)) == {(1,), (3,), (5,)}


@pytest.mark.parametrize("head", ["out(max<@X>, N)", "out(@max<X>, N)"])
def test_an_aggregate_can_pick_the_destination(head):
    sim = start(f"{head} :- go(@N, L), for X in L.", "abc")
    seen = sim.watch("out")
    sim.send("go", "a", ["b", "c", "a"])
    sim.run(1)
    assert [(each.node, each.fields) for each in seen] == [("c", ("c", "a"))]


@pytest.mark.parametrize("event", ["", "go(@N), "])
def test_fields_outside_the_key_come_from_the_winner(event):
    sim = start(tables("bid 2,3", "best 2") + f"best(@N, Item, Who, max<Price>) :- {event}bid(@N, Item, Who, Price).")
    for bid in ("tea", "ann", 3), ("tea", "bob", 5), ("jam", "cy", 1), ("tea", "dee", 4):
        sim.send("bid", "a", *bid)
    sim.send("go", "a")
    assert rows(sim, "best") == [("jam", "cy", 1), ("tea", "bob", 5)]
    sim.delete("bid", "a", "tea", "bob", 5)
    sim.send("go", "a")
    assert rows(sim, "best") == [("jam", "cy", 1), ("tea", "dee", 4)]


def test_an_event_head_fires_only_when_the_value_changes_and_follows_expiry():
    sim = start("materialize(t, 5, infinity, keys(2)). out(@N, min<X>) :- t(@N, X).")
    assert outputs(sim, ("t", 2), ("t", 3), ("t", 1), ("t", 1), seconds=2) == [(2,), (1,)]
    assert outputs(sim, ("t", 3), seconds=10) == [(3,), (None,)]


def test_equal_matches_from_all_nodes_are_counted():
    sim = start(tables("t", "total 1") + 't(@Me, 2). t(@Me, 2). total(@"a", count<*>, sum<X>) :- t(@N, X).', "abc")
    assert rows(sim, "total") == [(6, 12)]
    sim.delete("t", "b", 2)
    assert rows(sim, "total") == [(4, 8)]


def test_a_maintained_sum_keeps_no_residue_of_a_float():
    sim = start(tables("t 2", "total 1") + "total(@N, sum<X>) :- t(@N, X).")
    for value in 1, 1e30, "text", 0.5:
        sim.send("t", "a", value)
    sim.delete("t", "a", 1e30)
    assert rows(sim, "total") == [(1.5,)]


def test_a_maintained_aggregate_over_soft_state_may_read_the_clock():
    sim = start("materialize(t, 50, infinity, keys(2)). out(@N, count<*>) :- t(@N, X, At), f_now() - At < 5.")
    assert outputs(sim, ("t", 1, 0), ("t", 2, 0), seconds=10) == [(1,), (2,)]
    assert outputs(sim, ("t", 3, 10)) == [(1,)]


@pytest.mark.parametrize("kind", ["sum", "avg"])
def test_infinities_of_both_signs_give_null(kind):
    sim = start(f"""{tables("t 2", "result 1")} t(@Me, infinity). t(@Me, -infinity).
        out(@N, {kind}<X>) :- ask(@N), t(@N, X).
        result(@N, {kind}<X>) :- t(@N, X).""")
    assert outputs(sim, ("ask",)) == rows(sim, "result") == [(None,)]
    sim.delete("t", "a", float("-inf"))
    assert outputs(sim, ("ask",)) == rows(sim, "result") == [(float("inf"),)]
