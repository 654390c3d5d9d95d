"""The strongly connected components of a dependency graph."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter


def components(names: Iterable[str], edges: Iterable[tuple[str, str]]) -> list[tuple[str, ...]]:
    """Each component comes after those that have an edge to it. The order depends on nothing but the arguments."""
    sources: dict[str, list[str]] = {name: [] for name in names}
    for source, target in edges:
        sources.setdefault(source, [])
        sources.setdefault(target, []).append(source)
    try:
        return [(name,) for name in TopologicalSorter(sources).static_order()]
    except CycleError:
        import networkx  # Only recursive programs pay for its import: a third of a node's memory and start-up time.

    graph = networkx.DiGraph()
    graph.add_nodes_from(sources)
    graph.add_edges_from((source, target) for target in sources for source in sources[target])
    condensed = networkx.condensation(graph)
    return [tuple(sorted(condensed.nodes[number]["members"])) for number in networkx.topological_sort(condensed)]
