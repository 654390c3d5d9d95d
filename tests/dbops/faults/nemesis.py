"""Seeded faults for a simulated cluster: crashes at any point, restarts, partitions, broken links and pauses."""

from unittest import mock

import p2node
from elements.errors import Halt
from p2node._simulation import simulation
from p2node._simulation.host import Host
from tests.dbops.clusters import move

PLANNED = "a planned crash"


class FragileHost(Host):
    """It can stand still, as under SIGSTOP, and can die between a step and its sync, or its sync and its sends."""

    paused_until = 0.0
    doom = None

    def _is_held(self, action, *arguments):
        if self._clock.now < self.paused_until:
            self._clock.at(self.paused_until, action, *arguments)
        return self._clock.now < self.paused_until

    def receive(self, name, row, source):
        self._receive(self.node, name, row, source)

    def _receive(self, node, name, row, source):
        if node is self.node and not self._is_held(self._receive, node, name, row, source):
            super().receive(name, row, source)

    def _act(self, *arguments):
        if not self._is_held(self._act, *arguments):
            super()._act(*arguments)

    def _wake(self, *arguments):
        if not self._is_held(self._wake, *arguments):
            super()._wake(*arguments)

    def _perform(self, node):
        if self.doom and node.store.is_dirty:
            if self.doom == "after sync":
                node.store.sync()
                self._recorder.take(self._clock.now, self.address, node.effects)
            self.doom = None
            raise Halt(PLANNED)
        super()._perform(node)


class Nemesis:
    def __init__(self, seed, rng, rules, defines):
        self.sim = p2node.Simulation(seed=seed, latency=rng.choice([(0.0002, 0.001), (0.001, 0.005), (0.001, 0.04)]))
        self.names, self.story = [], []
        self._rng, self._rules, self._defines = rng, rules, defines
        self._added = 0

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
        victim = rng.choice(self.names)
        kind = rng.choice(
            ["crash", "doom", "doom", "restart", "restart", "split", "heal", "heal", "loss", "pause", "all", "move"]
        )
        self.story.append((round(sim.now, 3), kind, victim))
        if kind == "crash":
            sim.crash(victim)
        elif kind == "doom":
            self.host(victim).doom = rng.choice(["before sync", "after sync"])
        elif kind == "restart":
            for name in sorted(set(self.names) - set(self.up())) or [victim]:
                sim.restart(name)
        elif kind == "split":
            side = rng.sample(self.names, rng.randint(1, len(self.names) // 2))
            sim.partition(side, [name for name in self.names if name not in side])
        elif kind == "heal":
            sim.heal()
            sim.loss = 0
        elif kind == "loss":
            sim.loss = rng.choice([0.005, 0.02, 0.1])
        elif kind == "pause" and self.host(victim).paused_until < sim.now:
            self.host(victim).paused_until = sim.now + rng.choice([0.3, 2, 6])
        elif kind == "move" and victim not in self.names[:2]:
            self.move(victim)
        elif kind == "all" and rng.random() < 0.3:
            for name in self.names:
                sim.restart(name)

    def move(self, name):
        self.names[self.names.index(name)] = move(self.sim, name, f"{name}m", self.names[0], FragileHost)

    def relent(self):
        self.sim.heal()
        self.sim.loss = 0
        for name in self.names:
            self.host(name).doom = None
            if not self.host(name).node:
                self.sim.restart(name)
