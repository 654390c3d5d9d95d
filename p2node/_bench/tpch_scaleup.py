"""Bubba's scale-up: what a query asks of the busiest node, as simulated nodes and rows grow together."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from random import Random
from typing import NamedTuple

from dbops.model.packing import unpack
from elements.codec import Encoder
from elements.values import Row
from p2node._bench.command import progress, require
from p2node._bench.report import Curves, Measure, Report
from p2node._bench.rings import Ring
from p2node._bench.tpch_answers import Expected
from p2node._client.connection import Connection
from p2node._errors import OperationalError
from p2node._simulation.recorder import Seen
from p2node._simulation.simulation import Simulation

_SEED = 1
_LATENCY_S = 0.00001  # A query then ends so soon that the upkeep meanwhile hardly counts.
_PATIENCE_S = 300
_LENGTH_BYTES = 4
_BATCH_ROWS = 40_000
_KINDS = 8
_MOST_GROWTH = 2

# By name: its text, and the tables that it scans. The two are equally large, and neither is placed by `code`.
_QUERIES = {
    "scan with aggregate": ("SELECT kind, count(*), sum(amount) FROM sales GROUP BY kind", ("sales",)),
    "rehashed join with aggregate": (
        "SELECT items.kind, count(*), sum(sales.amount) FROM sales JOIN items USING (code) GROUP BY items.kind",
        ("sales", "items"),
    ),
}
# The relations that carry rows, and where a tuple has them packed.
_CARRIERS: dict[str, Callable[[Row], bytes | None]] = {
    "db::batch": lambda fields: fields[5] and fields[5][1],
    "db::parcel": lambda fields: fields[5],
}
_QUANTITIES = "rows scanned or received", "bytes that carry rows", "bytes of all messages"


class _Load(NamedTuple):
    """Each is that of the node which has the most. Bytes are those sent plus those received."""

    rows: int
    row_bytes: int
    all_bytes: int


class _Meter:
    def __init__(self, sim: Simulation, nodes: Sequence[str]) -> None:
        self._sim, self._nodes, self._encode = sim, set(nodes), Encoder().encode
        self._seen: dict[str, list[Seen]] = {}

    def measure(self, query: Callable[[], None], scanned: Counter[str]) -> _Load:
        """Of its second run, or of a later one if that sent a relation which nobody had sent before."""
        query()
        while True:
            self._seen |= {name: self._sim.watch(name) for name in self._sim.traffic if name not in self._seen}
            for seen in self._seen.values():
                seen.clear()
            query()
            if self._sim.traffic.keys() <= self._seen.keys():
                return self._busiest(scanned)

    def _busiest(self, scanned: Counter[str]) -> _Load:
        rows, row_bytes, all_bytes = scanned.copy(), Counter[str](), Counter[str]()
        for name, arrivals in self._seen.items():
            for seen in arrivals:
                if seen.source is None or seen.source == seen.node or seen.source not in self._nodes:
                    continue
                size = len(self._encode((name, seen.fields))) + _LENGTH_BYTES
                ends = {seen.source: size, seen.node: size}
                all_bytes.update(ends)
                if name in _CARRIERS and (packed := _CARRIERS[name](seen.fields)) and (count := len(unpack(packed))):
                    rows[seen.node] += count
                    row_bytes.update(ends)
        return _Load(*(max(each.values(), default=0) for each in (rows, row_bytes, all_bytes)))


def _settle(sim: Simulation, db: Connection, nodes: int) -> None:
    deadline = sim.now + _PATIENCE_S
    while True:
        sim.run(1)
        with suppress(OperationalError):
            if db.execute("SELECT live, settled FROM p2_cluster").fetchall() == [(nodes, 1)]:
                return
        require(sim.now < deadline, f"{nodes} simulated nodes did not settle")


def _fill(db: Connection, oracle: sqlite3.Connection, nodes: int, count: int) -> None:
    random = Random(_SEED)
    for table in "sales", "items":
        create = f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, code INTEGER, kind INTEGER, amount INTEGER)"
        db.execute(f"{create} WITH (replicas = 1, fragments = {nodes})")
        oracle.execute(create)
        # Each code once in each table, and all of one length when packed, so that rows do not widen with the ring.
        codes = random.sample(range(2**20, 2**20 + count), count)
        rows = [(key, code, random.randrange(_KINDS), random.randrange(1000)) for key, code in enumerate(codes)]
        insert = f"INSERT INTO {table} VALUES (?, ?, ?, ?)"
        oracle.executemany(insert, rows)
        for start in range(0, count, _BATCH_ROWS):
            db.executemany(insert, rows[start : start + _BATCH_ROWS])


def _measure(db: Connection, oracle: sqlite3.Connection, meter: _Meter, name: str) -> _Load:
    sql, tables = _QUERIES[name]
    expected, scanned = Expected(oracle, sql), Counter[str]()
    for table, node, rows in db.execute('SELECT table_name, node, "rows" FROM p2_replicas'):
        if table in tables:
            scanned[node] += rows

    def query() -> None:
        require(expected.matches(db.execute(sql).fetchall()), f"the {name} differs from SQLite's")

    return meter.measure(query, scanned)


def _loads(nodes: int, rows_per_node: int) -> dict[str, _Load]:
    progress(f"scale-up: {nodes} simulated nodes")
    sim = Simulation(_SEED, _LATENCY_S)
    ring = Ring(sim, _SEED, "chord.olg")
    ring.grow(nodes)
    with sim.connect(ring.live[0], timeout=_PATIENCE_S, autocommit=True) as db, closing(sqlite3.connect("")) as oracle:
        _settle(sim, db, nodes)
        _fill(db, oracle, nodes, nodes * rows_per_node)
        _settle(sim, db, nodes)
        meter = _Meter(sim, ring.live)
        return {name: _measure(db, oracle, meter, name) for name in _QUERIES}


def scale_up(report: Report, sizes: Sequence[int] = (4, 16, 64), rows_per_node: int = 5000) -> None:
    loads = {nodes: _loads(nodes, rows_per_node) for nodes in sizes}
    title = f"The busiest simulated node, at {rows_per_node:,} rows of each table per node (bytes: sent plus received)"
    report.tables[title] = [
        {"query": name, "nodes": nodes, **dict(zip(_QUANTITIES, loads[nodes][name], strict=True))}
        for name in _QUERIES
        for nodes in sizes
    ]
    for name in _QUERIES:
        curves = {}
        for place, quantity in enumerate(_QUANTITIES):
            amounts = [loads[nodes][name][place] for nodes in sizes]
            growth = [amount / max(amounts[0], 1) for amount in amounts]
            curves[quantity] = list(zip(sizes, growth, strict=True))
            report.measures.append(
                Measure(
                    f"Scale-up of a {name}: the busiest node's {quantity}",
                    f"{amounts[0]:,} at {sizes[0]} nodes",
                    f"at most {_MOST_GROWTH}x",
                    f"{growth[-1]:.2f}x ({amounts[-1]:,} at {sizes[-1]} nodes)",
                    growth[-1] <= _MOST_GROWTH,
                    {"first": amounts[0], "last": amounts[-1], "ratio": growth[-1]},
                )
            )
        report.charts.append(Curves(f"Scale-up of a {name}", "nodes", "the busiest node's growth", curves, log_x=True))
