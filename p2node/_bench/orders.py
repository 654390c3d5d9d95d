"""Short transactions beside long queries, on the order-entry workload that Bubba was measured with."""

import math

import click

from p2node._bench.command import benchmark
from p2node._bench.orders_cluster import open_shop
from p2node._bench.orders_contention import contention
from p2node._bench.orders_latency import latency
from p2node._bench.orders_mix import mix
from p2node._bench.orders_overload import overload
from p2node._bench.orders_scale import scale
from p2node._bench.report import Report
from p2node._cli.signals import interrupt_once

_PARTS = "mix", "latency", "contention", "overload", "scale"


@benchmark
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May repeat.")
@click.option("--customers", type=click.IntRange(10, 1_000_000), default=2000, help="Each brings 5 items and 3 orders.")
@click.option("--seconds", type=click.FloatRange(0.1, 600), default=8.0, help="Of the mix. Other phases take less.")
@click.option("--in-flight", type=click.IntRange(1, 1024), default=24, help="Requests at a time, for the mix.")
@click.option("--nodes", type=click.IntRange(9, 256), default=64, help="Simulated, for scale, to compare with 8.")
@click.option("--seed", default=1)
def orders(only: tuple[str, ...], customers: int, seconds: float, in_flight: int, nodes: int, seed: int) -> Report:
    """Measure order entry against SQLite, reads beside scans, scans beside busy processes, overload, and scale.

    Data goes under $TMPDIR, which should be on a real disk.
    """
    if math.isnan(seconds):
        raise click.BadParameter("it must be a number", param_hint="--seconds")
    parts, report = set(only or _PARTS), Report()
    interrupt_once()
    if parts - {"scale"}:
        with open_shop(customers, seed) as (local, shop):
            if "mix" in parts:
                mix(report, local, shop, seconds, in_flight)
            if "latency" in parts:
                latency(report, local, shop, seconds / 2)
            if "contention" in parts:
                contention(report, local, customers, seconds / 2)
            if "overload" in parts:
                overload(report, local, shop, seconds)
    if "scale" in parts:
        scale(report, nodes, seed)
    return report
