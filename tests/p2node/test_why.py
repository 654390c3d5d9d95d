import gc
import random
import re

import pytest
from click.testing import CliRunner

import p2node
from overlog import Source
from p2node._cli import main
from p2node._lineage import history
from p2node._simulation.broken import PropertyBroken
from tests.p2node.commands import rule_file, run

REACH = """
table link(@A, B) key(B).
table reach(@A, B) key(B).
near reach(@A, B) :- link(@A, B).
far  reach(@A, C) :- link(@A, B), reach(@B, C).
"""


def tables(*names):
    return "".join(f"materialize({name}, infinity, infinity, keys(1, 2)).\n" for name in names)


def simulate(rules, *sends, nodes="ab", seed=1):
    sim = p2node.Simulation(seed=seed, lineage=True)
    for node in nodes:
        sim.add(node, Source("t.olg", rules))
    for name, *fields in sends:
        sim.send(name, *fields)
    sim.run(1)
    return sim


def walk(tree):
    yield tree
    for reason in tree.reasons:
        yield from walk(reason)


def texts(tree):
    return [each.text for each in walk(tree)]


@pytest.mark.parametrize("nodes", ["a", "abcde"])
@pytest.mark.parametrize("seed", range(8))
def test_a_recursive_view_rests_on_a_path_of_links_that_exist(seed, nodes):
    dice, links, is_local = random.Random(seed), set(), nodes == "a"
    local = """materialize(link, infinity, infinity, keys(2, 3)). materialize(reach, infinity, infinity, keys(2, 3)).
               reach(@N, A, B) :- link(@N, A, B).   reach(@N, A, C) :- link(@N, A, B), reach(@N, B, C)."""
    sim, here = simulate(local if is_local else tables("link", "reach") + REACH.split("\n", 3)[3], nodes=nodes), ["a"]
    for _ in range(25):
        link = tuple(dice.sample("abcde", 2))
        (sim.delete if link in links else sim.send)("link", *here * is_local, *link)
        links ^= {link}
        sim.run(2)
        for *_, start, end in (row for node in nodes for row in sim.table(node, "reach")):
            tree = sim.why(f'reach({"""_, """ * is_local}"{start}", "{end}")')
            used = {tuple(re.findall('"(.)"', text)[-2:]) for text in texts(tree) if text.startswith("link")}
            reached = {start}
            for _ in used:
                reached |= {b for a, b in used if a in reached}
            assert used <= links and any(a in reached and b == end for a, b in used), str(tree)
            assert not re.search("~|retracted|remembered|replaced", str(tree)), str(tree)


def test_a_view_is_explained_by_the_derivation_that_held_at_the_time():
    rules = tables("p", "q", "v", "saw") + "one v(@N, X) :- p(@N, X). two v(@N, X) :- q(@N, X)."
    sim = simulate(rules + "saw(@N, X) :- look(@N), v(@N, X).", ("p", "a", 1), ("q", "a", 1), ("look", "a"))
    sim.delete("p", "a", 1)
    sim.run(1)
    assert texts(sim.why("v(_, 1)")) == ['v("a", 1)', 'q("a", 1)']
    assert texts(sim.why("saw(_, 1)")) == ['saw("a", 1)', 'look("a")', 'v("a", 1)', 'p("a", 1)']
    assert "deleted from outside at 1.000" in str(sim.why("saw(_, 1)"))


