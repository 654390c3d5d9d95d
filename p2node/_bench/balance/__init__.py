"""A range table grows, stays and shrinks on simulated nodes, with the balancer on and off."""

from collections.abc import Sequence
from itertools import product

import click

from p2node._bench.balance.runs import WORKLOADS, Run, busiest_share
from p2node._bench.harness.command import SEED, benchmark, number, progress
from p2node._bench.harness.report import Curves, Report

_WORST = (  # Each title, the attribute of a run, and the baseline.
    ("Heaviest over lightest node, throughout", "worst_ratio", "The paper's bound: 4.24"),
    ("Heaviest over mean, once settled", "settled_skew", ""),
    ("Rows moved per row written, per copy", "cost", "Constant in the paper"),
)


def _measure(
    report: Report, nodes: Sequence[int], workload: Sequence[str], rows: int, only_rows: bool, seed: int
) -> None:
    runs: dict[str, Run] = {}
    for size, keys in product(nodes, workload):
        progress(f"{keys} on {size} nodes")
        runs[f"{keys}, {size} nodes"] = Run(seed, size, keys, rows, is_balanced=True)
    off = {f"{keys}, off": Run(seed, min(nodes), keys, rows, is_balanced=False) for keys in workload}
    report.tables["Each run"] = [{"run": name} | run.summary() for name, run in runs.items()]
    for title, attribute, baseline in _WORST:
        figures = {name: getattr(run, attribute) for name, run in runs.items()}
        worst = max(figures, key=figures.__getitem__)
        report.add(title, f"{figures[worst]:.2f} ({worst})", baseline, figures)
    if not only_rows:
        progress("reads of a hundredth of the keys")
        shares = {"balancer on": busiest_share(seed, True), "balancer off": busiest_share(seed, False)}
        title = "The busiest of 8 nodes' share of reads that fall in 1% of the keys"
        report.compare(title, "of the reads", "Without regard to heat", shares)
        progress("an hour without writes")
        report.add("Rows moved in an hour without writes", str(next(iter(runs.values())).moved_while_idle(3600)))
    phase = "phase: growing, steady, shrinking"
    report.charts += [
        Curves("Imbalance", phase, "heaviest over mean node", {name: run.skews for name, run in (runs | off).items()}),
        Curves("Cost", phase, "rows moved per row written", {name: run.costs for name, run in runs.items()}),
    ]


command = benchmark(
    "balance",
    __doc__,
    {"all": _measure},
    number("--nodes", [8, 16], 4, 64, "May repeat.", multiple=True),
    click.Option(["--workload"], multiple=True, default=list(WORKLOADS), type=click.Choice(list(WORKLOADS))),
    number("--rows", 4000, 1000, None, "For each node, at the table's largest."),
    click.Option(["--only-rows"], is_flag=True, help="Leave out the hot reads and the idle hour."),
    SEED,
)
