"""The tables that are watched, and a subscriber's copy of a result."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from p2node import Connection
from p2node._bench.harness.command import require

_Row: TypeAlias = tuple[object, ...]
_Change: TypeAlias = Iterable[tuple[int, _Row]]

PATIENCE_S = 30
PAUSE_S = 1 / 3  # Between writes at light load. A standing query takes at most four cuts a second.
BY_CITY = "SELECT city, count(*), sum(amount) FROM sale JOIN customer ON customer.id = customer GROUP BY city"
WRITE = "UPDATE sale SET amount = amount + 1 WHERE id = ?"

_SALES_PER_CUSTOMER, _CITIES, _BATCH_ROWS = 10, 20, 50_000
_NUMBERS = "WITH RECURSIVE n(i) AS (SELECT ? UNION ALL SELECT i + 1 FROM n WHERE i + 1 < ?)"


def fill(db: Connection, sales: int, options: str = "") -> None:
    customers = sales // _SALES_PER_CUSTOMER
    db.execute(f"CREATE TABLE customer (id INTEGER PRIMARY KEY, city TEXT) {options}")
    db.execute(f"CREATE TABLE sale (id INTEGER PRIMARY KEY, customer INTEGER, amount INTEGER) {options}")
    for table, count, values in (
        ("customer", customers, f"'city ' || (i % {_CITIES})"),
        ("sale", sales, f"i % {customers}, i % 97"),
    ):
        for start in range(0, count, _BATCH_ROWS):
            bounds = start, min(start + _BATCH_ROWS, count)
            db.execute(f"INSERT INTO {table} {_NUMBERS} SELECT i, {values} FROM n", bounds)


class Copy:
    def __init__(self, change: _Change) -> None:
        self._rows = Counter[_Row]()
        self.apply(change)

    def apply(self, change: _Change) -> None:
        for diff, row in change:
            if count := self._rows.pop(row, 0) + diff:
                self._rows[row] = count

    def expect(self, change: _Change) -> None:
        require(change, "a write did not reach a subscriber")
        self.apply(change)

    def equals(self, rows: Iterable[_Row]) -> bool:
        return self._rows == Counter(rows)

    def check(self, rows: Iterable[_Row]) -> None:
        require(self.equals(rows), "a subscriber's copy differs from the query's result")