@pytest.mark.parametrize(
    "rule",
    [
        "out(@N, sum<X>) :- item(@N, X), X < 9.",
        "total(@N, sum<X>) :- item(@N, X), X < 9, f_now() >= 0. out(@N, S) :- total(@N, S).",
        "out(@N, sum<X>) :- ask(@N), item(@N, X), X < 9.",
        "out(@N, S) :- ask(@N), S := sum<X> of (item(@N, X), X < 9).",
        "out(@N, S) :- on(@N, _), S := sum<X> of (item(@N, X), X < 9).",
        'out(@M, sum<X>) :- item(@N, X), X < 9, M := "b".',
    ],
)
def test_an_aggregate_rests_on_its_matches(rule):
    sim = simulate(
        tables("item", "out", "on") + "on(@N, 1) :- ask(@N)." + rule, *(("item", "a", n) for n in (1, 2, 4, 9))
    )
    sim.delete("item", "a", 2)
    sim.send("ask", "a")
    sim.run(1)
    tree = sim.why("out(_, 5)")
    assert sorted(text for text in texts(tree) if text.startswith("item")) == ['item("a", 1)', 'item("a", 4)']
    assert "~" not in str(tree) + str(sim.why_not("out(_, 77)"))


def test_a_large_group_shows_its_winner_and_counts_the_rest():
    sim = simulate(tables("item", "top") + "top(@N, max<X>) :- item(@N, X).", *(("item", "a", n) for n in range(80)))
    first, *_, last = sim.why("top(_, 79)").reasons
    assert (first.text, last.note) == ('item("a", 79)', "and 30 more matches")


def test_a_body_across_nodes_shows_only_its_authors_rows():
    rules = tables("peer", "has", "no") + "got(@N, X) :- ask(@N), peer(@N, M), has(@M, X), notin no(@M, X)."
    sim = simulate(rules, ("peer", "a", "b"), ("has", "b", 1), ("has", "b", 2), ("no", "b", 2), ("ask", "a"))
    assert texts(sim.why("got(_, _)")) == [
        'got("a", 1)',
        'ask("a")',
        'peer("a", "b")',
        'has("b", 1)',
        'notin no("b", 1)',
    ]
    assert re.match(r"by got \(t.olg:4\) on b at 0.00\d, reached a at 0.0", sim.why("got(_, _)").note)
    assert 'stopped at notin no("b", 2): there was such a row' in str(sim.why_not('got("a", 2)'))
    assert 'stopped at has("b", 3): there was no such row' in str(sim.why_not('got("a", 3)'))
    assert 'stopped at ask("b"): there was none' in str(sim.why_not('got("b", 1)'))


def test_timers_and_the_rounds_of_a_loop():
    sim = simulate("""start tick(@N, 0) :- periodic(@N, _, 0.1, 1).
                      again sys::after(@N, "t", 0.001, tick(@N, I + 1)) :- tick(@N, I), I < 500.""")
    tree = str(sim.why('tick("a", 500)'))
    assert "after 498 rounds" in tree and "periodic  timer, every 0.1 s" in tree and tree.count("\n") < 10
    assert "stopped at I < 500, with I = 500" in str(sim.why_not('tick("a", 501)'))


def test_of_equal_tuples_the_one_that_arrived_is_the_cause():
    sim = simulate(tables("got") + "got(@To, 1) :- go(@N, To).", nodes="abc")
    sim.cut("b", "c")
    sim.send("go", "b", "c")
    sim.run(1)
    assert "lost on the way" in sim.why_not('got("c", 1)').note and "cannot be reached" in str(sim.why("got(_, 1)"))
    sim.send("go", "a", "c")
    sim.send("go", "b", "c")
    sim.run(1)
    assert texts(sim.why('got("c", 1)')) == ['got("c", 1)', 'go("a", "c")']


def test_a_batch_rests_on_its_parts():
    rules = "event bag(@N, L: list) batched. bag(@To, [X]) :- go(@N, To), for X in [1, 2]. got(@N, L) :- bag(@N, L)."
    tree = simulate(rules, ("go", "a", "b")).why("got(_, _)")
    whole, one, two = (f'bag{{@"b", L: {items}}}' for items in ([1, 2], [1], [2]))
    assert texts(tree)[1:] == [whole, one, 'go("a", "b")', two, 'go("a", "b")']


@p2node.element
def twice_for_why(context, event):
    context.compute(lambda: [(event.fields[0], "later")])
    yield event.fields[0], "now"


