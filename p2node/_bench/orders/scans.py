"""What scans do to keyed reads, and what busy processes do to scans."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from statistics import median
from time import perf_counter
from typing import Any

import trio

from p2node import Connection
from p2node._bench.harness.command import require
from p2node._bench.harness.load import drive, open_loop
from p2node._bench.harness.processes import NODES, Cluster
from p2node._bench.harness.report import Report, p99, spread
from p2node._bench.harness.timing import lap, take_turns
from p2node._bench.orders.shop import Shop
from p2node._cores import cores

_ROUNDS = 2
_READS_PER_S = 200
_READ = "SELECT customer, balance FROM customers WHERE customer = ?"
_SCAN_LINES = "SELECT quantity, count(*), avg(item) FROM lines GROUP BY quantity"

_SAMPLES_PER_CUSTOMER = 200  # Enough for the threads' work to outweigh the messages.
_SAMPLES_PER_FILL = 50_000
_FILL = """
    INSERT INTO samples WITH RECURSIVE numbers(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM numbers LIMIT ?)
    SELECT n, n % 100, n * 0.5 FROM numbers
"""
_SCAN_SAMPLES = "SELECT kind, count(*), avg(value) FROM samples GROUP BY kind"
_SPIN = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: sum(range(100_000))"


def latency(report: Report, cluster: Cluster, shop: Shop, seconds: float) -> None:
    """Keyed reads on an idle cluster, and while every node is asked for one scan after another."""

    async def phase(clients: Iterator[Any], scanners: int, for_s: float) -> None:
        async def read(db: Any) -> None:
            customer = shop.random.randrange(shop.customers)
            with lap(busy if scanners else idle):
                rows = await (await db.execute(_READ, (customer,))).fetchall()
            require([row[0] for row in rows] == [customer], "a keyed read returned the wrong rows")

        async def scan(db: Any) -> None:
            while not stopped.is_set():
                with lap(scans):
                    require(await (await db.execute(_SCAN_LINES)).fetchall(), "a scan returned nothing")

        stopped = trio.Event()
        async with trio.open_nursery() as nursery:
            for db in islice(clients, scanners):
                nursery.start_soon(scan, db)
            await open_loop(clients, read, _READS_PER_S, for_s)
            stopped.set()

    idle, busy, scans = list[float](), list[float](), list[float]()
    drive(cluster, phase, NODES, seconds / 10)  # So that neither side pays for preparing its statements.
    del busy[:], scans[:]
    title = f"p99 of keyed reads during {NODES} continuous scans"
    take_turns(title, _ROUNDS, [0, NODES], lambda scanners: drive(cluster, phase, scanners, seconds / _ROUNDS))
    samples = {"reads, idle": idle, "reads, during scans": busy, "the scans": scans}
    rows = [{"what": what, **spread(each)} for what, each in samples.items()]
    report.tables[f"{_READS_PER_S} keyed reads a second, with latencies in ms"] = rows
    report.compare(title, "ms", "Idle", {"scanning_ms": p99(busy), "idle_ms": p99(idle)})


def contention(report: Report, cluster: Cluster, db: Connection, customers: int, seconds: float) -> None:
    """One scan after another, on an idle machine and while other processes keep every core busy."""

    def scan_beside(spinners: int) -> None:
        with ExitStack() as stack:
            for _ in range(spinners):
                process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE))
                stack.callback(process.kill)
                assert process.stdout
                process.stdout.readline()
            end = perf_counter() + seconds / _ROUNDS
            while perf_counter() < end:
                with lap(busy if spinners else idle):
                    require(sum(count for _, count, _ in db.execute(_SCAN_SAMPLES)) == rows, "a scan missed rows")

    rows, idle, busy = customers * _SAMPLES_PER_CUSTOMER, list[float](), list[float]()
    db.execute(f"CREATE TABLE samples (k INTEGER PRIMARY KEY, kind, value) WITH (fragments = {NODES})")
    for start in range(0, rows, _SAMPLES_PER_FILL):
        db.execute(_FILL, (start, min(_SAMPLES_PER_FILL, rows - start)))
    cluster.settle()
    title = f"A scan of {rows:,} rows beside {cores()} busy processes, one for each core"
    take_turns(title, _ROUNDS, [0, cores()], scan_beside)
    db.execute("DROP TABLE samples")
    report.compare(title, "ms", "Idle", {"busy_ms": median(busy), "idle_ms": median(idle)})
