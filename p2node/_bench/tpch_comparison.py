"""The queries on real processes, against one SQLite file, the same with foreign-key indexes, and DuckDB."""

import sqlite3
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

from elements.errors import Error
from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure, Report
from p2node._bench.store_cluster import scratch_folder
from p2node._bench.tpch_answers import Expected, Rows
from p2node._bench.tpch_data import generate
from p2node._bench.tpch_systems import client, filled_cluster, filled_duckdb, filled_sqlite, indexed_copy
from p2node._client.connection import Connection
from p2node._columns import Cell

_OURS, _PLAIN, _INDEXED, _DUCKDB = "p2node", "SQLite", "indexed SQLite", "DuckDB"
_BASELINES = {
    _PLAIN: "one SQLite file with the same primary keys",
    _INDEXED: "SQLite with foreign-key indexes too",
    _DUCKDB: "DuckDB",
}
_MOST_RATIO = 1.5
_SLOW_S = 2  # A baseline that takes longer runs only once.
_WHOLE = 0.9  # Of lineitem's rows.


@dataclass
class _Result:
    number: int
    seconds: dict[str, float] = field(default_factory=dict)  # By system. A wrong answer has no time.
    stopped: list[str] = field(default_factory=list)  # The baselines that reached the limit.
    gathers: bool | None = None  # None if its plan is not known.


def _fetch(db: Any, sql: str) -> Rows:
    rows: Rows = db.execute(sql).fetchall()
    return rows


def _fetch_within(limit_s: float, db: sqlite3.Connection, sql: str) -> Rows:
    timer = threading.Timer(limit_s, db.interrupt)  # A progress handler would slow it down.
    timer.start()
    try:
        return _fetch(db, sql)
    except sqlite3.OperationalError as error:
        raise (TimeoutError() if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT else error) from None
    finally:
        timer.cancel()
        timer.join()


def _median_s(run: Callable[[], Rows], expected: Expected, rounds: int, *, is_baseline: bool) -> float | None:
    """Of the rounds that follow one warm-up. None if any answer is wrong."""
    times: list[float] = []
    for _ in range(1 + rounds):
        started = perf_counter()
        rows = run()
        times.append(perf_counter() - started)
        if not expected.matches(rows):
            return None
        if is_baseline and times[0] > _SLOW_S:
            return times[0]
    return median(times[1:])


def _gathers(db: Connection, sql: str, lineitems: int) -> bool:
    lines = _fetch(db, f"EXPLAIN ANALYZE {sql}")
    arrivals = [rows for plan, rows, *_ in lines if rows is not None and "to this node" in plan]
    return "gather" in lines[0][0] or any(rows >= _WHOLE * lineitems for rows in arrivals)


def compare(report: Report, queries: Mapping[int, str], scale: float, nodes: int, rounds: int, limit_s: float) -> None:
    with scratch_folder() as data:
        generate(data, scale)
        with (
            filled_sqlite(data) as plain,
            indexed_copy(plain) as indexed,
            filled_duckdb(data) as duckdb,
            filled_cluster(data, nodes) as local,
            client(local.addresses[0]) as db,
        ):
            baselines: dict[str, Callable[[str], Rows]] = {
                _PLAIN: partial(_fetch_within, limit_s, plain),
                _INDEXED: partial(_fetch_within, limit_s, indexed),
            }
            if duckdb:
                baselines[_DUCKDB] = partial(_fetch, duckdb)
            ((lineitems,),) = plain.execute("SELECT count(*) FROM lineitem")
            results = []
            for number, sql in queries.items():
                result, expected = _Result(number), Expected(indexed, sql)
                _run_ours(result, db, sql, expected, rounds, lineitems)
                for name, fetch in baselines.items():
                    _run_baseline(result, name, partial(fetch, sql), expected, rounds, limit_s)
                progress(f"query {number}: " + ", ".join(f"{name} {s:.3f} s" for name, s in result.seconds.items()))
                results.append(result)
    title = f"Milliseconds at scale {scale:g} (derived from TPC-H, and not comparable with published TPC-H results)"
    report.tables[title] = [_table_row(each, list(baselines)) for each in results]
    report.measures += _right_answers(results), _gathering(results)
    report.measures += [_against(name, results, nodes, limit_s) for name in baselines]
    if not duckdb:
        report.measures.append(Measure("Time over DuckDB's", "", "", "Not run: pip install duckdb"))
    for name in _PLAIN, _INDEXED:
        if ratios := _ratios(name, results):
            heights = {f"Q{number}": ratio for number, ratio in ratios.items()}
            report.charts.append(Bars(f"p2node's time over {name}'s", "ratio", heights, log=True))


