"""What a second node gains, how much memory a large database needs, and Bubba's scale-up in the simulator."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from statistics import median

from p2node import Connection, Simulation
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.report import ONLY_ON_LINUX, Curves, Report
from p2node._bench.harness.simulated import NO_LATENCY_S, Database
from p2node._bench.harness.timing import take_turns, timed
from p2node._bench.harness.wiretap import Wiretap
from p2node._bench.tpch.answers import Expected
from p2node._bench.tpch.data import MEMORY_SCALE, SCALE, TABLES, generated, queries
from p2node._bench.tpch.systems import fetch, filled_cluster, filled_sqlite

_SEED, _BATCH_ROWS, _KINDS = 1, 40_000, 8
# For scale-up, by name: its text, and the tables that it scans. They are equally large, and not placed by `code`.
_QUERIES = {
    "scan with aggregate": ("SELECT kind, count(*), sum(amount) FROM sales GROUP BY kind", ("sales",)),
    "rehashed join with aggregate": (
        "SELECT items.kind, count(*), sum(sales.amount) FROM sales JOIN items USING (code) GROUP BY items.kind",
        ("sales", "items"),
    ),
}
_QUANTITIES = "rows scanned or received", "bytes that carry rows", "bytes of all messages"


def _checked_s(db: Connection, sql: str, expected: Expected) -> float:
    seconds, rows = timed(partial(fetch, db, sql))
    require(expected.matches(rows), f"the answer differs from SQLite's: {sql}")
    return seconds


def speed_up(report: Report, scale: float | None, rounds: int) -> None:
    title = "Speed-up of query 1, a scan with aggregate, from 1 node to 2"
    sql, tables = queries(scale or SCALE)[1], [table for table in TABLES if table.name == "lineitem"]
    with generated(scale or SCALE, tables) as data:
        with filled_sqlite(data, tables) as oracle:
            expected = Expected(oracle, sql)
        with filled_cluster(data, 1, tables) as (_, one), filled_cluster(data, 2, tables) as (_, two):
            times = take_turns(title, 1 + rounds, [one, two], lambda db: _checked_s(db, sql, expected))
    one_s, two_s = (median(counted) for _warm_up, *counted in times)
    report.compare(title, "s", "On 1 node", {"two_nodes_s": two_s, "one_node_s": one_s}, inverse="faster")


def memory(report: Report, query: Sequence[int], scale: float | None, nodes: int) -> None:
    scale = scale or MEMORY_SCALE
    with generated(scale) as data, filled_cluster(data, nodes) as (cluster, db):
        most_mb = loading_mb = cluster.largest_mb()
        for number, sql in queries(scale, query).items():
            seconds, _ = timed(partial(fetch, db, sql))
            most_mb = cluster.largest_mb()
            progress(f"query {number}: {seconds:.2f} s, and a peak of {most_mb:.0f} MB so far")
    title = f"The largest node's peak memory at scale {scale:g}, over loading and the queries (answers not checked)"
    if not most_mb:
        return report.add(title, ONLY_ON_LINUX)
    report.compare(title, "MB", "Over loading alone", {"peak_mb": most_mb, "loading_mb": loading_mb})


def _fill(cluster: Database, oracle: sqlite3.Connection, count: int) -> None:
    random = cluster.random
    for table in "sales", "items":
        create = f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, code INTEGER, kind INTEGER, amount INTEGER)"
        cluster.db.execute(f"{create} WITH (replicas = 1, fragments = {len(cluster.live)})")
        oracle.execute(create)
        # Each code once in each table, and all of one length when packed, so that rows do not widen with the ring.
        codes = random.sample(range(2**20, 2**20 + count), count)
        rows = [(key, code, random.randrange(_KINDS), random.randrange(1000)) for key, code in enumerate(codes)]
        insert = f"INSERT INTO {table} VALUES (?, ?, ?, ?)"
        oracle.executemany(insert, rows)
        for start in range(0, count, _BATCH_ROWS):
            cluster.db.executemany(insert, rows[start : start + _BATCH_ROWS])
    cluster.settle()


def _busiest(cluster: Database, oracle: sqlite3.Connection, sql: str, tables: Sequence[str]) -> list[int]:
    """Each quantity on the node that has the most of it. Bytes are those sent plus those received."""
    expected, tap = Expected(oracle, sql), Wiretap(cluster)
    rows, row_bytes, all_bytes = Counter[str](), Counter[str](), Counter[str]()
    for table, node, count in cluster.db.execute('SELECT table_name, node, "rows" FROM p2_replicas'):
        rows[node] += count if table in tables else 0
    _checked_s(cluster.db, sql, expected)
    while tap.widen():  # Again, if the run sent a relation that nobody had sent before.
        messages = tap.record(lambda: _checked_s(cluster.db, sql, expected))
    for each in messages:
        ends = {each.sender: each.bytes, each.receiver: each.bytes}
        all_bytes.update(ends)
        row_bytes.update(ends if each.rows else {})
        rows[each.receiver] += each.rows
    return [max(each.values(), default=0) for each in (rows, row_bytes, all_bytes)]


def scale_up(report: Report, sizes: Sequence[int] = (4, 16, 64), rows_per_node: int = 5000) -> None:
    """What a query asks of the busiest node, as simulated nodes and rows grow together."""
    loads: dict[str, list[list[int]]] = {name: [] for name in _QUERIES}
    for nodes in sizes:
        progress(f"scale-up: {nodes} simulated nodes")
        cluster = Database(Simulation(_SEED, NO_LATENCY_S), _SEED, nodes)
        with closing(sqlite3.connect("")) as oracle:
            _fill(cluster, oracle, nodes * rows_per_node)
            for name, query in _QUERIES.items():
                loads[name].append(_busiest(cluster, oracle, *query))
    title = f"The busiest simulated node, at {rows_per_node:,} rows of each table per node (bytes: sent plus received)"
    report.tables[title] = [
        {"query": name, "nodes": nodes, **dict(zip(_QUANTITIES, load, strict=True))}
        for name in _QUERIES
        for nodes, load in zip(sizes, loads[name], strict=True)
    ]
    for name in _QUERIES:
        curves = {}
        for quantity, *amounts in zip(_QUANTITIES, *loads[name], strict=True):
            curves[quantity] = [(nodes, each / max(amounts[0], 1)) for nodes, each in zip(sizes, amounts, strict=True)]
            title = f"Scale-up of a {name}: the busiest node's {quantity} at {sizes[-1]} nodes"
            report.compare(title, quantity.split()[0], f"At {sizes[0]}", {"last": amounts[-1], "first": amounts[0]})
        report.charts.append(Curves(f"Scale-up of a {name}", "nodes", "the busiest node's growth", curves, log_x=True))
