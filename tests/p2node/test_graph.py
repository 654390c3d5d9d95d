import json
import re
import shutil
import subprocess

import pytest

from tests.p2node.commands import rule_file, run
from tests.support import tables

PROGRAM = (
    tables("link 2", "reach 2", "size 1", "seen 2")
    + """
    direct reach(@A, B) :- link(@A, B).
    onward reach(@A, C) :- link(@A, B), reach(@B, C).
    tally  size(@A, count<*>) :- reach(@A, _).
    flood  hello(@B, A) :- periodic(@A, _, 5), link(@A, B), notin seen(@A, B).
    later  sys::after(@A, B, 9, forget(@A, B)) :- seen#insert(@A, B).
    drop   delete seen(@A, B) :- forget(@A, B).
    """
)
AWKWARD = r'out(@N, "\"]; <b>&lt; \\N #35; `x` |") :- go(@N).'


def arrows(mermaid):
    """Each edge, with its ends named by the first line of their labels."""
    labels = dict(re.findall(r'^ +(n\d+)[\[(]+"([^"<]*)', mermaid, re.MULTILINE))
    edges = re.findall(r'^ +(n\d+) ([-=.>o]+)(?:\|"(.*)"\|)? (n\d+)$', mermaid, re.MULTILINE)
    return {unescaped(f"{labels[source]} {arrow}{label} {labels[target]}") for source, arrow, label, target in edges}


def unescaped(text):
    return re.sub(r"#(\d+);", lambda match: chr(int(match[1])), text)


def draw(folder, text, *options):
    return run("graph", rule_file(folder, text), "--format=mermaid", *options).stdout


def test_the_rule_graph_shows_what_the_author_wrote(tmp_path):
    assert arrows(draw(tmp_path, PROGRAM, "--kind=rules")) == {
        *("link --> direct", "direct --> reach"),
        *("link --> onward", "reach --> onward", "onward -.-> reach"),
        *("reach --> tally", "tally --> size"),
        *("periodic 5 s ==> flood", "link --> flood", "seen -->notin flood", "flood -.-> hello"),
        *("seen ==>insert later", "later -->sys::after forget"),
        *("forget ==> drop", "drop -->delete seen"),
    }


def test_the_element_graph_of_one_rule_shows_push_and_pull(tmp_path):
    expected = {"Queue --o Demux", "Demux -->forget Match", "Match --> Project", "Project --> Delete"}
    assert arrows(draw(tmp_path, PROGRAM, "--rule=drop")) == expected
    assert arrows(draw(tmp_path, PROGRAM, "--rule=test.olg:11")) == expected


def test_narrowing_to_a_module_or_a_file(tmp_path):
    rule_file(tmp_path, "module inner. export go. r hidden(@N) :- go(@N).", "part.olg")
    text = '#include "part.olg"\ns go(@N) :- start(@N).'
    assert arrows(draw(tmp_path, text, "--kind=rules", "--module=inner")) == {"go ==> r", "r --> inner::hidden"}
    assert arrows(draw(tmp_path, text, "--kind=rules", "--module=test.olg")) == {"start ==> s", "s --> go"}


def test_an_unknown_rule_gets_a_suggestion(tmp_path):
    assert "Did you mean flood?" in run("graph", rule_file(tmp_path, PROGRAM), "--rule=flod", status=2).stderr


def test_mermaid_labels_hold_no_markup(tmp_path):
    (label,) = re.findall(r'\["Project<br>(.*)"\]', draw(tmp_path, AWKWARD))
    assert unescaped(label) == r'[N, "\"]; <b>&lt; \\N #35; `x` |"]' and not set(label) & set('"<>&`|[]\\')


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("kind", ["elements", "rules"])
def test_graphviz_draws_the_same_graph_with_text_intact(tmp_path, kind):
    dot = run("graph", rule_file(tmp_path, PROGRAM + AWKWARD), f"--kind={kind}").stdout
    drawn = json.loads(subprocess.run(["dot", "-Tjson"], input=dot, text=True, capture_output=True, check=True).stdout)
    mermaid = draw(tmp_path, PROGRAM + AWKWARD, f"--kind={kind}")
    assert len(drawn["edges"]) == len(re.findall(r"^ +n\d+ [-=]", mermaid, re.MULTILINE))
    texts = [step.get("text") for node in drawn["objects"] for step in node.get("_ldraw_", ())]
    assert (r'[N, "\"]; <b>&lt; \\N #35; `x` |"]' if kind == "elements" else "periodic 5 s") in texts
