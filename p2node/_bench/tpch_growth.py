"""What a second node gains, and how much memory a node needs for a large database. Both on real processes."""

from collections.abc import Mapping
from statistics import median
from time import perf_counter

from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import peak_mb, scratch_folder
from p2node._bench.tpch_answers import Expected
from p2node._bench.tpch_data import LINEITEM, generate, queries
from p2node._bench.tpch_systems import client, filled_cluster, filled_sqlite
from p2node._client.connection import Connection

_LEAST_SPEEDUP, _MOST_MB = 1.6, 1000


def _checked_s(db: Connection, sql: str, expected: Expected) -> float:
    started = perf_counter()
    rows = db.execute(sql).fetchall()
    seconds = perf_counter() - started
    require(expected.matches(rows), "the answer to query 1 differs from SQLite's")
    return seconds


def speed_up(report: Report, scale: float, rounds: int) -> None:
    sql = queries(scale)[1]
    with scratch_folder() as data:
        generate(data, scale, [LINEITEM])
        with filled_sqlite(data, [LINEITEM]) as oracle:
            expected = Expected(oracle, sql)
        with (
            filled_cluster(data, 1, [LINEITEM]) as one,
            filled_cluster(data, 2, [LINEITEM]) as two,
            client(one.addresses[0]) as to_one,
            client(two.addresses[0]) as to_two,
        ):
            _warm_up, *pairs = ([_checked_s(db, sql, expected) for db in (to_one, to_two)] for _ in range(1 + rounds))
    one_s, two_s = map(median, zip(*pairs, strict=True))
    ratio = one_s / two_s
    report.measures.append(
        Measure(
            "Speed-up of query 1, a scan with aggregate, from 1 node to 2",
            f"On 1 node: {1000 * one_s:,.0f} ms",
            f"at least {_LEAST_SPEEDUP}x",
            f"{ratio:.2f}x ({1000 * two_s:,.0f} ms)",
            ratio >= _LEAST_SPEEDUP,
            {"one_node_s": one_s, "two_nodes_s": two_s, "ratio": ratio},
        )
    )
    report.charts.append(Bars("Query 1", "seconds", {"1 node": one_s, "2 nodes": two_s}))


def memory(report: Report, chosen: Mapping[int, str], scale: float, nodes: int) -> None:
    with scratch_folder() as data:
        generate(data, scale)
        with filled_cluster(data, nodes) as local, client(local.addresses[0]) as db:

            def largest_mb() -> float:
                return max(peak_mb(node.process.pid) or 0 for node in local.nodes)

            loading_mb = largest_mb()
            for number, sql in chosen.items():
                started = perf_counter()
                db.execute(sql).fetchall()
                progress(
                    f"query {number}: {perf_counter() - started:.2f} s, and a peak of {largest_mb():.0f} MB so far"
                )
            most_mb = largest_mb()
    title = f"The largest node's peak memory at scale {scale:g}, over loading and the queries (answers not checked)"
    target = f"under {_MOST_MB:,} MB"
    if not most_mb:
        report.measures.append(Measure(title, "", target, "Measured only on Linux"))
        return
    reference, values = f"Over loading alone: {loading_mb:.0f} MB", {"loading_mb": loading_mb, "peak_mb": most_mb}
    report.measures.append(Measure(title, reference, target, f"{most_mb:.0f} MB", most_mb < _MOST_MB, values))
    report.charts.append(Bars("The largest node's peak memory", "MB", {"loading": loading_mb, "and queries": most_mb}))
