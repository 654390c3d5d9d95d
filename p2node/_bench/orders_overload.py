"""The short transactions at the most that the cluster completes, and then offered at twice that rate."""

from time import perf_counter

import trio

from p2node._bench.command import progress, require
from p2node._bench.orders_cluster import Tally, clients, closed_loop, percentile, perform
from p2node._bench.orders_shop import SHORT_KINDS, SHORT_MIX, Shop
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import peak_mb
from p2node._columns import Cell
from p2node._local_cluster import LocalCluster

_IN_FLIGHT = 12, 36, 108
_LEAST_SHARE = 0.8
_LEAST_OFFERED = 1.9  # Times the peak. A client that falls further behind has not made the test.


async def _open_loop(local: LocalCluster, shop: Shop, seconds: float, rate: float) -> tuple[Tally, float]:
    """Requests go by the clock, whatever becomes of earlier ones. Also returns the rate that was really offered."""
    async with clients(local) as (nursery, connections):
        tally, transactions = Tally(seconds), shop.transactions(SHORT_MIX)
        start, sent = perf_counter(), 0
        while not tally.is_over:
            while sent < rate * (perf_counter() - start) and not tally.is_over:
                nursery.start_soon(perform, next(connections), shop, next(transactions), tally)
                sent += 1
            await trio.sleep(1 / rate)
        offered = sent / (perf_counter() - start)
    return tally, offered


def _largest_mb(local: LocalCluster) -> float:
    return max(peak_mb(node.process.pid) or 0 for node in local.nodes)


def _row(load: str, tally: Tally) -> dict[str, Cell]:
    commits = [sample for kind in SHORT_KINDS for sample in tally.latencies_ms[kind]]
    refusals = tally.latencies_ms["refused"]
    return {
        "load": load,
        "commits/s": tally.per_second,
        "p99 ms": percentile(commits, 0.99) if commits else None,
        "refused": len(refusals),
        "p99 ms to refuse": percentile(refusals, 0.99) if refusals else None,
        "conflicts": tally.count("conflict"),
        "failed": tally.count("failed"),
    }


def overload(report: Report, local: LocalCluster, shop: Shop, seconds: float) -> None:
    progress("overload: finding the peak")
    tallies = {
        f"{count} in flight": trio.run(closed_loop, local, shop, SHORT_MIX, seconds / 3, count) for count in _IN_FLIGHT
    }
    peak, before_mb = max(tally.per_second for tally in tallies.values()), _largest_mb(local)
    require(peak, "nothing committed while finding the peak; give it more --seconds")
    progress(f"overload: offering {2 * peak:,.0f} a second")
    flooded, offered = trio.run(_open_loop, local, shop, seconds, 2 * peak)
    tallies[f"{offered:,.0f}/s offered"] = flooded
    share, after_mb, refused = flooded.per_second / peak, _largest_mb(local), flooded.count("refused")
    report.tables["Short transactions under rising load"] = [_row(*each) for each in tallies.items()]
    memory_before, memory_after = (f"; largest node {mb:.0f} MB" if mb else "" for mb in (before_mb, after_mb))
    report.measures.append(
        Measure(
            f"Short transactions committed, when offered {offered / peak:.1f}x the peak",
            f"The peak: {peak:,.0f}/s{memory_before}",
            f"at least {_LEAST_SHARE:.0%}",
            f"{share:.0%} ({flooded.per_second:,.0f}/s); {refused:,} refused{memory_after}",
            share >= _LEAST_SHARE and offered >= _LEAST_OFFERED * peak,
            {
                "peak_per_s": peak,
                "offered_per_s": offered,
                "share": share,
                "refused": refused,
                "before_mb": before_mb,
                "peak_mb": after_mb,
            },
        )
    )
    report.charts.append(Bars("Commits", "per second", {load: each.per_second for load, each in tallies.items()}))
