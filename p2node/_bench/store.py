"""The replicated store, on three real processes that each sync a copy. Times are wall time."""

import click

from p2node._bench.command import benchmark
from p2node._bench.report import Report
from p2node._bench.store_keyed import filled_systems, latency, throughput, tls_cost
from p2node._bench.store_loading import loading
from p2node._bench.store_upkeep import degraded_writes, failover, idle_traffic
from p2node._cli.signals import interrupt_once

_PARTS = "latency", "throughput", "tls", "load", "growth", "failover", "degraded", "idle"


@benchmark
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May repeat.")
@click.option("--requests", type=click.IntRange(min=1), default=300, help="For latency: to each node, in each round.")
@click.option("--seconds", type=click.FloatRange(0.1, 600), default=2.0, help="For throughput and tls: of each round.")
@click.option("--flights", type=click.IntRange(min=1), default=336_776, help="To load. Growth loads them ten times.")
@click.option("--writes", type=click.IntRange(min=10), default=5000, help="For degraded: with one node down.")
@click.option("--fragments", type=click.IntRange(1, 1024), default=1000, help="Of the idle table.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="The sides take turns, and keep their medians.")
@click.option("--seed", default=1)
def store(
    only: tuple[str, ...],
    requests: int,
    seconds: float,
    flights: int,
    writes: int,
    fragments: int,
    rounds: int,
    seed: int,
) -> Report:
    """Measure keyed requests against etcd, the cost of TLS, loading against SQLite, and what faults and idling cost.

    Data goes under $TMPDIR, which should be on a real disk.
    """
    parts, report = set(only or _PARTS), Report()
    interrupt_once()
    if parts & {"latency", "throughput"}:
        with filled_systems(seed) as systems:
            if "latency" in parts:
                latency(report, systems, requests, rounds)
            if "throughput" in parts:
                throughput(report, systems, seconds, rounds)
    if "tls" in parts:
        tls_cost(report, seed, seconds, rounds)
    if parts & {"load", "growth"}:
        loading(report, flights, rounds, with_growth="growth" in parts)
    if "failover" in parts:
        failover(report, rounds)
    if "degraded" in parts:
        degraded_writes(report, writes, rounds)
    if "idle" in parts:
        idle_traffic(report, seed, fragments)
    return report
