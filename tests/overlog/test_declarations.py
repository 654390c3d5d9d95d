"""Declarations, fields by name, records, enums, several heads, aggregates in bodies, ownership and parts."""

import pickle

import pytest
from click.testing import CliRunner

import p2node
from elements.codec import decode, encode
from elements.errors import Refused
from elements.shapes import show_named
from elements.values import Fact
from overlog import RuleError, Source, parse_tuple
from p2node._cli.graph import graph
from p2node._programs import compile_rules
from tests.support import compile_text, outputs, rows, start

PRELUDE = """
record txn(Gateway: id, Start: number).
record span(Start, Txns: [txn]).
enum Phase = read | prepare.
tuple step(Txn: txn, Phase: Phase).
table attempt(@Node, Txn: txn, Note: string) key(Txn).
event go(@Node, Span: span, Step: step).
"""
GO = "go", (9, ((1, 5), (2, 3))), Fact("step", ((1, 5), "read"))
either_wiring = pytest.mark.parametrize("fused", [True, False])


@either_wiring
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("out(@N, Span.Start, Span.Txns[1].Start, Step.Txn.Start) :- go{@N, Step, Span}.", [(9, 3, 5)]),
        ("out(@N, T.Start) :- for T in Txns, go{@N, Span: span{Txns}}, T.Start in [0, 4].", [(3,)]),
        ("out(@N, G, prepare) :- go{@N, Step: step{Phase: read, Txn: txn(G, _)}}.", [(1, "prepare")]),
        ("out(@N, txn{Start: 2, Gateway: 1}, f_car(S.Txns).Start) :- go(@N, S, _).", [((1, 2), 5)]),
        ("out(@N, T.Start) :- T := min<X> of (for X in Span.Txns), go{@N, Span}.", [(5,)]),
        ("out(@N, X.Gateway) :- go{@N}, X := f_flatten([[7], [8]]).", [(7,)]),
        ("out(@N, 1 / 0), out(@N, 1), out(@N, 2) :- go{@N}.", [(1,), (2,)]),
        ("out(@N, A, B, C) :- go{@N}, A := min<T> of (attempt{@N, Txn: T}), B := count<*> of (attempt{@N}),"
         " C := choose<X> of (for X in [4]).", [(None, 0, 4)]),
        ("out(@N, C) :- go{@N}, attempt{@N}, C := count<*> of (attempt{@N}).", []),
        ("out(@N, S) :- go{@N}, S := sum<C> of (for X in [1, 2], C := count<*> of (for Y in [1, 2], Y <= X)).", [(3,)]),
    ],
)  # fmt: skip
def test_results(rule, expected, fused):
    assert outputs(start(rule + PRELUDE, fused=fused), GO) == expected


@either_wiring
def test_heads_share_one_timer_and_one_draw(fused):
    sim = start("out(@N, E, R), out(@N, E, R) :- periodic(@N, E, 0.5, 1), R := f_rand().", fused=fused)
    first, second = outputs(sim)
    assert first == second
    assert [each.runs for each in sim.counters()] == [1]


def test_heads_of_every_kind_after_a_body_that_travels():
    sim = start(
        """table t(@Node, X). t(@Me, 1). t(@Me, 2).
        delete t{@N, X: 1}, t(@M, X + 5), sys::after(@N, 0, 0.1, out{@N, X}) :- go(@N, M), t(@M, X), X > 1.
        event out(@Node, X).""",
        nodes="ab",
    )
    assert outputs(sim, ("go", "b")) == [(2,)]
    assert (rows(sim, "t"), rows(sim, "t", "b")) == ([(2,)], [(1,), (2,), (7,)])


def test_a_trigger_aggregates_at_its_last_location():
    sim = start(
        """table link(@Node, To). table t(@Node, X). table seen(@Node, X). t(@Me, 1). t(@"b", 2).
        out(@N, X) :- X := max<C> of (t(@M, C)), notin seen(@M, X), link(@N, M).""",
        nodes="ab",
    )
    assert outputs(sim, ("link", "b")) == [(2,)]


def test_a_view_follows_an_aggregate_over_soft_state():
    sim = start(
        """table group(@Node, G). table heard(@Node, G, Peer) lifetime(3). table size(@Node, G, Count) key(G).
        group(@Me, 1). group(@Me, 2). heard(@Me, 1, "x").
        size{@N, G, Count} :- group{@N, G}, Count := count<*> of (heard{@N, G})."""
    )
    assert rows(sim, "size") == [(1, 1), (2, 0)]
    sim.run(3)
    assert rows(sim, "size") == [(1, 0), (2, 0)]


