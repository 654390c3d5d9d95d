"""Measure a recursive view, its upkeep, and the simulator's messages per second. Times are CPU time."""

from p2node._bench.engine.hops import message_rate
from p2node._bench.engine.views import closure, one_edge
from p2node._bench.harness.command import SEED, benchmark, number

command = benchmark(
    "engine",
    __doc__,
    {"closure": closure, "update": one_edge, "messages": message_rate},
    number("--vertices", 500, 4, 1000, "Of the graph, with three edges each."),
    number("--forest", 20_000, 1, 200_000, "Edges in the forest."),
    number("--nodes", 1000, 2, None, "In the ring."),
    number("--lookups", 10_000, 10, None, "In each round."),
    number("--rounds", 3, 1, None, "Each side keeps its best."),
    SEED,
)