def test_a_stage_and_its_job_rest_on_their_event():
    sim = simulate('stage("twice_for_why", job, done).', ("job", "a", 7))
    for when in "now", "later":
        assert texts(sim.why(f'done(_, "{when}")'))[1:] == ['job("a", 7)']
    assert "yielded no such tuple" in str(sim.why_not('done(_, "never")'))


def test_a_row_says_how_it_went():
    rules = """materialize(soft, 0.5, infinity, keys(2)). materialize(few, infinity, 1, keys(2)).
               materialize(one, infinity, infinity, keys(1)). durable(kept).
               drop delete plain(@N, X) :- forget(@N, X).   gone(@N, X) :- plain#delete(@N, X)."""
    rows = [(name, "a", n) for name in ("soft", "few", "one", "plain", "kept") for n in (1, 2)]
    sim = simulate(tables("plain", "kept") + rules, *rows, ("forget", "a", 1))
    sim.restart("a")
    sim.run(1)
    endings = {"soft": "expired at 0.500", "few": "evicted", "one": "replaced", "plain": "deleted by drop"}
    for name, ending in endings.items():
        assert ending in sim.why(f"{name}(_, 1)").note and ending in sim.why_not(f"{name}(_, 1)").note
    assert 'forget("a", 1)' in texts(sim.why_not("plain(_, 1)")) and 'forget("a", 1)' in texts(sim.why("gone(_, 1)"))
    assert "crash at 1.000" in sim.why("plain(_, 2)").note
    restored, before = walk(sim.why("kept(_, 1)"))
    assert restored.note == "restored from disk on a at 1.000" and before.note.startswith("sent from outside")


def test_a_soft_row_rests_on_its_last_refresh():
    sim = simulate("materialize(up, 5, infinity, keys(1)). up(@N) :- beat(@N, _).", ("beat", "a", 1), ("beat", "a", 2))
    assert texts(sim.why("up(_)")) == ['up("a")', 'beat("a", 2)']


def test_rows_keep_their_reasons_when_a_step_is_undone():
    rules = "#define MAX_DERIVATIONS 100\n" + tables("t", "v") + "v(@N, X) :- t(@N, X). spin(@N, 1) :- spin(@N, _)."
    sim = simulate(rules, ("t", "a", 1), ("spin", "a", 1))
    assert "undone" in sim.errors[0].message
    assert [each.note.split()[0] for each in walk(sim.why("v(_, 1)"))] == ["by", "sent"]


def test_memory_is_bounded_and_the_tree_says_what_is_forgotten(monkeypatch):
    monkeypatch.setattr(history, "MOST_TUPLES", 200)
    monkeypatch.setattr(history, "MOST_ATTEMPTS", 200)
    rules = """materialize(n, infinity, 1, keys(1)). materialize(old, infinity, 1, keys(1)).
               materialize(v, infinity, infinity, keys(1)). materialize(w, infinity, infinity, keys(1)).
               materialize(up, 5, 1, keys(1)). up(@N) :- n#insert(@N, _). ups(@N, count<*>) :- up(@N).
               n(@N, 0). old(@N, 1) :- go(@N).   v(@N, 1) :- n(@N, _).   w(@N, max<I>) :- n(@N, I).
               n(@N, I + 1) :- periodic(@N, _, 0.001), n(@N, I)."""
    gc.collect()
    count = lambda: sum(type(each) is history.Record for each in gc.get_objects())  # noqa: E731
    before, sim = count(), simulate(rules, ("go", "a"), nodes="a")
    assert count() - before < 700
    assert "no longer remembered" in str(sim.why("old(_, _)")) and "no longer remembered" in str(sim.why("n(_, _)"))
    assert "in what is remembered" in sim.why_not("n(_, 3)").note


