"""Conditions that would not test what they seem to."""

import pytest

from overlog import RuleError, Source
from p2node._programs import compile_rules
from tests.support import compile_text, tables

PRELUDE = tables("p 2", "q 2") + '#define PEERS ["n1", "n3"]\n#define BOTH(A, B) ((A) && (B))\n'


def refusal(terms, head="X"):
    """The error, whose caret must be at the `$`."""
    rule = f"out(@N, {head}) :- go(@N, X, Y), {terms}."
    with pytest.raises(RuleError) as caught:
        compile_text(PRELUDE + rule.replace("$", ""))
    assert f":5:{rule.index('$') + 1}: error" in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "terms",
    [
        "$p(@N, X) && q(@N, X)",
        "X > 5 || $p(@N, X)",
        "!($p(@N, X) && q(@N, X))",
        "!!$p(@N, X)",
        "X > 5 && (Y > 5 || ($p(N, X)))",
        "X > 5 && !$p(@N, X)",
        "$p(@N, X) ? X : Y",
        "X > 5 ? true : $p(@N, X)",
        "$p(@N, X) == true",
        "false != $p(@N, X)",
        "$p(@N, X) & q(@N, X)",
        "Z := !$p(@N, X)",
        "Z := $p(@N, X), W := Z, W",
        "q(@N, $p(@N, X) ? 1 : 0)",
        "for Z in [$p(@N, X) || X]",
        "$p#insert(@N, X) && X",
        "BOTH(X, $p(@N, X))",
    ],
)
def test_a_tuple_is_no_condition(terms):
    message = refusal(terms)
    assert "p(...) cannot be a condition" in message and "notin p(...)" in message


@pytest.mark.parametrize("head", ["$p(@N, X) ? 1 : 0", "sum<($p(@N, X) ? 1 : 0)>", "[!$p(@N, X)]"])
def test_nor_is_it_one_in_a_head(head):
    assert "cannot be a condition" in refusal("X", head)


@pytest.mark.parametrize("terms", ["X > 5 || $notin p(@N, X)", "notin p(@N, X) $&& X > 5"])
def test_notin_is_a_term_of_its_own(terms):
    assert "a rule for each case" in refusal(terms)


@pytest.mark.parametrize(
    "terms",
    [
        'X $in ["n1", "n3"]',
        '!(X $in ("a", Y])',
        "X $in PEERS",
        "X $in [LOCALADDRESS, LANDMARK]",
        "LOCALADDRESS $in [X, Y]",
        "N $in [X, Y]",
        'Low := "n" + Y, X $in [Low, Y]',
        "X $in [f_tostr(1), Y]",
        'X in [1, 2], Y $in [X ? "a" : Y, Y]',
    ],
)
def test_an_interval_is_not_between_strings(terms):
    message = refusal(terms)
    assert "between strings" in message and "f_member" in message


def test_nor_between_those_of_the_command_line():
    with pytest.raises(RuleError, match="between strings"):
        compile_rules([Source("a.olg", "out(@N) :- go(@N, X), X in [A, B].")], {"A": "n1", "B": "n3"})


@pytest.mark.parametrize(
    "terms",
    [
        "(p(@N, X))",
        "X == p(@N, Y) || X != q(@N, Y)",
        "Z := X ? p(@N, X) : q(@N, X), f_name(Z) == Y",
        "f_member([p(@N, 1)], X)",
        'for Z in ["n1", "n3"]',
        "NODEID in (X, Y], f_hash(N) in [X, f_size(LANDMARK)]",
        "X := Y, Y := X, X, X in [1, Y]",
    ],
)
def test_what_means_what_it_says_compiles(terms):
    compile_text(f"{PRELUDE}out(@N, X) :- go(@N, X, Y), {terms}.")
