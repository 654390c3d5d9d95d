"""Records what simulated nodes send each other during an operation. Only this file knows the tuples' shapes."""

from collections.abc import Callable
from typing import NamedTuple

from dbops.model.packing import unpack
from dbops.storage.scans import Input, Scan, read_request
from elements.codec import Encoder
from elements.values import Row
from p2node._bench.harness.simulated import Ring

_LENGTH_BYTES = 4


def _rows_in_report(fields: Row) -> int:
    return sum(len(unpack(piece[1])) for piece in fields[3][0] if piece) if fields[3] else 0


def _rows_in_visit(fields: Row) -> int:
    """Those of the smaller table, when a broadcast join sends them along."""
    request = read_request(fields[3].fields[3])
    inputs = request.inputs if isinstance(request, Scan) else ()
    return sum(len(unpack(batch)) for each in inputs for batch in Input(*each).carried)


# The relations that take a query out, those that bring its result back, and how to count the table rows in a tuple.
QUERY = "ring::spread", "ring::walking", "ring::visit", "db::assign", "db::endExecution"
RESULT = "ring::report", "db::batch", "db::handIn"
SCAN = "db::scan"
FLIGHT = "db::runFlights"  # What a leader does for a get or a put, in place of a scan.
_ROWS: dict[str, Callable[[Row], int]] = {
    "ring::visit": _rows_in_visit,
    "ring::report": _rows_in_report,
    "db::batch": lambda fields: len(unpack(rows)) if isinstance(rows := fields[6], bytes) and rows else 0,
}


class Message(NamedTuple):
    name: str
    sender: str
    receiver: str
    bytes: int
    rows: int


class Wiretap:
    def __init__(self, ring: Ring) -> None:
        self._ring, self._encode = ring, Encoder().encode
        self._seen = {name: ring.sim.watch(name) for name in QUERY + RESULT}

    def widen(self) -> bool:
        """From now on, also record every relation that has been sent so far. Return whether any was new."""
        new = {name: self._ring.sim.watch(name) for name in self._ring.sim.traffic if name not in self._seen}
        self._seen |= new
        return bool(new)

    def record(self, operation: Callable[[], object]) -> list[Message]:
        for seen in self._seen.values():
            seen.clear()
        operation()
        self._drop_censuses()
        nodes = set(self._ring.live)
        return [
            self._message(name, seen.source, seen.node, seen.fields)
            for name, arrivals in self._seen.items()
            for seen in arrivals
            if seen.source in nodes and seen.source != seen.node
        ]

    def _message(self, name: str, sender: str, receiver: str, fields: Row) -> Message:
        size = len(self._encode((name, fields))) + _LENGTH_BYTES
        return Message(name, sender, receiver, size, _ROWS[name](fields) if name in _ROWS else 0)

    def _drop_censuses(self) -> None:
        """The database counts its members every few seconds, over the same tree."""
        visits, reports = self._seen["ring::visit"], self._seen["ring::report"]
        visits[:] = [seen for seen in visits if seen.fields[3].name != "db::census"]
        tickets = {seen.fields[5] for seen in visits}
        reports[:] = [seen for seen in reports if seen.fields[1] in tickets]
