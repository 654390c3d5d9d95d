"""Transitive closure as a view: building it, and keeping it up to date."""

import gc
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from random import Random
from time import process_time
from typing import TypeAlias

from overlog import Source
from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure
from p2node._simulation.simulation import Simulation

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
        start = process_time()
        database.execute(f"{_REACH} SELECT count(*) FROM reach").fetchall()
        return process_time() - start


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
    start = process_time()
    sim.run(0)
    return sim, process_time() - start


def _race(edges: Sequence[_Edge], rounds: int) -> tuple[float, float]:
    """The best time of the rules and of SQLite, taking turns."""
    times = [(_build(edges)[1], _sqlite_seconds(edges)) for _ in range(rounds)]
    return min(ours for ours, _ in times), min(theirs for _, theirs in times)


def closure(random: Random, vertices: int, rounds: int) -> tuple[Measure, Bars]:
    edges = [divmod(number, vertices) for number in random.sample(range(vertices**2), 3 * vertices)]
    title = f"Transitive closure, {vertices:,} vertices and {len(edges):,} random edges"
    progress(title)
    rows = _check(_build(edges)[0], edges)
    rules_s, sqlite_s = _race(edges, rounds)
    ratio = rules_s / sqlite_s
    measure = Measure(
        title,
        f"SQLite's recursive query: {sqlite_s:.3f} s",
        "at most 1.5x SQLite",
        f"{ratio:.2f}x ({rules_s:.3f} s, {rows:,} rows)",
        ratio <= 1.5,
        {"rules_s": rules_s, "sqlite_s": sqlite_s, "ratio": ratio, "rows": rows},
    )
    return measure, Bars("Transitive closure", "seconds", {"rules": rules_s, "SQLite": sqlite_s})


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


def one_edge(random: Random, size: int, rounds: int) -> tuple[Measure, Bars]:
    title = f"Inserting or deleting one edge of a {size:,}-edge forest"
    progress(title)
    edges = _forest(random, size)
    recompute_s = min(_race(edges, rounds))
    sim, _ = _build(edges)
    changed = random.sample(edges, min(_CHANGED_EDGES, size))
    delete_s = _seconds_each(sim, changed, is_delete=True)  # This mean includes building the indexes that deletes need.
    _check(sim, sorted(set(edges) - set(changed)))
    insert_s = _seconds_each(sim, changed, is_delete=False)
    _check(sim, edges)
    speedup = recompute_s / max(insert_s, delete_s)
    measure = Measure(
        title,
        f"Recomputing, by the faster of the rules and SQLite: {recompute_s * 1e3:,.0f} ms",
        "100x faster",
        f"{speedup:,.0f}x (insert {insert_s * 1e3:.3f} ms, delete {delete_s * 1e3:.3f} ms)",
        speedup >= 100,
        {"insert_s": insert_s, "delete_s": delete_s, "recompute_s": recompute_s, "speedup": speedup},
    )
    times_ms = {"insert": insert_s * 1e3, "delete": delete_s * 1e3, "recompute": recompute_s * 1e3}
    return measure, Bars("One edge of a forest", "milliseconds", times_ms, log=True)
