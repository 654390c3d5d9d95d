"""What each kind of asker is told of its statement's progress. A failure is told by the rules."""

from collections.abc import Iterator, Sequence
from typing import Any

from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Done, Rows, Steps
from dbops.model.packing import pack
from dbops.model.requests import REQUESTS, Asker
from elements.registry import function
from elements.values import Fact, Value

_REASONS = {"Conflict": "conflict", "Unavailable": "unavailable", "OutcomeUnknown": "unknown"}


class Request:
    """From a user's rules. They give no credit, so rows are sent as fast as they come."""

    credit = float("inf")
    is_own = False

    def __init__(self, node: str, client: Value, request_id: Value, request: Fact) -> None:
        self._node, self._to, self._request = node, (client, request_id), request
        self._count: int | None = None

    def steps(self, attempt: Attempt) -> Steps[Any]:
        return REQUESTS[self._request.name].run(attempt, *self._request.fields)

    def _tell(self, name: str, value: Value) -> Fact:
        return Fact("tell", (self._node, self._to[0], Fact(name, (*self._to, value))))

    def columns(self, names: Sequence[str]) -> Iterator[Fact]:
        self._count = 0
        yield from ()

    def rows(self, batch: Rows) -> Fact:
        self._count = (self._count or 0) + len(batch.rows)
        return self._tell("mapResults" if self._request.name == "mapData" else "rows", batch.rows)

    def answer(self, statement_id: Value, outcome: Done | Exception | None) -> list[Fact]:
        """Only a transaction has statements."""
        raise NotImplementedError

    def done(self, done: Any) -> Iterator[Fact]:
        if done.missed:
            yield self._tell("missed", done.missed)
        yield self._tell("done", max(done.changed, 0) if self._count is None else self._count)


class _OwnRequest(Request):
    is_own = True

    def done(self, done: Any) -> Iterator[Fact]:
        yield Fact("completed", (*self._to, done))


class _ClientRequest(Request):
    """The client answers each batch after the first two with p2More, so four are under way at most."""

    credit = 4

    def columns(self, names: Sequence[str]) -> Iterator[Fact]:
        yield Fact("p2Columns", (*self._to, names))

    def rows(self, batch: Rows) -> Fact:
        return Fact("p2Rows", (*self._to, batch.packed or pack(batch.rows)))

    def answer(self, statement_id: Value, outcome: Done | Exception | None) -> list[Fact]:
        """Each statement of a transaction is answered under an ID of its own."""
        self._to = self._to[0], statement_id
        if isinstance(outcome, SqlError):
            return [Fact("p2Failed", (*self._to, outcome.kind, str(outcome)))]
        return list(self.done(outcome))

    def done(self, done: Any) -> Iterator[Fact]:
        if isinstance(done, Done):  # A transaction has no outcome beside those of its statements.
            yield Fact("p2Done", (*self._to, *done))


BY_ASKER = {Asker.RULES: Request, Asker.DATABASE: _OwnRequest, Asker.CLIENT: _ClientRequest}


@function
def f_reason(kind: str, message: str) -> str:
    return f"{_REASONS.get(kind, 'invalid')}: {message}"
