"""What fusion leaves out or shares changes nothing that the unfused graph would show."""

from itertools import product
from random import Random

import pytest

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
