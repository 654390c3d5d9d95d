"""Measure everyday statements on real processes, beside one SQLite with the same rows and indexes.

Every answer is checked. Data goes under $TMPDIR, which should be on a real disk.
"""

import click

from p2node._bench.everyday.queries import queries
from p2node._bench.everyday.texts import texts
from p2node._bench.everyday.writes import meanwhile, writes
from p2node._bench.harness.command import ROUNDS, SEED, Part, benchmark, number
from p2node._bench.harness.processes import NODES

_PARTS: dict[str, Part] = {"queries": queries, "writes": writes, "meanwhile": meanwhile}
_PARTS |= {"dump": texts, "join": texts, "literals": texts}

command = benchmark(
    "everyday",
    __doc__,
    _PARTS,
    number("--rows", (100_000, 1_000_000), 1000, 100_000_000, "Of the large table. May repeat.", multiple=True),
    click.Option(["--shape"], default="", metavar="TEXT", help="Only the queries and writes with this in their names."),
    number("--nodes", NODES, 1, 16, "Processes."),
    number("--seconds", 0.4, 0.0, 600, "For which each short statement is repeated."),
    number("--inserts", 15_600, 1, None, "In the dump."),
    ROUNDS,
    SEED,
)
