"""Measures a user's overlay or strategy. It knows only the overlay's contract and the data tuples."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean

from dbops.model.clients import STRATEGIES
from elements.errors import Error
from elements.expressions import Constant, Variable
from elements.program import Program
from elements.strand.match import Match
from elements.strand.select import Select
from overlog import Source
from p2node import Fact, Simulation
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.report import Curves, Report
from p2node._bench.harness.simulated import NO_LATENCY_S, Ring
from p2node._bench.messages.cluster import LOOKUPS, QUERIES, Cluster, Sample, sizes

_CONTRACT = "node", "joined", "lookup", "lookupResults", "broadcast"
_LISTENER = Source("listener.olg", "benchHeard(@N) :- benchHello(@N).")  # Names that the user's rules will not have.
_LONGEST_JOIN_S, _SETTLE_S, _IDLE_S, _LONGEST_BROADCAST_S = 300, 20, 20, 30
_TRIES = 3


class _Overlay(Ring):
    def __init__(self, seed: int, files: Sequence[str], defines: Mapping[str, object]) -> None:
        super().__init__(Simulation(seed, NO_LATENCY_S), seed, *files, _LISTENER, **defines)
        self._joined, self._heard = self.sim.watch("joined"), self.sim.watch("benchHeard")

    def converge(self, step_s: float = 0.25) -> None:
        deadline = self.sim.now + _LONGEST_JOIN_S
        while waiting := set(self.live) - {seen.node for seen in self._joined}:
            require(self.sim.now < deadline, f"{len(waiting):,} of {len(self.live):,} nodes never derived joined")
            self.sim.run(step_s)
        self.sim.run(_SETTLE_S)

    def upkeep(self) -> Sample:
        messages, size, node_seconds = self.sim.messages, self.sim.bytes, len(self.live) * _IDLE_S
        self.sim.run(_IDLE_S)
        return {
            "idle msgs/node/s": (self.sim.messages - messages) / node_seconds,
            "idle bytes/node/s": (self.sim.bytes - size) / node_seconds,
        }

    def broadcast(self, origin: str) -> None:
        self._heard.clear()
        self.sim.send("broadcast", origin, self.random.getrandbits(32), Fact("benchHello", (origin,)))
        self.sim.run(_LONGEST_BROADCAST_S, until=lambda: len(self._heard) >= len(self.live))
        require(sorted(seen.node for seen in self._heard) == sorted(self.live), "a broadcast missed or repeated a node")

    def cost(self, operation: Callable[[], object]) -> Sample:
        """All that is sent meanwhile. Upkeep can only add to that, so the cheapest of a few tries counts."""
        tries = []
        for _ in range(_TRIES):
            self.sim.run(0.1)
            messages, size, received = self.sim.messages, self.sim.bytes, self.sim.received
            operation()
            busiest = max((self.sim.received - received).values(), default=0)
            tries.append((self.sim.messages - messages, self.sim.bytes - size, busiest))
        return dict(zip(("msgs", "bytes", "busiest msgs"), min(tries), strict=True))


def _strategies(program: Program, request: str) -> list[str]:
    """The database's, and the strings with which a rule on the request compares its last field."""
    found = list(STRATEGIES[request])
    for strand in program.event_strands.get(request, ()):
        if isinstance(match := strand.elements[0], Match):
            for parts in (list(each.condition.walk()) for each in strand.walk() if isinstance(each, Select)):
                if any(isinstance(part, Variable) and part.name == match.names[-1] for part in parts):
                    found += [part.value for part in parts if isinstance(part, Constant) and type(part.value) is str]
    return list(dict.fromkeys(found))


def _ask(cluster: Cluster, kind: str, strategy: str, asker: str) -> None:
    request, fields, _ = QUERIES[kind]
    try:
        cluster.check(kind, strategy, cluster.request(asker, request, *fields, strategy))
    except TimeoutError:
        raise Error(f"the benchmark failed: the {strategy} {kind} never sent done") from None


def measure_own(
    report: Report, program: Program, files: Sequence[str], defines: Mapping[str, str], nodes: int, rows: int, seed: int
) -> None:
    if missing := [name for name in _CONTRACT if name not in program.relations]:
        raise Error(f"the rules have no overlay, as they lack {', '.join(missing)}. Name one first: --rules chord.olg")
    has_database = all(name in program.relations for name in ("insertData", *STRATEGIES))
    ring, overlay = _Overlay(seed, files, defines), list[Sample]()
    queries: dict[str, list[Sample]] = {kind: [] for kind in QUERIES if has_database}
    with closing(sqlite3.connect(":memory:")) as oracle:
        cluster = Cluster(ring, rows, oracle)
        for size in sizes(nodes):
            progress(f"{size:,} of {nodes:,} nodes")
            (cluster if has_database else ring).grow(size)
            upkeep, lookups, asker = ring.upkeep(), ring.look_up(LOOKUPS, step_s=0.02), ring.random.choice(ring.live)
            require(lookups.wrong == 0, f"{lookups.wrong} of {LOOKUPS} lookups missed their owner at {size:,} nodes")
            cast = ring.cost(partial(ring.broadcast, asker))
            casts = {"broadcast msgs": cast["msgs"], "broadcast bytes": cast["bytes"]}
            overlay.append({"nodes": size, "lookup hops": fmean(lookups.hops), **casts, **upkeep})
            for kind, samples in queries.items():
                for strategy in _strategies(program, QUERIES[kind][0]):
                    cost = ring.cost(partial(_ask, cluster, kind, strategy, asker))
                    samples.append({"nodes": size, "strategy": strategy, **cost})
    report.tables["Lookups, broadcasts and upkeep"] = overlay
    for column in "lookup hops", "broadcast msgs", "idle bytes/node/s":
        points = {"measured": [(each["nodes"], each[column]) for each in overlay]}
        report.charts.append(Curves(column.capitalize(), "nodes", column, points, log_x=True))
    for kind, samples in queries.items():
        report.tables[f"{kind.title()}s (busiest: the node that received the most)"] = samples
        for column in "msgs", "bytes":
            points = {}
            for each in samples:
                points.setdefault(each["strategy"], []).append((each["nodes"], each[column]))
            report.charts.append(Curves(f"{kind.title()}: {column}", "nodes", column, points, log_x=True, log_y=True))
