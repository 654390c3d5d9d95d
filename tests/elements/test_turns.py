"""Batched and early events, and sys::afterSync."""

from random import Random
from unittest.mock import Mock

import apsw
import pytest

import p2node
from elements.runtime.node import Node
from elements.runtime.outgoing import MAX_BATCH_BYTES, MAX_BATCH_ITEMS
from elements.runtime.workspace import Identity
from elements.state.store import Store
from elements.values import ID
from tests.support import compile_text

RULES = """
#define MAX_DERIVATIONS 2500
event many(@Node, Key, Items: list) batched.
event fast(@Node, Value: any) early.
table kept(@Node, Value) durable.
table got(@Node, Key, Items) keyless.
many(@To, Key, Items) :- add(@N, To, Key, Items).
got(@N, Key, Items) :- many(@N, Key, Items).
plain(@To, Value) :- say(@N, To, Value).
fast(@To, Value) :- hurry(@N, To, Value).
kept(@N, Value), sys::afterSync(@N, got(N, "synced", Value)) :- keep(@N, Value).
many(@N, 0, [0]), sys::afterSync(@N, got(N, 0, 0)), spin(@N) :- spin(@N).
many(@N, "again", Items) :- many(@N, "again", Items).
"""


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def node(request):
    store = Store(lambda: apsw.Connection(":memory:"), is_durable=True, syncer=Mock())
    node = Node(Identity("a", ID(1), "a"), Random(1), store, fused=request.param)
    node.load(0, compile_text(RULES))
    store.sync()
    return node


def turn(node, *tuples):
    for name, *fields in tuples:
        node.receive(0, name, ("a", *fields), None)
    return [(name, *row) for _, name, row, _ in node.end_turn(0)]


def test_tuples_that_differ_only_in_their_lists_become_one(node):
    adds = [("add", to, key, (n,)) for n, key in enumerate("xyx") for to in "ab"]
    assert turn(node, *adds) == [("many", "b", "x", (0, 2)), ("many", "b", "y", (1,))]
    assert node.table("got") == [("a", "x", (0, 2)), ("a", "y", (1,))]
    assert turn(node) == []


def test_a_batch_keeps_its_place_among_the_other_tuples_of_its_link(node):
    adds = [("add", "b", 0, (n,)) for n in range(3)]
    assert turn(node, adds[0], ("say", "c", 0), adds[1], ("say", "b/client", 0), adds[2]) == [
        ("many", "b", 0, (0, 1)),
        ("plain", "c", 0),
        ("plain", "b/client", 0),
        ("many", "b", 0, (2,)),
    ]


@pytest.mark.parametrize(
    ("items", "lengths"),
    [
        ([0] * (MAX_BATCH_ITEMS + 1), [MAX_BATCH_ITEMS, 1]),
        ([bytes(MAX_BATCH_BYTES // 3)] * 3, [2, 1]),
        ([0, 1 << 5000, 1, 2], [1, 1, 2]),
    ],
)
def test_a_batch_is_bounded_and_takes_in_nothing_that_cannot_travel(node, items, lengths):
    sent = turn(node, *[("add", "b", 0, (item,)) for item in items])
    assert [len(each[-1]) for each in sent] == lengths
    assert [item for each in sent for item in each[-1]] == items


def test_a_last_field_that_is_no_list_fails_its_rule(node):
    assert turn(node, ("add", "b", 0, None), ("add", "b", 0, (1,))) == [("many", "b", 0, (1,))]
    assert "many is batched, so its last field must be a list, not null" in str(*node.effects.failures)


def test_a_step_that_is_undone_takes_back_only_its_own_tuples(node):
    turn(node, ("add", "a", 0, (1,)), ("spin",), ("add", "a", 0, (2,)))
    node.store.sync()
    turn(node)
    assert node.table("got") == [("a", 0, (1, 2))]


def test_batches_without_end_do_not_hold_the_turn(node):
    assert turn(node, ("add", "a", "again", ()), ("say", "b", 0)) == [("plain", "b", 0)]
    steps = len(node.table("got"))
    node.wake(node.deadline)
    turn(node)
    assert len(node.table("got")) == 2 * steps


def test_a_loop_of_batches_ends_with_an_error_unless_input_feeds_it(node):
    for _ in range(3):
        turn(node, ("add", "a", "again", ()))
    assert not node.effects.failures
    for _ in range(2):
        turn(node)
    assert "dropped many, since 2,500 batches in a row have each derived the next" in str(*node.effects.failures)
    assert len(node.table("got")) == 2 * 1024 + 2500


def test_only_early_tuples_and_those_of_earlier_steps_leave_before_the_sync(node):
    steps = ("say", "b", 1), ("keep", 2), ("hurry", "b", 3), ("say", "b", 4), ("hurry", "b", 5), ("hurry", "c", 6)
    assert turn(node, *steps) == [("plain", "b", 1), ("fast", "b", 3), ("fast", "c", 6)]
    assert turn(node, ("hurry", "b", 7)) == [] and node.table("got") == []
    node.store.sync()
    assert turn(node) == [("plain", "b", 4), ("fast", "b", 5), ("fast", "b", 7)]
    assert node.table("got") == [("a", "synced", 2)]


def test_steps_during_a_sync_wait_for_it_or_for_the_next(node):
    assert turn(node, ("keep", 1), ("say", "b", 1)) == []
    node.store.start_sync()
    assert turn(node, ("say", "c", 2), ("hurry", "d", 2)) == [("fast", "d", 2)]
    assert turn(node, ("keep", 3), ("say", "b", 3), ("hurry", "b", 4), ("hurry", "c", 4)) == []
    node.store.finish_sync()
    assert turn(node, ("hurry", "b", 5)) == [("plain", "b", 1), ("plain", "c", 2), ("fast", "c", 4)]
    assert node.table("got") == [("a", "synced", 1)] and node.awaits_sync
    node.store.sync()
    assert turn(node) == [("plain", "b", 3), ("fast", "b", 4), ("fast", "b", 5)]


def test_a_simulated_crash_can_fall_between_an_early_tuple_and_the_sync(tmp_path):
    (tmp_path / "r.olg").write_text(RULES + 'fast(@"b", V) :- keep(@N, V). got(@N, "fast", V) :- fast(@N, V).')
    sim = p2node.Simulation(latency=0)
    for name in "ab":
        sim.add(name, rules=tmp_path / "r.olg")
    sim.run(1)
    for value, has_synced in (1, lambda: sim.table("a", "got")), (2, lambda: len(sim.table("b", "got")) == 2):
        sim.send("keep", "a", value)
        assert sim.run(1, until=has_synced)
    sim.crash("a")
    sim.restart("a")
    sim.run(1)
    assert sim.table("a", "kept") == [("a", 1)]
