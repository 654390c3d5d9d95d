"""What lookups, broadcasts, aggregates and joins cost as one simulated ring grows. Every answer is checked."""

import math
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import click

from dbops.model.clients import STRATEGIES
from elements.values import Fact, Row, Value
from overlog import Source
from p2node._bench.command import benchmark, progress, require
from p2node._bench.messages_meter import Cost, Meter
from p2node._bench.report import Bars, Curves, Measure, Report
from p2node._bench.rings import Ring
from p2node._columns import Cell
from p2node._simulation.simulation import Simulation

_LATENCY_S = 0.001
_LOOKUPS = 500
_REGIONS, _ITEMS, _NODES_PER_OFFER = 8, 5000, 16
_LISTENER = Source("listener.olg", "heard(@N) :- hello(@N).")

# By kind: the request, its fields up to the strategy, and the SQL that means the same.
_QUERIES: dict[str, tuple[str, Row, str]] = {
    "aggregate": (
        "aggregateData",
        ("sales", (1,), ("*", 3), ("count", "sum")),
        "SELECT region, count(*), sum(amount) FROM sales GROUP BY region",
    ),
    "join": (
        "joinStart",
        ("sales", "offers", (2,), (1,), ("==",)),
        "SELECT * FROM sales JOIN offers ON sales.item = offers.item",
    ),
}


class _Sample(NamedTuple):
    nodes: int
    kind: str  # broadcast, aggregate or join
    strategy: str
    cost: Cost
    answer_rows: int = 0


class _Cluster:
    """Stock nodes, beside one SQLite database that holds the same rows."""

    def __init__(self, seed: int, rows_per_node: int, oracle: sqlite3.Connection) -> None:
        self.sim = Simulation(seed, _LATENCY_S)
        self.ring = Ring(self.sim, seed, "chord.olg", _LISTENER)
        self._meter, self._heard = Meter(self.sim), self.sim.watch("heard")
        self._rows_per_node, self._oracle = rows_per_node, oracle
        oracle.executescript("CREATE TABLE sales (region, item, amount); CREATE TABLE offers (item, discount)")

    def grow(self, size: int) -> None:
        random, before = self.ring.random, len(self.ring.live)
        self.ring.grow(size)
        for number, address in enumerate(self.ring.live[before:], before):
            sales = [
                (f"region {random.randrange(_REGIONS)}", random.randrange(_ITEMS), random.randrange(1000))
                for _ in range(self._rows_per_node)
            ]
            self._insert(address, "sales", sales)
            if number % _NODES_PER_OFFER == 0:
                self._insert(address, "offers", [(sales[0][1], random.randrange(50))])

    def _insert(self, address: str, table: str, rows: list[Row]) -> None:
        self._request(address, "insertData", table, rows)
        self._oracle.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def _request(self, address: str, name: str, *fields: Value) -> list[Row]:
        rows: list[Row] = []
        with self.sim.connect(address) as client:
            client.send(name, address, client.address, 1, *fields)
            while (reply := client.receive()).name != "done":
                require(reply.name == "rows", f"{name} got the reply {reply}")
                rows += reply.fields[2]
        return rows

    def broadcast(self, strategy: str, relation: str, origin: str) -> _Sample:
        def reach_everyone() -> None:
            self.sim.send(relation, origin, 1, Fact("hello", (origin,)))
            self.sim.run(1 + nodes * _LATENCY_S, until=lambda: len(self._heard) == nodes)

        nodes = len(self.ring.live)
        self._heard.clear()
        cost = self._meter.measure(reach_everyone)
        require(sorted(seen.node for seen in self._heard) == sorted(self.ring.live), f"a {relation} missed a node")
        return _Sample(nodes, "broadcast", strategy, cost)

    def query(self, kind: str, strategy: str, asker: str) -> _Sample:
        name, fields, sql = _QUERIES[kind]
        rows: list[Row] = []
        if kind == "join" and strategy == "auto":  # The first join has its tables sampled.
            self._request(asker, name, *fields, strategy)
        cost = self._meter.measure(lambda: rows.extend(self._request(asker, name, *fields, strategy)))
        require(Counter(rows) == Counter(self._oracle.execute(sql)), f"the {strategy} {kind} differs from SQLite's")
        return _Sample(len(self.ring.live), kind, strategy, cost, len(rows))


@benchmark
@click.option("--nodes", type=click.IntRange(2, 16_384), default=1024, help="The ring doubles from 2 up to this.")
@click.option("--rows", type=click.IntRange(1, 10_000), default=100, help="Of the large table, on each node.")
@click.option("--seed", default=1)
def messages(nodes: int, rows: int, seed: int) -> Report:
    """Measure the traffic of lookups, both broadcasts, and every aggregate and join strategy against ring size."""
    hops: dict[int, float] = {}
    samples: list[_Sample] = []
    with closing(sqlite3.connect(":memory:")) as oracle:
        cluster = _Cluster(seed, rows, oracle)
        for size in (min(2**power, nodes) for power in range(1, (nodes - 1).bit_length() + 1)):
            progress(f"{size:,} of {nodes:,} nodes")
            cluster.grow(size)
            lookups = cluster.ring.look_up(_LOOKUPS, step_s=0.02)
            require(lookups.wrong == 0, "a lookup missed its owner")
            hops[size] = fmean(lookups.hops)
            asker = cluster.ring.random.choice(cluster.ring.live)
            samples += cluster.broadcast("tree", "broadcast", asker), cluster.broadcast("walk", "walk", asker)
            for kind, (name, _, _) in _QUERIES.items():
                samples += [cluster.query(kind, strategy, asker) for strategy in STRATEGIES[name]]
    return Report(_measures(hops, samples), _tables(hops, samples), _charts(hops, samples))


