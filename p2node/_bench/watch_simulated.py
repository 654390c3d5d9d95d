"""In the simulator: the cost of a change as tables grow, and the work at the sources as subscribers do."""

from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from random import Random
from statistics import median
from time import process_time

from elements.errors import Error
from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.watch_sales import BY_CITY, PATIENCE_S, PAUSE_S, WRITE, Copy, fill
from p2node._client.connection import Connection
from p2node._client.watch import Watch
from p2node._errors import OperationalError
from p2node._simulation.simulation import Simulation

FEW_ROWS = 10_000

_SOURCES = "s1", "s2", "s3"
_EDGES = "e1", "e2", "e3", "e4", "e5"  # They hold no fragments, so that serving subscribers is not work at a source.
_LATENCY_S = 0.00001  # A change then arrives so soon that little upkeep falls into its time.
_SETTLE_S, _SHARED_SALES, _MOST_WORDINGS = 600, 300, 100
_MOST_GROWTH, _MOST_WORK = 2, 1.2


def _settle(sim: Simulation, db: Connection, nodes: int) -> None:
    deadline = sim.now + _SETTLE_S
    while True:
        sim.run(1)
        with suppress(OperationalError):
            if db.execute("SELECT live, settled FROM p2_cluster").fetchall() == [(nodes, 1)]:
                return
        require(sim.now < deadline, f"{nodes} simulated nodes did not settle")


def _cluster(seed: int, edges: tuple[str, ...], sales: int, options: str = "") -> tuple[Simulation, Connection]:
    sim, names = Simulation(seed, _LATENCY_S), _SOURCES + edges
    for name in names:
        defines = {"HOLDS_REPLICAS": "false"} if name in edges else None
        sim.add(name, join=None if name == names[0] else names[0], defines=defines)
        sim.run(0.05)
    db = sim.connect(names[-1], timeout=_SETTLE_S, autocommit=True)
    _settle(sim, db, len(names))
    fill(db, sales, options)
    _settle(sim, db, len(names))
    return sim, db


def _processor_ms(rows: int, changes: int, seed: int) -> tuple[float, float]:
    """The medians, over all nodes and the client, for a write alone and for a write with its change."""
    progress(f"the cost of a change among {rows:,} rows")
    (sim, db), random = _cluster(seed, (), rows, "WITH (replicas = 1)"), Random(seed)

    def write(watch: Watch | None) -> float:
        sim.run(PAUSE_S)
        started = process_time()
        db.execute(WRITE, (random.randrange(rows),))
        if watch:
            copy.expect(watch.poll(PATIENCE_S))
        return 1000 * (process_time() - started)

    alone_ms = median(write(None) for _ in range(changes))
    with db, db.watch(BY_CITY) as watch:
        copy = Copy(watch.poll(0))
        watched_ms = median(write(watch) for _ in range(changes))
        copy.check(db.execute(BY_CITY))
    return alone_ms, watched_ms


def cost(report: Report, rows: int, changes: int, seed: int) -> None:
    times = [(count, *_processor_ms(count, changes, seed)) for count in (FEW_ROWS, rows)]
    report.tables["Median processor time in ms, on 3 simulated nodes with one copy of each row"] = [
        {"rows": count, "a write": alone, "with its change": watched, "the change": watched - alone}
        for count, alone, watched in times
    ]
    few_ms, many_ms = (watched - alone for _, alone, watched in times)
    ratio = many_ms / few_ms
    report.measures.append(
        Measure(
            f"Processor time for one change under a join with an aggregate, among {rows:,} rows, less the write's",
            f"Among {FEW_ROWS:,}: {few_ms:.2f} ms",
            f"at most {_MOST_GROWTH}x",
            f"{ratio:.2f}x ({many_ms:.2f} ms)",
            ratio <= _MOST_GROWTH,
            {"few_rows_ms": few_ms, "many_rows_ms": many_ms, "ratio": ratio},
        )
    )
    report.charts.append(Bars("One change", "ms", {f"{FEW_ROWS:,} rows": few_ms, f"{rows:,} rows": many_ms}))


def _query_on_an_edge(db: Connection) -> str:
    """The ring picks a stream's node by the query's words, and that node's work must not count as a source's."""
    for number in range(_MOST_WORDINGS):
        sql = f"SELECT count(*), sum(amount) AS total{number} FROM sale"
        with db.watch(sql):
            if any(node in _EDGES for (node,) in db.execute("SELECT node FROM p2_streams WHERE sql = ?", (sql,))):
                return sql
    raise Error("the benchmark failed: the ring gave every stream to a source; try another --seed")


def _work(sim: Simulation, db: Connection, sql: str, subscribers: int, changes: int) -> Counter[str]:
    """At the sources, during the same writes and the same length of time whatever the subscribers."""

    def so_far() -> Counter[str]:
        runs = sum(each.runs for source in _SOURCES for each in sim.counters(source))
        return Counter({"messages": sum(sim.received[source] for source in _SOURCES), "rule runs": runs})

    watches = [sim.connect(edge).watch(sql) for edge in islice(cycle(_EDGES), subscribers)]
    copies = [Copy(watch.poll(0)) for watch in watches]
    sim.run(PATIENCE_S)
    scans, before, started = sim.watch("db::scan"), so_far(), sim.now
    for key in range(changes):
        db.execute(WRITE, (key % _SHARED_SALES,))
        for watch, copy in zip(watches, copies, strict=True):
            copy.expect(watch.poll(PATIENCE_S))
        sim.run(max(started + (key + 1) * PAUSE_S - sim.now, 0))
    work = so_far() - before
    work["scans"] = sum(seen.node in _SOURCES for seen in scans)
    rows = db.execute(sql).fetchall()
    for watch, copy in zip(watches, copies, strict=True):
        copy.check(rows)
        watch.connection.close()
    return work


def sharing(report: Report, subscribers: int, changes: int, seed: int) -> None:
    progress(f"the work at the sources for up to {subscribers:,} subscribers")
    sim, db = _cluster(seed, _EDGES, _SHARED_SALES)
    with db:
        sql = _query_on_an_edge(db)
        works = {count: _work(sim, db, sql, count, changes) for count in (0, 1, subscribers)}
    title = f"Work at {len(_SOURCES)} sources for {changes} writes; the stream and its subscribers are on other nodes"
    report.tables[title] = [{"subscribers": count, **work} for count, work in works.items()]
    none, one, many = works.values()
    require(one["scans"] > none["scans"], "the stream's scans were not counted")
    ratios = {what: many[what] / one[what] for what in one}
    worst = max(ratios, key=ratios.__getitem__)
    report.measures.append(
        Measure(
            f"Work at the sources for {subscribers:,} subscribers of a query: the worst of {', '.join(ratios)}",
            f"For one: {one[worst]:,} {worst}",
            f"at most {_MOST_WORK}x",
            f"{ratios[worst]:.2f}x ({many[worst]:,} {worst})",
            ratios[worst] <= _MOST_WORK,
            {**{f"{what.replace(' ', '_')}_ratio": ratio for what, ratio in ratios.items()}, "ratio": ratios[worst]},
        )
    )
    report.charts.append(Bars(f"Work at the sources for {subscribers:,} subscribers", "times that for one", ratios))
