"""Distributed query plans, on a workload derived from the Transaction Processing Performance Council's TPC-H."""

import math

import click

from p2node._bench.command import benchmark
from p2node._bench.report import Report
from p2node._bench.tpch_comparison import compare
from p2node._bench.tpch_data import queries
from p2node._bench.tpch_growth import memory, speed_up
from p2node._bench.tpch_scaleup import scale_up
from p2node._cli.signals import interrupt_once

_USUAL_PARTS = "queries", "speedup", "scaleup"
_SCALE, _MEMORY_SCALE = 0.1, 1.0


def _check_number(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    """NaN passes any range."""
    if value is not None and math.isnan(value):
        raise click.BadParameter("it must be a number")
    return value


@benchmark
@click.option(
    "--only",
    type=click.Choice((*_USUAL_PARTS, "memory")),
    multiple=True,
    help="Run just this part. May repeat. Memory runs only if named.",
)
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 100),
    callback=_check_number,
    show_default=f"{_SCALE:g}, and {_MEMORY_SCALE:g} for memory",
    help="1 is about a gigabyte.",
)
@click.option("--nodes", type=click.IntRange(1, 64), default=2, help="Real processes, for queries and memory.")
@click.option("--query", type=click.IntRange(1, 22), multiple=True, help="Run just this one of the 22. May repeat.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="After one warm-up. The median counts.")
@click.option(
    "--baseline-limit",
    metavar="SECONDS",
    type=click.FloatRange(0.001, 86_400),
    callback=_check_number,
    default=10.0,
    help="Stop a query on SQLite after this long, and count that as its time.",
)
def tpch(
    only: tuple[str, ...], scale: float | None, nodes: int, query: tuple[int, ...], rounds: int, baseline_limit: float
) -> Report:
    """Measure the 22 queries of TPC-H against SQLite and DuckDB, then speed-up and scale-up.

    The workload is derived from TPC-H, and the results are not comparable with published TPC-H results.
    Data goes under $TMPDIR.
    """

    def chosen(scale: float) -> dict[int, str]:
        return {number: sql for number, sql in queries(scale).items() if not query or number in query}

    parts, report = set(only or _USUAL_PARTS), Report()
    usual_scale, memory_scale = scale or _SCALE, scale or _MEMORY_SCALE
    interrupt_once()
    if "queries" in parts:
        compare(report, chosen(usual_scale), usual_scale, nodes, rounds, baseline_limit)
    if "speedup" in parts:
        speed_up(report, usual_scale, rounds)
    if "scaleup" in parts:
        scale_up(report)
    if "memory" in parts:
        memory(report, chosen(memory_scale), memory_scale, nodes)
    return report