def _hop_bound(nodes: int) -> float:
    return math.log2(nodes) / 2 + 1


def _measures(hops: dict[int, float], samples: list[_Sample]) -> list[Measure]:
    nodes = max(hops)
    casts = [each for each in samples if each.kind == "broadcast"]
    trees = [each for each in samples if (each.kind, each.strategy) == ("aggregate", "tree")]
    at_most = f"at {nodes:,} nodes"
    return [
        Measure(
            "Mean lookup hops",
            f"{_hop_bound(nodes):.2f} {at_most}",
            "at most log2(N)/2 + 1 at every size",
            f"{hops[nodes]:.2f} {at_most}",
            all(mean <= _hop_bound(size) for size, mean in hops.items()),
            {"hops": hops[nodes]},
        ),
        Measure(
            "Messages of a broadcast",
            f"{nodes - 1:,} {at_most}",
            "N - 1 at every size",
            f"{casts[-2].cost.messages:,} {at_most}",
            all(each.cost.messages == each.nodes - 1 for each in casts),
            {"messages": casts[-2].cost.messages},
        ),
        Measure(
            "Messages of a tree aggregate",
            f"{2 * (nodes - 1):,} {at_most}",
            "2(N - 1) at every size",
            f"{trees[-1].cost.messages:,} {at_most}",
            all(each.cost.messages == 2 * (each.nodes - 1) for each in trees),
            {"messages": trees[-1].cost.messages},
        ),
        Measure(
            "Most nodes that report to one, in a tree aggregate",
            f"{math.log2(nodes) + 3:.0f} {at_most}",
            "at most log2(N) + 3 at every size",
            f"{trees[-1].cost.most_reporters} {at_most}",
            all(each.cost.most_reporters <= math.log2(each.nodes) + 3 for each in trees),
            {"reporters": trees[-1].cost.most_reporters},
        ),
    ]


def _query_row(sample: _Sample) -> dict[str, Cell]:
    row: dict[str, Cell] = {"nodes": sample.nodes, "strategy": sample.strategy}
    cost = sample.cost
    for name, flow in ("query", cost.query), ("result", cost.result):
        row |= {f"{name} msgs": flow.messages, f"{name} rows": flow.rows, f"{name} bytes": flow.bytes}
    return row | {
        "busiest %": round(100 * cost.busiest_bytes / cost.bytes),
        "answer rows/s": round(sample.answer_rows / max(cost.cpu_s, 1e-6)),
    }


def _tables(hops: dict[int, float], samples: list[_Sample]) -> dict[str, list[dict[str, Cell]]]:
    overlay: dict[int, dict[str, Cell]] = {size: {"nodes": size, "lookup hops": mean} for size, mean in hops.items()}
    for nodes, kind, strategy, cost, _ in samples:
        if kind == "broadcast":
            overlay[nodes] |= {
                f"{strategy} msgs": cost.messages,
                f"{strategy} bytes": cost.bytes,
                f"{strategy} ms": round(cost.simulated_s * 1000),
            }
    legend = "busiest: one node's share of the bytes received; rows/s: per CPU second of all nodes together"
    return {
        "Lookups and broadcasts (simulated time, at 1 ms a message)": list(overlay.values()),
        **{f"{kind.title()}s ({legend})": [_query_row(s) for s in samples if s.kind == kind] for kind in _QUERIES},
    }


def _charts(hops: dict[int, float], samples: list[_Sample]) -> list[Curves | Bars]:
    def curves(kind: str, title: str, unit: str, height: Callable[[Cost], float]) -> Curves:
        points: dict[str, list[tuple[float, float]]] = {}
        for each in samples:
            if each.kind == kind and each.strategy != "auto":  # It would hide the curve of the one that it picks.
                points.setdefault(each.strategy, []).append((each.nodes, height(each.cost)))
        return Curves(f"{kind.title()}: {title}", "nodes", unit, points, log_x=True, log_y=True)

    lookups = {"measured": list(hops.items()), "log2(N)/2 + 1": [(size, _hop_bound(size)) for size in hops]}
    charts: list[Curves | Bars] = [
        Curves("Lookup: path length", "nodes", "mean hops", lookups, log_x=True),
        curves("broadcast", "time for N - 1 messages", "ms, at 1 ms a hop", lambda cost: cost.simulated_s * 1000),
        curves("aggregate", "fan-in", "most nodes that report to one", lambda cost: cost.most_reporters),
    ]
    for kind in _QUERIES:
        charts += [
            curves(kind, "query traffic", "kB sent", lambda cost: cost.query.bytes / 1000),
            curves(kind, "result traffic", "kB sent", lambda cost: cost.result.bytes / 1000),
            curves(kind, "the busiest node", "kB received", lambda cost: cost.busiest_bytes / 1000),
        ]
    return charts
