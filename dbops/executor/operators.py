"""Passes a scan's rows through an operator, which is a user's rules, and sends on its answers instead.

The scan's job yields each offer as a step, so the rules set its pace and nothing queues up. A step in which a rule
fails may have lost answers, so it ends the stream with an error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dbops.model.errors import MAX_ROW_BYTES, SqlError, described
from dbops.model.packing import unpack
from dbops.storage.scans import Reader, Scan, Visit, request_kind
from elements.codec import decode, encode
from elements.errors import CodecError
from elements.registry import element
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value, brief

_ROWS_PER_STEP = 1000


@request_kind("mapped")
class Mapped(NamedTuple):
    """A scan that sends an operator's answers in place of its rows."""

    scan: Scan
    operator: str
    arguments: bytes  # Encoded.

    def open(self, visit: Visit) -> Reader:
        visit.is_small, visit.through = False, partial(_offers, self.operator, self.arguments)
        return Scan(*self.scan).open(visit)


def mapped_scan(scan: Scan, operator: str, arguments: Value) -> Mapped:
    return Mapped(scan, operator, encoded(arguments, "Args"))


def encoded(value: Value, what: str) -> bytes:
    try:
        data = encode(value)
    except CodecError as error:
        raise SqlError(f"{what}: {error}", "DataError") from None
    check_size(len(data), what)
    return data


def check_size(size_bytes: int, what: str) -> None:
    if size_bytes > MAX_ROW_BYTES:
        raise SqlError(f"{what} are over the limit of {MAX_ROW_BYTES >> 20} MiB", "DataError")


def _offers(operator: str, packed_arguments: bytes, stream: Iterator[Fact]) -> Iterator[Fact]:
    arguments = decode(packed_arguments)
    for produced in stream:
        *header, rows = produced.fields
        if not rows or isinstance(rows, tuple):
            yield produced
            continue
        node, _, txn, _, _, origin, place = header
        ticket, rows = (txn, origin[1], place[0]), unpack(rows)
        for start in range(0, len(rows), _ROWS_PER_STEP):
            yield Fact("offerRows", (node, txn, ticket, operator, arguments, rows[start : start + _ROWS_PER_STEP]))
        yield Fact("allOffered", (node, txn, ticket, header))


@dataclass
class _Batch:
    answers: list[Value] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class _Batches(dict[Row, _Batch]):
    """Those that are on offer, by ticket: one for each running scan."""


@element
def OfferRows(context: Context, event: Fact) -> Iterator[Fact]:
    """offerRows(@N, Txn, Ticket, Operator, Args, Rows) -> mapRows; allOffered(@N, Txn, Ticket, Header) -> produced"""
    batches, (node, _, ticket, *fields) = context.shared(_Batches), event.fields
    if event.name == "offerRows":
        batch = batches.setdefault(ticket, _Batch())
        if not context.is_tested_for("mapRows", fields[0], outside=("db",)):
            batch.failures.append(f"no rule for mapRows names the operator {brief(fields[0])}")
        if not batch.failures:
            context.note_failures(batch.failures)
            yield Fact("mapRows", (node, ticket, *fields))
        return
    batch = batches.pop(ticket, _Batch())
    try:
        if batch.failures:
            raise SqlError(f"on {node}, {batch.failures[0]}")
        answers: bytes | Row = encoded(tuple(batch.answers), "the answers") if batch.answers else b""
    except Exception as error:
        answers = described(error)
    yield Fact("produced", (*fields[0], answers))


@element
def TakeAnswer(context: Context, event: Fact) -> None:
    """mapAnswer(@N, Ticket, Value)"""
    _, ticket, value = event.fields
    batch = context.shared(_Batches).get(ticket)
    if batch is None:
        raise ValueError("mapAnswer needs the ticket of a mapRows, and must be derived in the same step")
    batch.answers.append(value)
