"""Transitive closure as a view: building it, and keeping it up to date."""

import gc
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from operator import call
from random import Random
from time import process_time
from typing import TypeAlias

from overlog import Source
from p2node import Simulation
from p2node._bench.harness.command import require
from p2node._bench.harness.report import Report
from p2node._bench.harness.timing import take_turns, timed

_Edge: TypeAlias = tuple[int, int]

_RULES = """
    #define MAX_DERIVATIONS 100000000
    materialize(edge, infinity, infinity, keys(2, 3)).
    materialize(reach, infinity, infinity, keys(2, 3)).
    edge(@N, A, B) :- edges(@N, Edges), for [A, B] in Edges.
    reach(@N, A, B) :- edge(@N, A, B).
    reach(@N, A, C) :- reach(@N, A, B), edge(@N, B, C).
"""
_REACH = "WITH RECURSIVE reach AS (SELECT a, b FROM edge UNION SELECT r.a, e.b FROM reach r JOIN edge e ON e.a = r.b)"
_EDGES_PER_TREE = 100
_CHANGED_EDGES = 500


def _in_sqlite(edges: Sequence[_Edge]) -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.execute("PRAGMA temp_store = MEMORY")
    database.execute("CREATE TABLE edge (a INTEGER, b INTEGER, PRIMARY KEY (a, b)) WITHOUT ROWID")
    database.executemany("INSERT INTO edge VALUES (?, ?)", edges)
    return database


def _sqlite_seconds(edges: Sequence[_Edge]) -> float:
    """SQLite at its best: its index is already built, and it only counts the rows."""
    with closing(_in_sqlite(edges)) as database:
        return timed(lambda: database.execute(f"{_REACH} SELECT count(*) FROM reach").fetchall(), process_time)[0]


def _check(sim: Simulation, edges: Sequence[_Edge]) -> int:
    with closing(_in_sqlite(edges)) as database:
        expected = set(database.execute(f"{_REACH} SELECT 'a', a, b FROM reach"))
    rows = sim.table("a", "reach")
    require(len(rows) == len(expected) and set(rows) == expected, "the closure differs from SQLite's")
    return len(rows)


def _build(edges: Sequence[_Edge]) -> tuple[Simulation, float]:
    sim = Simulation()
    sim.add("a", Source("closure.olg", _RULES))
    sim.run(0)
    sim.send("edges", "a", edges)
    gc.collect()
    return sim, timed(lambda: sim.run(0), process_time)[0]


def _race(title: str, edges: Sequence[_Edge], rounds: int) -> list[float]:
    """The best time of the rules and of SQLite."""
    sides = [lambda: _build(edges)[1], lambda: _sqlite_seconds(edges)]
    return list(map(min, take_turns(title, rounds, sides, call)))


def closure(report: Report, seed: int, vertices: int, rounds: int) -> None:
    edges = [divmod(number, vertices) for number in Random(seed).sample(range(vertices**2), 3 * vertices)]
    title = f"Transitive closure, {vertices:,} vertices and {len(edges):,} random edges"
    rows = _check(_build(edges)[0], edges)
    rules_s, sqlite_s = _race(title, edges, rounds)
    values = {"rules_s": rules_s, "sqlite_s": sqlite_s, "rows": rows}
    report.compare(title, "s", "SQLite's recursive query", values, f"; {rows:,} rows")


def _forest(random: Random, size: int) -> list[_Edge]:
    """Each vertex hangs from a random earlier one of its tree."""
    edges = []
    for number in range(size):
        tree, earlier = divmod(number, _EDGES_PER_TREE)
        root = tree * (_EDGES_PER_TREE + 1)
        edges.append((root + random.randint(0, earlier), root + earlier + 1))
    return edges


def _seconds_each(sim: Simulation, edges: Sequence[_Edge], *, is_delete: bool) -> float:
    start = process_time()
    for edge in edges:
        (sim.delete if is_delete else sim.send)("edge", "a", *edge)
        sim.run(0)
    return (process_time() - start) / len(edges)


def one_edge(report: Report, seed: int, forest: int, rounds: int) -> None:
    title = f"Inserting or deleting one edge of a {forest:,}-edge forest"
    edges = _forest(random := Random(seed), forest)
    recompute_s = min(_race(title, edges, rounds))
    sim, _ = _build(edges)
    changed = random.sample(edges, min(_CHANGED_EDGES, forest))
    delete_s = _seconds_each(sim, changed, is_delete=True)  # This mean includes building the indexes that deletes need.
    _check(sim, sorted(set(edges) - set(changed)))
    insert_s = _seconds_each(sim, changed, is_delete=False)
    _check(sim, edges)
    values = {"slower_s": max(insert_s, delete_s), "recompute_s": recompute_s}
    values |= {"insert_s": insert_s, "delete_s": delete_s}
    note = f"; insert {insert_s * 1e3:.3f} ms, delete {delete_s * 1e3:.3f} ms"
    report.compare(title, "s", "Recomputing, by the faster of the rules and SQLite", values, note, inverse="faster")
