"""Ports, counters and fusion."""

from collections import deque
from random import Random

import pytest

from elements.errors import WiringError
from elements.expressions import Constant
from elements.fusion import generate
from elements.graph import Graph
from elements.program import Relation
from elements.runtime.effects import Effects
from elements.runtime.wiring import UnfusedWiring
from elements.runtime.workspace import Identity, Workspace
from elements.strand.demux import Demux
from elements.strand.queue import Queue
from elements.strand.select import Select
from elements.strand.sinks import Enqueue
from elements.values import ID
from tests.support import compile_text, tables


def select():
    return Select(Constant(True))


def sink():
    return Enqueue(Relation("out"))


@pytest.mark.parametrize(
    ("elements", "cause"),
    [
        ([Queue(deque()), select()], "pull output of Queue cannot feed the push input"),
        ([select(), Demux()], "push output of Select true cannot feed the pull input"),
        ([sink(), select()], "has no output"),
        ([select(), select()], "output of Select true is not connected"),
        ([Demux(), sink()], "pull input of Demux is not connected"),
    ],
)
def test_ports_are_checked(elements, cause):
    graph = Graph()
    with pytest.raises(WiringError, match=cause):
        graph.chain(elements)
        graph.check()


def test_only_a_demux_fans_out():
    graph, demux, source = Graph(), Demux(), select()
    graph.chain([Queue(deque()), demux, source, sink()])
    graph.connect(demux, sink())
    with pytest.raises(WiringError, match="already connected"):
        graph.connect(source, sink())


def test_elements_count_their_tuples():
    program = compile_text("out(@N, X) :- go(@N, L), for X in L, X > 1.")
    workspace = Workspace(program, Identity("a", ID(), "a"), Random(0), Effects())
    wiring = UnfusedWiring(workspace, set(), print)
    workspace.events.append(("go", ("a", (1, 2, 3))))
    wiring.drain()
    (strand,) = wiring.strands.values()
    counts = [(type(element).__name__, element.received, element.emitted) for element in strand]
    assert counts == [("Match", 1, 1), ("Unnest", 1, 3), ("Select", 3, 2), ("Project", 2, 2), ("Enqueue", 2, 0)]


def test_no_text_of_a_rule_reaches_generated_source():
    program = compile_text(
        tables("zqT 2", "zqV 2,3")
        + """
        zqLabel zqOut(@ZqTo, max<ZqX>, "zq") :- zqGo(@ZqN, ZqTo, zqTuple(ZqY, 98765)), zqT(@ZqN, ZqX), ZqX > ZqY,
            notin zqV(@ZqN, "zq\\"\\n", [ZqZ, ZqZ]), for ZqI in [b"zq", 9876.5].
        zqV(@ZqN, ZqA, ZqB) :- zqV(@ZqN, ZqB, ZqA), notin zqT(@ZqN, f_tostr("zq")).
        zqV(@ZqM, ZqN, 98765) :- zqT(@ZqN, ZqM).
        sys::after(@ZqN, "zq", 98765, zqTuple(ZqN)) :- periodic(@ZqN, ZqE, 98765).
        delete zqT(@ZqN, _) :- zqT#insert(@ZqN, "zq").
        """
    )
    sources = "\n".join(generate([strand])[0] for strand in program.strands).lower()
    assert "def fused" in sources and "zq" not in sources and "9876" not in sources
