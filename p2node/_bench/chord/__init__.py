"""Measure the ring's size limit, path length, failures, churn and idle traffic. In full it takes minutes.

Every answer is checked against the true owner.
"""

import resource
import sys
from statistics import fmean
from time import process_time

from p2node import Simulation
from p2node._bench.harness.command import SEED, benchmark, number, progress, require
from p2node._bench.harness.report import Bars, Curves, Report
from p2node._bench.harness.simulated import Ring
from p2node._columns import Cell

_LATENCY_S = 0.005, 0.05
_CRASHED_PERCENTS = 10, 20, 30, 40, 50
_LIFETIMES_MINUTES = 128, 64, 32, 16, 8
_CHURN_S = 300
_LAST_ANSWERS_S = 10
_IDLE_S = 100


def _settled_ring(seed: int, nodes: int, **defines: object) -> Ring:
    return Ring.with_fingers(Simulation(seed, _LATENCY_S), seed, nodes, **defines)


def _size(report: Report, seed: int, nodes: int | None, lookups: int) -> None:
    nodes = nodes or 10_000
    title = f"{nodes:,} simulated nodes, all started at one instant"
    progress(title)
    ring, start = Ring(Simulation(seed, _LATENCY_S), seed, "ring.olg"), process_time()
    for _ in range(nodes):
        ring.add()
    ring.converge()
    converged_s, cpu_s = ring.sim.now, process_time() - start
    require(ring.look_up(lookups // 10).wrong == 0, "a lookup missed its owner")
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    figure = f"one ring after {converged_s:g} simulated s ({cpu_s:,.0f} s of CPU), {peak_gb:.2f} GB"
    values = {"nodes": nodes, "converged_s": converged_s, "cpu_s": cpu_s, "peak_gb": peak_gb}
    report.add(title, figure, "", values)


def _hops(report: Report, seed: int, nodes: int | None, lookups: int) -> None:
    nodes = nodes or 1000
    title = f"Mean hops, {nodes:,} nodes, 20 successors"
    progress(title)
    wrong, hops = _settled_ring(seed, nodes, SUCCESSORS=20).look_up(lookups)
    require(wrong == 0, "a lookup missed its owner")
    mean, in_all = fmean(max(count - 1, 0) for count in hops), fmean(hops)
    paper = "Chord paper: 3.84 for 1,000 nodes, not counting the hop to the owner"
    report.add(title, f"{mean:.2f} ({in_all:.2f} with that hop)", paper, {"hops": mean, "hops_to_owner": in_all})
    shares = {str(count): 100 * hops.count(count) / lookups for count in range(max(hops) + 1)}
    report.charts.append(Bars("Hops to the owner", "% of lookups", shares))


def _failure(report: Report, seed: int, nodes: int | None, lookups: int) -> None:
    """The lookups start at the instant of the crash, before any node has noticed it."""
    nodes = nodes or 1000
    title = f"10% to 50% of {nodes:,} nodes crash at once, 20 successors"
    outcomes = {}
    for percent in _CRASHED_PERCENTS:
        progress(f"{title}: {percent}%")
        ring = _settled_ring(seed + percent, nodes, SUCCESSORS=20)
        for address in ring.random.sample(ring.live, nodes * percent // 100):
            ring.crash(address)
        outcomes[percent] = ring.look_up(lookups)
    wrong = sum(outcome.wrong for outcome in outcomes.values())
    figure = f"{wrong:,} wrong or unanswered in {len(outcomes)} x {lookups:,}"
    report.add(title, figure, "Chord paper: no wrong lookup", {"wrong": wrong})
    hops = {percent: fmean(outcome.hops) for percent, outcome in outcomes.items()}
    report.tables["Lookups at the instant of a crash (hops include those to dead nodes)"] = [
        {"crashed %": percent, "wrong": outcomes[percent].wrong, "mean hops": hops[percent]} for percent in outcomes
    ]
    report.charts.append(Curves("Mass failure", "% crashed", "mean hops", {"to dead nodes too": list(hops.items())}))


def _churn_once(ring: Ring, lifetime_s: float, lookups: int, first_tag: int) -> tuple[int, int]:
    """How many nodes were replaced, and how many lookups named the node that owned the key when the answer came.

    A node owns its keys from the moment it starts. A lookup counts as wrong even if only its asker died.
    """
    sim, random, start = ring.sim, ring.random, ring.sim.now
    agenda: list[tuple[float, int | None]] = [(_CHURN_S * n / lookups, first_tag + n) for n in range(lookups)]
    death_s = 0.0
    while (death_s := death_s + random.expovariate(len(ring.live) / lifetime_s)) < _CHURN_S + _LAST_ANSWERS_S:
        agenda.append((death_s, None))
    verdicts: dict[int, bool] = {}

    def run_to(time_s: float) -> None:
        sim.run(max(start + time_s - sim.now, 0))
        for _, key, _, owner, tag, _ in (seen.fields for seen in ring.results):
            if tag >= first_tag:
                verdicts.setdefault(tag, owner == ring.owner(key))
        ring.results.clear()

    for time_s, tag in sorted(agenda, key=lambda entry: entry[0]):
        run_to(time_s)
        if tag is None:
            ring.crash(random.choice(ring.live))
            ring.add(random.choice(ring.live))
        else:
            ring.start_lookup(tag)
    run_to(_CHURN_S + _LAST_ANSWERS_S)
    return len(agenda) - lookups, sum(verdicts.values())


def _churn(report: Report, seed: int, nodes: int | None, lookups: int) -> None:
    nodes = nodes or 400
    title = f"Lookups under churn, {nodes:,} nodes, mean lifetimes of 8 to 128 minutes"
    ring, percents = _settled_ring(seed, nodes), {}
    rows: list[dict[str, Cell]] = []
    for turn, minutes in enumerate(_LIFETIMES_MINUTES):
        progress(f"{title}: {minutes}")
        replaced, right = _churn_once(ring, 60 * minutes, lookups, turn * lookups)
        percents[minutes] = 100 * right / lookups
        rows.append({"lifetime (minutes)": minutes, "nodes replaced": replaced, "right %": percents[minutes]})
    figure = f"{percents[8]:.2f}% at 8 minutes, {percents[64]:.2f}% at 64"
    values = {f"right_percent_at_{minutes}": percent for minutes, percent in percents.items()}
    report.add(title, figure, "P2: 42% consistent at 8 minutes, 97% at 64", values)
    report.tables[f"{lookups:,} lookups in {_CHURN_S} s of churn"] = rows
    points = {"ring.olg": sorted(percents.items())}
    report.charts.append(Curves("Churn", "mean lifetime (minutes)", "% naming the true owner", points, log_x=True))


def _idle(report: Report, seed: int, nodes: int | None) -> None:
    nodes = nodes or 500
    title = f"Idle traffic per node, {nodes:,} nodes"
    progress(title)
    sim = _settled_ring(seed, nodes).sim
    before, sent = sim.traffic, sim.messages
    sim.run(_IDLE_S)
    rates = {name: (now.bytes - before[name].bytes) / _IDLE_S / nodes for name, now in sim.traffic.items()}
    rate, messages = sum(rates.values()), (sim.messages - sent) / _IDLE_S / nodes
    figure = f"{rate:.0f} B/s in {messages:.1f} messages/s, without TCP/IP headers"
    report.add(title, figure, "P2: about 305 B/s", {"bytes_per_s": rate, "messages_per_s": messages})
    heights = {name.removeprefix("ring::"): rate for name, rate in sorted(rates.items()) if rate}
    report.charts.append(Bars("Idle traffic", "B/s per node", heights))


command = benchmark(
    "chord",
    __doc__,
    # Size goes first, so that the process's peak memory is its own.
    {"size": _size, "hops": _hops, "failure": _failure, "churn": _churn, "idle": _idle},
    number("--nodes", None, 2, 60_000, "In every ring, instead of each part's full size."),
    number("--lookups", 10_000, 10, None, "For each figure."),
    SEED,
)
