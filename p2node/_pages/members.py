"""The nodes that this one knows of: from the database if there is one, else from its own part of the ring."""

from typing import NamedTuple

from p2node._pages.readings import Reading
from p2node._pages.ring import pointers_of


class Member(NamedTuple):
    id: int
    address: str
    state: str  # As in p2_nodes, or `unknown` while the cluster has not said.


def members_of(reading: Reading) -> list[Member]:
    """In the order of the ring."""
    if not (node := reading.node):
        return []
    if rows := reading.rows("p2_nodes"):
        members = [Member(int(node_id, 16), address, state) for node_id, address, state in rows]
    elif reading.catalog:
        listed = reading.catalog.members.items()
        members = [Member(int(n), each.address, "dead" if each.is_dead else "unknown") for n, each in listed]
    else:
        pointers = pointers_of(node)
        members = [Member(n, address, "live") for n, address in pointers.known.items()] if pointers else []
    me = Member(int(node.identity.node_id), node.identity.address, "live")
    return sorted({member.id: member for member in (*members, me)}.values())
