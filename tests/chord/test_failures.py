import networkx
import pytest

from tests.chord.rings import Ring, seeds


@seeds
@pytest.mark.parametrize("size", [2, 3, 20])
@pytest.mark.parametrize("wiped", [False, True])
def test_any_node_restarts(size, wiped, seed):
    ring = Ring(size, seed, settle_s=5)
    for down_s in 0, 1.5, 8:
        for name in "n0", ring.random.choice(ring.live[1:]):
            ring.crash(name)
            ring.sim.run(down_s)
            ring.restart(name, wiped)
            ring.closes(30 if name == "n0" and (down_s or wiped) else 5)  # The founder has to wait until it is found.
            ring.works(within_s=6)
            ring.live.sort()


@seeds
def test_a_restarted_node_is_back_within_a_second_and_spoils_no_lookup(seed):
    ring = Ring(30, seed)
    for name in ring.random.sample(ring.live[1:], 4):
        ring.joined.clear()
        ring.restart(name)
        owners = ring.start_lookups(30)
        assert ring.sim.run(1, until=lambda: ring.joined)
        assert ring.census("n0", 5) == sorted(ring.live)
        ring.sim.run(3)
        assert ring.share_right(owners) == 1


@seeds
@pytest.mark.parametrize("wiped", [False, True])
def test_a_restarted_founder_does_not_claim_the_keys_that_are_routed_to_it(wiped, seed):
    ring = Ring(20, seed)
    ring.restart("n0", wiped)
    results, owners = ring.sim.watch("lookupResults"), ring.start_lookups(200, askers=ring.live[1:])
    ring.sim.run(5)
    assert {owners[seen.fields[4]] for seen in results if seen.fields[3] == "n0"} <= {"n0"}


@seeds
@pytest.mark.parametrize("down_s", [0, 20])
def test_a_node_whose_landmark_is_dead_is_found_by_its_old_peers(down_s, seed):
    ring = Ring(8, seed, settle_s=5)
    ring.crash("n0", "n5")
    ring.sim.run(down_s)
    ring.restart("n5")
    ring.closes(90)
    ring.works()


@seeds
def test_every_node_restarts_at_once(seed):
    ring = Ring(20, seed, settle_s=5)
    for name in ring.live:
        ring.restart(name)
    ring.sim.run(0.1)
    ring.closes(8)
    ring.works()


@seeds
def test_half_the_nodes_crash_and_no_lookup_is_wrong(seed):
    ring = Ring(60, seed, SUCCESSORS=20)
    ring.crash(*ring.random.sample(ring.live, 30))
    owners = ring.start_lookups(200)
    ring.closes(15)
    ring.sim.run(20)
    assert ring.share_right(owners) == 1
    ring.works()


@seeds
def test_more_neighbours_crash_than_a_successor_list_holds(seed):
    ring = Ring(40, seed, SUCCESSORS=3)
    ring.crash(*ring.order()[5:12])
    ring.closes(30)
    ring.works(within_s=10)


@seeds
@pytest.mark.parametrize("size", [2, 12])
def test_a_node_left_alone_is_a_ring_and_can_be_joined(size, seed):
    ring = Ring(size, seed)
    ring.crash(*ring.live[:-1])
    ring.closes(12)
    ring.works()
    ring.add("passing", ring.live[0])
    ring.sim.run(1, until=lambda: ring.sim.table(ring.live[0], "pred")[0][2] == "passing")
    ring.crash("passing")
    ring.closes(5)
    ring.add("staying", ring.live[0])
    ring.closes(1)
    ring.works()


@seeds
def test_churn(seed):
    ring, owners = Ring(30, seed, latency=(0.005, 0.05)), {}
    for turn in range(25):
        ring.crash(ring.random.choice(ring.live))
        ring.sim.run(ring.random.uniform(0, 2))
        ring.add(f"new{turn}", ring.random.choice(ring.live[:20]))
        ring.sim.run(2)
        owners |= ring.start_lookups(20, askers=ring.live[:20])
        ring.sim.run(2)
    ring.closes(60)
    ring.works(within_s=8)
    assert ring.share_right(owners) >= 0.97


@seeds
@pytest.mark.parametrize("loss", [0.02, 0.2])
def test_connections_keep_breaking(loss, seed):
    ring, owners = Ring(20, seed, settle_s=5), {}
    ring.sim.loss, results = loss, ring.sim.watch("lookupResults")
    for _ in range(15):
        owners |= ring.start_lookups(10)
        counted = ring.census(ring.random.choice(ring.live), 120 if loss > 0.1 else 15)
        assert len(set(counted)) == len(counted)
        ring.sim.run(2)
    ring.sim.loss = 0
    ring.sim.run(3)
    ring.closes(60)
    ring.works()
    if loss < 0.1:  # The owner's answer is not acknowledged, so it can be lost.
        assert ring.share_right(owners) >= 0.9
        assert all(owners.get(seen.fields[4], seen.fields[3]) == seen.fields[3] for seen in results)


@seeds
@pytest.mark.parametrize("sizes", [(1, 11), (2, 2), (10, 14), (12, 12, 12)])
def test_a_long_partition_makes_a_ring_of_each_part_and_then_heals(sizes, seed):
    ring = Ring(sum(sizes), seed)
    names = iter(ring.random.sample(ring.live, len(ring.live)))
    parts = [[next(names) for _ in range(size)] for size in sizes]
    ring.sim.partition(*parts)
    ring.sim.run(100)
    for part in parts:
        ring.closes(60, part)
        ring.works(part)
    ring.sim.heal()
    ring.closes(45)
    ring.works()


@seeds
def test_a_partition_that_breaks_many_successor_lists(seed):
    ring = Ring(45, seed, SUCCESSORS=2)
    ring.sim.partition(ring.live[:15], ring.live[15:30])
    ring.sim.run(40)
    ring.sim.heal()
    ring.closes(120)
    ring.works()


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(1, 11))
def test_survivors_that_know_of_each_other_at_all_become_one_ring(seed):
    ring = Ring(120, seed, SUCCESSORS=4)
    parts = [ring.live[start::3] for start in range(3)]
    known = networkx.Graph([(name, row[2]) for name in ring.live for row in ring.sim.table(name, "ring::peer")])
    ring.sim.partition(*parts)
    for part in parts:
        for survivors in networkx.connected_components(known.subgraph(part)):
            ring.closes(90, survivors)
    ring.sim.heal()
    ring.closes(60)
    ring.works()
