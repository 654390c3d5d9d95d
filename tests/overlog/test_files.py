"""Directives, -D, encodings, includes and modules."""

import codecs

import pytest

import p2node
from overlog import RuleError, bundle
from p2node import ID, Fact
from tests.support import outputs, rows, start, tables


@pytest.fixture
def run(tmp_path):
    """Write the files, and run main.olg."""

    def run(**files):
        for name, content in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.olg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        sim = p2node.Simulation()
        sim.add("a", rules=tmp_path / "main.olg")
        return sim

    return run


PROGRAM = '#define V "é"\n\t#ifdef V // café\n/* café\n */ out(@N,\tV) :- %% café\n\tgo(@N).\n  #endif'


@pytest.mark.parametrize(
    "data",
    [
        PROGRAM.encode(),
        codecs.BOM_UTF8 + PROGRAM.replace("\n", "\r\n").encode(),
        PROGRAM.replace("\n", "\r").encode(),
        PROGRAM.encode().replace("café".encode(), b"caf\xe9\x85\x81"),
        PROGRAM.encode("latin-1"),
        PROGRAM.encode("utf-16"),
    ],
)
def test_a_file_compiles_however_it_was_saved(run, data):
    assert outputs(run(main=data), ("go",)) == [("é",)]


def test_an_error_in_an_included_file_points_there(run):
    with pytest.raises(RuleError, match=r"part.olg:3:10: .*\n    \tout\(@N, X\) :- go\(@N\).\n    \t {8}\^"):
        run(main='#include "part.olg"', part=codecs.BOM_UTF8 + b"/* \xe9\r\n*/\r\n\tout(@N, X) :- go(@N).\r\n")


def test_a_file_is_included_once_and_found_beside_its_includer(run):
    sim = run(
        main='#include "sub/left.olg"\n#include "right.olg"',
        sub__left='#include "ring.olg"',
        right='#include "sub/../sub/ring.olg"',
        sub__ring="out(@N, 1) :- go(@N).",
    )
    assert outputs(sim, ("go",)) == [(1,)]


@pytest.mark.parametrize("files", [{"main": "main"}, {"main": "other", "other": "main"}])
def test_an_include_cycle_is_an_error(run, files):
    with pytest.raises(RuleError, match=r"cycle: main.olg -> .*main.olg"):
        run(**{name: f'#include "{included}.olg"' for name, included in files.items()})


def test_a_bundle_compiles_without_its_files(run, tmp_path):
    run(main='#include "part.olg"', part="out(@N, 1) :- go(@N).")
    source = bundle(tmp_path / "main.olg", [])
    (tmp_path / "part.olg").unlink()
    sim = p2node.Simulation()
    sim.add("a", rules=source)
    assert outputs(sim, ("go",)) == [(1,)]


def test_conditions_nest_and_the_first_definition_wins():
    sim = start(
        """
        #define A 1
        #define A 2
        #define B 2
        #define SUM(X, Y) X + \\
            Y
        #ifdef MISSING
            it's not "\\q" even rules
            #ifndef MISSING
                #define C 0
            #else
                #include "missing.olg"
            #endif
        #else
            #define C SUM(A, B)
        #endif
        out(@N, A, B, C, "A", AB) :- go(@N, AB).
        """,
        defines={"B": "10"},
    )
    assert outputs(sim, ("go", 0)) == [(1, 10, 11, "A", 0)]


@pytest.mark.parametrize(
    ("given", "value"),
    [
        ("5", 5),
        ("-2.5", -2.5),
        ("0x1fI", ID(31)),
        ("true", True),
        ("null", None),
        ('"5"', "5"),
        ('[1, ["a"], -2]', (1, ("a",), -2)),
        ("[]", ()),
        ("[n1, 127.0.0.1:10001,2]", ("n1", "127.0.0.1:10001", 2)),
        (["a", 1], ("a", 1)),
        (float("inf"), float("inf")),
        *((text, text) for text in ("127.0.0.1:10001", "[::1]:80", "n1", "Node", "", "1 + 1", "1//2", 'a"b', "1.2.3")),
    ],
)
def test_a_define_is_a_literal_a_list_or_else_a_string(given, value):
    assert repr(outputs(start("out(@N, V) :- go(@N).", defines={"V": given}), ("go",))) == repr([(value,)])


def test_node_constants_share_one_program_and_can_be_defined():
    text = tables("t 1") + "t(@Me, LOCALADDRESS, LANDMARK, NODEID)."
    sim = start(text, "ab")
    (first,), (second,) = rows(sim, "t"), rows(sim, "t", "b")
    assert (first[:2], second[:2]) == (("a", "a"), ("b", "a")) and first[2] != second[2] and len(sim._programs) == 1
    assert rows(start(text, defines={"LANDMARK": "x:1", "NODEID": "0x5I"}), "t") == [("a", "x:1", 5)]


def test_nodes_with_different_macro_values_work_together(tmp_path):
    path = tmp_path / "main.olg"
    path.write_text(
        tables("t 2", "v 2")
        + """
        #ifdef EXTRA
        other(@N, X) :- extra(@N, M), t(@M, X).
        #endif
        t(@Me, VALUE).
        out(@N, X) :- go(@N, M), t(@M, X), X >= VALUE.
        v(@"a", X + VALUE) :- t(@N, X).
        """
    )
    sim = p2node.Simulation()
    sim.add("a", rules=path, defines={"VALUE": 1})
    sim.add("b", rules=path, defines={"VALUE": 2, "EXTRA": 1})
    assert (outputs(sim, ("go", "b")), rows(sim, "v")) == ([(2,)], [(2,), (4,)])


def test_names_that_start_with_keywords_are_ordinary():
    sim = start("""
        deleted notify(@N) :- format(@N).
        deleted(@N) :- notify(@N).
        r1 index(@N, count(@N)) :- deleted(@N).
        r1 watcher(@N, Min) :- index(@N, _), Min := 1, Min < 2.
        R2 nullable(@N) :- watcher(@N, _).
        modules(@N) :- nullable(@N). out(@N) :- modules(@N).
    """)
    assert outputs(sim, ("format",)) == [()]


def test_private_relations_stay_apart_in_tuple_values_too(run):
    sim = run(
        main='#include "m.olg"\nout(@N, "leak") :- work(@N, _). out(@N, "leak") :- made(@N, work(_, _)).\n'
        "sys::emit(@N, T) :- made(@N, T).",
        m="module m. export go, made, out."
        + tables("t 2")
        + "made(@N, work(@N, 1)) :- go(@N). t(@N, X) :- work(@N, X). out(@N, X) :- t(@N, X).",
    )
    assert outputs(sim, ("go",)) == [(1,)]
    assert rows(sim, "m::t") == [(1,)]


def test_exports_pass_through_includes(run):
    sim = run(
        main='module top. export out.\n#include "middle.olg"\nout(@N, T) :- answer(@N, T).',
        middle='module middle.\n#include "bottom.olg"',
        bottom="module bottom. export go, answer. answer(@N, answer(@N)) :- go(@N).",
    )
    assert outputs(sim, ("go",)) == [(Fact("answer", ("a",)),)]


def test_strict_and_timer_keys_belong_to_their_module(run):
    sim = run(
        main='#include "m.olg"\nsys::after(@N, 1, 1, out(@N, 1)) :- go(@N). out(@N, 1 / 0) :- go(@N).',
        m="module m. strict. export go, out. sys::after(@N, 1, 2, out(@N, 2)) :- go(@N).",
    )
    assert outputs(sim, ("go",), seconds=5) == [(1,), (2,)]
