"""What a run has reached, abstractly enough that rare things stand out.

Whole states are nearly all new, so each table counts by itself. Its states are grouped by the shape of the change that
led to them, such as "the third field fell, and is now below the second". A table has few shapes, and a rare one is
often a step towards a bug. Floats are left out, since most are times.
"""

from typing import NamedTuple

from elements.values import Row, Value
from p2node._simulation.host import Host

_ORDERED = int, tuple


class State(NamedTuple):
    table: str
    shape: tuple[object, ...]
    rows: int  # A hash of them, on all nodes.


def _order(one: Value, other: Value) -> str:
    if type(one) is not type(other):
        return "?"
    if type(one) is float or one == other:
        return "="
    try:
        return "<>"[one > other] if type(one) in _ORDERED else "!"
    except TypeError:
        return "?"


def _shape(old: list[Row], new: list[Row]) -> tuple[object, ...]:
    before, after = set(old), set(new)
    added, removed = [row for row in new if row not in before], [row for row in old if row not in after]
    row = added[-1] if added else ()
    alike: dict[type, Value] = {}
    within = ""
    for value in row:  # Each against the last of its type.
        if type(value) in _ORDERED:
            within += _order(alike.get(type(value)), value)
            alike[type(value)] = value
    update = "".join(map(_order, removed[0], row)) if len(added) == len(removed) == 1 else ""
    return bool(added), bool(removed), within, update


def _hash(rows: list[Row]) -> int:
    """Sums of plain tuples' hashes collide often, and differently in each process, so a search would not repeat."""
    return hash(frozenset(tuple(value for value in row if type(value) is not float) for row in rows)) if rows else 0


class States:
    def __init__(self) -> None:
        self.positions: dict[State, int] = {}  # At which each was first seen.
        self._rows: dict[str, dict[str, tuple[list[Row], int]]] = {}  # By node and table, with their hash.
        self._hashes: dict[str, int] = {}
        self._nodes: dict[str, object] = {}

    def sample(self, host: Host, position: int) -> None:
        if (tables := self._rows.get(host.address)) is None:
            names = [name for name, relation in host.program.relations.items() if relation.is_table]
            tables = self._rows[host.address] = {name: ([], 0) for name in names}
        has_restarted = self._nodes.get(host.address) is not host.node
        self._nodes[host.address] = host.node
        for name, (old, old_hash) in tables.items():
            if (new := host.table(name)) != old:
                if has_restarted and not host.program.relations[name].durable:
                    old = []  # No rule has removed them.
                new_hash = _hash(new)
                tables[name] = new, new_hash
                self._hashes[name] = self._hashes.get(name, 0) + new_hash - old_hash
                if old or new:
                    self.positions.setdefault(State(name, _shape(old, new), self._hashes[name]), position)
