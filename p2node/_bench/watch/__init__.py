"""Measure the delay and cost of a watched change, the sharing of a standing query, and writes beside watches.

Data goes under $TMPDIR, which should be on a real disk.
"""

from p2node._bench.harness.command import SEED, benchmark, number
from p2node._bench.watch.processes import latency, throughput
from p2node._bench.watch.simulated import FEW_ROWS, cost, sharing

command = benchmark(
    "watch",
    __doc__,
    {"latency": latency, "cost": cost, "sharing": sharing, "throughput": throughput},
    number("--rows", 10**6, 1000, 10**7, f"For cost, against {FEW_ROWS:,}."),
    number("--subscribers", 1000, 2, 10_000, "For sharing, against one."),
    number("--changes", 30, 3, 1000, "For latency, cost and sharing."),
    number("--seconds", 6.0, 0.1, 600, "Of writes, with watches and without."),
    SEED,
)
