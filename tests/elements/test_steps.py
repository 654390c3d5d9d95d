"""Rounds, commits, views and triggers."""

import pytest

from tests.support import outputs, rows, start, tables


def test_events_run_first_in_first_out_with_rules_and_rows_in_order():
    sim = start(
        tables("t 2")
        + """
        t(@Me, 2). t(@Me, 1).
        inner(@N, X) :- go(@N), t(@N, X).
        out(@N, X * 10) :- inner(@N, X).
        out(@N, X) :- go(@N), t(@N, X).
        out(@N, 0) :- go(@N), t(@N, _).
        """
    )
    assert outputs(sim, ("go",)) == [(2,), (1,), (0,), (0,), (20,), (10,)]


def test_deletes_come_before_inserts_and_the_last_insert_wins():
    sim = start(
        tables("t 2")
        + """
        t(@Me, 1, "old"). t(@Me, 2, "same").
        t(@N, 1, V) :- go(@N), for V in ["first", "last"].
        t(@N, 2, "same") :- go(@N).
        delete t(@N, _, _) :- go(@N).
        """
    )
    sim.run(1)
    seen = sim.watch("t")
    sim.send("go", "a")
    assert rows(sim, "t") == [(1, "last"), (2, "same")]
    assert [(each.kind, each.fields[2]) for each in seen] == [("delete", "old"), ("insert", "last")]


def test_equal_numbers_are_one_key_and_a_keyless_table_is_a_bag():
    sim = start(tables("t 2", "bag") + "t(@N, K, V) :- go(@N, K, V). bag(@N, K) :- go(@N, K, V).")
    outputs(sim, ("go", 1, "x"), ("go", 1.0, "y"), ("go", True, "z"))
    assert (rows(sim, "t"), rows(sim, "bag")) == ([(1, "z")], [(1,)] * 3)


def test_a_full_table_evicts_the_row_refreshed_longest_ago():
    sim = start("materialize(t, infinity, 2, keys(2)).")
    outputs(sim, ("t", 1), ("t", 2), ("t", 1), ("t", 3))
    assert rows(sim, "t") == [(1,), (3,)]


def test_rows_expire_before_a_tuple_that_comes_at_the_same_time():
    sim = start("materialize(t, 2, 9, keys(2)). t(@Me, 1). out(@N, count<*>) :- periodic(@N, E, 1, 2), t(@N, _).")
    assert outputs(sim, seconds=5) == [(1,), (0,)]


def test_a_row_without_lifetime_that_is_inserted_by_an_expiry_is_announced():
    sim = start("""
        materialize(t, 0, infinity, keys(2)).
        t(@N, X + 1) :- t#expire(@N, X), X < 3.
        out(@N, X) :- t#expire(@N, X).
    """)
    assert outputs(sim, ("t", 1)) == [(1,), (2,), (3,)]


def test_facts_are_the_first_step_and_load_where_they_are_located():
    sim = start(tables("t 2") + 'go(@Me). t("a", 1). t(@"b", 2). t(@Me, 3). out(@N, X) :- t#insert(@N, X).', "ab")
    assert outputs(sim) == [(1,), (3,), (2,), (3,)]


def test_a_serial_event_waits_for_all_that_the_one_before_caused():
    sim = start(
        tables("n 1", "double 1")
        + """
        serial(take). n(@Me, 1).
        take(@N) :- go(@N), for X in [1, 2, 3].
        n(@N, D) :- take(@N), double(@N, D).
        double(@N, 2 * C) :- n#insert(@N, C).
        """
    )
    sim.send("go", "a")
    assert rows(sim, "n") == [(8,)]


VIEW = tables("t 2,3", "v 2") + "v(@N, K, V) :- t(@N, K, V)."


def test_a_direct_row_wins_over_a_derived_one_until_it_is_deleted():
    sim = start(VIEW)
    outputs(sim, ("t", 1, "derived"), ("v", 1, "direct"), ("v", 2, "direct"), ("t", 2, "derived"))
    assert rows(sim, "v") == [(1, "direct"), (2, "direct")]
    sim.delete("v", "a", 1, "direct")
    sim.delete("v", "a", 1, "derived")
    sim.delete("t", "a", 2, "derived")
    assert rows(sim, "v") == [(1, "derived"), (2, "direct")]


def test_another_derivable_row_takes_over_a_key():
    sim = start(VIEW)
    outputs(sim, ("t", 1, "x"), ("t", 1, "y"))
    (held,) = rows(sim, "v")
    sim.delete("t", "a", *held)
    assert rows(sim, "v") == rows(sim, "t") != []


def test_a_derived_row_is_never_evicted():
    sim = start(tables("t 2") + "materialize(v, infinity, 2, keys(2)). v(@N, X) :- t(@N, X).")
    outputs(sim, ("t", 1), ("t", 2), ("t", 3), ("v", 8), ("v", 9))
    assert rows(sim, "v") == [(1,), (2,), (3,), (9,)]


