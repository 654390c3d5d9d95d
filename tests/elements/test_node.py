"""A node without a driver: changes of program, durable tables, stages and what comes from outside."""

import itertools
import linecache
import re
from random import Random

import apsw
import pytest

import p2node
from elements.errors import Refused, StoreError
from elements.runtime.node import Node
from elements.runtime.workspace import Identity
from elements.state.store import Store
from overlog import Source
from p2node import ID, Fact
from p2node._programs import compile_rules
from tests.support import compile_text, outputs, rows, start, tables


@pytest.fixture
def disk():
    return apsw.Connection(":memory:")


@pytest.fixture
def boot(disk):
    def boot(text, address="a", now=0, **options):
        node = Node(Identity(address, ID(1), address), Random(1), Store(lambda: disk, is_durable=True), **options)
        node.watch("out")
        node.load(now, compile_text(text) if isinstance(text, str) else text)
        node.store.sync()
        return node

    return boot


def give(node, *tuples, now=0):
    for name, *fields in tuples:
        node.receive(now, name, (node.identity.address, *fields), None)
    node.store.sync()


def taken(node):
    seen = [each.fields[1:] for each in node.effects.observations]
    node.effects.observations.clear()
    return seen


def test_installed_views_cover_the_rows_that_are_there_and_go_when_uninstalled(boot):
    base = tables("t 2", "v 2") + "t(@Me, 1). out(@N, X) :- v#insert(@N, X). out(@N, -X) :- v#delete(@N, X)."
    node = boot(base)
    give(node, ("t", 2))
    node.delete(0, "t", ("a", 1))
    node.load(1, compile_text(base + "t(@Me, 3). v(@N, X) :- t(@N, X)."))
    assert sorted(taken(node)) == [(2,), (3,)]
    node.load(2, compile_text(base))
    assert sorted(taken(node)) == [(-3,), (-2,)]
    assert (node.table("t"), node.table("v")) == ([("a", 2), ("a", 3)], [])


def test_installing_neither_refreshes_rows_nor_announces_them_again(boot):
    base = tables("bag") + "materialize(s, 10, 9, keys(2)). out(@N, X) :- s(@N, X). out(@N, X) :- bag#insert(@N, X)."
    node = boot(base)
    give(node, ("s", 1), ("bag", 2), ("bag", 3))
    node.delete(0, "bag", ("a", 2))
    taken(node)
    node.load(5, compile_text(base + "pong(@N) :- ping(@N)."))
    assert (taken(node), node.deadline) == ([], 10)


def test_timers_keep_running_through_an_install_and_stop_with_their_rule(boot):
    timer = "out(@N, 1) :- periodic(@N, E, 10)."
    node = boot(timer)
    node.load(4, compile_text("pong(@N) :- ping(@N).\n" + timer))
    assert node.deadline == 10
    node.load(5, compile_text("pong(@N) :- ping(@N)."))
    assert node.deadline == float("inf")


@pytest.mark.parametrize("rules", ["t(@Me, 1, 2).", "t(@N, X + 1) :- t(@N, X).\n#define MAX_DERIVATIONS 100"])
def test_a_program_that_cannot_take_over_changes_nothing(boot, rules):
    node = boot(tables("t 2") + "t(@Me, 1). out(@N, X) :- go(@N), t(@N, X).")
    with pytest.raises(Refused):
        node.load(1, compile_text(tables("t 2") + rules))
    give(node, ("go",))
    assert taken(node) == [(1,)]


def test_direct_rows_outlive_the_cycle_that_their_table_was_part_of(boot):
    base = tables("link 2", "reach 2") + "out(@N, X) :- go(@N), link(@N, X), reach(@N, X)."
    node = boot(base + "reach(@A, C) :- link(@A, B), reach(@B, C).")
    give(node, ("reach", "z"))
    node.load(1, compile_text(base))
    assert node.table("reach") == [("a", "z")]


def test_a_view_across_nodes_can_be_replaced_by_one_that_ships_other_fields():
    base = tables("t 2", "v 2") + "t(@Me, 1, 2)."
    sim = start(base + 'v(@"a", X, 0) :- t(@N, X, Y).', "ab")
    assert rows(sim, "v") == [(1, 0)]
    for address in "ab":
        program = compile_text(base + 'v(@"a", X, Y) :- t(@N, X, Y).')
        sim._network.hosts[address].later(0, lambda node, program=program: node.load(sim.now, program))
    sim.delete("t", "a", 1, 2)
    assert rows(sim, "v") == [(1, 2)]


