"""What fusion leaves out or shares changes nothing that the unfused graph would show."""

from itertools import product
from random import Random

import pytest

from elements.codec import Encoder, encode
from elements.values import ID, Fact
from tests.support import outputs, start, tables


def both_ways(text, tuples):
    """The outputs, with their types, the errors and the counters, which must be the same fused and unfused."""
    results = []
    for fused in True, False:
        sim = start(text, fused=fused, defines={"MAX_DERIVATIONS": 1000})
        found = outputs(sim, *tuples)
        counters = [(each.runs, each.derived, each.failed) for each in sim.counters()]
        results.append((list(map(repr, found)), [error.message for error in sim.errors], counters))
    assert results[0] == results[1]
    return results[0]


def test_shortcuts_agree_with_the_calls_that_they_avoid():
    forms = [f"{{}} {symbol} {{}}" for symbol in "+-*/%"] + ["f_min({}, {})", "f_max({}, {})", "{}[{}]"]
    operands = [("A", "B"), ("[A][0]", "[B][0]"), ("A", "1"), ("A", "0"), ("A", "null")]
    operands += [("A", "NODEID"), ("0x2I", "[A][0]"), ("A", "2.0"), ("A", "0.0"), ("2.0", "A"), ("7", "2"), ("7", "0")]
    expressions = [form.format(*pair) for form in forms for pair in operands] + ["7 - A", "7 / [A][0]", "f_size(A)"]
    text = "".join(f"out(@N, {n}, {each}) :- go(@N, A, B).\n" for n, each in enumerate(expressions))
    values = [0, 1, -7, 2**4096 - 1, 1 - 2**4096, True, 1.0, ID(3), None, "ab", (4, 5), Fact("t", (6,))]
    found, errors, _ = both_ways(text, [("go", *pair) for pair in product(values, repeat=2)])
    assert len(found) + len(errors) == len(expressions) * len(values) ** 2


@pytest.mark.parametrize("odd", [(), (None,), ("a", (1,)), (float("inf"), True, 2.0)])
def test_the_nearest_rows_hold_the_extreme_within_a_bound(odd):
    tests = [f"{left} {symbol} {right}" for symbol in ("<", "<=", ">", ">=") for left, right in ("XB", "BX")]
    folds = [f"{kind}<{value}>" for kind in ("min", "max") for value in ("X", "[X, Y]", "[Y, X]")]
    text = tables("t 2,3") + "delete t(@N, X, _) :- drop(@N, X)."
    for n, (fold, test) in enumerate(product(folds, tests)):
        text += f"out(@N, {n}, V) :- ask(@N, B), V := {fold} of (t(@N, X, Y), {test}).\n"
    random, values, tuples = Random(1), [*range(6), *odd], []
    for _ in range(15):
        change = ("drop", random.choice(values)) if random.random() < 0.3 else ("t", random.choice(values), len(tuples))
        tuples += [change, ("ask", random.choice(values)), ("ask", random.choice([-1, 2.5, 9, "b", None]))]
    found, errors, _ = both_ways(text, tuples)
    assert len(found) == 30 * len(folds) * len(tests) and not errors


def test_strands_that_share_a_row_keep_their_order_and_their_counters_through_an_undone_step():
    text = """
        out(@N, "one", X) :- go(@N, one(X)).
        out(@N, "any", T) :- go(@N, T).
        out(@N, "two", X + Y) :- go(@N, two(X, Y)).
        out(@N, "again", X) :- go(@N, one(X)).
        spin(@N) :- spin(@N).
    """
    tuples = [("go", Fact("one", (1,))), ("spin",), ("go", Fact("two", (1, 2))), ("go", Fact("one", ())), ("go", "one")]
    found, _, counters = both_ways(text, tuples)
    assert [each.split("'")[1] for each in found] == ["one", "any", "again", "any", "two", "any", "any"]
    assert counters[:4] == [(4, 1, 0), (4, 4, 0), (4, 1, 0), (4, 1, 0)]


def test_events_that_run_in_line_keep_their_places_in_the_queue(monkeypatch):
    monkeypatch.setattr("elements.runtime.wiring.BUSY_RUNS", 0)
    text = """
        a(@N, X) :- go(@N, List), for X in List.
        out(@N, "go", List) :- go(@N, List).
        b(@N, X + 10), out(@N, "a", X) :- a(@N, X).
        b(@N, X + 20) :- a(@N, X), X > 1.
        out(@N, "b", X) :- b(@N, X).
    """
    found, _, _ = both_ways(text, [("go", (1, 2))])
    assert [each.split(", ", 1)[1][:-1] for each in found] == ["(1, 2)", "1", "2", "11", "12", "22"]


def test_a_busy_table_keeps_its_indexes_views_and_triggers(monkeypatch):
    monkeypatch.setattr("elements.state.table.BUSY_CHANGES", 10)
    text = (
        tables("t 2", "wanted 2", "total 1")
        + """
        total(@N, sum<Y>) :- t(@N, _, Y).
        delete t(@N, X, _) :- drop(@N, X).
        out(@N, "new", X) :- t#insert(@N, X, Y), wanted(@N, Y).
        out(@N, "old", X) :- t#delete(@N, X, 2), notin wanted(@N, X).
        out(@N, "with", X) :- ask(@N, Y), t(@N, X, Y).
        out(@N, "total", T) :- total#insert(@N, T).
    """
    )
    random, tuples = Random(1), [("wanted", 1)]
    for number in range(150):
        x, y = random.randrange(4), random.randrange(3)
        tuples.append(random.choice([("t", x, y), ("t", x, y), ("drop", x), ("ask" if number > 60 else "drop", y)]))
    found, errors, _ = both_ways(text, tuples)
    assert {each.split("'")[1] for each in found} == {"new", "old", "with", "total"} and not errors


@pytest.mark.parametrize("row", [(), ("\ud800", ID(0)), (ID(2**159), (2**70, Fact("t", (ID(1), (b"x", 0.5)))))])
def test_a_tuples_size_is_that_of_its_encoding(row):
    assert Encoder().size("name", row) == len(encode(("name", row)))
