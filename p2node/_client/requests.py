"""Requests that are not SQL, but a name and its fields: the commands' tuples, and those of a batch run."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from elements.values import Fact, Value
from p2node._client.connection import Connection
from p2node._client.loop import finish
from p2node._client.statement import Statement
from p2node._errors import OperationalError, OutcomeUnknown


def request(db: Connection, timeout_s: float, name: str, *fields: Value) -> Value:
    """Send a tuple that ends in `done` or `failed`, and return what `done` says. Raises TimeoutError."""
    db.send(name, db.node, db.address, 1, *fields)
    reply = db.receive(timeout_s)
    if reply.name == "failed":
        raise OperationalError(reply.fields[2].removeprefix("invalid: "))
    return reply.fields[2]


class _Request(Statement):
    """Of a batch run. Each is safe to send again."""

    verb = "BATCH"

    def __init__(self, name: str, fields: Sequence[Any]) -> None:
        self.sql, self.packed, self.batches = Fact(name), msgpack.packb(fields), deque()
        self.is_many, self.may_write, self.is_streamed = False, False, True


class Requests:
    """One long piece of work on a connection. Its time is the connection's, which may be simulated."""

    def __init__(self, db: Connection) -> None:
        self._db, self._interrupts = db, db._interrupts
        self.now, self.timeout_s = db._channel.now, db._session.timeout_s

    @property
    def is_connected(self) -> bool:
        return not self._db._session.failure

    def check_uninterrupted(self) -> None:
        self._db._check_uninterrupted(self._interrupts)

    def values(self, name: str, *fields: Any) -> Iterator[Any]:
        request = finish(self._db._execute(_Request(name, fields)))
        try:
            while (batch := finish(self._db._next_batch(request))) is not None:
                yield from (value for (value,) in batch)
        finally:
            self._db._abandon(request)

    def ask(self, name: str, *fields: Any) -> Any:
        try:
            (answer,) = self.values(name, *fields)
        except OutcomeUnknown:
            (answer,) = self.values(name, *fields)
        return answer
