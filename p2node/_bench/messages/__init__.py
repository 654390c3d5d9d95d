"""Measure the traffic of lookups, both broadcasts, and every aggregate and join strategy against ring size."""

import math
import sqlite3
from collections import Counter
from contextlib import closing
from statistics import fmean
from time import process_time

import click

from dbops.model.clients import STRATEGIES
from elements.values import Row
from p2node import Fact, Simulation
from p2node._bench.harness.command import SEED, benchmark, number, progress, require
from p2node._bench.harness.report import Curves, Report
from p2node._bench.harness.simulated import Ring
from p2node._bench.harness.timing import lap
from p2node._bench.harness.wiretap import QUERY, RESULT, Wiretap
from p2node._bench.messages.cluster import LISTENER, LOOKUPS, QUERIES, Cluster, Sample, sizes
from p2node._bench.messages.own import measure_own
from p2node._cli.check import compile_and_warn
from p2node._cli.options import compile_options

_LATENCY_S = 0.001
_STOCK_NODES, _OWN_NODES = 1024, 64  # Another overlay's upkeep may grow with the square.


class _Cluster(Cluster):
    """Stock nodes, whose tuples the wiretap knows."""

    def __init__(self, seed: int, rows_per_node: int, oracle: sqlite3.Connection) -> None:
        super().__init__(Ring(Simulation(seed, _LATENCY_S), seed, "chord.olg", LISTENER), rows_per_node, oracle)
        self._tap, self._heard = Wiretap(self.ring), self.sim.watch("heard")

    def broadcast(self, strategy: str, relation: str, origin: str) -> Sample:
        def reach_everyone() -> None:
            self.sim.send(relation, origin, 1, Fact("hello", (origin,)))
            self.sim.run(1 + nodes * _LATENCY_S, until=lambda: len(self._heard) == nodes)

        nodes, started_s = len(self.ring.live), self.sim.now
        self._heard.clear()
        sent = self._tap.record(reach_everyone)
        require(sorted(seen.node for seen in self._heard) == sorted(self.ring.live), f"a {relation} missed a node")
        size, ms = sum(each.bytes for each in sent), round(1000 * (self.sim.now - started_s))
        return {f"{strategy} msgs": len(sent), f"{strategy} bytes": size, f"{strategy} ms": ms}

    def query(self, kind: str, strategy: str, asker: str) -> Sample:
        def ask() -> None:
            with lap(cpu_ms, process_time):
                rows[:] = self.request(asker, name, *fields, strategy)

        (name, fields, _), rows, cpu_ms = QUERIES[kind], list[Row](), list[float]()
        if kind == "join" and strategy == "auto":  # The first join has its tables sampled.
            ask()
        sent, received = self._tap.record(ask), Counter[str]()
        self.check(kind, strategy, rows)
        sample: Sample = {"nodes": len(self.ring.live), "strategy": strategy}
        for way, names in ("query", QUERY), ("result", RESULT):
            flow = [each for each in sent if each.name in names]
            sample |= {f"{way} msgs": len(flow), f"{way} rows": sum(each.rows for each in flow)}
            sample[f"{way} bytes"] = sum(each.bytes for each in flow)
        for each in sent:
            received[each.receiver] += each.bytes
        reports = {(each.sender, each.receiver) for each in sent if each.name in RESULT}
        return sample | {
            "busiest bytes": max(received.values()),
            "busiest %": round(100 * max(received.values()) / received.total()),
            "fan-in": max(Counter(receiver for _, receiver in reports).values(), default=0),
            "answer rows/s": round(1000 * len(rows) / max(cpu_ms[-1], 0.001)),
        }


def _measure(
    report: Report,
    nodes: int | None,
    rows: int,
    seed: int,
    rules: tuple[str, ...],
    defines: dict[str, str],
    plugins: tuple[str, ...],
) -> None:
    if rules or defines or plugins:
        files = rules or ("chord.olg",)
        measure_own(report, compile_and_warn(files, defines, plugins), files, defines, nodes or _OWN_NODES, rows, seed)
    else:
        _measure_stock(report, nodes or _STOCK_NODES, rows, seed)


