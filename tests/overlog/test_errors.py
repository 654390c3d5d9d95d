"""Compile errors and warnings."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from overlog import RuleError, Source, parse_tuple
from p2node._programs import compile_rules
from tests.support import compile_text, outputs, start, tables

PRELUDE = tables("link 2", "reach 2")  # Two lines.

# `$` marks where the caret must point.
ERRORS = [
    ("out(@N) :- go(@N) $go(@N).", "unexpected go", "Expected ','"),
    ("out(@N) :- go(@N)$", "ends within a statement", ""),
    ("out(@N) :- go(@N$.", "syntax error", "closing bracket"),
    ("out(@N) :- go(@N), $.", "syntax error", ""),
    ("out(@N) :- Go$(@N).", "syntax error", "small letter"),
    ("out(@N) :- go(@N, L), 1 in $L.", "syntax error", "f_member"),
    ("out(@N, $'a') :- go(@N).", "unexpected", "double quotes"),
    ('out(@N, $"a) :- go(@N).', "never closed", ""),
    ("$/* out", "never closed", ""),
    (r'out(@N, $"\q") :- go(@N).', "unknown escape", ""),
    ("out(@N, $Valeu) :- go(@N, Value).", "Valeu is not bound", "Did you mean Value?"),
    ("out(@N, $_) :- go(@N).", "_ is not bound", ""),
    ("out(@N) :- go(@N, X), X < $LIMIT.", "LIMIT is not bound", "#define"),
    ("out(@N, X) :- go(@N), X := $Y + 1.", "Y is not bound", ""),
    ("out(@N, $X) :- go(@N), notin link(@N, X).", "X is not bound", ""),
    ("out(@N, $tea) :- go(@N).", "tea is not a value", '"tea"'),
    ("$sys::afterSync(@N, 3) :- go(@N).", "delivers a tuple, and 3 is not one", "such as tick(@N)"),
    ("$sys::emit(@N, [N]) :- go(@N).", "[N] is not one", ""),
    ("$sys::after(@N, 0, 1, null) :- go(@N).", "null is not one", ""),
    ("$link(@Me, X).", "X is not bound", ""),
    ("out(@N) :- go(@N), $lnik(@N, X).", "go and lnik", "Did you mean link?"),
    ("out(@N) :- link#insert(@N, X), $periodic(@N, E, 1).", "at most one event", ""),
    ("out(@N) :- go(@N), link(@N, X), $link(@N, X, Y).", "link has 3 fields here, but 2", ""),
    ("out(@N) :- link(@N, X), $link(X, @N).", "link is located by field 2", ""),
    ("out(@N) :- $go(N).", "go has no location", "go(@N"),
    ("out(@N) :- $go(@N, @M).", "more than one", ""),
    ("materialize(t, 1, 1, $keys(3)). t(@Me, 1).", "3 is out of range: t has 2", ""),
    ("materialize(t, 1, 1, $keys(0)).", "out of range", ""),
    ("$materialize(t, -1, 1, keys(1)).", "lifetime of t", ""),
    ("$materialize(t, 1, keys(1)).", "wrong number", "The form is"),
    ("$materialize(link, 1, 1, keys(1)).", "link is declared differently", ""),
    ("$materialise(t, 1, 1, keys(1)).", "materialise", "Did you mean materialize?"),
    ("out(@N, $f_sise([])) :- go(@N).", "unknown function f_sise", "Did you mean f_size?"),
    ("out(@N, $f_size()) :- go(@N).", "f_size takes 1", ""),
    ('$stage("Missing", go, out).', "unknown element Missing", "--plugin"),
    ("out(@N) :- go(@N), $link(@Far, X).", "disconnected", "Far"),
    ("reach(@A, C) :- link(@A, B), $raech(@B, C).", "raech is an event", "Did you mean reach?"),
    ("out(@A) :- link(@A, X), $link(@B, X).", "disconnected", "B"),
    ("reach(@N, X) :- link(@N, X), notin $reach(@N, X).", "reach is unstratified", ""),
    ("reach(@N, X) :- link(@N, X). link(@N, count<*>) :- $reach(@N, X).", "link is unstratified", "link, reach"),
    ("reach(@N, $f_now()) :- link(@N, X).", "f_now cannot be used in a view", "link#insert"),
    ("reach(@N, X) :- link(@N, X), $f_coinFlip(0.5).", "f_coinFlip", ""),
    ("out(@N, $choose<X>) :- link(@N, X).", "choose needs an event", ""),
    ("out(@N, $median<X>) :- link(@N, X).", "unknown aggregate median", "min"),
    ("out(@N, $sum<*>) :- link(@N, X).", "only count", ""),
    ("out(@N, count<*>) :- go(@N), link(@N, M), $link(@M, X).", "one location", ""),
    ("out(@N) :- $periodic(@N, E, 0).", "period 0", ""),
    ("out(@N) :- $periodic(@N, E, P), link(@N, P).", "must be a constant", ""),
    ("delete $out(@N) :- go(@N).", "out: it is not a table", "materialize"),
    ("out(@N) :- link(@N, X), notin $raech(@N, X).", "raech is an event", "Did you mean reach?"),
    ("out(@N) :- $link#update(@N, X).", "#update", "#insert"),
    ("$durable(lnik).", "lnik is not a table", "Did you mean link?"),
    ("$serial(link).", "only events", ""),
    ("event many(@Node, $Items: integer) batched.", "its last field must be a list", "Items: list"),
    ("table many(@Node, Items: list) $early.", "not an option of the table", ""),
    ("$sys::emitt(@N, 1) :- go(@N).", "sys::emitt", "sys::emit?"),
    ("out(@N) :- $m::secret(@N).", "private", "export"),
    ("$module late.", "first statement", ""),
    ("out(@N) :- go(@N), not $link(@N, _).", "unexpected link", "notin"),
    ("out(@N) :- go(@N), !$link(@N, _).", "cannot negate", "notin"),
    ("out(@N) :- go(@N), $#link(@N, X).", "unexpected #link", "drop it"),
    ("out(@N) :- go(@N),\n$#link(@N, X).", "#link", "drop it"),
    ("$Query reach(@N, X).", "no Query", "watch(name)"),
    ("$#if X > 1", "#if", "#ifdef NAME"),
    ("out(@N) :- go(@N, K), K in [1, 2$, 3].", "syntax error", "f_member"),
    ("out(@N) :- go(@N, K), K > 1 $and K < 3.", "unexpected and", "&&"),
    ("out(@N) :- go(@N, K), (K > 1 $or K < 3).", "unexpected or", "||"),
    ('#include "ring.olg"\nout(@N) :- go(@N), $finger(@N, _, _, _).', "one event", "private to module ring"),
    ('#include "ring.olg"\nreach(@A, C) :- link(@A, B), $succ(@B, _, C).', "is an event", "private to module ring"),
    ("out(@N, $f_haversine(1)) :- go(@N).", "unknown function", "@p2node.function"),
    ('$#inclde "x"', "unknown directive", "include"),
    ('#include $"missing.olg"', "missing.olg", ""),
    ("$#ifdef X", "no #endif", ""),
    ("$#else", "no #ifdef", ""),
    ("#define A B\n#define B A\nout(@N, $A) :- go(@N).", "A -> B -> A", ""),
    ("$out(@N, " + "[" * 5000 + "]" * 5000 + ") :- go(@N).", "nested", ""),
    ("$out(@N, " + "!" * 5000 + "1) :- go(@N).", "nested", ""),
]


@pytest.mark.parametrize(("text", "cause", "suggestion"), ERRORS, ids=[text[:50] for text, _, _ in ERRORS])
def test_an_error_gives_the_place_the_line_a_caret_the_cause_and_a_suggestion(text, cause, suggestion):
    before = (PRELUDE + text).partition("$")[0].split("\n")
    with pytest.raises(RuleError) as caught:
        compile_text(PRELUDE + text.replace("$", ""))
    message, line, caret, *hint = str(caught.value).split("\n")
    assert message.startswith(f"test.olg:{len(before)}:{len(before[-1]) + 1}: error: ") and cause in message
    assert line[: caret.index("^")].strip() == before[-1].strip() and line.strip() in text.replace("$", "")
    assert suggestion in "".join(hint)


def test_macros_that_multiply_get_an_error():
    macros = "".join(f"#define M{n} M{n + 1} M{n + 1} M{n + 1} M{n + 1}\n" for n in range(40))
    with pytest.raises(RuleError, match="limit"):
        compile_text(macros + "M0")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("request(@N) :- go(@N). out(@N) :- reqest(@N).", "reqest is read but never written.*request"),
        ("reach(@A, C) :- link(@A, B), raech(@A, C).", "raech is read but never written.*reach"),
        ("links(@N, X) :- go(@N, X). out(@N) :- link(@N, X).", "links is written but never read.*link"),
        ("bestsucc(@N) :- go(@N). out(@N) :- bestSucc(@N).", "bestsucc is written but never read.*bestSucc"),
        ("neighbour(@N) :- go(@N). out(@N) :- neighbor(@N).", "neighbor is read but never written.*neighbour"),
        ("pingReqest(@N) :- go(@N). out(@N) :- pingRequests(@N).", "pingReqest is written but never read"),
        ("out(@N, X) :- go(@N, X), X := X + 1.", "X is bound already"),
        ("materialize(s, 5, 9, keys(1)). s(@N) :- periodic(@N, E, 10).", "s expires after 5 s"),
        ("materialize(s, 5, 9, keys(1)). materialize(t, 60, 9, keys(1)). s(@N) :- t(@N).", "s expires after 5 s"),
    ],
)
def test_warning(text, words):
    warnings = compile_text(PRELUDE + text).warnings
    assert any(re.search(rf"(?s)^test.olg:3:\d+: warning: {words}", warning) for warning in warnings)


@pytest.mark.parametrize(
    "text",
    [
        "pong(@From) :- ping(@N, From).",
        "seen(@N) :- ping(@N). pong(@N) :- seen(@N).",
        "work(@N) :- pingReq(@N). pingResp(@N) :- work(@N).",
        "work(@N) :- phase1(@N). phase2(@N) :- work(@N).",
        "work(@N) :- put(@N). out(@N) :- work(@N).",
        "link(@N, X) :- addLink(@N, X). delete link(@N, X) :- unlink(@N, X).",
        "links(@N, list<X>) :- ask(@N), link(@N, X).",
        "materialize(items, 9, 9, keys(2)). item(@C, X) :- ask(@N, C), items(@N, X).",
        "sys::emit(@C, links(C, X)) :- ask(@N, C), link(@N, X). out(@N) :- links(@N, _).",
        '#include "ring.olg"\nout(@N) :- probe(@N, _). hop(@N) :- go(@N).',
        "sys::ready(@N) :- go(@N).",
        "sys::after(@N, 1, 1, timeout(@N)) :- go(@N). timeouts(@N) :- timeout(@N).",
        "materialize(s, 15, 9, keys(1)). s(@N) :- periodic(@N, E, 10). s(@N) :- periodic(@N, E, 99, 1).",
    ],
)
def test_no_warning(text):
    assert compile_text(PRELUDE + text).warnings == ()


def test_a_plural_beside_an_exported_table_is_no_slip():
    assert not compile_text("module m. export link." + PRELUDE + "links(@C, X) :- ask(@N, C), link(@N, X).").warnings


def test_the_database_needs_an_overlay():
    (warning,) = compile_text('#include "database.olg"').warnings
    assert "sys::ready waits for joined" in warning and "overlay" in warning


def test_a_define_from_the_command_line_that_nothing_uses():
    text = "#define PERIOD 1\n#ifdef LOUD\nout(@N, VOLUME) :- go(@N).\n#endif"
    program = compile_text(text, PERIDO=2, VOLUME=3, HOLDS_REPLICAS=False, MAX_DERIVATIONS=99)
    assert program.warnings == ("warning: -D PERIDO is used nowhere in the rules. Did you mean PERIOD?",)


@pytest.mark.parametrize(
    ("text", "defines", "is_ignored"),
    [
        ('#include "library.olg"\n#define PERIOD 5', {}, True),
        ('#include "ring.olg"\n#define MAX_HOPS 5', {}, True),
        ('#include "library.olg"\n#define PERIOD 1', {}, False),
        ('#include "library.olg"\n#define PERIOD 5', {"PERIOD": 2}, False),
        ('#define PERIOD 5\n#include "library.olg"', {}, False),
        ('#include "settings.olg"\n#include "library.olg"', {}, False),
    ],
)
def test_a_define_that_comes_too_late(text, defines, is_ignored):
    files = ("library.olg", "#define PERIOD 1"), ("settings.olg", "#define PERIOD 9")
    warnings = compile_rules([Source("test.olg", text, files)], defines).warnings
    assert [each.startswith("test.olg:2:9: warning: this #define is ignored") for each in warnings] == [
        True
    ] * is_ignored


SAMPLE = (
    PRELUDE
    + """
    #define TWICE(X) (2 * (X))
    #ifndef LIMIT
    #define LIMIT 3
    #endif
    materialize(seen, 5, LIMIT, keys(1, 2:int32)). durable(link). serial(step). watchmod(seen, "i").
    link(@Me, "a").
    r1 reach(@A, C) :- link(@A, B), reach(@B, C), notin link(@B, [C, _]).
    r2 seen(@N, max<[X, 1]>) :- go(@N, L), for X in L, X in (0x1I, TWICE(4)], link(@N, _).
    r3 delete link(@M, _) :- seen#insert(@N, [M, Y]), Z := Y > 1 ? f_rand() : -Y, Z != L[0], L = [N].
    r4 sys::after(@N, E, 1.5, step(@N, E)) :- periodic(@N, E, 2, LIMIT).
    r5 out(@"a", count<*>) :- seen(@N, X), link(@N, M), reach(@M, X).
    """
)
PIECES = re.findall(r'\n|#\w+|"[^"]*"|[\w:.]*\w|:-|:=|!=|\S', SAMPLE)
edits = st.lists(st.tuples(st.integers(0, len(PIECES)), st.integers(0, 2), st.sampled_from(["", *PIECES])), max_size=2)


def edited(changes):
    pieces = list(PIECES)
    for place, removed, piece in changes:
        pieces[place : place + removed] = [piece]
    return " ".join(pieces).replace("TWICE ( X", "TWICE( X")


def compiles_and_runs_or_is_refused(text):
    with contextlib.suppress(RuleError):
        sim = start(text, "ab", defines={"MAX_DERIVATIONS": 1000})
        outputs(sim, ("go", (2, 3)), ("link", "b"), ("reach", "a"), seconds=7)


def test_the_sample_compiles():
    assert len(compile_text(edited([])).rules) == 6


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(edits)
def test_a_damaged_program_runs_or_raises_our_own_error(changes):
    compiles_and_runs_or_is_refused(edited(changes))


@pytest.mark.soak
@settings(max_examples=10_000, deadline=None, database=None)
@given(edits)
def test_many_damaged_programs(changes):
    compiles_and_runs_or_is_refused(edited(changes))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=12).map(" ".join))
def test_any_text_is_understood_or_raises_our_own_error(text):
    for attempt in compile_text, lambda text: parse_tuple(text, {}), lambda text: compile_text("t(@Me, D).", D=text):
        with contextlib.suppress(RuleError):
            attempt(text)
