"""The dependencies through cells. A put hides the one before it, so their order has to be inferred.

Each put writes its own tag. If a put comes before another, or before a get of that other, then it is the older of the
two, and so whoever got it also comes before the newer. Each such dependency may reveal more.
"""

from collections import defaultdict
from itertools import permutations

import networkx

from tests.dbops.faults.clients import CELLS, FIRST
from tests.dbops.faults.invariants import require

LAST = "last"  # The read after all operations.


class Cells:
    def __init__(self, last_rows):
        require(len(last_rows) == CELLS, "a result has each row once", last_rows)
        self._sure = {(cell, FIRST) for cell in range(CELLS)}
        self._possible = set()  # Their outcome is unknown.
        self._readers = defaultdict(list, {row: [LAST] for row in last_rows})

    def add_puts(self, operation, is_sure):
        puts = {(step.puts, operation.tag) for step in operation.steps if step.puts is not None}
        (self._sure if is_sure else self._possible).update(puts)

    def add_gets(self, operation):
        tag, own = operation.tag, set()
        for step, rows in operation.results:
            own.add(step.puts)
            if step.gets is not None:
                require(len(rows) == 1, "a result has each row once", (tag, rows))
                ((seen,),) = rows
                require((seen == tag) == (step.gets in own), "a transaction sees its own writes", f"{tag} got {seen}")
                if seen != tag:
                    self._readers[step.gets, seen].append(tag)

    def add_reads(self, graph):
        for put, readers in self._readers.items():
            is_known = put in self._sure or put in self._possible
            require(is_known, "a transaction takes effect once and whole, or not at all", f"{readers} got {put}")
            graph.add_edges_from(((put[1], reader) for reader in readers), why="put-get")

    def add_inferred(self, graph):
        """The graph has no cycle. Returns whether it has gained an edge."""
        bit, later = {}, {}
        for each in reversed(list(networkx.topological_sort(graph))):
            bit[each], later[each] = 1 << len(bit), 0
            for successor in graph.successors(each):
                later[each] |= bit[successor] | later[successor]
        users = {put: sorted({put[1], *self._readers.get(put, ())}) for put in sorted({*self._sure, *self._readers})}
        bits = {put: sum(map(bit.get, tags)) for put, tags in users.items()}
        edges = [
            (user, new[1])
            for old, new in permutations(users, 2)
            if old[0] == new[0] and later[old[1]] & bits[new]
            for user in users[old]
            if user != new[1] and not later[user] & bit[new[1]]
        ]
        graph.add_edges_from(edges, why="overwritten")
        return bool(edges)
