"""Slips in declarations and named fields that could pass as something else."""

import pytest

from overlog import RuleError
from tests.support import compile_text

PRELUDE = """
record ballot(Round: integer, Proposer: string).
enum Phase = one | two | three.
table state(@Node, Ballot: ballot, Phase: Phase).
event go(@Node, Ballot: ballot, Count: integer).
"""


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("out(@N, B, Phase) :- go{@N}, state(@N, B, Phase: one).", "go in braces"),
        ("out(@N, Count, Ballot) :- go(@N, Count: Count, Ballot: Ballot).", "go in braces"),
        ("out(@N, B, Phase) :- state#insert(@N, B, Phase: one).", "go in braces"),
        ("out(@N, B) :- go(@N, B, Count: 3).", "go in braces"),
        ("out(@N) :- go{@N, Count = 3}.", "In braces, write"),
        ("out(@N) :- go{@N, Ballot}, Ballot > 3.", "compared with 3 of type integer"),
        ("out(@N) :- go{@N, Ballot}, 3 == Ballot.Proposer.", "of type string, but is compared"),
        ('out(@N) :- go{@N, Count}, Count != "3".', "of type integer, but is compared"),
        ("out(@N, Ballot + 1) :- go{@N, Ballot}.", "Take one of its fields: Round, Proposer"),
        ("out(@N) :- go{@N}, state{@N, Phase}, Phase in [one, two].", "f_member"),
        ("out(@N) :- go{@N, Ballot}, Ballot.round > 3.", "round cannot be a field"),
        ("out(@N) :- go{@N}, state{@N, Phase: Phase.one}.", "written alone: one"),
        ("out(@N) :- go{@N, Count}. Count > 3.", "Write a comma"),
        ("out(@N) :- go{@N}.\n  notin state{@N}.", "Write a comma"),
        ("out(@N, C) :- go{@N}, C := count<*> of state{@N}.", "terms go in parentheses"),
        ("out(@N, Phase, C) :- go{@N}, C := count<*> of (state{@N, Phase}).", "does not bind Phase"),
        ("table t(@Node, X) key(X)\nr1 out(@N) :- t(@N, _).", "Is a full stop missing"),
        ("tabel t(@Node, X) key(X).", "Did you mean table"),
        ("tabel t(@Node, X).", "Did you mean table"),
        ("table t{@Node, X}.", "The form is table"),
        ("#define K 3\ntable t(@Node, K).", "The form is table"),
    ],
)
def test_a_slip_is_named(text, complaint):
    with pytest.raises(RuleError, match=complaint):
        compile_text(PRELUDE + text)


@pytest.mark.parametrize(
    "text",
    [
        'out(@N) :- go{@N, Ballot, Count}, Ballot > [1, "a"], Ballot != null, Count < 2.5, Count != NODEID.',
        "out(@N, Count > 0 ? Count : Ballot) :- go(@N, Ballot, Count).",
        'out(@N) :- other(@N), X := 1, X == "a".',
        "event loose(@Node, Any). out(@N) :- loose(@N, X), X := f_now() % 4, X > [1].",
        "#define GET(Whole, Name) Whole.Name\nout(@N, GET(Ballot, Round)) :- go{@N, Ballot}.",
        "out(@N) :- other(@N, A), X := A > 1, X := 1, 1 := f_member([2], A).",
        "event tick(@Node). out(@N) :- tick(@N).",
    ],
)
def test_what_only_looks_like_a_slip_compiles(text):
    assert compile_text(PRELUDE + text).warnings == ()


@pytest.mark.parametrize("statement", ["event start(@Me).", "table start(@Me).", "record start(Me)."])
def test_a_labelled_fact_never_passes_as_a_declaration(statement):
    with pytest.raises(RuleError, match="could be a declaration, or a fact"):
        compile_text(f'#include "ring.olg"\n{statement} out(@N) :- start(@N).')


def test_labels_stay_labels():
    text = "event s(@Me, 2 * (1) in (1, 2]). table a(@N) :- s(@N, X), 0 < X."
    text += " R2 b(@N) :- s(@N, X), 0 < X.R3 c(@N) :- b(@N)."
    assert [rule.label for rule in compile_text(text).rules] == ["event", "table", "R2", "R3"]