def test_views_are_up_to_date_when_the_next_round_starts():
    sim = start(VIEW + "out(@N, count<*>) :- t#insert(@N, K, V), v(@N, K, V).")
    assert outputs(sim, ("t", 1, 1)) == [(1,)]


def test_a_silent_senders_rows_stay_until_it_restarts_without_them():
    sim = start(tables("t 2", "v 2") + 'v(@"a", X) :- t(@N, X).', "ab")
    sim.send("t", "b", 1)
    sim.run(1)
    sim.crash("b")
    sim.run(100)
    assert rows(sim, "v") == [(1,)]
    sim.restart("b")
    sim.run(20)
    assert rows(sim, "v") == []


def test_a_lost_peer_is_given_up_only_when_no_rows_are_shared_with_it():
    sim = start(tables("t 2", "v 2") + "v(@To, N) :- t(@N, To).", "abc")
    sim.send("t", "a", "b")
    assert rows(sim, "v", "b") == [("a",)]
    sim.partition("a")
    for peer in "c", "nobody":
        sim.send("t", "a", peer)
    sim.run(1)
    for peer in "b", "nobody":
        sim.delete("t", "a", peer)
    sim.run(700)
    sim.errors.clear()
    sim.run(20)
    assert not any("nobody" in error.message for error in sim.errors)
    sim.heal()
    sim.run(20)
    assert (rows(sim, "v", "b"), rows(sim, "v", "c")) == ([], [("a",)])


def test_negation_may_cycle_through_the_network():
    sim = start(
        tables("move 1,2", "wins 1") + 'move("a", "b"). move("b", "c"). wins(@A) :- move(@A, B), notin wins(@B).', "abc"
    )
    assert [rows(sim, "wins", node) for node in "abc"] == [[], [()], []]


def test_a_trigger_fires_once_for_each_new_combination():
    sim = start(tables("t 2") + "t(@N, X) :- go(@N, L), for X in L. out(@N, X, Y) :- t(@N, X), t(@N, Y).")
    assert sorted(outputs(sim, ("go", [1, 2]))) == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert sorted(outputs(sim, ("go", [2, 3]))) == [(1, 3), (2, 3), (3, 1), (3, 2), (3, 3)]


def test_a_trigger_retracts_nothing_and_ignores_a_notin_whose_row_goes():
    sim = start(tables("t 2", "u 2") + "materialize(s, 99, 9, keys(2)). s(@N, X) :- t(@N, X), notin u(@N, X).")
    outputs(sim, ("u", 1), ("t", 1), ("t", 2))
    sim.delete("u", "a", 1)
    sim.delete("t", "a", 2)
    assert rows(sim, "s") == [(2,)]


def test_a_refresh_fires_a_trigger_once_for_each_row_and_step():
    sim = start("materialize(s, 9, 9, keys(2)). s(@N, X) :- s(@N, X). out(@N, X) :- s(@N, X).")
    sim.send("s", "a", 1)
    sim.run(1)
    assert outputs(sim, ("s", 1)) == [(1,)]


@pytest.mark.parametrize("refreshed", [("link", "a", "b"), ("t", "b", 1)])
def test_a_refresh_fires_a_trigger_that_spans_nodes(refreshed):
    sim = start(
        "materialize(link, 9, 9, keys(2)). materialize(t, 9, 9, keys(2)). out(@A, X) :- link(@A, B), t(@B, X).", "ab"
    )
    sim.send("t", "b", 1)
    assert outputs(sim, ("link", "b")) == [(1,)]
    sim.send(*refreshed)
    assert outputs(sim) == [(1,)]


def test_strict_stops_the_node_before_anything_is_synced_or_sent():
    sim = start(
        tables("t 2") + 'strict. durable(t). t(@N, X) :- go(@N, X). out(@"b", X) :- go(@N, X).\n'
        "share(@N, 6 / X) :- t#insert(@N, X).",
        "ab",
    )
    assert outputs(sim, ("go", 1)) == [(1,)]
    assert outputs(sim, ("go", 0), ("go", 2)) == []
    assert "test.olg:3" in sim.errors[0].message
    sim.restart("a")
    assert rows(sim, "t") == [(1,)]


def test_the_nearest_row_follows_a_recursive_view_as_it_grows_and_shrinks():
    sim = start(
        tables("edge 2,3", "seen 2,3")
        + """
        seen(@N, 0, B) :- edge(@N, 0, B).
        seen(@N, 0, B) :- seen(@N, 0, A), edge(@N, A, B).
        out(@N, Best) :- go(@N, Bound), Best := max<X> of (seen(@N, _, X), X <= Bound).
        """
    )
    edges = [("edge", 0, 1), ("edge", 2, 5), ("edge", 1, 2), ("edge", 5, 7), ("edge", 7, 9)]
    found = outputs(sim, *[each for edge in edges for each in (edge, ("go", 8))])
    assert found == [(1,), (1,), (5,), (7,), (7,)]
    sim.delete("edge", "a", 1, 2)
    assert outputs(sim, ("go", 8)) == [(1,)]
