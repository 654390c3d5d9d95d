"""The rule engine against SQLite and hand-written Python. Times are CPU time, and every answer is checked."""

from random import Random

import click

from p2node._bench.command import benchmark
from p2node._bench.engine_hops import message_rate
from p2node._bench.engine_views import closure, one_edge
from p2node._bench.report import Report

_PARTS = "closure", "update", "messages"


@benchmark
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May repeat.")
@click.option("--vertices", type=click.IntRange(4, 1000), default=500, help="Of the graph, with three edges each.")
@click.option("--forest", type=click.IntRange(1, 200_000), default=20_000, help="Edges in the forest.")
@click.option("--nodes", type=click.IntRange(min=2), default=1000, help="In the ring.")
@click.option("--lookups", type=click.IntRange(min=10), default=10_000, help="In each round.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Each side keeps its best.")
@click.option("--seed", default=1)
def engine(
    only: tuple[str, ...], vertices: int, forest: int, nodes: int, lookups: int, rounds: int, seed: int
) -> Report:
    """Measure a recursive view, its upkeep, and the simulator's messages per second."""
    results = []
    if "closure" in (only or _PARTS):
        results.append(closure(Random(seed), vertices, rounds))
    if "update" in (only or _PARTS):
        results.append(one_edge(Random(seed), forest, rounds))
    if "messages" in (only or _PARTS):
        results.append(message_rate(seed, nodes, lookups, rounds))
    return Report([measure for measure, _ in results], charts=[chart for _, chart in results])