def _measure_stock(report: Report, nodes: int, rows: int, seed: int) -> None:
    overlay: list[Sample] = []
    queries: dict[str, list[Sample]] = {kind: [] for kind in QUERIES}
    with closing(sqlite3.connect(":memory:")) as oracle:
        cluster = _Cluster(seed, rows, oracle)
        for size in sizes(nodes):
            progress(f"{size:,} of {nodes:,} nodes")
            cluster.grow(size)
            lookups = cluster.ring.look_up(LOOKUPS, step_s=0.02)
            require(lookups.wrong == 0, "a lookup missed its owner")
            asker = cluster.ring.random.choice(cluster.ring.live)
            casts = cluster.broadcast("tree", "broadcast", asker) | cluster.broadcast("walk", "walk", asker)
            overlay.append({"nodes": size, "lookup hops": fmean(lookups.hops), **casts})
            for kind, (name, _, _) in QUERIES.items():
                queries[kind] += [cluster.query(kind, strategy, asker) for strategy in STRATEGIES[name]]
    legend = "busiest: the node that received the most; rows/s: per CPU second of all nodes together"
    report.tables["Lookups and broadcasts (simulated time, at 1 ms a message)"] = overlay
    report.tables |= {f"{kind.title()}s ({legend})": samples for kind, samples in queries.items()}
    tree = [each for each in queries["aggregate"] if each["strategy"] == "tree"][-1]
    cast, both_ways = overlay[-1]["tree msgs"], tree["query msgs"] + tree["result msgs"]
    for title, name, value, theory in (
        ("Mean lookup hops", "hops", overlay[-1]["lookup hops"], f"log2(N)/2 + 1 = {_usual_hops(nodes):.2f}"),
        ("Messages of a broadcast", "messages", cast, f"N - 1 = {nodes - 1:,}"),
        ("Messages of a tree aggregate", "messages", both_ways, f"2(N - 1) = {2 * nodes - 2:,}"),
        ("Most nodes that report to one in it", "reporters", tree["fan-in"], f"log2(N) = {math.log2(nodes):.0f}"),
    ):
        report.add(title, f"{round(value, 2):,} at {nodes:,} nodes", theory, {name: value})
    report.charts += _charts(overlay, queries)


def _usual_hops(nodes: int) -> float:
    return math.log2(nodes) / 2 + 1


def _charts(overlay: list[Sample], queries: dict[str, list[Sample]]) -> list[Curves]:
    def curve(samples: list[Sample], column: str) -> list[tuple[float, float]]:
        return [(each["nodes"], each[column]) for each in samples]

    def by_strategy(kind: str, title: str, column: str) -> Curves:
        points = {
            strategy: curve([each for each in queries[kind] if each["strategy"] == strategy], column)
            for strategy in STRATEGIES[QUERIES[kind][0]]
            if strategy != "auto"  # It would hide the curve of the one that it picks.
        }
        return Curves(f"{kind.title()}: {title}", "nodes", column, points, log_x=True, log_y=True)

    hops = curve(overlay, "lookup hops")
    lookups = {"measured": hops, "log2(N)/2 + 1": [(size, _usual_hops(int(size))) for size, _ in hops]}
    casts = {strategy: curve(overlay, f"{strategy} ms") for strategy in ("tree", "walk")}
    traffic = {"query traffic": "query bytes", "result traffic": "result bytes", "the busiest node": "busiest bytes"}
    return [
        Curves("Lookup: path length", "nodes", "mean hops", lookups, log_x=True),
        Curves("Broadcast: time for N - 1 messages", "nodes", "ms, at 1 ms a hop", casts, log_x=True, log_y=True),
        by_strategy("aggregate", "most nodes that report to one", "fan-in"),
        *(by_strategy(kind, *each) for kind in QUERIES for each in traffic.items()),
    ]


command = benchmark(
    "messages",
    __doc__,
    {"all": _measure},
    number(
        "--nodes",
        None,
        2,
        16_384,
        f"Doubles from 2 up to this.  [default: {_STOCK_NODES}, or {_OWN_NODES} with --rules]",
    ),
    click.Option(["--rules"], metavar="FILE", multiple=True, help="Measure this overlay or strategy. May repeat."),
    number("--rows", 100, 1, 10_000, "Of the large table, on each node."),
    SEED,
)
compile_options(command)