def test_owned_rows_go_a_round_after_their_owner_and_outlive_its_replacement():
    sim = start(
        """table parent(@Node, Id, Note) key(Id) lifetime(5).
        table child(@Node, Mother, X) durable owned by parent(Id: Mother).
        table grandchild(@Node, X) owned by child(X).
        parent(@Me, 1, "old"). child(@Me, 1, 7). child(@Me, 2, 8). grandchild(@Me, 7).
        out(@N, Note, X) :- parent#delete{@N, Id, Note}, child{@N, Mother: Id, X}."""
    )
    assert outputs(sim, ("parent", 1, "new")) == [("old", 7)]
    assert rows(sim, "grandchild") == [(7,)]
    assert outputs(sim, seconds=5) == [("new", 7)]
    assert (rows(sim, "child"), rows(sim, "grandchild")) == ([(2, 8)], [])


@pytest.mark.parametrize(
    "text",
    [
        "a(@Me).b(@Me).",
        "a(@N) :- go(@N, X), X > 1.foo(@N) :- go(@N, _).",
        "a(@N) :- go(@N, X), 1 < X.R2 b(@N) :- go(@N, _).L delete t(@N) :- go(@N, _). materialize(t, 1, 1, keys(1)).",
        "table a(@N) :- event(@N, X), record(@N, X). materialize(record, 1, 1, keys(1)).",
        "event of(@Me, 1). enum e(@Me).",
    ],
)
def test_the_new_words_and_the_full_stop_keep_their_old_meanings(text):
    assert not compile_text(text).shapes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("out(@N) :- attempt{@N, Tnx: 1}.", "attempt has no field Tnx|Did you mean Txn?"),
        ("out(@N, T.Strat) :- attempt{@N, Txn: T}.", "txn has no field Strat|Did you mean Start?"),
        ("out(@N, T.Start) :- e(@N, T).", "T.Start is ambiguous: T could be txn or span"),
        ("out(@N, T.Other) :- e(@N, T).", "nothing says which record T is"),
        ("out(@N, Note.Start) :- attempt{@N, Note}.", "Note is of type string, which has no field Start"),
        ("out(@N) :- go{@N, Step: step{Phase: raed}}.", "raed is not a value|Did you mean read?"),
        ('out(@N) :- go{@N, Step}, Step.Phase == "raed".', "not a member of Phase|Did you mean read?"),
        ("enum Other = idle. out(@N, step(null, idle)) :- go{@N}.", '"idle" is not a member of Phase'),
        ("event e(@Node, X: strnig).", "unknown type strnig|Did you mean string?"),
        ("attempt(@N, Span, null) :- go{@N, Span}.", "Span is of type span, but attempt.Txn is of type txn"),
        ("go(@N, null, stpe(null, read)) :- e(@N).", "go.Step must be a step(Txn, Phase)"),
        ("attempt(@Me, [1, 2, 3], null).", "has 3 items, but txn has 2 fields"),
        ("attempt(@Me, [1, 2], 5).", "5 is of type integer, but attempt.Note is of type string"),
        ("attempt{@N, Note: null} :- go{@N}.", "attempt needs its field Txn"),
        ("attempt{@Me, Note: null}.", "attempt needs its field Txn"),
        ("out(@N, txn{Start: 1}) :- go{@N}.", "txn needs its field Gateway"),
        ("out(@N, txn(1)) :- go{@N}.", "txn has 1 fields here, but 2"),
        ("out(@N) :- attempt(@N, _).", "attempt has 2 fields here, but 3"),
        ("out(@N) :- atempt{@N}.", "the fields of atempt have no names|Did you mean attempt?"),
        ("out(@N) :- attempt{@N, Txn, Txn}.", "given twice"),
        ("out(@N) :- attempt{Txn}.", "attempt has no location"),
        ("table t(@Node, A) key(B).", "t has no field B"),
        ("table t(@Node, A) durabel.", "Did you mean durable?"),
        ("table t(@Node, A) owned by go(A).", "the owner go is not a table"),
        ("table t(@Node, A, A).", "A is named twice"),
        ("table t(A).", "needs one field marked with @"),
        ("table go(@Node).", "go is declared already"),
        ("materialize(go, 1, 1, keys(1)).", "go is an event here, but a table"),
        ("out(@N, C) :- go{@N}, C := count<*> of (e(@N)).", "reads tables, and e is an event"),
        ("out(@N, T) :- go{@N}, _ := count<*> of (attempt{@N, Txn: T}).", "the variable T is not bound"),
        ("out(@N, C) :- go{@N}, C := count<*> of (attempt{@M}).", "the variable M is not bound"),
        ("out(@N) :- go{@N}, count<*> of (attempt{@N}) > 1.", "a term of its own"),
        ("a(@N, R), b(@N, count<*>) :- go{@N}, R := f_rand().", "cannot share a body that is random"),
        ("a(@N), b(@N, count<*>) :- e(@N, M), attempt{@M}.", "or that spans nodes"),
        ("table t(@Node, C). t(@N, C) :- attempt{@N}, C := count<*> of (t{@N}).", "the view t is unstratified"),
    ],
)
def test_errors(text, words):
    with pytest.raises(RuleError) as caught:
        compile_text(PRELUDE + text)
    assert all(each in str(caught.value) for each in words.split("|")), caught.value


