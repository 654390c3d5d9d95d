from tests.p2node.processes import nodes

__all__ = ["nodes"]
