"""One scan after another, on an idle machine and while other processes keep every core busy."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median
from time import perf_counter

from p2node._bench.command import progress, require
from p2node._bench.report import Measure, Report
from p2node._bench.store_cluster import NODES
from p2node._client.connection import Connection
from p2node._client.sockets import connect
from p2node._local_cluster import LocalCluster

_ROUNDS = 2
_MOST_RATIO = 4
_ROWS_PER_CUSTOMER = 200  # Enough for the threads' work to outweigh the messages.
_FILL = """
    INSERT INTO samples WITH RECURSIVE numbers(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM numbers LIMIT ?)
    SELECT n, n % 100, n * 0.5 FROM numbers
"""
_ROWS_PER_FILL = 50_000
_SCAN = "SELECT kind, count(*), avg(value) FROM samples GROUP BY kind"
_SPIN = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: sum(range(100_000))"


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout
            process.stdout.readline()
        yield


def _scans_ms(db: Connection, rows: int, seconds: float) -> Iterator[float]:
    end = perf_counter() + seconds
    while (started := perf_counter()) < end:
        require(sum(count for _, count, _ in db.execute(_SCAN)) == rows, "a scan missed rows")
        yield 1000 * (perf_counter() - started)


def contention(report: Report, local: LocalCluster, customers: int, seconds: float) -> None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    progress(f"scans, idle and beside {cores} busy processes")
    rows = customers * _ROWS_PER_CUSTOMER
    idle: list[float] = []
    busy: list[float] = []
    with connect(local.addresses[0], timeout=300, autocommit=True) as db:
        db.execute(f"CREATE TABLE samples (k INTEGER PRIMARY KEY, kind, value) WITH (fragments = {NODES})")
        for start in range(0, rows, _ROWS_PER_FILL):
            db.execute(_FILL, (start, min(_ROWS_PER_FILL, rows - start)))
        local.settle()
        for _ in range(_ROUNDS):
            for samples, count in (idle, 0), (busy, cores):
                with _busy_processes(count):
                    samples.extend(_scans_ms(db, rows, seconds / _ROUNDS))
        db.execute("DROP TABLE samples")
    idle_ms, busy_ms = median(idle), median(busy)
    ratio = busy_ms / idle_ms
    report.measures.append(
        Measure(
            f"A scan of {rows:,} rows beside {cores} busy processes, one for each core",
            f"Idle: {idle_ms:.0f} ms",
            f"at most {_MOST_RATIO}x",
            f"{ratio:.2f}x ({busy_ms:.0f} ms)",
            ratio <= _MOST_RATIO,
            {"idle_ms": idle_ms, "busy_ms": busy_ms, "ratio": ratio},
        )
    )
