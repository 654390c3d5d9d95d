"""A batch job on three real processes: its speed, its conflicts, and its memory as the input grows."""

import math
from collections.abc import Sequence
from statistics import median

import click

from p2node._bench.batch_bank import CLIENTS, JobRun, open_bank
from p2node._bench.command import benchmark, progress
from p2node._bench.report import Bars, Measure, Report
from p2node._cli.signals import interrupt_once

_PARTS = "speed", "memory"
_TIMES = 10
_LEAST_SPEEDUP, _MOST_GROWTH = 20, 1.5


@benchmark
@click.option("--only", type=click.Choice(_PARTS), multiple=True, help="Run just this part. May repeat.")
@click.option("--records", type=click.IntRange(1, 10**7), default=50_000, help="Of a job. Memory adds ten times that.")
@click.option("--accounts", type=click.IntRange(1, 10**7), default=50_000, help="Of payers, and also of payees.")
@click.option("--seconds", type=click.FloatRange(0.1, 600), default=4.0, help="Of single transactions, in each round.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="The sides take turns, and keep their medians.")
@click.option("--seed", default=1)
def batch(only: tuple[str, ...], records: int, accounts: int, seconds: float, rounds: int, seed: int) -> Report:
    """Measure a job against one transaction for each record, count its conflicts, and give it ten times the input.

    Data goes under $TMPDIR, which should be on a real disk.
    """
    if math.isnan(seconds):
        raise click.BadParameter("it must be a number", param_hint="--seconds")
    parts, report, runs, baselines = set(only or _PARTS), Report(), list[JobRun](), list[float]()
    interrupt_once()
    with open_bank(accounts, seed) as bank:
        for _ in range(rounds if "speed" in parts else 1):
            progress(f"a job of {records:,} records")
            runs.append(bank.run_job(records))
            if "speed" in parts:
                progress(f"one transaction for each record, for {seconds:g} s")
                baselines.append(bank.run_one_by_one(seconds))
    if baselines:
        _speed(report, records / median(run.seconds for run in runs), median(baselines))
    if "memory" in parts:
        with open_bank(accounts, seed) as bank:  # New nodes, as the first job had, since a peak never falls.
            progress(f"a job of {_TIMES * records:,} records")
            runs.append(bank.run_job(_TIMES * records))
        _memory(report, "largest node", runs[0].node_mb, runs[-1].node_mb)
        _memory(report, "client", runs[0].client_mb, runs[-1].client_mb)
    report.measures.append(_conflicts(runs))
    report.tables["Jobs"] = [
        {"records": run.records, "seconds": round(run.seconds, 2), "conflicts": run.conflicts} for run in runs
    ]
    return report


def _speed(report: Report, job_per_s: float, single_per_s: float) -> None:
    ratio = job_per_s / single_per_s
    report.charts.append(Bars("Transfers", "records a second", {"a job": job_per_s, "one by one": single_per_s}))
    report.measures.append(
        Measure(
            "Records a second",
            f"One transaction for each, from {CLIENTS} clients: {single_per_s:,.0f}",
            f"at least {_LEAST_SPEEDUP}x",
            f"{ratio:.1f}x ({job_per_s:,.0f})",
            ratio >= _LEAST_SPEEDUP,
            {"job_per_s": job_per_s, "single_per_s": single_per_s, "ratio": ratio},
        )
    )


def _memory(report: Report, whose: str, once_mb: float | None, more_mb: float | None) -> None:
    title, target = f"The {whose}'s peak memory, with ten times the input", f"at most {_MOST_GROWTH}x"
    if once_mb is None or more_mb is None:
        report.measures.append(Measure(title, "", target, "Measured only on Linux"))
        return
    ratio = more_mb / once_mb
    report.charts.append(Bars(f"The {whose}'s peak memory", "MB", {"the input": once_mb, "ten times that": more_mb}))
    report.measures.append(
        Measure(
            title,
            f"With the input once: {once_mb:.0f} MB",
            target,
            f"{ratio:.2f}x ({more_mb:.0f} MB)",
            ratio <= _MOST_GROWTH,
            {"once_mb": once_mb, "ten_times_mb": more_mb, "ratio": ratio},
        )
    )


def _conflicts(runs: Sequence[JobRun]) -> Measure:
    """An upper bound: a chunk also loses its locks to a move, to a change of leader, or when its node stalls."""
    conflicts, records = sum(run.conflicts for run in runs), sum(run.records for run in runs)
    return Measure(
        "Conflicts between a job's own transactions",
        f"In all of these jobs: {records:,} records",
        "0",
        f"{conflicts:,}",
        conflicts == 0,
        {"conflicts": conflicts, "records": records},
    )
