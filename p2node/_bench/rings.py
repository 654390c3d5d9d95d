"""A simulated ring for benchmarks, and the truth about who owns each key."""

from bisect import bisect_left, insort
from random import Random
from typing import NamedTuple

from elements.values import ID, ID_BITS
from p2node._bench.command import require
from p2node._programs import RuleFile
from p2node._simulation.simulation import Simulation

FINGERS_SETTLE_S = 31  # Every node checks its fingers at least once in this time.
_LONGEST_SETTLE_S = 300
_LONGEST_LOOKUP_S = 75  # By then a lookup has used up its hops.


class Lookups(NamedTuple):
    wrong: int  # Those never answered too.
    hops: list[int]


class Ring:
    def __init__(self, sim: Simulation, seed: int, *rules: RuleFile, **defines: object) -> None:
        self.sim, self.random = sim, Random(seed)
        self.live: list[str] = []
        self.results = sim.watch("lookupResults")
        self._rules, self._defines = rules, defines
        self._places: list[tuple[int, str]] = []  # The ID and address of each live node, in order.
        self._started = 0

    def add(self, landmark: str | None = None) -> str:
        """Start a node, which joins through the oldest unless told otherwise."""
        self._started += 1
        address = f"10.0.{self._started // 256}.{self._started % 256}:10000"  # As long as real ones, for the bytes.
        self.live.append(address)
        self.sim.add(address, self._rules, landmark or self.live[0], self._defines)
        self.sim.run(0)
        insort(self._places, (self.sim.table(address, "node")[0][1], address))
        return address

    def crash(self, address: str) -> None:
        self._places.remove((self.sim.table(address, "node")[0][1], address))
        self.live.remove(address)
        self.sim.crash(address)

    def grow(self, size: int, doubling_s: float = 0.5) -> None:
        while len(self.live) < size:
            self.add()
            self.sim.run(doubling_s / len(self.live))
        self.converge()

    def converge(self, step_s: float = 0.25) -> None:
        """Run until every node has its true successor and predecessor."""
        deadline = self.sim.now + _LONGEST_SETTLE_S
        pairs = list(zip(self._places, self._places[1:] + self._places[:1], strict=True))
        while not all(self._are_linked(*pair) for pair in pairs):
            require(self.sim.now < deadline, f"{len(self.live):,} nodes did not become one ring")
            self.sim.run(step_s)

    def _are_linked(self, before: tuple[int, str], after: tuple[int, str]) -> bool:
        found = self.sim.table(before[1], "bestSucc") + self.sim.table(after[1], "pred")
        return [row[1:] for row in found] == [after, before]

    def owner(self, key: int) -> str:
        return self._places[bisect_left(self._places, (key, "")) % len(self._places)][1]

    def start_lookup(self, tag: int) -> None:
        asker = self.random.choice(self.live)
        self.sim.send("lookup", asker, ID(self.random.getrandbits(ID_BITS)), asker, tag)

    def look_up(self, count: int, step_s: float = 0.25) -> Lookups:
        """Look up random keys from random nodes, all at this instant. The first answer to each counts."""
        self.results.clear()
        for tag in range(count):
            self.start_lookup(tag)
        deadline = self.sim.now + _LONGEST_LOOKUP_S
        while True:
            self.sim.run(step_s)
            first = {seen.fields[4]: seen.fields for seen in reversed(self.results) if type(seen.fields[4]) is int}
            if len(first) == count or self.sim.now > deadline:
                right = sum(owner == self.owner(key) for _, key, _, owner, _, _ in first.values())
                return Lookups(count - right, [fields[5] for fields in first.values()])
