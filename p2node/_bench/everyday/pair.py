"""A cluster and one SQLite file that are given the same statements, and what those cost on each."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from statistics import fmean, median
from time import perf_counter, thread_time
from typing import Any, TypeVar

from p2node import Connection
from p2node._bench.harness.command import require
from p2node._bench.harness.processes import Cluster, fresh_cluster, scratch_folder
from p2node._bench.harness.timing import lap
from p2node._columns import Cell

_T = TypeVar("_T")

_CACHE_KIB = 256 * 1024  # The whole file, at a million rows.
_LEAST_RUNS = 3


@dataclass
class Cost:
    """The milliseconds of each run of one piece of work."""

    p2node: list[float] = field(default_factory=list)
    nodes_cpu: list[float] = field(default_factory=list)
    sqlite: list[float] = field(default_factory=list)
    sqlite_cpu: list[float] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return median(self.p2node)

    def values(self) -> dict[str, float]:
        """Processor times are means, since a short run gets a whole tick or none."""
        wall = {"p2node_ms": self.ms, "sqlite_ms": median(self.sqlite)}
        return wall | {"nodes_cpu_ms": fmean(self.nodes_cpu), "sqlite_cpu_ms": fmean(self.sqlite_cpu)}

    def cells(self) -> dict[str, Cell]:
        return dict(zip(["p2node", "SQLite", "nodes' CPU", "SQLite's CPU"], self.values().values(), strict=True))


@dataclass(frozen=True)
class Pair:
    cluster: Cluster
    db: Connection
    sqlite: sqlite3.Connection

    def create(self, table: str, placement: str = "") -> None:
        self.db.execute(f"CREATE TABLE {table} {placement}")
        self.sqlite.execute(f"CREATE TABLE {table}")

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> None:
        self.db.execute(sql, parameters)
        self.sqlite.execute(sql, parameters)

    def run(self, what: str, work: Callable[[Any], _T], cost: Cost | None = None) -> _T:
        """Calls `work` with each side's connection, and requires equal results."""
        cost = cost or Cost()
        with lap(cost.sqlite_cpu, thread_time), lap(cost.sqlite):
            expected = work(self.sqlite)
        with lap(cost.nodes_cpu, self.cluster.cpu_s), lap(cost.p2node):
            found = work(self.db)
        require(found == expected, f"the result differs from SQLite's: {what}")
        return found

    def query(self, sql: str, parameters: Sequence[object] = (), cost: Cost | None = None) -> list[Any]:
        """Without an ORDER BY, the rows may come in any order."""

        def fetch(db: Any) -> list[Any]:
            rows: list[Any] = db.execute(sql, parameters).fetchall()
            return rows if "ORDER BY" in sql else sorted(rows)

        return self.run(sql, fetch, cost)

    def settle(self) -> None:
        self.sqlite.execute("ANALYZE")
        self.cluster.settle()


@contextmanager
def fresh_pair(nodes: int) -> Iterator[Pair]:
    with (
        fresh_cluster(nodes=nodes) as (cluster, db),
        scratch_folder() as folder,
        closing(sqlite3.connect(folder / "everyday.sqlite", isolation_level=None)) as sqlite,
    ):
        sqlite.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        yield Pair(cluster, db, sqlite)


def repeat(seconds: float, *turns: Callable[[Cost], object]) -> list[Cost]:
    """The cost of each. They take turns for so long, after one round that warms up."""
    costs = [Cost() for _ in turns]
    for turn in turns:
        turn(Cost())
    end = perf_counter() + seconds
    while len(costs[0].p2node) < _LEAST_RUNS or perf_counter() < end:
        for turn, cost in zip(turns, costs, strict=True):
            turn(cost)
    return costs
