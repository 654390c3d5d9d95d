"""Clients that append to lists and read them, and a checker that their history is strictly serializable.

Each list shows the order of its writes, so every dependency between two statements can be read off the results. The
history is strictly serializable if those dependencies and the order in real time form no cycle.
"""

from collections import Counter
from typing import NamedTuple

import networkx

import p2node

KEYS = 8
HONEST_ERRORS = (p2node.Conflict, p2node.Unavailable, p2node.OutcomeUnknown)


class Operation(NamedTuple):
    tag: str
    appends_to: tuple
    inserts: tuple
    pending: object


class Clients:
    def __init__(self, sim, rng):
        self.operations = []
        self._sim, self._rng = sim, rng

    def create(self, db, by_range):
        placement = "PARTITION BY RANGE (k)" if by_range else "WITH (fragments = 4)"
        db.execute(f"CREATE TABLE list (k INTEGER PRIMARY KEY, tags TEXT) {placement}")
        db.execute(f"CREATE TABLE mark (k TEXT PRIMARY KEY, tag TEXT) {placement}")
        db.executemany("INSERT INTO list VALUES (?, '')", [(k,) for k in range(KEYS)])

    def submit(self, node):
        rng, tag = self._rng, f"t{len(self.operations)}"
        a, b = rng.sample(range(KEYS), 2)
        append = f"UPDATE list SET tags = tags || ' {tag}' WHERE"
        other = f"(SELECT tags FROM list AS other WHERE other.k = {b})"
        sql, appends_to, inserts = rng.choice(
            [
                (f"{append} k = {a} RETURNING k, tags", (a,), ()),
                (f"{append} k = {a} RETURNING k, tags", (a,), ()),
                (f"{append} k IN ({a}, {b}) RETURNING k, tags", (a, b), ()),
                (f"{append} k = {a} RETURNING k, tags, {b}, {other}", (a,), ()),
                (f"INSERT INTO mark VALUES ('{tag}a', '{tag}')", (), (f"{tag}a",)),
                (f"INSERT INTO mark VALUES ('{tag}a', '{tag}'), ('{tag}b', '{tag}')", (), (f"{tag}a", f"{tag}b")),
                (
                    f"INSERT INTO mark SELECT '{tag}a', tags FROM list WHERE k = {a} RETURNING {a}, tag",
                    (),
                    (f"{tag}a",),
                ),
                (f"SELECT k, tags FROM list WHERE k = {a}", (), ()),
                (f"SELECT k, tags FROM list WHERE k IN ({a}, {b})", (), ()),
                ("SELECT k, tags FROM list", (), ()),
            ]
        )
        if rng.random() < 0.01:
            sql, appends_to, inserts = f"CREATE TABLE {tag} (k PRIMARY KEY) WITH (fragments = 1)", (), ()
        self.operations.append(Operation(tag, appends_to, inserts, self._sim.submit(node, sql)))

    def check(self, db):
        lists = {k: tags.split() for k, tags in db.execute("SELECT k, tags FROM list").fetchall()}
        marks = {k for (k,) in db.execute("SELECT k FROM mark").fetchall()}
        counts = Counter(tag for tags in lists.values() for tag in tags)
        graph = networkx.DiGraph()
        for tags in lists.values():
            networkx.add_path(graph, tags)
        for tag, appends_to, inserts, pending in self.operations:
            assert pending.done, tag
            assert pending.error is None or isinstance(pending.error, HONEST_ERRORS), (tag, pending.error)
            effects, all_effects = counts[tag] + len(marks.intersection(inserts)), len(appends_to + inserts)
            unknown = isinstance(pending.error, p2node.OutcomeUnknown)
            allowed = {all_effects} if pending.error is None else {0, all_effects} if unknown else {0}
            assert effects in allowed, f"{tag} ended in {pending.error!r}, and has {effects} of {all_effects} effects"
            for row in pending.rows if pending.error is None else ():
                for k, text in zip(row[::2], row[1::2], strict=True):
                    seen = text.split()
                    assert seen == lists[k][: len(seen)], f"{tag} saw a list {k} that never was"
                    graph.add_edges_from((earlier, tag) for earlier in seen[-1:] if earlier != tag)
                    graph.add_edges_from((tag, later) for later in lists[k][len(seen) :][:1] if later != tag)
        self._add_real_time(graph)
        assert networkx.is_directed_acyclic_graph(graph), networkx.find_cycle(graph)

    def _add_real_time(self, graph):
        """A chain of instants, so that the number of edges grows with the history and not with its square."""
        good = [operation for operation in self.operations if operation.pending.error is None]
        instants = [(operation.pending.started, 0, operation.tag) for operation in self.operations]
        instants += [(operation.pending.finished, 1, operation.tag) for operation in good]
        networkx.add_path(graph, sorted(instants))
        graph.add_edges_from((instant[2], instant) if instant[1] else (instant, instant[2]) for instant in instants)
