"""Simulated nodes: a ring with the truth about who owns each key, and a database on such a ring."""

from bisect import bisect_left, insort
from contextlib import suppress
from random import Random
from typing import NamedTuple

from elements.values import ID_BITS
from p2node import ID, OperationalError, Simulation
from p2node._bench.harness.command import require
from p2node._programs import RuleFile

NO_LATENCY_S = 0.00001  # An operation then ends so soon that the upkeep meanwhile hardly counts.
_FINGERS_SETTLE_S = 31  # Every node checks its fingers at least once in this time.
_LONGEST_SETTLE_S = 900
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
        self.places: list[tuple[int, str]] = []  # The ID and address of each live node, in order.
        self._started = 0

    def add(self, landmark: str | None = None, **defines: object) -> str:
        """Start a node, which joins through the oldest unless told otherwise."""
        self._started += 1
        address = f"10.0.{self._started // 256}.{self._started % 256}:10000"  # As long as real ones, for the bytes.
        self.live.append(address)
        self.sim.add(address, self._rules, landmark or self.live[0], self._defines | defines)
        self.sim.run(0)
        insort(self.places, (self.sim.table(address, "node")[0][1], address))
        return address

    def crash(self, address: str) -> None:
        self.places.remove((self.sim.table(address, "node")[0][1], address))
        self.live.remove(address)
        self.sim.crash(address)

    def grow(self, size: int, doubling_s: float = 0.5) -> None:
        while len(self.live) < size:
            self.add()
            self.sim.run(doubling_s / len(self.live))
        self.converge()

    @classmethod
    def with_fingers(cls, sim: Simulation, seed: int, size: int, **defines: object) -> "Ring":
        """A bare ring, whose fingers have settled too."""
        ring = cls(sim, seed, "ring.olg", **defines)
        ring.grow(size, doubling_s=1)
        sim.run(_FINGERS_SETTLE_S)
        return ring

    def converge(self, step_s: float = 0.25) -> None:
        """Run until every node has its true successor and predecessor."""
        deadline = self.sim.now + _LONGEST_SETTLE_S
        pairs = list(zip(self.places, self.places[1:] + self.places[:1], strict=True))
        while not all(self._are_linked(*pair) for pair in pairs):
            require(self.sim.now < deadline, f"{len(self.live):,} nodes did not become one ring")
            self.sim.run(step_s)

    def _are_linked(self, before: tuple[int, str], after: tuple[int, str]) -> bool:
        found = self.sim.table(before[1], "bestSucc") + self.sim.table(after[1], "pred")
        return [row[1:] for row in found] == [after, before]

    def owner(self, key: int) -> str:
        return self.places[bisect_left(self.places, (key, "")) % len(self.places)][1]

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


class Database(Ring):
    """Settled stock nodes, and a connection. `edges` more nodes hold no fragments, and then one of them is asked."""

    def __init__(self, sim: Simulation, seed: int, size: int, edges: int = 0, **defines: object) -> None:
        super().__init__(sim, seed, "chord.olg", **defines)
        self.grow(size)
        self.edges = [self.add(HOLDS_REPLICAS=False) for _ in range(edges)]
        self.db = sim.connect(self.live[-1 if edges else 0], timeout=_LONGEST_SETTLE_S, autocommit=True)
        self.settle()

    def settle(self) -> None:
        """Run until every node is a live member, and every fragment has all its copies."""
        deadline = self.sim.now + _LONGEST_SETTLE_S
        while True:
            self.sim.run(1)
            with suppress(OperationalError):
                if self.db.execute("SELECT live, settled FROM p2_cluster").fetchall() == [(len(self.live), 1)]:
                    return
            require(self.sim.now < deadline, f"{len(self.live)} simulated nodes did not settle")

    def idle(self, seconds: float) -> tuple[float, float]:
        """The messages and bytes that all nodes send in a second, when nobody asks them anything."""
        messages, size = self.sim.messages, self.sim.bytes
        self.sim.run(seconds)
        return (self.sim.messages - messages) / seconds, (self.sim.bytes - size) / seconds
