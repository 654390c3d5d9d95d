"""The whole mix, on the cluster and on one SQLite file that runs the same statements."""

import sqlite3
from contextlib import closing
from time import perf_counter

import trio

from p2node._bench.command import progress
from p2node._bench.orders_cluster import Tally, closed_loop, percentile
from p2node._bench.orders_shop import MIX, Shop
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import NODES, scratch_folder
from p2node._local_cluster import LocalCluster

_AIM_PER_MINUTE = 10_000


def _on_sqlite(shop: Shop, seconds: float) -> Tally:
    """One transaction at a time, since SQLite has one writer."""
    with scratch_folder() as folder, closing(sqlite3.connect(folder / "orders.sqlite")) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        shop.fill(db, None)
        tally, transactions = Tally(seconds), shop.transactions(MIX)
        while not tally.is_over:
            transaction = next(transactions)
            started, failure = perf_counter(), None
            try:
                with db:
                    for sql, parameters in transaction.program:
                        (db.executemany if isinstance(parameters, list) else db.execute)(sql, parameters).fetchall()
            except sqlite3.IntegrityError:
                shop.decline(transaction)
                failure = "no credit"
            else:
                shop.commit(transaction)
            tally.add(transaction, started, failure)
        shop.audit(db)
        return tally


def mix(report: Report, local: LocalCluster, shop: Shop, seconds: float, in_flight: int) -> None:
    progress("the mix on p2node")
    ours = trio.run(closed_loop, local, shop, MIX, seconds, in_flight)
    progress("the mix on SQLite")
    theirs = _on_sqlite(Shop(shop.customers, shop.seed), seconds / 2)
    tallies = {"p2node": ours, "SQLite": theirs}
    report.tables["The mix, with latencies in ms"] = [
        {
            "system": name,
            "what": what,
            "count": len(each),
            "median": percentile(each, 0.5),
            "p99": percentile(each, 0.99),
        }
        for name, tally in tallies.items()
        for what, each in sorted(tally.latencies_ms.items())
    ]
    rates = {name: 60 * tally.per_second for name, tally in tallies.items()}
    conflicts = ours.count("conflict")
    report.measures.append(
        Measure(
            f"Order transactions committed, {NODES} processes, {NODES} synced copies, {in_flight} in flight",
            f"One SQLite file, WAL, full sync: {rates['SQLite']:,.0f} a minute",
            f"{_AIM_PER_MINUTE:,} a minute",
            f"{rates['p2node']:,.0f} a minute; {conflicts:,} conflicts reached the client",
            rates["p2node"] >= _AIM_PER_MINUTE,
            {"p2node_per_minute": rates["p2node"], "sqlite_per_minute": rates["SQLite"], "conflicts": conflicts},
        )
    )
    report.charts.append(Bars("Order transactions", "per minute", rates))
