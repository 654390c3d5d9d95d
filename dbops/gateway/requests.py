"""The kinds of request, such as the data tuples and the Python client's SQL, and the replies that each gets."""

from collections.abc import Iterator, Sequence
from typing import Any

from dbops.cluster import forgetting, installed
from dbops.executor import moves
from dbops.model.clients import STRATEGIES, require_admin
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Done, Options, Steps
from dbops.model.packing import pack, unpack
from dbops.syntax.text import read
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value

_REASONS = {"Conflict": "conflict", "Unavailable": "unavailable", "OutcomeUnknown": "unknown"}
# The database's own work, which paces itself. It is never refused for overload, and its slowness is no sign of that.
_OWN = "nested", "shift", "retire", "cut", "expire", "chunk"
_SUMMARY_CHARACTERS = 1000
_UPKEEP = {"shift": "balancing: moving rows between fragments", "retire": "balancing: removing an unused fragment"}
_PARTS = {
    "statement": "running it for a transaction",
    "fill": "filling a new table",
    "enter": "entering rows in a new index",
    "verify": "checking a new index for duplicates",
    "discard": "removing what was left unfinished",
}


class TupleRequest:
    """Its sender may be a rule, which gives no credit, so rows are sent as fast as they come."""

    credit = float("inf")

    def __init__(self, node: str, client: Value, request_id: Value, name: str, fields: Row) -> None:
        self._node, self._to, self._name, self._fields = node, (client, request_id), name, fields
        self._count: int | None = None
        self.is_own = name in _OWN

    def steps(self, attempt: Attempt) -> Steps[Done]:
        from dbops.gateway import tuples  # An idle node does not need the planner in memory.

        return tuples.run(attempt, self._name, self._fields)

    def _say(self, name: str, value: Value) -> Fact:
        return Fact("say", (self._node, name, *self._to, value))

    def columns(self, names: Sequence[str]) -> Iterator[Fact]:
        self._count = 0
        yield from ()

    def rows(self, rows: Sequence[Sequence[Any]]) -> Fact:
        self._count = (self._count or 0) + len(rows)
        return self._say("rows", rows)

    def answer(self, step: Value, outcome: Done | Exception | None) -> list[Fact]:
        """Only a transaction has steps."""
        raise NotImplementedError

    def done(self, done: Done) -> Iterator[Fact]:
        if done.missed:
            yield self._say("missed", done.missed)
        yield self._say("done", max(done.changed, 0) if self._count is None else self._count)


class MapRequest(TupleRequest):
    """mapData. Its rows are the operator's answers, all at once."""

    def rows(self, rows: Sequence[Any]) -> Fact:
        self._count = len(rows)
        return self._say("mapResults", rows)


class ClientRequest(TupleRequest):
    """p2Execute. The client answers each batch after the first two with p2More, so four are under way at most."""

    credit = 4

    def steps(self, attempt: Attempt) -> Steps[Done]:
        from dbops.gateway import programs, statements

        text, packed, is_many, options = self._fields
        if options:
            attempt.options = _read_options(options)
        if isinstance(text, Fact):
            from dbops.jobs import runs

            require_admin(attempt.client, "running a job")
            return runs.request(attempt, text.name, _read_parameters("", packed))
        if isinstance(text, tuple):
            return programs.run(attempt, text, _read_parameters("", packed))
        return statements.run(attempt, text, _read_parameters(text, packed), bool(is_many))

    def columns(self, names: Sequence[str]) -> Iterator[Fact]:
        yield Fact("p2Columns", (*self._to, names))

    def rows(self, rows: Sequence[Sequence[Any]]) -> Fact:
        return Fact("p2Rows", (*self._to, pack(rows)))

    def done(self, done: Done) -> Iterator[Fact]:
        yield Fact("p2Done", (*self._to, *done))


class TransactionRequest(ClientRequest):
    """p2Step. Its steps come through Sessions, and each is answered under an ID of its own."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        from dbops.gateway.sessions import Session

        return Session(attempt).run()

    def answer(self, step: Value, outcome: Done | Exception | None) -> list[Fact]:
        self._to = self._to[0], step
        if isinstance(outcome, SqlError):
            return [Fact("p2Failed", (*self._to, outcome.kind, str(outcome)))]
        return list(super().done(outcome)) if isinstance(outcome, Done) else []

    def done(self, done: Any) -> Iterator[Fact]:
        yield from ()


@element
def Sessions(context: Context, event: Fact) -> None:
    """stepIn(@N, Q, Step), sessionOver(@N, Q)"""
    from dbops.gateway.sessions import Step, Transactions

    transactions = context.shared(Transactions)
    if event.name == "sessionOver":
        transactions.pop(event.fields[1], None)
        return
    transaction, (step_id, text, packed, is_many, options) = transactions[event.fields[1]], event.fields[2]
    try:
        if transaction.waiting:
            raise SqlError("a transaction takes one statement at a time")
        sets, options = _read_parameters(text, packed), _read_options(options)
        transaction.waiting = Step(step_id, read(text), sets, bool(is_many), options, len(text) + len(packed))
    except SqlError as error:
        transaction.waiting = error


class ForgetRequest(TupleRequest):
    def steps(self, attempt: Attempt) -> Steps[Done]:
        return forgetting.run(attempt, *self._fields)


class InstallRequest(TupleRequest):
    def steps(self, attempt: Attempt) -> Steps[Done]:
        return installed.run(attempt, *self._fields)


class MoveRequest(TupleRequest):
    """From the balancer."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        return moves.shift(attempt, *self._fields) if self._name == "shift" else moves.retire(attempt, *self._fields)

    def done(self, done: Any) -> Iterator[Fact]:
        yield Fact("moved", (*self._to, *done))


