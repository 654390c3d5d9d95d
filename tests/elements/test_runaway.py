"""A step that never ends is undone."""

import pytest

from tests.support import outputs, rows, start, tables

LIMIT = {"MAX_DERIVATIONS": 2000}
BYSTANDERS = (
    tables("kept 2", "copy 2", "t 2", "n 1")
    + """
    durable(kept). kept(@Me, 0).
    innocent kept(@N, X) :- go(@N, X).
    innocent delete kept(@N, 0) :- go(@N, X).
    innocent out(@"b", X) :- go(@N, X).
    innocent sys::after(@N, 1, 1, out(@N, X)) :- go(@N, X).
    innocent copy(@"b", [N, X]) :- kept(@N, X).
    out(@N, X) :- ask(@N), kept(@N, X).
    """
)
LOOPS = {
    "events": "e(@N) :- go(@N, _). one f(@N) :- e(@N). two e(@N) :- f(@N).",
    "fan-out": "e(@N) :- go(@N, _). one e(@N) :- e(@N), for X in [1, 2].",
    "serial": "serial(e). e(@N) :- go(@N, _). one e(@N) :- e(@N).",
    "table": "n(@N, 0) :- go(@N, _). one n(@N, X + 1) :- n#insert(@N, X).",
    "flip": "t(@N, 0) :- go(@N, _). one delete t(@N, X) :- t(@N, X). two t(@N, X) :- t#delete(@N, X).",
    "view": "t(@N, 0) :- go(@N, _). one t(@N, X + 1) :- t(@N, X).",
    "self-join": "t(@N, 1) :- go(@N, _). one t(@N, X + Y) :- t(@N, X), t(@N, Y).",
    "growing aggregate": "t(@N, 0) :- go(@N, _). one t(@N, count<*>) :- t#insert(@N, _), t(@N, _).",
    "growing list": "t(@N, []) :- go(@N, _). one t(@N, f_cons(1, L)) :- t(@N, L).",
    "growing string": 't(@N, "") :- go(@N, _). one t(@N, S + "more") :- t(@N, S).',
    "nested list": "t(@N, 0) :- go(@N, _). one t(@N, [1, L]) :- t(@N, L).",
    "nested tuple": "t(@N, 0) :- go(@N, _). one t(@N, next(X)) :- t(@N, X).",
}


def check_undone(loop, **options):
    sim = start(BYSTANDERS + loop, "ab", **options)
    sim.run(1)
    messages, seen = sim.messages, sim.watch("kept")
    assert outputs(sim, ("go", 1), seconds=10) == []
    (error,) = sim.errors
    assert all((label in error.message) == (f"{label} " in loop) for label in ("one", "two", "innocent"))
    assert (sim.messages, seen, rows(sim, "t"), rows(sim, "n")) == (messages, [], [], [])
    assert outputs(sim, ("ask",)) == [(0,)]
    sim.restart("a")
    assert rows(sim, "kept") == [(0,)]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", LOOPS)
def test_it_is_undone_sends_nothing_and_names_the_rules(name, fused):
    check_undone(LOOPS[name], fused=fused, defines=LIMIT)


@pytest.mark.soak
@pytest.mark.parametrize("name", LOOPS)
def test_at_the_default_limit(name):
    check_undone(LOOPS[name])


@pytest.mark.parametrize("limit", [1, 100, 129, 5000])
def test_the_limit_is_exact_and_for_each_step(limit):
    sim = start("out(@N) :- go(@N, List), for X in List.", defines={"MAX_DERIVATIONS": limit})
    assert len(outputs(sim, *[("go", [0] * count) for count in (limit, limit + 1, limit)])) == 2 * limit
    assert f"{limit:,} derivations" in sim.errors[0].message


def test_a_long_range_counts_towards_the_limit():
    sim = start("e(@N, I + 1) :- e(@N, I), I < 100, f_size(f_range(0, 10000)) > 0.", defines=LIMIT)
    outputs(sim, ("e", 0))
    assert "undone" in sim.errors[0].message


@pytest.mark.parametrize("doubled", ["f_concat(X, X)", "f_tostr([X, X])"])
def test_a_value_that_doubles_is_stopped(doubled):
    sim = start(f'e(@N, "x") :- go(@N). e(@N, {doubled}) :- e(@N, X).', defines=LIMIT)
    outputs(sim, ("go",))
    assert "undone" in sim.errors[0].message


def test_a_shipped_row_that_runs_away_is_not_sent_again_and_again():
    sim = start(tables("seed 2", "t 2") + "t(@To, 0) :- seed(@N, To). t(@N, X + 1) :- t(@N, X).", "ab", defines=LIMIT)
    sim.send("seed", "a", "b")
    sim.send("seed", "b", "a")
    sim.run(0.2)
    assert (len(sim.errors), sim.messages) == (2, 2)


def test_views_across_nodes_still_follow_after_an_undone_step():
    sim = start(
        tables("link 1,2", "reach 1,2")
        + """
        link("a", "a"). link("a", "b"). link("b", "a"). link("b", "c").
        reach(@A, B) :- link(@A, B).
        reach(@A, C) :- link(@A, B), reach(@B, C).
        delete link(@N, _) :- go(@N).
        e(@N) :- link#delete(@N, "b"), notin link(@N, _).
        e(@N) :- e(@N).
        """,
        "abc",
        defines=LIMIT,
    )
    sim.run(1)
    sim.send("go", "a")
    assert rows(sim, "reach") == [("a",), ("b",), ("c",)] and len(sim.errors) == 1
    sim.delete("link", "b", "c")
    assert rows(sim, "reach") == [("a",), ("b",)]


def test_rows_expire_although_the_step_that_follows_runs_away():
    sim = start("materialize(s, 1, 9, keys(2)). e(@N) :- s#expire(@N, _). e(@N) :- e(@N).", defines=LIMIT)
    outputs(sim, ("s", 1), seconds=5)
    assert rows(sim, "s") == [] and len(sim.errors) == 1


def test_an_undone_step_keeps_the_ages_of_rows():
    sim = start(
        "materialize(s, 10, 9, keys(2)). delete s(@N, 1) :- go(@N). e(@N) :- s#delete(@N, 1). e(@N) :- e(@N).",
        defines=LIMIT,
    )
    for value in 1, 2, 3, 1:
        outputs(sim, ("s", value))
    outputs(sim, ("go",), seconds=6.5)
    assert rows(sim, "s") == [(1,), (3,)]
