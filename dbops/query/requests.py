"""The kinds of request, such as the data tuples and the Python client's SQL, and the replies that each gets."""

from collections.abc import Iterator, Sequence
from typing import Any

from dbops.balancing import moves
from dbops.placement import forgetting
from dbops.sql.errors import SqlError
from dbops.sql.needs import Attempt, Done, Options, Steps
from dbops.storage.packing import pack, unpack
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value

_REASONS = {"Conflict": "conflict", "Unavailable": "unavailable", "OutcomeUnknown": "unknown"}
_SUMMARY_CHARACTERS = 1000


class TupleRequest:
    """Its sender may be a rule, which gives no credit, so rows are sent as fast as they come."""

    credit = float("inf")

    def __init__(self, node: str, client: Value, request_id: Value, name: str, fields: Row) -> None:
        self._node, self._to, self._name, self._fields = node, (client, request_id), name, fields
        self._count: int | None = None

    def steps(self, attempt: Attempt) -> Steps[Done]:
        from dbops.sql import tuples  # An idle node does not need the planner in memory.

        return tuples.run(attempt, self._name, self._fields)

    def _say(self, name: str, value: Value) -> Fact:
        return Fact("say", (self._node, name, *self._to, value))

    def columns(self, names: Sequence[str]) -> Iterator[Fact]:
        self._count = 0
        yield from ()

    def rows(self, rows: Sequence[Sequence[Any]]) -> Fact:
        self._count = (self._count or 0) + len(rows)
        return self._say("rows", rows)

    def done(self, done: Done) -> Iterator[Fact]:
        if done.missed:
            yield self._say("missed", done.missed)
        yield self._say("done", max(done.changed, 0) if self._count is None else self._count)


class ClientRequest(TupleRequest):
    """p2Execute. The client answers each batch after the first two with p2More, so four are under way at most."""

    credit = 4

    def steps(self, attempt: Attempt) -> Steps[Done]:
        from dbops.sql import statements

        text, packed, is_many, options = self._fields
        try:
            parameter_sets = unpack(packed)
        except (TypeError, ValueError):
            parameter_sets = None
        if not isinstance(text, str) or not isinstance(parameter_sets, tuple):
            raise SqlError("p2Execute needs a text and packed parameters")
        if options:
            attempt.options = _read_options(options)
        return statements.run(attempt, text, parameter_sets, bool(is_many))

    def columns(self, names: Sequence[str]) -> Iterator[Fact]:
        yield Fact("p2Columns", (*self._to, names))

    def rows(self, rows: Sequence[Sequence[Any]]) -> Fact:
        return Fact("p2Rows", (*self._to, pack(rows)))

    def done(self, done: Done) -> Iterator[Fact]:
        yield Fact("p2Done", (*self._to, *done))


class ForgetRequest(TupleRequest):
    def steps(self, attempt: Attempt) -> Steps[Done]:
        return forgetting.run(attempt, *self._fields)


class MoveRequest(TupleRequest):
    """From the balancer."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        return moves.shift(attempt, *self._fields) if self._name == "shift" else moves.retire(attempt, *self._fields)

    def done(self, done: Any) -> Iterator[Fact]:
        yield Fact("moved", (*self._to, *done))


class NestedRequest(TupleRequest):
    """A part of another statement."""

    def steps(self, attempt: Attempt) -> Steps[Done]:
        from dbops.sql import drafts

        return drafts.run_part(attempt, *self._fields)

    def done(self, done: Done) -> Iterator[Fact]:
        yield Fact("nestedDone", (*self._to, done.changed))


def _read_options(pairs: Value) -> Options:
    try:
        return Options(**dict(pairs))
    except (TypeError, ValueError):
        raise SqlError(f"this node knows only the connection options {', '.join(Options._fields)}") from None


_KINDS = {
    "nested": NestedRequest,
    "execute": ClientRequest,
    "forget": ForgetRequest,
    "shift": MoveRequest,
    "retire": MoveRequest,
}


def make_request(node: str, client: Value, request_id: Value, request: Row) -> TupleRequest:
    return _KINDS.get(request[0], TupleRequest)(node, client, request_id, *request)


@function
def f_reason(kind: str, message: str) -> str:
    return f"{_REASONS.get(kind, 'invalid')}: {message}"


@function
def f_summary(request: Row) -> str:
    """A request as p2_queries shows it."""
    name, (subject, *_) = request
    return (str(subject) if name in ("execute", "sql") else f"{name} {subject}")[:_SUMMARY_CHARACTERS]


@element
def Strategy(context: Context, event: Fact) -> Iterator[Row]:
    """offered(@N, Client, Id, Request, Timeout) -> submit, unless a user's rule tests for its strategy."""
    from dbops.sql import tuples

    name, (*_, strategy) = event.fields[3]
    if strategy in tuples.STRATEGIES[name] or not context.is_tested_for(name, strategy, outside=("db",)):
        yield event.fields
