"""Index builds and writes of whole tables with one copy, and what they do to keyed reads of another table."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from time import perf_counter, sleep
from typing import Any, NamedTuple, TypeVar

from p2node import Connection
from p2node._bench.everyday.pair import Cost, Pair, fresh_pair
from p2node._bench.everyday.shop import SALE, open_shop
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.report import ONLY_ON_LINUX, Report, p99, spread
from p2node._columns import Cell

_T = TypeVar("_T")

_ONE_COPY = "WITH (replicas = 1)"
_READS_PER_S = 50
_IDLE_SHARE = 10  # Idle reads go on for so many times --seconds.
_SETTINGS = 100
_SOME_KEYS = ", ".join(map(str, range(32)))  # Enough to fall in every fragment.


class _Write(NamedTuple):
    sql: str
    table: str
    check: str
    after: tuple[str, ...] = ()  # The writes that it needs.


def _digest(table: str) -> str:
    row = "(id + 1) * (amount + customer % 89 + ifnull(at, 0) % 97 + length(code || state || note)) % 1000003"
    return f"SELECT count(*), sum({row}) FROM {table}"


_WRITES = {
    "INSERT ... SELECT": _Write("INSERT INTO archive SELECT * FROM sale", "archive", _digest("archive")),
    "UPDATE": _Write("UPDATE sale SET amount = amount + 1", "sale", _digest("sale")),
    "CREATE INDEX": _Write(
        "CREATE INDEX by_customer ON sale (customer, at)",
        "sale",
        "SELECT id FROM sale WHERE customer IN (0, 7, 50, 99)",
    ),
    "correlated UPDATE": _Write(
        "UPDATE customer SET total = (SELECT sum(amount) FROM sale WHERE sale.customer = customer.id)",
        "customer",
        "SELECT count(*), sum((id + 1) * total % 1000003) FROM customer",
        ("CREATE INDEX",),
    ),
    "indexed UPDATE": _Write("UPDATE sale SET at = at + 1", "sale", _digest("sale"), ("CREATE INDEX",)),
    "DELETE of half": _Write(
        "DELETE FROM archive WHERE amount % 2 = 0", "archive", _digest("archive"), ("INSERT ... SELECT",)
    ),
    "DELETE of all": _Write("DELETE FROM sale", "sale", _digest("sale")),
}


def _chosen(report: Report, shape: str) -> list[str]:
    named = [name for name in _WRITES if shape.lower() in name.lower()]
    if not named:
        report.add("Writes", f"Not run: --shape matches none of {', '.join(_WRITES)}")
    return [name for name in _WRITES if name in named or any(name in _WRITES[each].after for each in named)]


@contextmanager
def _shop(nodes: int, sales: int) -> Iterator[Pair]:
    with fresh_pair(nodes) as pair:
        open_shop(pair, sales, _ONE_COPY)
        pair.create(f"archive {SALE}", _ONE_COPY)
        yield pair


def _perform(write: _Write, db: Any) -> tuple[int, list[Any]]:
    """A commit may be answered before all its rows are in place, so this lasts until the table can be read."""
    changed = db.execute(write.sql).rowcount
    return changed, db.execute(f"SELECT count(*) FROM {write.table} WHERE id IN ({_SOME_KEYS})").fetchall()


def _at_size(report: Report, nodes: int, sales: int, names: list[str]) -> dict[str, Cost]:
    costs = {name: Cost() for name in names}
    table: list[dict[str, Cell]] = []
    with _shop(nodes, sales) as pair:
        for name, cost in costs.items():
            progress(name)
            write = _WRITES[name]
            pair.settle()
            pair.run(write.sql, partial(_perform, write), cost)
            peak_mb = pair.cluster.largest_mb()
            table.append({"write": name, **cost.cells(), "ratio": cost.ms / cost.sqlite[0], "peak MB": peak_mb or None})
            pair.query(write.check)
    report.tables[f"Writes of {sales:,} rows, in ms"] = table
    worst = max(costs, key=lambda name: costs[name].ms / costs[name].sqlite[0])
    title = f"The write of {sales:,} rows that is furthest from SQLite"
    report.compare(title, "ms", "One SQLite file", costs[worst].values(), f": {worst}")
    figure = f"{peak_mb:.0f} MB" if peak_mb else ONLY_ON_LINUX
    report.add(f"The largest node's peak memory with {sales:,} rows", figure, "", {"peak_mb": peak_mb})
    return costs


def writes(report: Report, rows: Sequence[int], shape: str, nodes: int) -> None:
    if not (names := _chosen(report, shape)):
        return
    costs = {sales: _at_size(report, nodes, sales, names) for sales in sorted(set(rows))}
    if (few := min(rows)) < (many := max(rows)):
        growth = {name: costs[many][name].ms / costs[few][name].ms for name in names}
        title = f"{many / few:.3g} times the rows"
        report.tables[title] = [{"write": name, "times as long": ratio} for name, ratio in growth.items()]
        worst = max(growth, key=growth.__getitem__)
        values = {"many_ms": costs[many][worst].ms, "few_ms": costs[few][worst].ms}
        report.compare(f"The write that grows most with {title}", "ms", f"{few:,} rows", values, f": {worst}")


def _reads_during(reader: Connection, work: Callable[[], _T]) -> tuple[list[float], _T]:
    """Each read counts from when it was due. Otherwise a stall would delay only one."""

    def read() -> None:
        start = perf_counter()
        for number in count():
            due, key = start + number / _READS_PER_S, number % _SETTINGS
            sleep(max(due - perf_counter(), 0))
            if number and ended and due > ended[0]:
                return
            rows = reader.execute("SELECT value FROM setting WHERE id = ?", (key,)).fetchall()
            times_ms.append(1000 * (perf_counter() - due))
            require(rows == [(key * key,)], "a keyed read returned the wrong rows")

    times_ms, ended = list[float](), list[float]()
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            result = work()
        finally:
            ended.append(perf_counter())
        reading.result()
    return times_ms, result


def meanwhile(report: Report, rows: Sequence[int], shape: str, nodes: int, seconds: float) -> None:
    """A run of its own, since the reads take processor time from the writes."""
    if not (names := _chosen(report, shape)):
        return
    busy: dict[str, list[float]] = {}
    with _shop(nodes, max(rows)) as pair, pair.cluster.connect() as reader:
        pair.db.execute("CREATE TABLE setting (id INTEGER PRIMARY KEY, value INTEGER)")
        pair.db.executemany("INSERT INTO setting VALUES (?, ?)", [(key, key * key) for key in range(_SETTINGS)])
        pair.settle()
        _reads_during(reader, partial(sleep, seconds))  # So that the idle reads do not pay for warming up.
        idle, _ = _reads_during(reader, partial(sleep, _IDLE_SHARE * seconds))
        for name in names:
            progress(f"reads during {name}")
            write = _WRITES[name]
            busy[name], result = _reads_during(reader, partial(_perform, write, pair.db))
            require(result == _perform(write, pair.sqlite), f"the result differs from SQLite's: {write.sql}")
            pair.query(write.check)
    table = [{"during": name, **spread(times)} for name, times in {"nothing": idle, **busy}.items()]
    report.tables[f"{_READS_PER_S} keyed reads a second beside writes of {max(rows):,} rows, in ms"] = table
    values = {"writing_ms": p99([ms for times in busy.values() for ms in times]), "idle_ms": p99(idle)}
    report.compare("p99 of keyed reads of another table during those writes", "ms", "Idle", values)
