"""A node's pointers on the ring, and where nodes go in a drawing of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from elements.runtime.node import Node
from elements.values import ID_BITS

RADIUS = 170  # In a drawing from -200 to 200.
_IDS = 1 << ID_BITS
_LARGEST_DOT, _SMALLEST_DOT, _SMALLEST_LABELLED_DOT = 17.0, 1.5, 8.0


class Pointers(NamedTuple):
    successor: str | None
    predecessor: str | None
    fingers: list[str]  # Those among the successors too.
    known: dict[int, str]  # The address of every ID that it points at.
    lost: list[str]


def pointers_of(node: Node) -> Pointers | None:
    """None if the node does not run ring.olg."""
    tables = "bestSucc", "pred", "ring::branch", "ring::peer", "ring::lost"
    if not all(name in node.program.relations for name in tables):
        return None
    successors, predecessors, fingers, peers, lost = map(node.table, tables)
    known = {(int(node.identity.node_id) + int(gap)) % _IDS: peer for _, gap, peer in peers}
    return Pointers(
        successors[0][2] if successors else None,
        predecessors[0][2] if predecessors else None,
        [peer for *_, peer in sorted(fingers)],
        known | {int(node_id): peer for _, node_id, peer in predecessors},
        sorted(peer for _, peer in lost),
    )


class Point(NamedTuple):
    x: float
    y: float


class Layout(NamedTuple):
    points: list[Point]
    dot: float  # The radius of a node.

    @property
    def has_labels(self) -> bool:
        return self.dot >= _SMALLEST_LABELLED_DOT


def lay_out(ids: Sequence[int]) -> Layout:
    """Ascending IDs go clockwise from the top, drawn towards even spacing as far as it takes not to crowd."""
    count, circumference = len(ids), 2 * math.pi * RADIUS
    dot = max(_SMALLEST_DOT, min(_LARGEST_DOT, circumference / count / 2.8))
    turns = [each / _IDS for each in ids]
    least = min(after - before for before, after in zip(turns, [*turns[1:], turns[0] + 1], strict=True))
    wanted = min(max(3.6 * dot / circumference, 0.5 / count), 1 / count)
    evenness = (wanted - least) / (1 / count - least) if least < wanted else 0.0
    angles = [2 * math.pi * (turn + evenness * (rank / count - turn)) for rank, turn in enumerate(turns)]
    return Layout([Point(round(RADIUS * math.sin(a), 1), round(-RADIUS * math.cos(a), 1)) for a in angles], dot)


def lay_out_evenly(count: int) -> Layout:
    return lay_out([_IDS * rank // count for rank in range(count)])


def curve(start: Point, end: Point, short_by: float) -> str:
    """An SVG path that bends towards the centre, and leaves room for an arrow before the dot at its end."""
    pull = max(0.0, 0.8 - math.dist(start, end) / (2 * RADIUS)) + 0.1
    bend = Point((start.x + end.x) / 2 * pull, (start.y + end.y) / 2 * pull)
    back = short_by / (math.dist(bend, end) or 1)
    x, y = end.x + (bend.x - end.x) * back, end.y + (bend.y - end.y) * back
    return f"M{start.x} {start.y}Q{bend.x:.1f} {bend.y:.1f} {x:.1f} {y:.1f}"