def _module(other_part):
    raft = "module db::raft. export vote, Role. event vote(@Node, Role: Role). table log(@Node). enum Role = leader."
    raft += "record entry(Term). shared(@N) :- log{@N}."
    files = ("raft.olg", raft), ("txn.olg", f"module db::txn. {other_part}")
    return compile_rules(
        [Source("db.olg", 'module db. strict. export ask.\n#include "txn.olg"\n#include "raft.olg"', files)]
    )


def test_parts_share_what_they_export_and_what_nobody_declares():
    program = _module("vote{@N, Role: leader}, shared(@N) :- ask(@N).")
    assert set(program.relations) == {"ask", "db::vote", "db::log", "db::shared"}
    assert {(rule.module, rule.strict) for rule in program.rules} == {("db", True)}


@pytest.mark.parametrize(
    "use", ["log(@N) :- ask(@N).", "a(@N, entry{Term: 1}) :- ask(@N).", "event e(@Node, E: entry)."]
)
def test_a_part_keeps_what_it_declares(use):
    with pytest.raises(RuleError, match="is private to db::raft"):
        _module(use)


def test_another_file_may_store_a_public_event():
    files = Source("a.olg", "event seen(@Node, X)."), Source("b.olg", "materialize(seen, 9, 9, keys(2)).")
    assert compile_rules(files).relations["seen"].is_table


def test_a_client_s_tuple_is_checked():
    sim = start(PRELUDE)
    sim.run(1)
    node = sim._network.hosts["a"].node
    node.check_client_tuple("go", ("a", *GO[1:]))
    node.check_client_tuple("go", ("a", None, None))
    with pytest.raises(Refused, match=r'in go\.Span, in span\.Txns, in txn\.Start, "x" is not of type number'):
        node.check_client_tuple("go", ("a", (9, ((1, "x"),)), None))
    with pytest.raises(Refused, match="Did you mean read"):
        node.check_client_tuple("go", ("a", None, Fact("step", (None, "raed"))))
    with pytest.raises(RuleError, match="in order"):
        parse_tuple("go{@1, Step: 2, Span: 3}", {})


def test_a_tuple_is_shown_with_its_names():
    assert show_named(Fact("go", ("a", (9, ((1, 5), 7)), GO[2])), compile_text(PRELUDE).shapes) == (
        'go{@"a", Span: span{Start: 9, Txns: [txn{Gateway: 1, Start: 5}, 7]}, '
        "Step: step{Txn: txn{Gateway: 1, Start: 5}, Phase: read}}"
    )


@pytest.mark.parametrize(
    ("kind", "labels"),
    [("rules", ["Node, Txn, Note", '"first"', '"second"']), ("elements", ["key Txn=T", "Keep", "first"])],
)
def test_graphs_show_the_names_and_every_head(tmp_path, kind, labels):
    path = tmp_path / "test.olg"
    path.write_text(PRELUDE + "first(@N, C), second(@N) :- e(@N, T), C := count<*> of (attempt{@N, Txn: T}).")
    drawing = CliRunner().invoke(graph, [str(path), "--kind", kind]).stdout
    assert all(label in drawing for label in labels), drawing


@p2node.element
def ReadsByName(context, event):
    for value in event, event.Span:
        assert decode(encode(value)) == value == pickle.loads(pickle.dumps(value))
    later = context.declared("txn")(event.Step.Txn.Gateway, Start=event.Span.Txns[1].Start)
    yield context.declared("out")(Txn=later, Node=event.Node)


def test_an_element_reads_and_builds_by_name():
    text = f'module m. export go, out. {PRELUDE} event out(@Node, Txn: txn). stage("ReadsByName", go, out).'
    assert outputs(start(text), (*GO[:2], Fact("m::step", GO[2].fields))) == [((1, 3),)]
