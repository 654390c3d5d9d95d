"""One statement, and what has come of it so far."""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import msgpack

from dbops.syntax.statement import CONTROL, Kind, parse
from elements.errors import Error
from elements.values import Fact, Value
from p2node._client.parameters import Parameters, pack_parameters
from p2node._errors import InterfaceError, OutcomeUnknown, Unavailable

if TYPE_CHECKING:
    from p2node._client.transaction import Transaction

SqlRow: TypeAlias = tuple[Any, ...]

_OPENS_OR_ENDS = (*CONTROL, Kind.WRITE)  # A transaction.


class Statement:
    sql: str | tuple[str, ...] | Fact  # A program has several, and a request of a batch run has none.
    id = 0
    names: tuple[str, ...] | None = None
    is_done = False
    is_whole = False  # It came in one tuple, with one batch at most and no warning.
    hint: Value = None  # Of another node, which leads its key.
    error: Error | None = None
    changed = -1
    last_key: int | None = None
    warnings: tuple[str, ...] = ()
    unwarned: tuple[str, ...] = ()  # Those about missed members, until Python's `warnings` has had them.
    can_retry = False  # Its connection broke, and sending it again is harmless.
    is_interrupted = False
    is_patient = False  # Its timeout starts anew with each progress.
    has_moved = False  # It has made some since the client last looked.
    batches_taken = 0
    transaction: "Transaction | None" = None  # If it is a step of one.
    is_first = False
    is_scripted = False  # It opens no transaction by writing.
    options: tuple[tuple[str, bool], ...] = ()  # Its own, beside those of its connection.
    is_method = False  # commit() or rollback(), which need no transaction.

    def __init__(self, sql: str, parameter_sets: Iterable[Parameters], is_many: bool = False) -> None:
        self.sql, self.packed, self.is_many = sql, pack_parameters(sql, parameter_sets), is_many
        parsed = parse(sql)
        self.may_write = parsed.may_write
        self.verb = parsed.kind._name_ if parsed.kind in _OPENS_OR_ENDS else ""  # `name` is slow.
        self.is_streamed = not self.may_write  # Else all rows are taken at once, since the outcome comes after them.
        self.batches: deque[bytes] = deque()

    @classmethod
    def for_method(cls, verb: str) -> "Statement":
        statement = cls(verb, ((),))
        statement.is_method = True
        return statement

    @property
    def is_ending(self) -> bool:
        return self.verb in ("COMMIT", "ROLLBACK")

    @property
    def begins(self) -> bool:
        """Whether it opens a transaction if none is open, whatever the connection's mode."""
        return self.verb == "BEGIN" or (self.verb == "SAVEPOINT" and parse(str(self.sql)).verb == "SAVEPOINT")

    def is_answered(self) -> bool:
        """Whether `execute` can return. It looks one batch ahead, so that a short result is complete by then."""
        return self.is_done or (self.is_streamed and len(self.batches) > 1)

    def has_news(self) -> bool:
        return self.is_done or bool(self.batches)

    def reset(self) -> None:
        self.names, self.error, self.is_done, self.can_retry = None, None, False, False
        self.batches.clear()

    def fail(self, error: Error) -> None:
        self.error, self.is_done = error, True
        if self.is_interrupted or not self.is_streamed:
            self.batches.clear()

    def lose(self, cause: str, *, was_sent: bool = True) -> None:
        """No answer will come."""
        if was_sent and self.may_write:
            self.fail(OutcomeUnknown(f"{cause}; the statement may have taken effect"))
        else:
            self.fail(Unavailable(cause))
            self.can_retry = True

    def take_batch(self) -> tuple[SqlRow, ...]:
        self.batches_taken += 1
        try:
            return tuple(msgpack.unpackb(self.batches.popleft(), use_list=False))
        except (TypeError, ValueError) as error:
            raise InterfaceError(f"the node sent malformed rows: {error}") from None
