"""Each system that is measured, filled with the same rows."""

import importlib
import importlib.util
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from p2node import Connection
from p2node._bench.harness.command import progress
from p2node._bench.harness.processes import Cluster, fresh_cluster, scratch_folder
from p2node._bench.tpch.answers import Rows
from p2node._bench.tpch.data import TABLES, Table

_LOADERS = 3
_CACHE_KIB = 256 * 1024  # The whole file at scale 0.1.
_FOREIGN_KEYS = (
    "nation (n_regionkey)",
    "supplier (s_nationkey)",
    "customer (c_nationkey)",
    "partsupp (ps_suppkey)",
    "orders (o_custkey)",
    "lineitem (l_partkey, l_suppkey)",
    "lineitem (l_suppkey)",
)


def fetch(db: Any, sql: str) -> Rows:
    rows: Rows = db.execute(sql).fetchall()
    return rows


@contextmanager
def filled_cluster(
    data: Path, nodes: int, tables: Sequence[Table] = TABLES, *, is_placed: bool = True, is_indexed: bool = False
) -> Iterator[tuple[Cluster, Connection]]:
    """It has every table, and the rows of these. Unless `is_placed`, they lie as a plain CREATE TABLE puts them."""
    with fresh_cluster(nodes=nodes) as (cluster, db):
        progress("loading p2node")
        for table in TABLES:
            db.execute(f"{table.create} {table.placement * is_placed}")
        cluster.settle()
        _load(cluster, data, tables)
        if is_indexed:
            progress("indexing p2node")
            _index(db)
        cluster.settle()
        yield cluster, db


def _index(db: Any) -> None:
    for number, columns in enumerate(_FOREIGN_KEYS):
        db.execute(f"CREATE INDEX foreign_key_{number} ON {columns}")


def _load(cluster: Cluster, data: Path, tables: Sequence[Table]) -> None:
    with ExitStack() as stack:
        addresses = islice(cycle(cluster.addresses), _LOADERS)
        loaders = cycle([stack.enter_context(cluster.connect(address)) for address in addresses])
        threads = stack.enter_context(ThreadPoolExecutor(_LOADERS))
        running: deque[Future[Any]] = deque()
        for table in tables:
            for batch in table.batches(data):
                if len(running) == _LOADERS:
                    running.popleft().result()  # Which frees the connection whose turn it is.
                running.append(threads.submit(next(loaders).executemany, table.insert, batch))
        for each in running:
            each.result()


@contextmanager
def _sqlite_file() -> Iterator[sqlite3.Connection]:
    with scratch_folder() as folder, closing(sqlite3.connect(folder / "tpch.sqlite")) as db:
        db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        yield db


@contextmanager
def filled_sqlite(data: Path, tables: Sequence[Table] = TABLES) -> Iterator[sqlite3.Connection]:
    progress("loading SQLite")
    with _sqlite_file() as db:
        for table in tables:
            db.execute(table.create)
            for batch in table.batches(data):
                db.executemany(table.insert, batch)
        db.executescript("ANALYZE")
        yield db


@contextmanager
def indexed_copy(plain: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    with _sqlite_file() as db:
        plain.backup(db)
        _index(db)
        db.executescript("ANALYZE")
        yield db


@contextmanager
def filled_duckdb(data: Path) -> Iterator[Any]:
    """None where it is not installed."""
    if not importlib.util.find_spec("duckdb"):
        yield None
        return
    progress("loading DuckDB")
    with scratch_folder() as folder, importlib.import_module("duckdb").connect(folder / "tpch.duckdb") as db:
        db.execute("SET enable_progress_bar = false")  # It would go to stdout.
        for table in TABLES:
            db.execute(table.create.replace(" REAL", " DOUBLE"))  # Its REAL has only four bytes.
            db.execute(f"COPY {table.name} FROM ? (DELIMITER '|', HEADER false)", [str(table.file(data))])
        db.execute("CHECKPOINT")
        yield db
