"""The queries on real processes under two placements, against SQLite with the same indexes or none, and DuckDB."""

import sqlite3
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from statistics import geometric_mean, median

from p2node import Connection, Error
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.report import Bars, Report
from p2node._bench.harness.timing import timed
from p2node._bench.tpch.answers import Expected, Rows
from p2node._bench.tpch.data import SCALE, generated, queries
from p2node._bench.tpch.systems import fetch, filled_cluster, filled_duckdb, filled_sqlite, indexed_copy
from p2node._columns import Cell

_PLACED, _DEFAULT = "placed", "default"
_INDEXED, _PLAIN, _FASTER, _DUCKDB = "indexed SQLite", "SQLite", "the faster SQLite", "DuckDB"
_PLACEMENTS = {_PLACED: "one copy, colocated by hand", _DEFAULT: "the default placement and copies"}
_BASELINES = {
    _INDEXED: "one SQLite file with the same foreign-key indexes",
    _PLAIN: "SQLite with only the primary keys",
    _FASTER: "whichever SQLite file is faster for each query",
    _DUCKDB: "DuckDB",
}
_SLOW_S = 2  # A baseline that takes longer runs only once.
_WHOLE = 0.9  # Of lineitem's rows.


@dataclass
class _Result:
    number: int
    seconds: dict[str, float] = field(default_factory=dict)  # By system. A wrong answer has no time.
    stopped: list[str] = field(default_factory=list)  # The baselines that reached the limit.
    gathers: dict[str, bool] = field(default_factory=dict)  # By placement, if its plan is known.

    def over(self, ours: str, baseline: str) -> float | None:
        return self.seconds[ours] / self.seconds[baseline] if self.seconds.keys() >= {ours, baseline} else None

    def add_faster(self) -> None:
        self.seconds[_FASTER] = min(self.seconds[_INDEXED], self.seconds[_PLAIN])
        self.stopped += [_FASTER] * (_INDEXED in self.stopped and _PLAIN in self.stopped)


def _fetch_within(limit_s: float, db: sqlite3.Connection, sql: str) -> Rows:
    timer = threading.Timer(limit_s, db.interrupt)  # A progress handler would slow it down.
    timer.start()
    try:
        return fetch(db, sql)
    except sqlite3.OperationalError as error:
        raise (TimeoutError() if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT else error) from None
    finally:
        timer.cancel()
        timer.join()


def _median_s(run: Callable[[], Rows], expected: Expected, rounds: int, limit_s: float = 0) -> float | None:
    """Of the rounds that follow one warm-up. None if any answer is wrong. Only a baseline has a `limit_s`.

    Infinite if half the rounds were stopped. One slow round must not count for all, which would favour p2node.
    """
    times: list[float] = []
    for _ in range(1 + rounds):
        try:
            seconds, rows = timed(run)
        except TimeoutError:
            times.append(inf)
        else:
            times.append(seconds)
            if not expected.matches(rows):
                return None
        if times[0] > _SLOW_S and limit_s > _SLOW_S:
            return times[0]
        if 2 * times[1:].count(inf) >= rounds:
            return inf
    return median(times[1:])


def _gathers(db: Connection, sql: str, lineitems: int) -> bool:
    lines = fetch(db, f"EXPLAIN ANALYZE {sql}")
    arrivals = [rows for plan, rows, *_ in lines if rows is not None and "to this node" in plan]
    return "gather" in lines[0][0] or any(rows >= _WHOLE * lineitems for rows in arrivals)


def compare(
    report: Report, query: Sequence[int], scale: float | None, nodes: int, rounds: int, baseline_limit: float
) -> None:
    scale, results = scale or SCALE, []
    with (
        generated(scale) as data,
        filled_sqlite(data) as plain,
        indexed_copy(plain) as indexed,
        filled_duckdb(data) as duckdb,
        filled_cluster(data, nodes, is_indexed=True) as (_, placed),
        filled_cluster(data, nodes, is_placed=False, is_indexed=True) as (_, default),
    ):
        within = partial(_fetch_within, baseline_limit)
        baselines = {_INDEXED: partial(within, indexed), _PLAIN: partial(within, plain)}
        if duckdb:
            baselines[_DUCKDB] = partial(fetch, duckdb)
        ((lineitems,),) = plain.execute("SELECT count(*) FROM lineitem")
        for number, sql in queries(scale, query).items():
            result, expected = _Result(number), Expected(indexed, sql)
            for name, db in (_PLACED, placed), (_DEFAULT, default):
                _run_ours(result, name, db, sql, expected, rounds, lineitems)
            for name, ask in baselines.items():
                _run_baseline(result, name, partial(ask, sql), expected, rounds, baseline_limit)
            progress(f"query {number}: " + ", ".join(f"{name} {s:.3f} s" for name, s in result.seconds.items()))
            result.add_faster()
            results.append(result)
    title = f"Milliseconds at scale {scale:g} (derived from TPC-H, and not comparable with published TPC-H results)"
    report.tables[title] = [_table_row(each, list(baselines)) for each in results]
    _count_faults(report, results)
    for ours in _PLACEMENTS:
        _against(report, ours, _INDEXED, results, nodes, baseline_limit)
        _worst(report, ours, results)
        _against(report, ours, _FASTER, results, nodes, baseline_limit)
    _against(report, _PLACED, _PLAIN, results, nodes, baseline_limit)
    if duckdb:
        for ours in _PLACEMENTS:
            _against(report, ours, _DUCKDB, results, nodes, baseline_limit)
    else:
        report.add("Time over DuckDB's", "Not run: pip install duckdb")