@pytest.mark.parametrize("rules", ["ring.olg", pytest.param("chord.olg", marks=pytest.mark.soak)])
def test_recording_changes_nothing_and_finds_every_cause(rules):
    def outcome(lineage):
        sim = p2node.Simulation(seed=3, lineage=lineage)
        sim.add("a", rules)
        sim.add("b", rules, join="a")
        sim.run(3)
        if rules == "chord.olg":
            db = sim.connect("b", autocommit=True)
            db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY)")
            db.execute("INSERT INTO t VALUES (1), (2)")
        sim.restart("a")
        sim.run(2)
        return sim, (sim.now, dict(sim.traffic), [str(error) for error in sim.errors])

    sim, recorded = outcome(True)
    assert recorded == outcome(False)[1]
    records = sim._recorder.lineage.history.records
    assert [each.name for each in records if "remembered" in each.origin] == []
    assert [each.name for each in records if each.origin == "rule" and not each.premises] == []


BROKEN = tables("leader") + "win leader(@N, 1) :- vote(@N).\nnever two :- leader(@A, T), leader(@B, T), A != B.\n"


def test_a_broken_property_comes_with_its_why(tmp_path):
    votes = ['--at=1 send vote("n1")', '--at=2 send vote("n2")']
    output = run("sim", rule_file(tmp_path, BROKEN), *votes, "--watch", "vote", status=1).stdout
    assert output.count("event") == 2 and 'leader("n2", 1)  by win (test.olg:2) on n2 at 2.000' in output
    assert '└ vote("n1")  sent from outside on n1 at 1.000' in output
    sim = simulate(BROKEN, ("vote", "a"))
    sim.send("vote", "b")
    with pytest.raises(PropertyBroken) as broken:
        sim.run(1)
    assert {'vote("a")', 'vote("b")'} < set(texts(sim.why(broken.value)))


def test_a_deep_tree_is_cut_unless_it_is_asked_for(tmp_path):
    chain = "".join(f"e{n + 1}(@N) :- e{n}(@N).\n" for n in range(20))
    arguments = "sim", rule_file(tmp_path, chain + "never far :- e20(@_)."), '--at=1 send e0("n1")'
    unasked = run(*arguments, status=1).stdout
    assert "e8(" in unasked and "e0(" not in unasked and "--why 'TUPLE' prints the rest" in unasked
    assert 'e0("n1")  sent from outside' in run(*arguments, "--why", "e20(_)", status=1).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [("raech(_, _)", "Did you mean reach"), ("reach(_)", "2 fields"), ("reach(A, _)", "write _"), ("reach(", "tuple")],
)
def test_a_bad_question_is_refused_before_the_run(tmp_path, text, message):
    assert message in run("sim", rule_file(tmp_path, REACH), "--why-not", text, status=2).output
    with pytest.raises(p2node.ProgrammingError, match=message):
        simulate(REACH).why(text)


def test_a_run_must_be_recorded():
    with pytest.raises(p2node.ProgrammingError, match="lineage=True"):
        p2node.Simulation().why("t(_)")


NAMED = """
enum Phase = idle | busy.
record span(From: integer, To: integer).
tuple note(Phase: Phase).
table job(@Node, Phase: Phase, Spans: [span], Note) key(Node).
job(@"n1", busy, [span{From: 1, To: 2}], note{Phase: idle}).
"""


def test_a_printed_row_can_be_asked_about():
    sim = simulate(NAMED, nodes=["n1"])
    printed = sim.why("job(_, _, _, _)").text
    assert printed == 'job{@"n1", Phase: busy, Spans: [span{From: 1, To: 2}], Note: note{Phase: idle}}'
    assert sim.why(printed).note.startswith("fact") and sim.why("job{Spans: [span{To: 2}]}").text == printed
    assert sim.why("job{Phase: idle}").note.startswith("is no fact")
    with pytest.raises(p2node.ProgrammingError, match="no field Phas"):
        sim.why("job{Phas: idle}")


KEPT = """
table v(@N, X) key(N).
table w(@N, X) key(N).
set   v(@N, X) :- put(@N, X).
again v(@N, X) :- reput(@N, X).
drop  delete v(@N, X) :- clear(@N), v(@N, X).
copy  w(@"b", X) :- v(@N, X), X > 10.
"""


