"""Continuous queries: how soon a change arrives, what it costs, and how little its subscribers and watches add."""

import math

import click

from p2node._bench.command import benchmark
from p2node._bench.report import Report
from p2node._bench.watch_processes import latency, throughput
from p2node._bench.watch_simulated import FEW_ROWS, cost, sharing
from p2node._cli.signals import interrupt_once

_PARTS = "latency", "cost", "sharing", "throughput"


@benchmark
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May repeat.")
@click.option("--rows", type=click.IntRange(1000, 10**7), default=10**6, help=f"For cost, against {FEW_ROWS:,}.")
@click.option("--subscribers", type=click.IntRange(2, 10_000), default=1000, help="For sharing, against one.")
@click.option("--changes", type=click.IntRange(3, 1000), default=30, help="For latency, cost and sharing.")
@click.option("--seconds", type=click.FloatRange(0.1, 600), default=6.0, help="Of writes, with watches and without.")
@click.option("--seed", default=1)
def watch(only: tuple[str, ...], rows: int, subscribers: int, changes: int, seconds: float, seed: int) -> Report:
    """Measure the delay and cost of a watched change, the sharing of a stream, and writes beside watches.

    Data goes under $TMPDIR, which should be on a real disk.
    """
    if math.isnan(seconds):
        raise click.BadParameter("it must be a number", param_hint="--seconds")
    parts, report = set(only or _PARTS), Report()
    interrupt_once()
    if "latency" in parts:
        latency(report, changes)
    if "cost" in parts:
        cost(report, rows, changes, seed)
    if "sharing" in parts:
        sharing(report, subscribers, changes, seed)
    if "throughput" in parts:
        throughput(report, seconds, seed)
    return report
