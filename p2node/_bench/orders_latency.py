"""Keyed reads on an idle cluster, and while every node is asked for one scan after another."""

from time import perf_counter

import trio

from p2node._bench.command import progress, require
from p2node._bench.orders_cluster import clients, percentile
from p2node._bench.orders_shop import Shop
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import NODES
from p2node._client.async_connection import AsyncConnection
from p2node._local_cluster import LocalCluster

_READS_PER_S = 200
_ROUNDS = 2
_MOST_RATIO = 3
_READ = "SELECT customer, balance FROM customers WHERE customer = ?"
_SCAN = "SELECT quantity, count(*), avg(item) FROM lines GROUP BY quantity"


async def _phase(local: LocalCluster, shop: Shop, seconds: float, scanners: int) -> tuple[list[float], list[float]]:
    """The times of the reads and of the scans, in ms. Reads go by the clock, or a stall would delay only one."""
    reads: list[float] = []
    scans: list[float] = []

    async def read(db: AsyncConnection, customer: int) -> None:
        started = perf_counter()
        rows = await (await db.execute(_READ, (customer,))).fetchall()
        reads.append(1000 * (perf_counter() - started))
        require([row[0] for row in rows] == [customer], "a keyed read returned the wrong rows")

    async def scan(db: AsyncConnection) -> None:
        while len(reads) < count:
            started = perf_counter()
            require(await (await db.execute(_SCAN)).fetchall(), "a scan returned nothing")
            scans.append(1000 * (perf_counter() - started))

    count = round(seconds * _READS_PER_S)
    async with clients(local) as (nursery, connections):
        for _ in range(scanners):
            nursery.start_soon(scan, next(connections))
        start = trio.current_time()
        for number in range(count):
            await trio.sleep_until(start + (number + 1) / _READS_PER_S)
            nursery.start_soon(read, next(connections), shop.random.randrange(shop.customers))
    return reads, scans


def latency(report: Report, local: LocalCluster, shop: Shop, seconds: float) -> None:
    progress("keyed reads, idle and during scans")
    trio.run(_phase, local, shop, seconds / 10, NODES)  # So that neither side pays for preparing its statements.
    idle: list[float] = []
    busy: list[float] = []
    scans: list[float] = []
    for _ in range(_ROUNDS):
        for samples, scanners in (idle, 0), (busy, NODES):
            reads, scanned = trio.run(_phase, local, shop, seconds / _ROUNDS, scanners)
            samples.extend(reads)
            scans.extend(scanned)
    report.tables[f"{_READS_PER_S} keyed reads a second, with latencies in ms"] = [
        {"what": what, "count": len(each), "median": percentile(each, 0.5), "p99": percentile(each, 0.99)}
        for what, each in {"reads, idle": idle, "reads, during scans": busy, "the scans": scans}.items()
    ]
    idle_ms, busy_ms = percentile(idle, 0.99), percentile(busy, 0.99)
    ratio = busy_ms / idle_ms
    report.measures.append(
        Measure(
            f"p99 of keyed reads during {NODES} continuous scans",
            f"Idle: {idle_ms:.2f} ms",
            f"at most {_MOST_RATIO}x",
            f"{ratio:.2f}x ({busy_ms:.2f} ms)",
            ratio <= _MOST_RATIO,
            {"idle_ms": idle_ms, "scanning_ms": busy_ms, "ratio": ratio},
        )
    )
    report.charts.append(Bars("p99 of keyed reads", "ms", {"idle": idle_ms, "during scans": busy_ms}))
