"""Two copies of three outlive the third, and the newcomer that was taking its place."""

import pytest

import p2node
from tests.dbops.clusters import settle

NAMES = ["n0", "n1", "n2"]
GROUP = 1


class Scene:
    def __init__(self):
        self.sim = p2node.Simulation(seed=1)
        for name in NAMES:
            self.sim.add(name, rules="chord.olg", join=None if name == "n0" else "n0", defines={"PROPERTIES": True})
            self.sim.run(0.2)
        settle(self.sim, "n0")
        self._db = self.sim.connect("n0", autocommit=True)
        self._db.executescript("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1); INSERT INTO t VALUES (1)")
        settle(self.sim, "n0")
        copies = self._db.execute("SELECT node FROM p2_replicas WHERE table_name = 't' ORDER BY role != 'leader', node")
        (self.leader,), (self.follower,), (self.third,) = copies

    def at_leader(self, table):
        return [row[2:] for row in self.sim.table(self.leader, f"db::{table}") if row[1] == GROUP]

    def until(self, has_happened):
        assert self.sim.run(until=has_happened)

    def node_id(self, name):
        return self.sim._host(name)._identity.node_id

    def wipe_third(self):
        self.sim.crash(self.third)
        self.sim.wipe(self.third)
        self.sim.restart(self.third)
        return self.node_id(self.third)

    def check_heals(self):
        settle(self.sim, "n0", within_s=30)
        assert self._db.execute("SELECT k FROM t").fetchall() == [(1,)]
        assert sorted(self.at_leader("replica")) == sorted((self.node_id(name), True) for name in NAMES)


@pytest.mark.parametrize("away_s", [0, 5], ids=["the third is not yet missed", "the third is missed"])
def test_the_newcomer_is_lost_as_it_gets_its_vote(away_s):
    scene = Scene()
    scene.sim.crash(scene.third)
    scene.sim.run(away_s)
    newcomer = scene.wipe_third()
    scene.until(lambda: (newcomer, True) in scene.at_leader("replica"))
    scene.wipe_third()
    scene.check_heals()


def test_the_newcomer_catches_up_while_the_follower_is_away_and_is_lost():
    scene = Scene()
    sim, newcomer, follower = scene.sim, scene.wipe_third(), scene.node_id(scene.follower)
    scene.until(lambda: (newcomer, False) in scene.at_leader("replica"))
    sim.pause(scene.third)
    sim.run(1.5)  # The leader is then still in office when it misses the follower.
    sim.crash(scene.follower)
    scene.until(lambda: (scene.leader, follower) not in sim.table(scene.leader, "db::up"))
    sim.resume(scene.third)
    scene.until(lambda: dict(scene.at_leader("matchIndex")).get(newcomer))
    sim.run(0.1)
    scene.wipe_third()
    sim.restart(scene.follower)
    scene.check_heals()
