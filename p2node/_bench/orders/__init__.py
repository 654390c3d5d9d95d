"""Measure order entry against SQLite, reads beside scans, scans beside busy processes, overload, and scale.

The workload is the one that Bubba was measured with. Data goes under $TMPDIR, which should be on a real disk.
"""

from p2node._bench.harness.command import SEED, benchmark, number, progress
from p2node._bench.harness.processes import NODES, fresh_cluster
from p2node._bench.harness.report import Report
from p2node._bench.orders.scans import contention, latency
from p2node._bench.orders.shop import Shop
from p2node._bench.orders.transactions import mix, overload, scale

_PARTS = "mix", "latency", "contention", "overload", "scale"


def _on_processes(report: Report, only: list[str], customers: int, seconds: float, in_flight: int, seed: int) -> None:
    with fresh_cluster() as (cluster, db):
        progress(f"loading {customers:,} customers")
        shop = Shop(customers, seed)
        shop.fill(db, NODES)
        cluster.settle()
        if "mix" in only:
            mix(report, cluster, shop, seconds, in_flight)
        if "latency" in only:
            latency(report, cluster, shop, seconds / 2)
        if "contention" in only:
            contention(report, cluster, db, customers, seconds / 2)
        if "overload" in only:
            overload(report, cluster, shop, seconds)
        progress("checking money and stock")
        shop.audit(db)


command = benchmark(
    "orders",
    __doc__,
    {part: scale if part == "scale" else _on_processes for part in _PARTS},
    number("--customers", 2000, 10, 1_000_000, "Each brings 5 items and 3 orders."),
    number("--seconds", 8.0, 0.1, 600, "Of the mix. Other phases take less."),
    number("--in-flight", 24, 1, 1024, "Requests at a time, for the mix."),
    number("--nodes", 64, 9, 256, "Simulated, for scale, to compare with 8."),
    SEED,
)
