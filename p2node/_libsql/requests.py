"""From bytes to typed requests, without I/O or state. A body is checked whole, so a malformed one runs nothing."""

from codecs import BOM_UTF8
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct

from p2node._libsql.errors import HranaError
from p2node._libsql.values import Value

MAX_REQUESTS = 10_000
MAX_STEPS = 100_000  # Of all the batches in a body.
MAX_CONDITION_TERMS = 200

SqlId: TypeAlias = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class Malformed(HranaError):
    def __init__(self, cause: object) -> None:
        super().__init__(f"the request is not valid: {str(cause)[:500]}", "PROTOCOL_ERROR")


class Text(Struct):
    sql: str | None = None
    sql_id: SqlId | None = None

    def __post_init__(self) -> None:
        if (self.sql is None) == (self.sql_id is None):
            raise ValueError("give either sql or sql_id")


class NamedArg(Struct):
    name: str
    value: Value


class Stmt(Text):
    args: list[Value] | None = None
    named_args: list[NamedArg] | None = None
    want_rows: bool | None = None


class Condition(Struct):
    type: Literal["ok", "error", "not", "and", "or", "is_autocommit"]
    step: int | None = None
    cond: "Condition | None" = None
    conds: "list[Condition] | None" = None

    def check(self, steps_before: int) -> None:
        terms = [self]
        for term in terms:
            if term.type in ("ok", "error") and (term.step is None or not 0 <= term.step < steps_before):
                raise ValueError(f"the condition of step {steps_before} must name an earlier step")
            if term.type == "not" and not term.cond:
                raise ValueError("a condition of type not needs cond")
            terms += term._parts()
            if len(terms) > MAX_CONDITION_TERMS:
                raise ValueError(f"a condition is over the limit of {MAX_CONDITION_TERMS} terms")

    def _parts(self) -> "list[Condition]":
        return [self.cond] if self.type == "not" and self.cond else self.conds or []

    def holds(self, outcomes: Sequence[str], is_autocommit: bool) -> bool:
        """Each earlier step's outcome is ok, error or skipped."""
        if self.type in ("ok", "error"):
            return outcomes[self.step or 0] == self.type
        if self.type == "is_autocommit":
            return is_autocommit
        truths = [part.holds(outcomes, is_autocommit) for part in self._parts()]
        return all(truths) if self.type == "and" else any(truths) if self.type == "or" else not truths[0]


class Step(Struct):
    stmt: Stmt
    condition: Condition | None = None


class Batch(Struct):
    steps: list[Step]

    def __post_init__(self) -> None:
        _check_steps(len(self.steps))
        for number, step in enumerate(self.steps):
            if step.condition:
                step.condition.check(number)


def _check_steps(count: int) -> None:
    if count > MAX_STEPS:
        raise ValueError(f"it is over the limit of {MAX_STEPS:,} steps")


class Close(Struct, tag="close"):
    pass


class Execute(Struct, tag="execute"):
    stmt: Stmt


class RunBatch(Struct, tag="batch"):
    batch: Batch


class RunSequence(Text, tag="sequence"):
    pass


class Describe(Text, tag="describe"):
    pass


class StoreSql(Struct, tag="store_sql"):
    sql_id: SqlId
    sql: str


class CloseSql(Struct, tag="close_sql"):
    sql_id: SqlId


class GetAutocommit(Struct, tag="get_autocommit"):
    pass


Request: TypeAlias = Close | Execute | RunBatch | RunSequence | Describe | StoreSql | CloseSql | GetAutocommit


class PipelineBody(Struct):
    requests: list[Request]
    baton: str | None = None

    def __post_init__(self) -> None:
        if len(self.requests) > MAX_REQUESTS:
            raise ValueError(f"it is over the limit of {MAX_REQUESTS:,} requests")
        _check_steps(sum([len(each.batch.steps) for each in self.requests if isinstance(each, RunBatch)]))


class CursorBody(Struct):
    batch: Batch
    baton: str | None = None


class EventsBody(Struct, forbid_unknown_fields=True):
    sql: str
    args: list[Value] | None = None
    named_args: list[NamedArg] | None = None
    initial: bool = True
    every: Annotated[float, Meta(gt=0)] | None = None


Body = TypeVar("Body", PipelineBody, CursorBody, EventsBody)


@cache
def _decoder(kind: type) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind)


def parse_body(kind: type[Body], data: bytes) -> Body:
    """Raises Malformed, and nothing else."""
    try:
        body: Body = _decoder(kind).decode(data.removeprefix(BOM_UTF8))
    except (ValueError, msgspec.DecodeError) as error:
        raise Malformed(error) from None
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    return body


def parse_events_query(query: bytes) -> EventsBody:
    """The same fields as in a body, for an EventSource. Each but `sql` is JSON. Raises Malformed."""
    try:
        pairs = parse_qsl(query.decode(), errors="strict")
    except ValueError as error:
        raise Malformed(error) from None
    fields = {name: text if name == "sql" else msgspec.Raw(text.encode()) for name, text in pairs}
    return parse_body(EventsBody, msgspec.json.encode(fields))
