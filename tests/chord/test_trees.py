"""Broadcast, walk and gather."""

import math
from collections import Counter

import pytest

from tests.chord.rings import Ring, seeds

GATHER_TABLES = "task", "arc", "working", "part", "merging"


def sent(ring, *relations):
    return sum(ring.sim.traffic[f"ring::{relation}"].messages for relation in relations)


def leftovers(ring):
    return [row for name in ring.live for table in GATHER_TABLES for row in ring.sim.table(name, f"ring::{table}")]


@seeds
@pytest.mark.parametrize("size", [1, 2, 5, 50])
def test_each_costs_the_fewest_messages_possible(size, seed):
    ring = Ring(size, seed)
    reports = ring.sim.watch("ring::report")
    for turn, origin in enumerate(ring.random.choices(ring.live, k=4), 1):
        reports.clear()
        assert ring.hearers("broadcast", origin) == ring.hearers("walk", origin) == Counter(ring.live)
        assert ring.census(origin) == sorted(ring.live)
        assert sent(ring, "spread") == sent(ring, "walking") == turn * (size - 1)
        assert sent(ring, "visit", "report", "working") == turn * 2 * (size - 1)
        heard = Counter(seen.node for seen in reports if seen.source != seen.node)
        assert max(heard.values(), default=0) <= math.log2(size) + 4
        assert leftovers(ring) == []


@seeds
def test_nobody_hears_twice_while_the_ring_changes(seed):
    ring = Ring(24, seed)
    for turn in range(15):
        ring.restart(ring.random.choice(ring.live), wiped=turn % 2)
        ring.add(f"new{turn}", ring.random.choice(ring.live))
        for kind in "broadcast", "walk", "broadcast", "walk":
            assert set(ring.hearers(kind, ring.random.choice(ring.live), 0.2).values()) == {1}


@seeds
@pytest.mark.parametrize("crash_after_s", [-1.5, 0, 0.004, 0.01, 0.5])
def test_a_gather_counts_every_live_node_once_despite_a_crash(crash_after_s, seed):
    ring = Ring(30, seed)
    for _ in range(3):
        asker = ring.random.choice(ring.live)
        victim = ring.random.choice(ring.sim.table(asker, "ring::branch"))[3]
        slow = [(name, 1) for name in ring.live] if crash_after_s > 0.1 else ()
        if crash_after_s < 0:
            ring.crash(victim)
            ring.sim.run(-crash_after_s)
        tag = ring.start_census(asker, slow)
        if crash_after_s >= 0:
            ring.sim.run(crash_after_s)
            ring.crash(victim)
        assert [name for name in ring.finish_census(tag, 6) if name != victim] == sorted(ring.live)
        ring.sim.run(5)
        assert leftovers(ring) == []


@seeds
@pytest.mark.parametrize("wiped", [False, True])
def test_a_node_that_has_just_restarted_does_not_hide_its_arc(wiped, seed):
    ring = Ring(24, seed)
    for name in "n0", "n1", "n2":
        parents = [peer for peer in ring.live if name in [row[3] for row in ring.sim.table(peer, "ring::branch")]]
        ring.restart(name, wiped)
        counted = ring.census(ring.random.choice(parents), 8)
        assert [each for each in counted if each != name] == sorted(set(ring.live) - {name})
        ring.sim.run(20)


@seeds
def test_a_gather_survives_a_third_of_the_nodes(seed):
    ring = Ring(36, seed)
    ring.crash(*ring.random.sample(ring.live, 12))
    assert ring.census(ring.live[0], 20) == sorted(ring.live)


@seeds
def test_slow_answers_are_awaited_and_not_asked_for_again(seed):
    ring = Ring(20, seed)
    asked = ring.sim.watch("asked")
    slow = [(name, ring.random.uniform(0.5, 20)) for name in ring.random.sample(ring.live, 6)]
    assert ring.census("n3", 21, slow) == sorted(seen.node for seen in asked) == sorted(ring.live)
    ring.sim.run(3)
    assert leftovers(ring) == []


def test_gathers_at_the_same_time_do_not_mix():
    ring = Ring(12)
    for tag in [ring.start_census(name) for name in ring.live * 2]:
        assert ring.finish_census(tag, 1) == sorted(ring.live)


def test_a_null_answer_is_skipped_but_its_node_is_a_member():
    ring = Ring(0)
    ring.add("mute", "mute")
    gathered = ring.sim.watch("gathered")
    assert ring.census("mute") == [] and gathered[0].fields[3:] == (None, (ring.ids["mute"],))
    ring.add("a", "mute")
    ring.add("b", "mute")
    ring.closes(5)
    assert ring.census("mute") == ["a", "b"] and len(gathered[1].fields[4]) == 3


def test_a_gather_that_is_never_answered_is_forgotten():
    ring = Ring(6, GATHER_TIMEOUT_S=10)
    gathered = ring.sim.watch("gathered")
    ring.start_census("n0", [("n3", 1000)])
    ring.sim.run(14)
    assert gathered == leftovers(ring) == []
    ring.works()
