"""How evenly the balancer keeps a range table spread, and what that costs, on simulated nodes."""

import click

from p2node._bench.balance_runs import WORKLOADS, Run, busiest_share
from p2node._bench.command import benchmark, progress
from p2node._bench.report import Bars, Curves, Measure, Report


def _worst(title: str, reference: str, limit: float, figures: dict[str, float]) -> Measure:
    name = max(figures, key=figures.__getitem__)
    return Measure(
        title, reference, f"at most {limit:g}", f"{figures[name]:.2f} ({name})", figures[name] <= limit, figures
    )


@benchmark
@click.option("--nodes", "sizes", multiple=True, default=[8, 16], type=click.IntRange(4, 64), help="May repeat.")
@click.option("--workload", "workloads", multiple=True, default=list(WORKLOADS), type=click.Choice(list(WORKLOADS)))
@click.option("--rows", default=4000, type=click.IntRange(1000), help="For each node, at the table's largest.")
@click.option("--only-rows", is_flag=True, help="Leave out the hot reads and the idle hour.")
@click.option("--seed", default=1)
def balance(sizes: tuple[int, ...], workloads: tuple[str, ...], rows: int, only_rows: bool, seed: int) -> Report:
    """A range table grows, stays and shrinks, with the balancer on and off."""
    runs: dict[str, Run] = {}
    report = Report()
    for nodes in sizes:
        for workload in workloads:
            progress(f"{workload} on {nodes} nodes")
            runs[f"{workload}, {nodes} nodes"] = Run(seed, nodes, workload, rows, is_balanced=True)
    off = {workload: Run(seed, min(sizes), workload, rows, is_balanced=False) for workload in workloads}
    report.tables["Each run"] = [{"run": name} | run.summary() for name, run in runs.items()]
    report.measures += [
        _worst(
            "Heaviest over lightest node, throughout",
            "The paper's bound: 4.24",
            4.24,
            {n: r.worst_ratio for n, r in runs.items()},
        ),
        _worst("Heaviest over mean, once settled", "", 1.5, {n: r.settled_skew for n, r in runs.items()}),
        _worst(
            "Rows moved per row written, per copy", "Constant in the paper", 3, {n: r.cost for n, r in runs.items()}
        ),
    ]
    if not only_rows:
        progress("reads of a hundredth of the keys")
        shares = {"balancer on": busiest_share(seed, True), "balancer off": busiest_share(seed, False)}
        report.measures.append(
            Measure(
                "The busiest of 8 nodes' share of reads that fall in 1% of the keys",
                f"Without regard to heat: {shares['balancer off']:.0%}",
                "at most a third",
                f"{shares['balancer on']:.0%}",
                shares["balancer on"] <= 1 / 3,
                shares,
            )
        )
        progress("an hour without writes")
        moved = next(iter(runs.values())).moved_while_idle(3600)
        report.measures.append(Measure("Rows moved in an hour without writes", "", "0", f"{moved}", moved == 0))
    skews = {name: run.skews for name, run in runs.items()} | {f"{name}, off": run.skews for name, run in off.items()}
    charts: list[Curves | Bars] = [
        Curves("Imbalance", "phase: growing, steady, shrinking", "heaviest over mean node", skews),
        Curves(
            "Cost",
            "phase: growing, steady, shrinking",
            "rows moved per row written",
            {n: r.costs for n, r in runs.items()},
        ),
    ]
    report.charts = charts
    return report
