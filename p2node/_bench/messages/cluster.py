"""A growing ring with two tables, and the queries that are measured on it."""

import sqlite3
from collections import Counter
from typing import Any, TypeAlias

from elements.values import Row, Value
from overlog import Source
from p2node._bench.harness.command import require
from p2node._bench.harness.simulated import Ring

Sample: TypeAlias = dict[str, Any]  # A row of a table, by column.

LOOKUPS = 500
LISTENER = Source("listener.olg", "heard(@N) :- hello(@N).")
_REGIONS, _ITEMS, _NODES_PER_OFFER = 8, 5000, 16

# By kind: the request, its fields up to the strategy, and the SQL that means the same.
QUERIES: dict[str, tuple[str, Row, str]] = {
    "aggregate": (
        "aggregateData",
        ("sales", (1,), ("*", 3), ("count", "sum")),
        "SELECT region, count(*), sum(amount) FROM sales GROUP BY region",
    ),
    "join": (
        "joinStart",
        ("sales", "offers", (2,), (1,), ("==",)),
        "SELECT * FROM sales JOIN offers ON sales.item = offers.item",
    ),
}


def sizes(nodes: int) -> list[int]:
    """Doubling from 2."""
    return [min(2**power, nodes) for power in range(1, (nodes - 1).bit_length() + 1)]


class Cluster:
    """Nodes, beside one SQLite database that holds the same rows."""

    def __init__(self, ring: Ring, rows_per_node: int, oracle: sqlite3.Connection) -> None:
        self.ring, self.sim = ring, ring.sim
        self._rows_per_node, self._oracle = rows_per_node, oracle
        oracle.executescript("CREATE TABLE sales (region, item, amount); CREATE TABLE offers (item, discount)")

    def grow(self, size: int) -> None:
        random, before = self.ring.random, len(self.ring.live)
        self.ring.grow(size)
        for place, address in enumerate(self.ring.live[before:], before):
            sales = [
                (f"region {random.randrange(_REGIONS)}", random.randrange(_ITEMS), random.randrange(1000))
                for _ in range(self._rows_per_node)
            ]
            self._insert(address, "sales", sales)
            if place % _NODES_PER_OFFER == 0:
                self._insert(address, "offers", [(sales[0][1], random.randrange(50))])

    def _insert(self, address: str, table: str, rows: list[Row]) -> None:
        self.request(address, "insertData", table, rows)
        self._oracle.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def request(self, address: str, name: str, *fields: Value) -> list[Row]:
        rows: list[Row] = []
        with self.sim.connect(address) as client:
            client.send(name, address, client.address, 1, *fields)
            while (reply := client.receive()).name != "done":
                require(reply.name == "rows", f"{name} got the reply {reply}")
                rows += reply.fields[2]
        return rows

    def check(self, kind: str, strategy: str, rows: list[Row]) -> None:
        expected = Counter(self._oracle.execute(QUERIES[kind][2]))
        require(Counter(rows) == expected, f"the {strategy} {kind} differs from SQLite's")