def _run_ours(
    result: _Result, name: str, db: Connection, sql: str, expected: Expected, rounds: int, lineitems: int
) -> None:
    """One query's failure is counted, and leaves the others to run."""
    try:
        if seconds := _median_s(partial(fetch, db, sql), expected, rounds):
            result.seconds[name] = seconds
        result.gathers[name] = _gathers(db, sql, lineitems)
    except Error as error:
        progress(f"query {result.number} failed ({name}): {error}")


def _run_baseline(
    result: _Result, name: str, run: Callable[[], Rows], expected: Expected, rounds: int, limit_s: float
) -> None:
    if (seconds := _median_s(run, expected, rounds, limit_s)) == inf:
        seconds = limit_s
        result.stopped.append(name)
    if seconds:
        result.seconds[name] = seconds
    else:
        require(name == _DUCKDB, f"the two SQLite files disagree on query {result.number}")


def _table_row(result: _Result, baselines: Sequence[str]) -> dict[str, Cell]:
    row: dict[str, Cell] = {"query": result.number}
    notes = [f"{name} stopped at the limit" for name in baselines if name in result.stopped]
    for name in *_PLACEMENTS, *baselines:
        row[name] = 1000 * result.seconds[name] if name in result.seconds else None
        if name not in result.seconds:
            notes.append(f"no right answer from {name}")
    notes += [f"{name} gathers lineitem" for name, gathers in result.gathers.items() if gathers]
    ratios = {f"{ours} / indexed": result.over(ours, _INDEXED) for ours in _PLACEMENTS}
    return row | ratios | {"notes": "; ".join(notes)}


def _listed(form: str, numbers: Sequence[int]) -> str:
    return form.format(", ".join(f"Q{number}" for number in numbers)) if numbers else ""


def _count_faults(report: Report, results: Sequence[_Result]) -> None:
    wrong = [each.number for each in results if not each.seconds.keys() >= _PLACEMENTS.keys()]
    right, count = len(results) - len(wrong), len(results)
    figure = f"{right} of {count}" + _listed(" (not {})", wrong)
    oracle = "Both SQLite files', or the indexed one's where the other was stopped"
    report.add("Right answers under both placements", figure, oracle, {"right": right, "queries": count})
    gathering = [each.number for each in results if any(each.gathers.values())]
    unknown = [each.number for each in results if len(each.gathers) < len(_PLACEMENTS)]
    figure = (_listed("{}", gathering) or "none") + _listed(" (not known for {})", unknown)
    report.add("Queries that gather lineitem whole", figure, "", {"gathering": len(gathering), "unknown": len(unknown)})


def _worst(report: Report, ours: str, results: Sequence[_Result]) -> None:
    if ratios := {each.number: ratio for each in results if (ratio := each.over(ours, _INDEXED))}:
        number = max(ratios, key=ratios.__getitem__)
        title = f"The worst query with {_PLACEMENTS[ours]}, over {_INDEXED}"
        report.add(title, f"{ratios[number]:.2f}x (Q{number})", "", {"query": number, "ratio": ratios[number]})


def _against(report: Report, ours: str, name: str, results: Sequence[_Result], nodes: int, limit_s: float) -> None:
    where = f"{nodes} node{'s' * (nodes > 1)}"
    title = f"Geometric mean of time on {where} with {_PLACEMENTS[ours]}, over {_BASELINES[name]}"
    if not (both := [each for each in results if each.over(ours, name)]):
        return report.add(title, "No right answer to time")
    ours_s, theirs_s = (geometric_mean(each.seconds[side] for each in both) for side in (ours, name))
    stopped = [each.number for each in both if name in each.stopped]
    counted = f"counted as {limit_s:g} s, less than it needs, which favours SQLite"
    baseline = name + _listed(f", stopped on {{}} and {counted}", stopped)
    note = f", over only {len(both)} queries" if len(both) < len(results) else ""
    report.compare(title, "s", baseline, {"p2node_s": ours_s, "baseline_s": theirs_s, "stopped": len(stopped)}, note)
    ratios = {f"Q{each.number}": each.over(ours, name) or 0 for each in both}
    report.charts.append(Bars(f"p2node's time ({ours}) over {name}'s", "ratio", ratios, log=True))