DURABLE = (
    tables("t 2", "bag", "v 2") + "durable(t). durable(bag). t(@Me, 0). v(@N, X) :- t(@N, X). bag(@N, 1) :- go(@N)."
)


def test_durable_rows_follow_the_node_to_a_new_address_and_facts_load_once(boot):
    node = boot(DURABLE)
    node.delete(0, "t", ("a", 0))
    give(node, ("t", 2), ("t", 1), ("go",), ("go",))
    node = boot(DURABLE, "b")
    assert node.table("t") == node.table("v") == [("b", 2), ("b", 1)]
    assert node.table("bag") == [("b", 1)] * 2


@pytest.mark.parametrize("cycle", ["", "t(@A, X) :- link(@A, B), t(@B, X)."])
def test_rows_that_come_back_from_the_store_are_no_news_but_views_of_them_are(boot, cycle):
    text = DURABLE + tables("link 2") + cycle
    text += 'out(@N, "insert") :- t#insert(@N, _). out(@N, "trigger") :- t(@N, _). out(@N, "view") :- v#insert(@N, _).'
    assert sorted(taken(boot(text))) == [("insert",), ("trigger",), ("view",)]
    node = boot(text)
    assert taken(node) == [("view",)]
    give(node, ("t", 1))
    assert len(taken(node)) == 3


def test_what_was_not_synced_is_lost_together(boot):
    node = boot(DURABLE)
    node.receive(0, "t", ("a", 5), None)
    node.store.abandon()
    assert boot(DURABLE).table("t") == [("a", 0)]


def test_durable_soft_rows_keep_their_expiry(boot):
    text = "materialize(s, 10, 9, keys(2)). durable(s)."
    give(boot(text), ("s", 1), now=3)
    assert boot(text, now=8).deadline == 13


def test_stored_rows_of_another_layout_are_refused_and_kept(boot):
    boot(DURABLE)
    node = boot("")
    with pytest.raises(StoreError, match=r"durable table t was stored with 2 fields.*rules give it 3"):
        node.load(0, compile_text(tables("t 2") + "durable(t). t(@Me, 0, 0)."))
    node.store.sync()
    assert boot(DURABLE).table("t") == [("a", 0)]


def test_a_programs_watches_go_with_it(boot):
    node = boot("watch(old).")
    node.load(0, compile_text("out(@N) :- new(@N)."))
    assert "no relation" in node.unheard("old")
    give(node, ("old", 1), ("new",))
    assert taken(node) == [()]


def test_a_stop_outlives_a_later_step_that_is_undone_but_not_its_own(boot):
    rules = "sys::stop(@N) :- stop(@N, _). loop(@N) :- stop(@N, true). loop(@N) :- loop(@N)."
    node = boot(compile_text(rules, MAX_DERIVATIONS=100))
    give(node, ("stop", True))
    assert not node.is_stopping
    give(node, ("stop", False), ("loop",))
    assert node.is_stopping


def test_ready_waits_for_every_module_that_derives_it(boot):
    assert boot("out(@N) :- go(@N).").ready
    files = [Source(f"{m}.olg", f"module {m}. export {m}Up. sys::ready(@N) :- {m}Up(@N).") for m in ("x", "y")]
    node = boot(compile_rules(files))
    give(node, ("xUp",))
    assert not node.ready
    give(node, ("yUp",))
    assert node.ready


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("m::secret", ("a",)),
        ("sys::linkReset", ("a", "b")),
        ("t#insert", ("a", 1)),
        ("t", ("a", (Fact("m::secret", ("a",)),))),
        ("t", ("a",)),
        ("t", ("b", 1)),
        ("unknown", ()),
        ("unknown", ("a",)),
    ],
)
def test_what_a_client_cannot_send(boot, name, row):
    with pytest.raises(Refused):
        boot(DURABLE).check_client_tuple(name, row)


@pytest.mark.parametrize(
    ("name", "row"),
    [("t", ("a",)), ("t#insert", ("a", 1)), ("t", ()), ("sys::rows", ("a",)), ("sys::rows", ("a", "x", (1,)))],
)
def test_a_peers_misfit_is_dropped_and_reported(boot, name, row):
    node = boot(DURABLE)
    node.receive(0, name, row, "b")
    assert len(node.effects.failures) == 1 and node.table("t") == [("a", 0)]


