"""Values, operators and built-in functions, fused and unfused."""

import hashlib

import pytest

from p2node import ID, Fact
from tests.support import outputs, start

TOP = 2**160 - 1

VALUES = {
    "null": None,
    "[true, false]": (True, False),
    "[1.5e3, 2e-1, 0x1f, 007]": (1500.0, 0.2, 31, 7),
    r'"a\tb\x41\101\u00e9\\\""': 'a\tbAA\xe9\\"',
    r'"/* // %% */"': "/* // %% */",
    r'b"\xff\0"': b"\xff\0",
    "ping(@N, [7])": Fact("ping", ("a", (7,))),
    "[0x1fI, 5I]": (ID(31), ID(5)),
    "[0x0I - 1, 1 + ~0x0I, -0x1I, 3 * 0x2I, 0x7I / 2, 0x7I % 4]": tuple(map(ID, (TOP, 0, TOP, 6, 3, 3))),
    "[1I << 159, 1I << 160, 0x8I >> 1, 0x6I & 3]": tuple(map(ID, (2**159, 0, 4, 2))),
    "1 << 100": 2**100,
    "[7 / 2, -7 / 2, 7 / -2, -7 / -2, 0 / -2]": (3, -3, -3, 3, 0),
    "[7 % 2, -7 % 2, 7 % -2, -7.5 % 2]": (1, -1, 1, -1.5),
    "[7 / 2.0, true + true, 1 - -1, +2]": (3.5, 2, 2, 2),
    "[1 + 2 * 3, (1 + 2) * 3, 10 - 3 - 2, 24 / 4 / 2]": (7, 9, 5, 3),
    "[1 << 1 + 1, 1 | 2 ^ 3 & 5, ~5, -8 >> 1]": (4, 3, -6, -4),
    "[1 < 2 == true, 2 & 2 == 2, !0 + 1]": (True, 0, 2),
    "[true || false && false, 2 && 3, 0 || 0, !null]": (True, True, False, True),
    "[false && 1 / 0, true || 1 / 0, true ? 1 : 1 / 0]": (False, True, 1),
    "false ? 1 : false ? 2 : 3": 3,
    "1 > 2 ? 1:-1": -1,
    "[1 == 1.0, true == 1, 0x1I == 1.0, 1 <> 2, null == null, null != 0]": (True,) * 6,
    '[1 == "1", "a" == b"a", [1] == 1, a(1) == b(1)]': (False,) * 4,
    '[[1, 2] < [1, 3], [1] < [1, 0], "a" < "b", false < 0.5, a(1) < a(2)]': (True,) * 5,
    '[null < 1, null >= 1, null <= null, "a" > 1, "a" <= 1, [1] > 0, [1] < ["a"]]': (False,) * 7,
    "[1 in (1, 3), 1 in [1, 3), 3 in [1, 3), 3 in (1, 3], 4 in [1, 3]]": (False, True, False, True, False),
    "[9 in (8, 2), 0 in (8, 2), 5 in [8, 2], 8 in (8, 2], 8 in [8, 2)]": (True, True, False, False, True),
    "[4 in (4, 4], 5 in (4, 4], 4 in [4, 4), 3 in [4, 4)]": (True,) * 4,
    "[4 in (4, 4), 5 in (4, 4), 4 in [4, 4], 5 in [4, 4]]": (False, True, True, False),
    '[null in (4, 4], 5 in (null, 6], 5 in (1, null], ["a"][0] in (4, 4]]': (False,) * 4,
    "1 + 1 in (1, 2] == true": True,
    "[[1, [2]][1][0], ping(@N, 7)[1], -[1][0]]": (2, 7, -1),
    "[f_append(1), f_append([1], [2]), f_cons(0, [1]), f_concat([1], [2])]": ((1,), (1, (2,)), (0, 1), (1, 2)),
    '[f_car([1, 2]), f_cdr([1, 2]), f_size([]), f_size("abc"), f_concat("a", "b")]': (1, (2,), 0, 3, "ab"),
    "[f_member([1], 1.0), f_member([], 1), f_slice([1, 2, 3], 1, 9)]": (True, False, (2, 3)),
    '[f_min(2, 1), f_max(2, 1), f_min([3, null, 2]), f_max(1, "a")]': (1, 2, 2, "a"),
    '[f_tostr(1), f_tostr("a"), f_tostr([null, "a"])]': ("1", "a", '[null, "a"]'),
    '[f_strfind("b", "abc"), f_strfind("z", "abc")]': (1, -1),
    '[f_name(f_tuple("t", [1])), f_fields(t(@N, 1))]': ("t", ("a", 1)),
    'f_sha1("abc")': ID(int(hashlib.sha1(b"abc").hexdigest(), 16)),
    "[f_hash([1]) == f_hash([true]), f_hash(0x1I) == f_hash(1.0), f_sha1(1) == f_sha1(1.0)]": (True,) * 3,
    "[f_coinFlip(1), f_coinFlip(0), f_rand() in [0, 1 << 63), f_now() == f_now()]": (True, False, True, True),
    "[LOCALADDRESS, LANDMARK, f_type(NODEID)]": ("a", "a", "id"),
}

FAILURES = [
    "1 / 0",
    "1 % 0",
    "1.0 / 0",
    "null + 1",
    '"a" * 2',
    "[1] + [2]",
    "1.5 << 1",
    "1 << -1",
    "1 << 100000000000",
    "infinity - infinity",
    "[1][1]",
    "[1][-1]",
    "5[0]",
    "f_car([])",
    "f_cons(1, 2)",
    "f_size(1)",
    "f_name(1)",
    'f_concat([1], "a")',
    'f_coinFlip("a")',
]

both_ways = pytest.mark.parametrize("fused", [True, False])


@both_ways
@pytest.mark.parametrize("expression", VALUES)
def test_value(expression, fused):
    sim = start(f"out(@N, V) :- go(@N), V := {expression}.", fused=fused)
    assert repr(outputs(sim, ("go",))) == repr([(VALUES[expression],)])  # By repr, since 1 == 1.0 == True.


@both_ways
@pytest.mark.parametrize("expression", FAILURES)
def test_a_failure_drops_one_derivation_and_names_its_rule(expression, fused):
    sim = start(f"out(@N, 1) :- go(@N).\nbad out(@N, {expression}) :- go(@N).\nout(@N, 3) :- go(@N).", fused=fused)
    assert outputs(sim, ("go",)) == [(1,), (3,)]
    assert [str(error).rsplit(": ", 1)[0].split(": ")[:2] for error in sim.errors] == [["test.olg:2", "bad"]]


def test_values_cross_the_network_unchanged():
    value = (None, True, 2**70, 1.0, "é", b"\0", ID(3), (), Fact("t", (1, ())))
    sim = start('out(@"b", V) :- go(@N, V).', "ab")
    assert repr(outputs(sim, ("go", value))) == repr([(value,)])


def test_the_deepest_expression_and_the_longest_body_run():
    nested = "(1 + " * 60 + "0" + ")" * 60
    loops = ", ".join(f"for X{n} in [{n}]" for n in range(190))
    sim = start(f"out(@N, {nested}) :- go(@N). out(@N, X189) :- go(@N), {loops}.")
    assert outputs(sim, ("go",)) == [(60,), (189,)]


def test_long_chains_of_operators_run():
    sim = start(f"out(@N, X) :- go(@N, X), {' || '.join(f'X == {n}' for n in range(500))}.")
    assert outputs(sim, ("go", 499), ("go", 500)) == [(499,)]
