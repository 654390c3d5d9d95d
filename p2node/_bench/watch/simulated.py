"""In the simulator: the cost of a change as tables grow, and the work at the sources as subscribers do."""

from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice
from statistics import median
from time import process_time

from p2node import Error, Simulation
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.report import Bars, Report
from p2node._bench.harness.simulated import NO_LATENCY_S, Database
from p2node._bench.harness.timing import lap
from p2node._bench.harness.wiretap import SCAN
from p2node._bench.watch.sales import BY_CITY, PATIENCE_S, PAUSE_S, WRITE, Copy, fill

FEW_ROWS = 10_000

_SOURCES = 3
_EDGES = 5  # They hold no fragments, so that serving subscribers is not work at a source.
_SHARED_SALES, _MOST_WORDINGS = 300, 100


def _cluster(seed: int, edges: int, sales: int, options: str = "") -> Database:
    cluster = Database(Simulation(seed, NO_LATENCY_S), seed, _SOURCES, edges)
    fill(cluster.db, sales, options)
    cluster.settle()
    return cluster


def _processor_ms(rows: int, changes: int, seed: int) -> tuple[float, float]:
    """The medians, over all nodes and the client, for a write alone and for a write with its change."""
    progress(f"the cost of a change among {rows:,} rows")
    cluster = _cluster(seed, 0, rows, "WITH (replicas = 1)")

    def median_ms(await_change: Callable[[], None]) -> float:
        times_ms: list[float] = []
        for _ in range(changes):
            cluster.sim.run(PAUSE_S)
            with lap(times_ms, process_time):
                cluster.db.execute(WRITE, (cluster.random.randrange(rows),))
                await_change()
        return median(times_ms)

    alone_ms = median_ms(lambda: None)
    with cluster.db.watch(BY_CITY) as watch:
        copy = Copy(watch.poll(0))
        watched_ms = median_ms(lambda: copy.expect(watch.poll(PATIENCE_S)))
        copy.check(cluster.db.execute(BY_CITY))
    return alone_ms, watched_ms


def cost(report: Report, rows: int, changes: int, seed: int) -> None:
    times = [(count, *_processor_ms(count, changes, seed)) for count in (FEW_ROWS, rows)]
    report.tables[f"Median processor time in ms, on {_SOURCES} simulated nodes with one copy of each row"] = [
        {"rows": count, "a write": alone, "with its change": watched, "the change": watched - alone}
        for count, alone, watched in times
    ]
    few_ms, many_ms = (watched - alone for _, alone, watched in times)
    title = f"Processor time for one change under a join with an aggregate, among {rows:,} rows, less the write's"
    report.compare(title, "ms", f"Among {FEW_ROWS:,}", {"many_rows_ms": many_ms, "few_rows_ms": few_ms})


def _query_on_an_edge(cluster: Database) -> str:
    """The ring picks a standing query's node by its words, and that node's work must not count as a source's."""
    for number in range(_MOST_WORDINGS):
        sql = f"SELECT count(*), sum(amount) AS total{number} FROM sale"
        with cluster.db.watch(sql):
            nodes = cluster.db.execute("SELECT node FROM p2_streams WHERE sql = ?", (sql,))
            if any(node in cluster.edges for (node,) in nodes):
                return sql
    raise Error("the benchmark failed: the ring gave every query to a source; try another --seed")


def _work(cluster: Database, sql: str, subscribers: int, changes: int) -> Counter[str]:
    """At the sources, during the same writes and the same length of time whatever the subscribers."""
    sim, db, sources = cluster.sim, cluster.db, cluster.live[:_SOURCES]

    def so_far() -> Counter[str]:
        runs = sum(each.runs for source in sources for each in sim.counters(source))
        return Counter({"messages": sum(sim.received[source] for source in sources), "rule runs": runs})

    watches = [sim.connect(edge).watch(sql) for edge in islice(cycle(cluster.edges), subscribers)]
    copies = [Copy(watch.poll(0)) for watch in watches]
    sim.run(PATIENCE_S)
    scans, before, started = sim.watch(SCAN), so_far(), sim.now
    for key in range(changes):
        db.execute(WRITE, (key % _SHARED_SALES,))
        for watch, copy in zip(watches, copies, strict=True):
            copy.expect(watch.poll(PATIENCE_S))
        sim.run(max(started + (key + 1) * PAUSE_S - sim.now, 0))
    work = so_far() - before
    work["scans"] = sum(seen.node in sources for seen in scans)
    rows = db.execute(sql).fetchall()
    for watch, copy in zip(watches, copies, strict=True):
        copy.check(rows)
        watch.connection.close()
    return work


def sharing(report: Report, subscribers: int, changes: int, seed: int) -> None:
    progress(f"the work at the sources for up to {subscribers:,} subscribers")
    cluster = _cluster(seed, _EDGES, _SHARED_SALES)
    sql = _query_on_an_edge(cluster)
    works = {count: _work(cluster, sql, count, changes) for count in (0, 1, subscribers)}
    title = f"Work at {_SOURCES} sources for {changes} writes; the query and its subscribers are on other nodes"
    report.tables[title] = [{"subscribers": count, **work} for count, work in works.items()]
    none, one, many = works.values()
    require(one["scans"] > none["scans"], "the standing query's scans were not counted")
    ratios = {what: many[what] / one[what] for what in one}
    worst = max(ratios, key=ratios.__getitem__)
    values = {"many": many[worst], "one": one[worst]} | {f"{k.replace(' ', '_')}_ratio": v for k, v in ratios.items()}
    title = f"Work at the sources for {subscribers:,} subscribers of a query: the worst of {', '.join(ratios)}"
    report.compare(title, worst, "For one", values)
    report.charts.append(Bars(f"Work at the sources for {subscribers:,} subscribers", "times that for one", ratios))