@pytest.mark.parametrize("fused", [True, False])
def test_rule_counters(boot, fused):
    node = boot("share out(@N, 6 / X) :- go(@N, L), for X in L.", fused=fused)
    give(node, ("go", (1, 0, 2)), ("go", ()))
    assert [(c.rule.label, c.runs, c.derived, c.failed) for c in node.counters()] == [("share", 2, 2, 1)]


@pytest.mark.parametrize(
    ("statement", "kinds"),
    [
        ("watch(t).", {"insert", "delete", "event"}),
        ('watchmod(t, "az").', {"insert", "delete"}),
        ('watchmod(t, "rbq"). watchmod(t, "s").', {"refresh", "send"}),
    ],
)
def test_watch_flags(statement, kinds):
    assert compile_text(statement).watches == {"t": kinds}


@p2node.element
def StagedDouble(context, event):
    address, number = event.fields
    yield address, 2 * number


@p2node.element
class StagedTally:
    def __init__(self, context):
        self.counts = itertools.count(1)

    def __call__(self, event):
        return Fact("out", (event.fields[0], event.name, next(self.counts)))


@p2node.element
def StagedNotes(context, event):
    address, note = event.fields
    context.write().execute("CREATE TABLE IF NOT EXISTS notes (note)")
    context.write().execute("INSERT INTO notes VALUES (?)", (note,))
    context.background(lambda snapshot: [(address, [n for (n,) in snapshot.execute("SELECT note FROM notes")])])
    if note == "fail":
        raise KeyError(note)
    while note == "endless":
        yield address, None


@p2node.element
def StagedEcho(context, event):
    return event.fields[1]


@p2node.function
def staged_pair(value, other=0):
    return [value, {"set": set()}.get(other, other)]


@pytest.mark.parametrize("fused", [True, False])
def test_a_stages_output_is_an_event_of_the_next_round(fused):
    sim = start(
        tables("t 1")
        + 'stage("StagedDouble", go, doubled). t(@N, X) :- go(@N, X). out(@N, X, Y) :- doubled(@N, Y), t(@N, X).',
        fused=fused,
    )
    assert outputs(sim, ("go", 4)) == [(4, 8)]


def test_a_class_element_keeps_state_on_each_node():
    sim = start('stage("StagedTally", [x, y], [out, other]).', "ab")
    sim.send("x", "b")
    assert outputs(sim, ("x",), ("y",)) == [("x", 1), ("x", 1), ("y", 2)]


def test_a_failed_or_endless_element_leaves_no_writes_and_no_jobs():
    sim = start('stage("StagedNotes", note, out).', defines={"MAX_DERIVATIONS": 1000})
    notes = [("note", note) for note in ("x", "fail", "endless", "y")]
    assert outputs(sim, *notes) == [(("x",),), (("x", "y"),)]
    assert [error.rule.label for error in sim.errors] == ["StagedNotes"] * 2
    sim.restart("a")
    assert outputs(sim, ("note", "z")) == [(("x", "y", "z"),)]


@pytest.mark.parametrize("output", [5, "text", (("a", 1, 2),), Fact("other", ("a", 1)), ((),)])
def test_an_output_that_does_not_fit_is_reported(output):
    sim = start('stage("StagedEcho", go, echo). out(@N, X) :- echo(@N, X).')
    assert outputs(sim, ("go", output)) == []
    assert len(sim.errors) == 1


def test_a_plugins_function_must_return_a_value():
    sim = start("out(@N, f_staged_pair(1, X)) :- go(@N, X).")
    assert outputs(sim, ("go", 2), ("go", "set")) == [((1, 2),)]
    assert "set is not a value" in sim.errors[0].message


def test_a_plugins_exception_gives_its_line():
    sim = start('stage("StagedNotes", note, out).')
    outputs(sim, ("note", "fail"))
    line = int(re.search(r"KeyError.* \(at test_node.py:(\d+)\)", sim.errors[0].message)[1])
    assert "raise KeyError" in linecache.getline(__file__, line)


def test_a_plugin_cannot_replace_a_built_in():
    def f_size(value):
        return 0

    with pytest.raises(p2node.Error, match="built in"):
        p2node.function(f_size)
