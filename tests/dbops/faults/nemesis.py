"""Seeded faults for a simulated cluster: crashes at any point, wipes, broken links, pauses and wrong clocks."""

import p2node
from dbops.cluster.placer import hosts
from dbops.model.catalog import OWN_ROWS, read_catalog
from elements.errors import Halt
from p2node._simulation.host import Host
from tests.dbops.clusters import move

PLANNED = "a planned crash"
_WEIGHTS = {"crash": 2, "doom": 4, "restart": 4, "all": 2, "move": 2, "wipe": 4, "pause": 2, "clock": 3}
_WEIGHTS |= {"split": 2, "cut": 1, "cut one way": 2, "loss": 2, "heal": 6, "tear": 4}


class FragileHost(Host):
    """It can die just before a sync, when its early tuples have left, or between the sync and the other sends.

    It is *torn* if it dies with entries of a log that it has sent and not synced.
    """

    doom = nemesis = None
    longest_turn_s, longest_sync_s = 0.002, 0.004
    _has_sent_unsynced, _sent_before = False, 0

    def crash(self):
        if self.node and self._has_sent_unsynced:
            self.nemesis.tears += 1
        self._has_sent_unsynced = False
        super().crash()

    def _end_turn(self, node):
        self._sent_before = self._appends_sent()
        super()._end_turn(node)
        if node is self.node and node.store.is_dirty and self._appends_sent() > self._sent_before:
            self._has_sent_unsynced |= any(
                each.name == "db::log" and each.kind == "insert" for each in node.effects.observations
            )

    def _appends_sent(self):
        return self._network.counts.get("db::appendEntries", [0])[0]

    def _finish_sync(self, node):
        """The disk hangs first, so that the followers may have the entries, and may have said so."""
        if self._has_sent_unsynced and self.nemesis.is_hostile and self.nemesis.tears_due:
            self.nemesis.tears_due -= 1
            self.later(self.nemesis.stall_s(), self._tear)
        else:
            super()._finish_sync(node)

    def _tear(self, node):
        if self._has_sent_unsynced and self.nemesis.is_hostile:
            self.nemesis.restart_soon(self.address)
            raise Halt(PLANNED)
        self.nemesis.tears_due += 1  # A job could not wait for the disk.
        super()._finish_sync(node)

    def _sync(self, node):
        if self.doom and node.store.is_dirty:
            if self.doom == "after sync":
                node.store.sync()
                self._has_sent_unsynced = False
                self._recorder.take(self._clock.now, self.address, node.effects)
            self.doom = None
            raise Halt(PLANNED)
        self._has_sent_unsynced, self._sent_before = False, self._appends_sent()
        super()._sync(node)


class Nemesis:
    def __init__(self, seed, rng, rules, defines):
        self._latency_s = rng.choice([(0.0002, 0.001), (0.001, 0.005), (0.001, 0.04)])
        self.sim = p2node.Simulation(seed=seed, latency=self._latency_s)
        self.sim._host_type = FragileHost
        self.tears = self.tears_due = 0
        self.names, self.story, self.is_hostile = [], [], True
        self._rng, self._rules, self._defines = rng, rules, defines
        self._added, self._wiped = 0, set()

    def add(self):
        name, self._added = f"n{self._added}", self._added + 1
        self.sim.add(name, rules=self._rules, join=self.names[0] if self.names else None, defines=self._defines)
        self.names.append(name)
        self.host(name).nemesis = self

    def stall_s(self):
        return self._rng.choice([1, 2, 5]) * self._latency_s[1]

    def restart_soon(self, name):
        """Back at once, it may ask for votes with a log that lacks what its followers have from it."""

        def restart():
            if name in self.names and not self.host(name).node:
                self.sim.restart(name)

        self.story.append((round(self.sim.now, 3), "torn", name, None))
        self.sim._clock.at(self.sim.now + self._rng.choice([0.01, 0.01, 1, 5]), restart)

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
        elif kind == "tear":
            self.tears_due += 1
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
        self.host(f"{name}m").nemesis = self

    def relent(self):
        self.sim.heal()
        self.sim.loss, self.is_hostile = 0, False
        for name in self.names:
            self.host(name).doom = None
            self.sim.resume(name)
            if not self.host(name).node:
                self.sim.restart(name)
