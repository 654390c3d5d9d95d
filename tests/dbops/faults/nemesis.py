"""Seeded faults for a simulated cluster: crashes at any point, wipes, broken links, pauses and wrong clocks."""

from unittest import mock

import p2node
from dbops.cluster.placer import hosts
from dbops.model.catalog import OWN_ROWS, read_catalog
from elements.errors import Halt
from p2node._simulation import simulation
from p2node._simulation.host import Host
from tests.dbops.clusters import move

PLANNED = "a planned crash"
_WEIGHTS = {"crash": 2, "doom": 4, "restart": 4, "all": 2, "move": 2, "wipe": 4, "pause": 2, "clock": 3}
_WEIGHTS |= {"split": 2, "cut": 1, "cut one way": 2, "loss": 2, "heal": 6}


class FragileHost(Host):
    """It can die just before a sync, when its early tuples have left, or between the sync and the other sends."""

    doom = None
    longest_turn_s, longest_sync_s = 0.002, 0.004

    def _sync(self, node):
        if self.doom and node.store.is_dirty:
            if self.doom == "after sync":
                node.store.sync()
                self._recorder.take(self._clock.now, self.address, node.effects)
            self.doom = None
            raise Halt(PLANNED)
        super()._sync(node)


class Nemesis:
    def __init__(self, seed, rng, rules, defines):
        self.sim = p2node.Simulation(seed=seed, latency=rng.choice([(0.0002, 0.001), (0.001, 0.005), (0.001, 0.04)]))
        self.names, self.story = [], []
        self._rng, self._rules, self._defines = rng, rules, defines
        self._added, self._wiped = 0, set()

    def add(self):
        name, self._added = f"n{self._added}", self._added + 1
        with mock.patch.object(simulation, "Host", FragileHost):
            self.sim.add(name, rules=self._rules, join=self.names[0] if self.names else None, defines=self._defines)
        self.names.append(name)

    def host(self, name):
        return self.sim._host(name)

    def up(self):
        return [name for name in self.names if self.host(name).node]

    def strike(self):
        sim, rng = self.sim, self._rng
        victim, other = rng.sample(self.names, 2)
        (kind,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        if kind == "wipe" and not self._can_spare(victim):
            kind = "restart"
        self.story.append((round(sim.now, 3), kind, victim, other))
        if kind == "crash":
            sim.crash(victim)
        elif kind == "doom":
            self.host(victim).doom = rng.choice(["before sync", "after sync"])
        elif kind == "restart":
            for name in sorted(set(self.names) - set(self.up())) or [victim]:
                sim.restart(name)
        elif kind == "wipe":
            self._wiped.add(self.host(victim)._identity.node_id)
            sim.crash(victim)
            sim.wipe(victim)
            sim.restart(victim)
        elif kind == "split":
            side = rng.sample(self.names, rng.randint(1, len(self.names) // 2))
            sim.partition(side, [name for name in self.names if name not in side])
        elif kind in ("cut", "cut one way"):
            sim.cut(victim, other, one_way=kind == "cut one way")
        elif kind == "heal":
            sim.heal()
            sim.loss = 0
        elif kind == "loss":
            sim.loss = rng.choice([0.005, 0.02, 0.1])
        elif kind == "pause":
            sim.pause(victim)
            sim._clock.at(sim.now + rng.choice([0.3, 2, 6]), sim.resume, victim)
        elif kind == "clock":
            sim.set_clock(victim, rng.choice([-3600, -2, 0, 2, 3600]))
            if rng.random() < 0.3:
                sim.restart(victim)
        elif kind == "move" and victim not in self.names[:2]:
            self.move(victim)
        elif kind == "all" and rng.random() < 0.3:
            for name in self.names:
                sim.restart(name)

    def _can_spare(self, victim):
        """Whether every group, as any node knows of it, would keep a majority of voters that still have their disks."""
        lost, voters = {*self._wiped, self.host(victim)._identity.node_id}, []
        for name in self.names:
            if not (rows := self.sim.table(name, "db::catalog")):
                return False
            catalog = read_catalog(rows[0][2])
            voters += [ids for each in catalog.fragments.values() for ids in (each.voters, each.wanted)]
            voters += [row[3] for row in self.sim.table(name, "db::config") if row[1] != OWN_ROWS]
            if self._wiped.intersection(hosts(catalog)):  # New groups would be founded on it.
                return False
        return all(2 * len(set(ids) - lost) > len(ids) for ids in voters)

    def move(self, name):
        self.names[self.names.index(name)] = move(self.sim, name, f"{name}m", self.names[0], FragileHost)

    def relent(self):
        self.sim.heal()
        self.sim.loss = 0
        for name in self.names:
            self.host(name).doom = None
            self.sim.resume(name)
            if not self.host(name).node:
                self.sim.restart(name)
