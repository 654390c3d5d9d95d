"""The shop's transactions: against SQLite, under overload, and as simulated nodes grow in number."""

import sqlite3
from contextlib import closing
from statistics import mean
from time import perf_counter
from typing import Any

from p2node import Simulation
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.load import Request, Tally, closed_loop, drive, open_loop
from p2node._bench.harness.processes import NODES, Cluster, scratch_folder
from p2node._bench.harness.report import Report, p99, spread
from p2node._bench.harness.simulated import NO_LATENCY_S, Database
from p2node._bench.orders.shop import MIX, SHORT_KINDS, SHORT_MIX, Shop
from p2node._columns import Cell

_IN_FLIGHT = 12, 36, 108  # To find the peak.
_FEW_NODES, _CUSTOMERS_PER_NODE = 8, 10
_TRANSACTIONS = 60  # Of each kind, after as many to warm up.
_TAIL_S, _IDLE_S = 0.01, 2


def _requests(shop: Shop, shares: dict[str, int]) -> Request:
    async def perform(db: Any) -> str:
        with shop.attempt(next(transactions)) as transaction:
            for cursor in await db.execute_program(transaction.program):
                await cursor.fetchall()
        return transaction.outcome

    transactions = shop.transactions(shares)
    return perform


def _on_sqlite(shop: Shop, seconds: float) -> Tally:
    """One transaction at a time, since SQLite has one writer."""
    with scratch_folder() as folder, closing(sqlite3.connect(folder / "orders.sqlite")) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        shop.fill(db, None)
        tally, transactions = Tally(seconds), shop.transactions(MIX)
        while not tally.is_over:
            started = perf_counter()
            with shop.attempt(next(transactions)) as transaction, db:
                for sql, parameters in transaction.program:
                    (db.executemany if isinstance(parameters, list) else db.execute)(sql, parameters).fetchall()
            tally.add(started, transaction.outcome)
        shop.audit(db)
        return tally


def mix(report: Report, cluster: Cluster, shop: Shop, seconds: float, in_flight: int) -> None:
    progress("the mix on p2node, and then on SQLite")
    ours = drive(cluster, closed_loop, _requests(shop, MIX), in_flight, seconds)
    theirs = _on_sqlite(Shop(shop.customers, shop.seed), seconds / 2)
    report.tables["The mix, with latencies in ms"] = [
        {"system": name, "what": what, **spread(each)}
        for name, tally in (("p2node", ours), ("SQLite", theirs))
        for what, each in sorted(tally.times_ms.items())
    ]
    values = {"p2node_per_minute": 60 * ours.per_second(*MIX), "sqlite_per_minute": 60 * theirs.per_second(*MIX)}
    values["conflicts"] = len(ours.of("conflict"))
    title = f"Order transactions committed, {NODES} processes, {NODES} synced copies, {in_flight} in flight"
    note = f"; {values['conflicts']:,} conflicts reached the client"
    report.compare(title, "a minute", "One SQLite file, WAL, full sync", values, note)


def _load_row(load: str, tally: Tally) -> dict[str, Cell]:
    commits, refusals = tally.of(*SHORT_KINDS), tally.of("refused")
    return {
        "load": load,
        "commits/s": tally.per_second(*SHORT_KINDS),
        "p99 ms": p99(commits) if commits else None,
        "refused": len(refusals),
        "p99 ms to refuse": p99(refusals) if refusals else None,
        "conflicts": len(tally.of("conflict")),
        "failed": len(tally.of("failed")),
    }


def overload(report: Report, cluster: Cluster, shop: Shop, seconds: float) -> None:
    """The short transactions at the most that the cluster completes, and then offered at twice that rate."""
    progress("overload: finding the peak")
    request = _requests(shop, SHORT_MIX)
    tallies = {f"{count} in flight": drive(cluster, closed_loop, request, count, seconds / 3) for count in _IN_FLIGHT}
    peak, before_mb = max(tally.per_second(*SHORT_KINDS) for tally in tallies.values()), cluster.largest_mb()
    require(peak, "nothing committed while finding the peak; give it more --seconds")
    progress(f"overload: offering {2 * peak:,.0f} a second")
    flood = drive(cluster, open_loop, request, 2 * peak, seconds)
    offered, refused, after_mb = flood.offered_per_s, len(flood.of("refused")), cluster.largest_mb()
    tallies[f"{offered:,.0f}/s offered"] = flood
    report.tables["Short transactions under rising load"] = [_load_row(*each) for each in tallies.items()]
    values = {"commits_per_s": flood.per_second(*SHORT_KINDS), "peak_per_s": peak, "offered_per_s": offered}
    values |= {"refused": refused, "before_mb": before_mb, "peak_mb": after_mb}
    memory = f"; the largest node went from {before_mb:.0f} MB to {after_mb:.0f}" if after_mb else ""
    title = f"Short transactions committed, when offered {offered / peak:.1f}x the peak"
    report.compare(title, "a second", "The peak", values, f"; {refused:,} refused{memory}")


def _costs(nodes: int, seed: int) -> dict[str, float]:
    def cost(kind: str) -> float:
        """One at a time, so that no message serves two of them."""
        messages, started = sim.messages, sim.now
        for _ in range(_TRANSACTIONS):
            with shop.attempt(shop.transaction(kind)) as transaction:
                cluster.db.execute_program(transaction.program)
            require(transaction.outcome in (transaction.kind, "no credit"), f"a lone {kind} did not commit")
        sim.run(_TAIL_S)
        return (sim.messages - messages - upkeep_per_s * (sim.now - started)) / _TRANSACTIONS

    progress(f"messages on {nodes} simulated nodes")
    cluster = Database(sim := Simulation(seed, NO_LATENCY_S), seed, nodes)
    shop = Shop(_CUSTOMERS_PER_NODE * nodes, seed)
    shop.fill(cluster.db, nodes)
    cluster.settle()
    upkeep_per_s, _ = cluster.idle(_IDLE_S)
    _warm_up, costs = ({kind: cost(kind) for kind in SHORT_KINDS} for _ in range(2))
    shop.audit(cluster.db)
    return costs


def scale(report: Report, nodes: int, seed: int) -> None:
    few, many = _costs(_FEW_NODES, seed), _costs(nodes, seed)
    report.tables["Messages between nodes for one transaction"] = [
        {"transaction": kind, f"{_FEW_NODES} nodes": cost, f"{nodes} nodes": many[kind], "growth": many[kind] / cost}
        for kind, cost in few.items()
    ]
    title = f"Messages per short transaction on {nodes} simulated nodes, with a fragment of each table for each node"
    values = {"many_nodes": mean(many.values()), "few_nodes": mean(few.values())}
    report.compare(title, "messages", f"On {_FEW_NODES}", values)
