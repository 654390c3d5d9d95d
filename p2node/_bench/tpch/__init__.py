"""Measure the 22 queries of TPC-H against SQLite and DuckDB, then speed-up and scale-up.

The workload is derived from the Transaction Processing Performance Council's TPC-H, and the results are not comparable
with published TPC-H results. Data goes under $TMPDIR.
"""

from p2node._bench.harness.command import benchmark, number
from p2node._bench.tpch.comparison import compare
from p2node._bench.tpch.data import MEMORY_SCALE, SCALE
from p2node._bench.tpch.growth import memory, scale_up, speed_up

command = benchmark(
    "tpch",
    __doc__,
    {"queries": compare, "speedup": speed_up, "scaleup": lambda report: scale_up(report), "memory": memory},
    number("--scale", None, 0.001, 100, f"1 is about a gigabyte. By default {SCALE}, and {MEMORY_SCALE} for memory."),
    number("--nodes", 2, 1, 64, "Real processes, for queries and memory."),
    number("--query", (), 1, 22, "Run just this one of the 22. May repeat.", multiple=True),
    number("--rounds", 3, 1, None, "After one warm-up. The median counts."),
    number("--baseline-limit", 10.0, 0.001, 86_400, "Stop a query on SQLite after so many seconds, and count those."),
    if_named="memory",
)