def _run_ours(result: _Result, db: Connection, sql: str, expected: Expected, rounds: int, lineitems: int) -> None:
    """One query's failure is counted, and leaves the others to run."""
    try:
        if seconds := _median_s(partial(_fetch, db, sql), expected, rounds, is_baseline=False):
            result.seconds[_OURS] = seconds
        result.gathers = _gathers(db, sql, lineitems)
    except Error as error:
        progress(f"query {result.number} failed: {error}")


def _run_baseline(
    result: _Result, name: str, run: Callable[[], Rows], expected: Expected, rounds: int, limit_s: float
) -> None:
    try:
        seconds = _median_s(run, expected, rounds, is_baseline=True)
    except TimeoutError:
        seconds = limit_s
        result.stopped.append(name)
    if seconds:
        result.seconds[name] = seconds
    else:
        require(name == _DUCKDB, f"the two SQLite files disagree on query {result.number}")


def _ratios(name: str, results: Sequence[_Result]) -> dict[int, float]:
    timed = [each for each in results if _OURS in each.seconds and name in each.seconds]
    return {each.number: each.seconds[_OURS] / each.seconds[name] for each in timed}


def _table_row(result: _Result, baselines: Sequence[str]) -> dict[str, Cell]:
    row: dict[str, Cell] = {"query": result.number}
    notes = [f"{name} stopped at the limit" for name in result.stopped]
    for name in _OURS, *baselines:
        row[name] = 1000 * result.seconds[name] if name in result.seconds else None
        if name not in result.seconds:
            notes.append(f"no right answer from {name}")
    if result.gathers:
        notes.append("gathers lineitem")
    return row | {f"over {_PLAIN}": _ratios(_PLAIN, [result]).get(result.number), "notes": "; ".join(notes)}


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(f"Q{number}" for number in numbers)


def _right_answers(results: Sequence[_Result]) -> Measure:
    wrong = [each.number for each in results if _OURS not in each.seconds]
    right, count = len(results) - len(wrong), len(results)
    return Measure(
        "Right answers",
        "Both SQLite files', or the indexed one's where the other was stopped",
        f"{count} of {count}",
        f"{right} of {count}" + (f" (not {_listed(wrong)})" if wrong else ""),
        not wrong,
        {"right": right, "queries": count},
    )


def _gathering(results: Sequence[_Result]) -> Measure:
    gathering = [each.number for each in results if each.gathers]
    unknown = [each.number for each in results if each.gathers is None]
    return Measure(
        "Queries that gather lineitem whole",
        "",
        "none",
        (_listed(gathering) or "none") + (f" (not known for {_listed(unknown)})" if unknown else ""),
        not gathering and not unknown,
        {"gathering": len(gathering), "unknown": len(unknown)},
    )


def _against(name: str, results: Sequence[_Result], nodes: int, limit_s: float) -> Measure:
    title = f"Geometric mean of time on {nodes} node{'s' * (nodes > 1)}, over {_BASELINES[name]}"
    target = f"at most {_MOST_RATIO}x" if name == _PLAIN else ""
    timed = [each for each in results if each.number in _ratios(name, results)]
    if not timed:
        return Measure(title, "", target, "No right answer to time", False if target else None)
    ours_s, theirs_s = (geometric_mean(each.seconds[side] for each in timed) for side in (_OURS, name))
    ratio, is_complete = ours_s / theirs_s, len(timed) == len(results)
    reference = f"{name}: {1000 * theirs_s:,.1f} ms"
    if stopped := [each.number for each in timed if name in each.stopped]:
        reference += f". Stopped on {_listed(stopped)} and counted as {limit_s:g} s, which is against p2node"
    return Measure(
        title,
        reference,
        target,
        f"{ratio:.2f}x ({1000 * ours_s:,.1f} ms)" + ("" if is_complete else f", over only {len(timed)} queries"),
        is_complete and ratio <= _MOST_RATIO if target else None,
        {"p2node_s": ours_s, "baseline_s": theirs_s, "ratio": ratio, "stopped": len(stopped)},
    )