class ExpiryRequest(TupleRequest):
    """From expiry.olg."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        from dbops.expiry import deletions

        table_id, group, keys, _ = self._fields
        return deletions.delete(attempt, table_id, group, unpack(keys))

    def done(self, done: Any) -> Iterator[Fact]:
        yield self._say("expired", self._fields[-1])


class CutRequest(TupleRequest):
    """From a stream."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        from dbops.watches import streams

        return streams.cut(attempt, *self._fields)

    def done(self, done: Any) -> Iterator[Fact]:
        yield Fact("cutTaken", (*self._to, done))


class ChunkRequest(TupleRequest):
    """From a batch job."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        from dbops.jobs import chunks

        return chunks.run(attempt, *self._fields)

    def done(self, done: Any) -> Iterator[Fact]:
        yield from ()


class NestedRequest(TupleRequest):
    """A part of another statement."""

    def steps(self, attempt: Attempt) -> Steps[Any]:
        from dbops.ddl import drafts
        from dbops.jobs import runs

        name, fields = self._fields
        return runs.part(attempt, *fields) if name == "batch" else drafts.run_part(attempt, name, fields)

    def done(self, done: Any) -> Iterator[Fact]:
        yield Fact("nestedDone", (*self._to, done))


def _read_parameters(text: Value, packed: Value) -> Row:
    try:
        parameter_sets = unpack(packed)
    except (TypeError, ValueError):
        parameter_sets = None
    if not isinstance(text, str) or not isinstance(parameter_sets, tuple):
        raise SqlError("a statement needs a text and packed parameters")
    return parameter_sets


def _read_options(pairs: Value) -> Options:
    try:
        return Options(**dict(pairs))
    except (TypeError, ValueError):
        raise SqlError(f"this node knows only the connection options {', '.join(Options._fields)}") from None


_KINDS = {
    "mapData": MapRequest,
    "nested": NestedRequest,
    "cut": CutRequest,
    "chunk": ChunkRequest,
    "transaction": TransactionRequest,
    "execute": ClientRequest,
    "expire": ExpiryRequest,
    "forget": ForgetRequest,
    "install": InstallRequest,
    "shift": MoveRequest,
    "retire": MoveRequest,
}


def make_request(node: str, client: Value, request_id: Value, request: Row) -> TupleRequest:
    return _KINDS.get(request[0], TupleRequest)(node, client, request_id, *request)


@function
def f_reason(kind: str, message: str) -> str:
    return f"{_REASONS.get(kind, 'invalid')}: {message}"


@function
def f_option(options: Value, name: str) -> Value:
    pairs = options if isinstance(options, tuple) else ()
    return next((pair[-1] for pair in pairs if isinstance(pair, tuple) and pair[:1] == (name,)), None)


@function
def f_summary(request: Row) -> str:
    """A request as p2_queries shows it."""
    name, fields = request
    if name == "transaction":
        text = f"a transaction whose latest statement is {fields[1]}"
    elif name in ("execute", "sql"):
        text = "; ".join(map(str, fields[0])) if isinstance(fields[0], tuple) else str(fields[0])
    elif name == "chunk":
        text = f"a chunk of the job {fields[1][0]}"
    elif name == "cut":
        text = f"a cut of the watch {fields[1][0]}"
    elif name == "nested":
        text = f"part of a change of the schema: {_PARTS.get(fields[0], 'recording it')}"
    elif name in _UPKEEP:
        text = _UPKEEP[name]
    else:
        text = f"{name} {fields[0]}"
    return text[:_SUMMARY_CHARACTERS].encode(errors="replace").decode()  # A transaction outlives a refused text.


@element
def Strategy(context: Context, event: Fact) -> Iterator[Row]:
    """offered(@N, Client, Id, Request, Timeout) -> submit, unless a user's rule tests for its strategy."""
    name, (*_, strategy) = event.fields[3]
    if strategy in STRATEGIES[name] or not context.is_tested_for(name, strategy, outside=("db",)):
        yield event.fields