def test_a_broken_property_explains_what_is_missing():
    sim = simulate(KEPT + "finally never lacking :- v(@A, X), notin w(@_, X).", ("put", "a", 2))
    with pytest.raises(PropertyBroken) as caught:
        sim.check_finally()
    present, missing = sim.why(caught.value).reasons
    assert "by set" in present.note and "stopped at X > 10, with X = 2" in str(missing)


def test_a_broken_property_is_explained_as_of_then_and_a_delete_by_its_cause():
    sim = simulate(KEPT + "never gone :- v#delete(@A, 1).", ("put", "a", 1))
    sim.send("clear", "a")
    with pytest.raises(PropertyBroken) as caught:
        sim.run(1)
    sim.run(1)
    sim.send("reput", "a", 1)
    sim.run(1)
    tree = str(sim.why(caught.value))
    assert "by set" in tree and 'clear("a")' in tree and "reput" not in tree


def test_a_printed_row_can_be_sent_but_only_whole(tmp_path):
    (path := tmp_path / "named.olg").write_text(NAMED)
    row = 'job{@"n2", Phase: idle, Spans: [], Note: null}'
    assert row in CliRunner().invoke(main, ["sim", str(path), "--at", f"1 send {row}", "--dump", "job"]).stdout
    assert "needs its field Phase" in CliRunner().invoke(main, ["sim", str(path), "--at", '1 send job{@"n2"}']).stderr


BLOCKED = """
table t(@N, K).
table blk(@N, K) key(N).
table v(@N, K).
table best(@N, K, V) key(N).
table bid(@N, K, V).
open v(@N, K) :- t(@N, K), notin blk(@N, K).
next out(@N, K) :- go(@N, K), notin blk(@N, K + 1).
low  best(@N, K, min<V>) :- bid(@N, K, V).
"""


def test_a_notin_shows_the_fields_outside_its_tables_key():
    sim = simulate(BLOCKED, ("blk", "a", 1), ("t", "a", 2), ("go", "a", 4))
    assert 'notin blk{@"a", K: 2}' in str(sim.why('v("a", 2)'))
    assert 'notin blk{@"a", K: 5}' in str(sim.why('out("a", 4)'))


def test_why_not_names_the_row_that_blocks_a_view():
    at_once = simulate(BLOCKED + 't(@"a", 2). blk(@"a", 2).').why_not('v("a", 2)')
    assert 'stopped at notin blk{@"a", K: 2}' in str(at_once) and "matched notin" not in str(at_once)
    later = simulate(BLOCKED, ("t", "a", 2), ("blk", "a", 2)).why_not('v("a", 2)')
    assert "retracted" in later.note and later.reasons[-1].text == 'blk{@"a", K: 2}'


def test_why_not_names_the_winner_of_a_min():
    tree = simulate(BLOCKED + 'bid(@"a", 1, 10). bid(@"a", 2, 5).').why_not('best("a", 1, 10)')
    assert 'derived best{@"a", K: 2, V: 5} instead' in str(tree)


def test_why_not_knows_of_a_tuple_that_was_sent_to_a_node_that_was_down():
    sim = simulate(BLOCKED)
    sim.crash("b")
    sim.send("t", "b", 1)
    assert "b was down" in str(sim.why_not('v("b", 1)'))


@pytest.mark.parametrize(
    ("then", "fate"),
    [
        (lambda sim: None, "is due at 5.000"),
        (lambda sim: sim.restart("a"), "was lost in the crash at 1.000"),
        (lambda sim: sim.send("stop", "a"), "was cancelled by cancel at 1.000"),
    ],
)
def test_why_not_tells_what_became_of_a_timer(then, fate):
    rules = """
    arm    sys::after(@N, "t", 5, ring(@N)) :- go(@N).
    cancel sys::after(@N, "t", null, null) :- stop(@N).
    hear   heard(@N) :- ring(@N).
    """
    sim = simulate(rules, ("go", "a"))
    then(sim)
    sim.run(1)
    assert fate in str(sim.why_not('heard("a")'))
