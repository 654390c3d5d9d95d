import math

import pytest

from tests.chord.rings import Ring, seeds


@seeds
@pytest.mark.parametrize("size", [1, 2, 3, 9, 30])
def test_nodes_form_a_ring_and_each_joins_once(size, seed):
    ring = Ring(size, seed, settle_s=1)
    ring.works()
    assert sorted(seen.node for seen in ring.joined) == sorted(ring.live)


@seeds
def test_successor_lists_and_fingers_become_exact(seed):
    ring = Ring(40, seed, settle_s=35, SUCCESSORS=4)
    order = ring.order()
    for place, name in enumerate(order):
        others = [((ring.ids[peer] - ring.ids[name]) % 2**160, peer) for peer in order[place + 1 :] + order[:place]]
        assert ring.sim.table(name, "ring::successorList") == [(name, tuple(others[:4]))]
        fingers = {int(gap).bit_length(): (gap, peer) for gap, peer in reversed(others)}
        assert {row[1]: row[2:] for row in ring.sim.table(name, "ring::branch")} == fingers


@seeds
def test_lookups_take_half_log_n_hops(seed):
    ring = Ring(64, seed)
    results, owners = ring.sim.watch("lookupResults"), ring.start_lookups(300)
    ring.sim.run(1)
    assert len(results) == 300 and ring.share_right(owners) == 1
    assert sum(seen.fields[5] for seen in results) / 300 <= math.log2(64) / 2 + 1


@seeds
@pytest.mark.parametrize("through", ["the founder", "the one before", "any earlier one"])
def test_a_crowd_joins_at_one_instant(through, seed):
    ring = Ring(0, seed)
    for number in range(60):
        choices = {
            "the founder": 0,
            "the one before": number - 1,
            "any earlier one": ring.random.randint(0, number) - 1,
        }
        ring.add(f"n{number}", f"n{max(choices[through], 0)}")
    ring.closes(8)
    ring.works()
    assert len(ring.joined) == 60


@pytest.mark.soak
def test_a_thousand_join_at_one_instant():
    ring = Ring(0)
    for number in range(1000):
        ring.add(f"n{number}", "n0")
    ring.closes(15)
    ring.works()


@seeds
@pytest.mark.parametrize("latency", [(0.001, 0.005), (0.001, 0.1)])
def test_once_a_node_has_joined_a_gather_from_any_other_covers_it(latency, seed):
    ring = Ring(2, seed, latency, settle_s=2)
    for number in range(30):
        ring.add(f"new{number}", "n0")
    censuses = []
    while (known := len(ring.joined)) < 32:
        assert ring.sim.run(20, until=lambda: len(ring.joined) > known)
        members = [seen.node for seen in ring.joined]
        censuses.append((ring.start_census(ring.random.choice(members)), members))
    for tag, members in censuses:
        counted = ring.finish_census(tag, 5)
        assert set(counted) >= set(members) and len(set(counted)) == len(counted)


@seeds
def test_a_node_waits_for_its_landmark(seed):
    ring = Ring(0, seed)
    ring.add("early", "late")
    ring.sim.run(30)
    assert ring.joined == [] and ring.census("early") == ["early"]
    ring.add("late", "late")
    ring.closes(3)
    ring.works()


@pytest.mark.parametrize("seed", [1, 6, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(7, 200))])
def test_nodes_that_stand_alone_become_a_ring_when_they_meet(seed):
    ring = Ring(0, seed)
    for number in range(8):
        ring.add(f"n{number}", "nobody")
        ring.sim.send("standAlone", f"n{number}")
    ring.sim.run(1)
    assert len(ring.joined) == 8 and all(ring.is_whole([name]) for name in ring.live)
    for number in range(1, 8):
        ring.sim.send("meet", f"n{number}", f"n{ring.random.randrange(number)}")
    ring.closes(8)
    ring.sim.send("standAlone", "n3")  # Too late to mean anything.
    ring.works()


@seeds
def test_two_rings_merge_when_any_two_nodes_meet(seed):
    ring = Ring(15, seed, settle_s=0)
    for number in range(15):
        ring.add(f"other{number}", "other0")
    ring.sim.run(20)
    ring.sim.send("meet", "n4", "other7")
    ring.closes(5)
    ring.works()


@seeds
def test_the_founder_dies_while_the_first_others_are_joining(seed):
    ring = Ring(1, seed, settle_s=0)
    for number in range(1, 5):
        ring.add(f"n{number}", "n0")
    ring.sim.run(1, until=lambda: sum(bool(ring.sim.table(name, "bestSucc")) for name in ring.live) == 3)
    ring.crash("n0")
    ring.sim.run(30)
    let_in = {name for name in ring.live if ring.sim.table(name, "bestSucc")}
    assert {seen.node for seen in ring.joined} == let_in | {"n0"}


@seeds
def test_round_trips_just_under_the_timeout(seed):
    ring = Ring(16, seed, latency=(0.2, 0.49), settle_s=0)
    ring.closes(60)
    ring.sim.run(20)
    ring.works(within_s=8)
    ring.crash(*ring.random.sample(ring.live, 3))
    ring.closes(20)
    ring.works(within_s=20)


def test_a_longer_timeout_allows_slower_links():
    ring = Ring(8, latency=(1, 2), settle_s=0, ANSWER_TIMEOUT_S=5)
    ring.closes(150)
    ring.works(within_s=30)
