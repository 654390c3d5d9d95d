"""Queries with small results that an index serves, in keyed reads' time: alone, and after a write."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

from p2node._bench.everyday.pair import Cost, Pair, fresh_pair, repeat
from p2node._bench.everyday.shop import END_OF_TIME, SALES_PER_CUSTOMER, open_shop
from p2node._bench.harness.command import progress
from p2node._bench.harness.report import Report
from p2node._columns import Cell

_INDEXES = (
    "by_time ON sale (at)",
    "by_customer ON sale (customer, at)",
    "by_code ON sale (code)",
    "by_lower_code ON sale (lower(code))",
    "open_by_amount ON sale (amount) WHERE state = 'open'",
)
_WRITE = f"INSERT INTO sale VALUES (-1, 5, {END_OF_TIME}, 'New', 'open', 999, '')"


class _Draw(NamedTuple):
    """What one run asks about."""

    sale: int
    customer: int
    time: int


class _Shape(NamedTuple):
    sql: str
    parameters: Callable[[_Draw], Sequence[object]] = lambda _: ()


_KEYED = _Shape("SELECT * FROM sale WHERE id = ?", lambda draw: [draw.sale])
_SHAPES = {
    "equality": _Shape("SELECT * FROM sale WHERE customer = ?", lambda draw: [draw.customer]),
    "latest ten": _Shape("SELECT * FROM sale ORDER BY at DESC LIMIT 10"),
    "max": _Shape("SELECT max(at) FROM sale"),
    "max of the key": _Shape("SELECT max(id) FROM sale"),
    "keyset page": _Shape("SELECT * FROM sale WHERE at > ? ORDER BY at LIMIT 20", lambda draw: [draw.time]),
    "row-value page": _Shape(
        "SELECT * FROM sale WHERE (customer, at) > (?, ?) ORDER BY customer, at LIMIT 20",
        lambda draw: [draw.customer, draw.time],
    ),
    "IS NULL": _Shape("SELECT * FROM sale WHERE at IS NULL"),
    "GLOB prefix": _Shape("SELECT * FROM sale WHERE code GLOB 'K0000012*'"),
    "OR": _Shape("SELECT * FROM sale WHERE customer = ? OR code = ?", lambda draw: [draw.customer, f"K{draw.sale:08}"]),
    "expression": _Shape("SELECT * FROM sale WHERE lower(code) = ?", lambda draw: [f"k{draw.sale:08}"]),
    "partial": _Shape("SELECT * FROM sale WHERE state = 'open' AND amount >= ?", lambda draw: [draw.sale % 100]),
    "covered": _Shape(
        "SELECT count(*), max(at) FROM sale WHERE customer BETWEEN ? AND ?",
        lambda draw: [draw.customer, draw.customer + 20],
    ),
    "index join": _Shape(
        "SELECT c.name, s.id, s.amount FROM customer c JOIN sale s ON s.customer = c.id WHERE c.id = ?",
        lambda draw: [draw.customer],
    ),
    "IN a subquery": _Shape(
        "SELECT * FROM sale WHERE customer IN (SELECT customer FROM sale WHERE id = ?)", lambda draw: [draw.sale]
    ),
    "EXISTS": _Shape(
        "SELECT name FROM customer c WHERE id = ? AND EXISTS (SELECT 1 FROM sale WHERE customer = c.id)",
        lambda draw: [draw.customer],
    ),
    "correlated scalar": _Shape(
        "SELECT name, (SELECT sum(amount) FROM sale WHERE customer = c.id) FROM customer c WHERE id IN (?, ?)",
        lambda draw: [draw.customer, draw.customer + 1],
    ),
    "latest with join": _Shape(
        "SELECT s.id, c.name FROM sale s JOIN customer c ON c.id = s.customer ORDER BY s.at DESC LIMIT 20"
    ),
}


def _at_size(report: Report, pair: Pair, sales: int, names: list[str], seconds: float, random: Random) -> None:
    def alone(shape: _Shape, cost: Cost) -> None:
        draw = _Draw(*map(random.randrange, [sales, sales // SALES_PER_CUSTOMER, END_OF_TIME]))
        pair.query(shape.sql, shape.parameters(draw), cost)

    def after_a_write(shape: _Shape, cost: Cost) -> None:
        pair.execute("BEGIN")
        pair.execute(_WRITE)
        alone(shape, cost)
        pair.execute("ROLLBACK")

    for run, when in (alone, ""), (after_a_write, " after a write"):
        table: list[dict[str, Cell]] = []
        pairs: dict[str, list[Cost]] = {}
        for name in names:
            progress(f"{name}{when}")
            cost, keyed = pairs[name] = repeat(seconds, partial(run, _SHAPES[name]), partial(alone, _KEYED))
            table.append({"query": name, **cost.cells(), "keyed read": keyed.ms, "keyed reads": cost.ms / keyed.ms})
        report.tables[f"Queries of {sales:,} rows{when}, in ms"] = table
        worst, (cost, keyed) = max(pairs.items(), key=lambda item: item[1][0].ms / item[1][1].ms)
        values = {"query_ms": cost.ms, "keyed_ms": keyed.ms}
        report.compare(f"The slowest indexed query of {sales:,} rows{when}", "ms", "A keyed read", values, f": {worst}")


def queries(report: Report, rows: Sequence[int], shape: str, nodes: int, seconds: float, seed: int) -> None:
    if not (names := [name for name in _SHAPES if shape.lower() in name.lower()]):
        return report.add("Queries", f"Not run: --shape matches none of {', '.join(_SHAPES)}")
    for sales in sorted(set(rows)):
        with fresh_pair(nodes) as pair:
            open_shop(pair, sales)
            for index in _INDEXES:
                progress(f"indexing {index}")
                pair.execute(f"CREATE INDEX {index}")
            pair.settle()
            _at_size(report, pair, sales, names, seconds, Random(seed))
