"""Measure a job against one transaction for each record, count its conflicts, and give it ten times the input.

Data goes under $TMPDIR, which should be on a real disk.
"""

from statistics import median

from p2node._bench.batch.bank import CLIENTS, JobRun, open_bank
from p2node._bench.harness.command import ROUNDS, SEED, benchmark, number, progress
from p2node._bench.harness.report import ONLY_ON_LINUX, Report
from p2node._bench.harness.timing import take_turns


def _jobs(report: Report, only: list[str], records: int, accounts: int, seconds: float, rounds: int, seed: int) -> None:
    def rate(as_job: bool) -> float:
        if not as_job:
            return bank.run_one_by_one(seconds)
        runs.append(bank.run_job(records))
        return records / runs[-1].seconds

    runs: list[JobRun] = []
    with open_bank(accounts, seed) as bank:
        if "speed" in only:
            job, single = map(median, take_turns("a job, and one by one", rounds, [True, False], rate))
            baseline = f"One transaction for each, from {CLIENTS} clients"
            report.compare("Records a second", "a second", baseline, {"job_per_s": job, "single_per_s": single})
        else:
            rate(as_job=True)
    if "memory" in only:
        with open_bank(accounts, seed) as bank:  # New nodes, as the first job had, since a peak never falls.
            progress(f"a job of {10 * records:,} records")
            runs.append(bank.run_job(10 * records))
        _memory(report, "largest node", runs[0].node_mb, runs[-1].node_mb)
        _memory(report, "client", runs[0].client_mb, runs[-1].client_mb)
    # An upper bound: a chunk also loses its locks to a move, to a change of leader, or when its node stalls.
    conflicts, total = sum(run.conflicts for run in runs), sum(run.records for run in runs)
    values = {"conflicts": conflicts, "records": total}
    report.add("Conflicts between a job's own transactions", f"{conflicts:,} in {total:,} records", "", values)
    report.tables["Jobs"] = [
        {"records": run.records, "seconds": run.seconds, "conflicts": run.conflicts} for run in runs
    ]


def _memory(report: Report, whose: str, once_mb: float, more_mb: float) -> None:
    title = f"The {whose}'s peak memory, with ten times the input"
    if not once_mb:
        return report.add(title, ONLY_ON_LINUX)
    report.compare(title, "MB", "With the input once", {"ten_times_mb": more_mb, "once_mb": once_mb})


command = benchmark(
    "batch",
    __doc__,
    {"speed": _jobs, "memory": _jobs},
    number("--records", 50_000, 1, 10**7, "Of a job. Memory adds ten times that."),
    number("--accounts", 50_000, 1, 10**7, "Of payers, and also of payees."),
    number("--seconds", 4.0, 0.1, 600, "Of single transactions, in each round."),
    ROUNDS,
    SEED,
)
