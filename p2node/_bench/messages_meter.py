"""Counts what one operation sends between nodes, apart from the upkeep that goes on meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import process_time

from dbops.model.packing import unpack
from dbops.storage.scans import Input, Scan
from elements.codec import Encoder
from elements.values import Row
from p2node._simulation.simulation import Simulation

_LENGTH_BYTES = 4


def _rows_in(pieces: Iterable[Row | None]) -> int:
    return sum(len(unpack(piece[1])) for piece in pieces if piece)


def _rows_in_visit(fields: Row) -> int:
    """Those of the smaller table, when a broadcast join sends them along."""
    scan = unpack(fields[3].fields[3])
    inputs = Scan(*scan).inputs if isinstance(scan[0], tuple) else ()
    return sum(len(unpack(batch)) for each in inputs for batch in Input(*each).carried)


# Each relation that an operation may send: its direction, and how to count the table rows in one of its tuples.
_RELATIONS: dict[str, tuple[str, Callable[[Row], int]]] = {
    "ring::spread": ("query", lambda _: 0),
    "ring::step": ("query", lambda _: 0),
    "ring::visit": ("query", _rows_in_visit),
    "ring::report": ("result", lambda fields: _rows_in(fields[3][0]) if fields[3] else 0),
    "db::batch": ("result", lambda fields: _rows_in([fields[5]])),
    "db::assign": ("query", lambda _: 0),
    "db::endShare": ("query", lambda _: 0),
    "db::parcel": ("result", lambda fields: len(unpack(fields[5]))),
    "db::performed": ("result", lambda _: 0),
}


@dataclass
class Flow:
    messages: int = 0
    rows: int = 0
    bytes: int = 0


@dataclass
class Cost:
    simulated_s: float
    cpu_s: float
    query: Flow = field(default_factory=Flow)
    result: Flow = field(default_factory=Flow)
    busiest_bytes: int = 0  # Received by the node that received the most.
    most_reporters: int = 0  # The most nodes that sent results to any one node.

    @property
    def messages(self) -> int:
        return self.query.messages + self.result.messages

    @property
    def bytes(self) -> int:
        return self.query.bytes + self.result.bytes


class Meter:
    def __init__(self, sim: Simulation) -> None:
        self._sim, self._encode = sim, Encoder().encode
        self._seen = {name: sim.watch(name) for name in _RELATIONS}

    def measure(self, operation: Callable[[], object]) -> Cost:
        for seen in self._seen.values():
            seen.clear()
        started_s, started_cpu_s = self._sim.now, process_time()
        operation()
        cost = Cost(self._sim.now - started_s, process_time() - started_cpu_s)
        self._drop_censuses()
        self._count(cost)
        return cost

    def _drop_censuses(self) -> None:
        """The database counts its members every few seconds, over the same tree."""
        visits, reports = self._seen["ring::visit"], self._seen["ring::report"]
        visits[:] = [seen for seen in visits if seen.fields[3].name != "db::census"]
        tickets = {seen.fields[5] for seen in visits}
        reports[:] = [seen for seen in reports if seen.fields[1] in tickets]

    def _count(self, cost: Cost) -> None:
        received: Counter[str] = Counter()
        reporters = defaultdict(set)
        for name, (direction, count_rows) in _RELATIONS.items():
            flow = cost.query if direction == "query" else cost.result
            for seen in self._seen[name]:
                if seen.source != seen.node:
                    size = len(self._encode((name, seen.fields))) + _LENGTH_BYTES
                    flow.messages += 1
                    flow.rows += count_rows(seen.fields)
                    flow.bytes += size
                    received[seen.node] += size
                    if direction == "result":
                        reporters[seen.node].add(seen.source)
        cost.busiest_bytes = max(received.values(), default=0)
        cost.most_reporters = max(map(len, reporters.values()), default=0)
