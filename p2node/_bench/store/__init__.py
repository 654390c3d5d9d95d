"""Measure keyed requests against etcd, loading against SQLite, and what HTTP, TLS, faults and idling cost.

Three real processes each sync a copy. Data goes under $TMPDIR, which should be on a real disk.
"""

from p2node._bench.harness.command import ROUNDS, SEED, Part, benchmark, number
from p2node._bench.store.keyed import against_etcd, http_cost, tls_cost
from p2node._bench.store.loading import loads
from p2node._bench.store.upkeep import degraded_writes, failover, idle_traffic

_PARTS: dict[str, Part] = {"latency": against_etcd, "throughput": against_etcd, "http": http_cost, "tls": tls_cost}
_PARTS |= {"load": loads, "growth": loads, "failover": failover, "degraded": degraded_writes, "idle": idle_traffic}

command = benchmark(
    "store",
    __doc__,
    _PARTS,
    number("--requests", 300, 1, None, "For latency and http: to each node, in each round."),
    number("--seconds", 2.0, 0.1, 600, "For throughput and tls: of each round."),
    number("--flights", 336_776, 1, None, "To load. Growth loads them ten times."),
    number("--writes", 5000, 10, None, "For degraded: with one node down."),
    number("--fragments", 1000, 1, 1024, "Of the idle table."),
    ROUNDS,
    SEED,
)
