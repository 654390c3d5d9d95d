"""The checker of cells, on histories whose verdict is known."""

from types import SimpleNamespace

import networkx
import pytest

from tests.dbops.faults.cells import LAST, Cells
from tests.dbops.faults.clients import CELLS, FIRST, Operation, Step

# Operations on cell 0 as (tag, what it got, whether it then put), their order in real time, and the last value.
SOUND = {
    "a get beside a put": ([("a", None, True), ("b", FIRST, False)], [], "a"),
    "two puts at once": ([("a", None, True), ("b", None, True), ("c", "b", False)], ["ac"], "b"),
    "updates in turn": ([("a", FIRST, True), ("b", "a", True)], [], "b"),
}
UNSOUND = {
    "a stale get": ([("a", None, True), ("b", FIRST, False)], ["ab"], "a"),
    "a lost put": ([("a", None, True), ("b", None, True)], ["ab"], "a"),
    "a lost update": ([("a", FIRST, True), ("b", FIRST, True)], [], "b"),
    "a value that comes back": ([("a", None, True), ("b", "a", False), ("c", FIRST, False)], ["bc"], "a"),
}


@pytest.mark.parametrize("name", SOUND | UNSOUND)
def test_verdict(name):
    operations, in_time, last = (SOUND | UNSOUND)[name]
    graph, cells = networkx.DiGraph(map(tuple, in_time)), Cells([(0, last), *((k, FIRST) for k in range(1, CELLS))])
    for tag, got, puts in operations:
        steps = [Step("", gets=0)] * bool(got) + [Step("", puts=0)] * puts
        operation = Operation(tag, "program", steps, SimpleNamespace(rows=[[(got,)]] * bool(got) + [[]] * puts))
        cells.add_gets(operation)
        cells.add_puts(operation, is_sure=True)
        networkx.add_path(graph, [FIRST, tag, LAST])
    cells.add_reads(graph)
    while networkx.is_directed_acyclic_graph(graph) and cells.add_inferred(graph):
        pass
    assert networkx.is_directed_acyclic_graph(graph) == (name in SOUND)
