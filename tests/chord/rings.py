"""Simulated rings, and what an observer who sees every node expects of them."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from itertools import count
from random import Random

import pytest

import p2node
from overlog import Source

# A census answers with the names of the nodes it covers, so that one counted twice shows. A request is a list of
# [node, seconds] for the nodes that answer slowly. The node named "mute" has nothing to say.
CENSUS = """
    delay(@N, Ticket, max<Seconds>) :- asked(@N, Ticket, Slow), for [N, Seconds] in Slow.
    answer(@N, Ticket, N == "mute" ? null : [N]) :- delay(@N, Ticket, null).
    sys::after(@N, ["slow", Ticket], Seconds, answer(@N, Ticket, [N])) :- delay(@N, Ticket, Seconds), Seconds != null.
    combined(@N, Ticket, f_flatten(Values)) :- combine(@N, Ticket, _, Values).
    heard(@N, Tag) :- hello(@N, Tag).
"""

seeds = pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 21))])


class Ring:
    def __init__(self, size, seed=1, latency=(0.001, 0.005), overlay="ring.olg", settle_s=25, **defines):
        self.sim, self.random = p2node.Simulation(seed=seed, latency=latency), Random(seed)
        self.live, self.ids = [], {}
        self._rules, self._defines, self._tags = (overlay, Source("census.olg", CENSUS)), defines, count()
        self._results, self._gathered = self.sim.watch("lookupResults"), self.sim.watch("gathered")
        self._heard, self.joined = self.sim.watch("heard"), self.sim.watch("joined")
        for number in range(size):
            self.add(f"n{number}", "n0")
            self.sim.run(0.05)
        self.sim.run(settle_s if size else 0)

    def add(self, name, join):
        self.sim.add(name, self._rules, join=join, defines=self._defines)
        self.live.append(name)
        self.ids[name] = self.sim._host(name)._identity.node_id

    def crash(self, *names):
        for name in names:
            self.sim.crash(name)
            self.live.remove(name)

    def restart(self, name, wiped=False):
        if wiped:
            host = self.sim._host(name)
            self.ids[name] = p2node.ID(self.random.getrandbits(160))
            host._identity = replace(host._identity, node_id=self.ids[name])
        self.sim.restart(name)
        if name not in self.live:
            self.live.append(name)

    def order(self, names=None):
        return sorted(names or self.live, key=self.ids.get)

    def is_whole(self, names=None):
        order = self.order(names)
        return all(
            self.sim.table(name, "bestSucc") == [(name, self.ids[after], after)]
            and self.sim.table(after, "pred") == [(after, self.ids[name], name)]
            for name, after in zip(order, order[1:] + order[:1], strict=True)
        )

    def closes(self, within_s, names=None):
        """These nodes become one ring in time."""
        deadline = self.sim.now + within_s
        while not self.is_whole(names):
            assert self.sim.now < deadline, f"no single ring within {within_s} s"
            self.sim.run(0.25)

    def start_lookups(self, number, names=None, askers=None):
        """Return each lookup's owner at this moment, by its tag."""
        order, owners = self.order(names), {}
        ids = [self.ids[name] for name in order]
        for _ in range(number):
            tag, asker = next(self._tags), self.random.choice(askers or order)
            edges = [0, 2**160 - 1, self.random.choice(ids), self.random.choice(ids) + 1]
            key = self.random.choice(edges) if tag % 8 == 0 else p2node.ID(self.random.getrandbits(160))
            self.sim.send("lookup", asker, key, asker, tag)
            owners[tag] = order[bisect_left(ids, key) % len(ids)]
        return owners

    def share_right(self, owners):
        first = {seen.fields[4]: seen.fields[3] for seen in reversed(self._results)}
        return sum(first.get(tag) == owner for tag, owner in owners.items()) / len(owners)

    def start_census(self, asker, slow=()):
        tag = next(self._tags)
        self.sim.send("gather", asker, tag, slow)
        return tag

    def finish_census(self, tag, within_s):
        """The names counted, sorted. The IDs that the overlay reports must be theirs."""

        def results():
            return [seen.fields for seen in self._gathered if seen.fields[1] == tag]

        deadline = self.sim.now + within_s
        while not results():
            assert self.sim.now < deadline, f"nothing gathered within {within_s} s"
            length = len(self._gathered)
            self.sim.run(deadline - self.sim.now, until=lambda: len(self._gathered) > length)  # noqa: B023
        ((_, _, _, names, members),) = results()
        assert sorted(set(members) - {self.ids.get("mute")}) == sorted(self.ids[name] for name in names or ())
        return sorted(names or ())

    def census(self, asker, within_s=1, slow=()):
        return self.finish_census(self.start_census(asker, slow), within_s)

    def hearers(self, kind, origin, wait_s=1):
        """Who hears a `broadcast` or a `walk`, and how often."""
        tag = next(self._tags)
        self.sim.send(kind, origin, tag, p2node.Fact("hello", (origin, tag)))
        self.sim.run(wait_s)
        return Counter(seen.node for seen in self._heard if seen.fields[1] == tag)

    def works(self, names=None, within_s=5):
        """Every service is right, and no rule has failed or sent a tuple to nowhere."""
        names = names or self.live
        owners = self.start_lookups(40, names)
        assert self.census(self.random.choice(names), within_s) == sorted(names)
        self.sim.run(within_s)
        assert self.share_right(owners) == 1
        assert self.is_whole(names)
        lost_on_the_way = '" cannot be reached', " broke", " was paused"
        assert [error for error in self.sim.errors if not error.message.endswith(lost_on_the_way)] == []
