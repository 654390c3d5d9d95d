"""A statement that runs while the simulation does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from elements.errors import Error
from elements.values import Fact
from p2node._client.options import Options
from p2node._client.parameters import Parameters
from p2node._client.partial import warn_of_missed
from p2node._client.program import Part, Program
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.session import Session
from p2node._client.statement import Statement
from p2node._errors import ProgrammingError
from p2node._simulation.channel import SimulatedChannel
from p2node._simulation.clock import Clock

_CRASH_NOTICED_S = 0.25


class Pending:
    """Once it is `done`, it has `rows` or an `error`, and the time at which it `finished`. It is never retried."""

    def __init__(
        self,
        dial: Callable[[], SimulatedChannel],
        clock: Clock,
        sql: str | Sequence[Part],
        parameters: Parameters,
        options: Mapping[str, str],
    ) -> None:
        self.done = False
        self._rows: list[Any] = []  # Of a program, a list of rows for each statement.
        self.error: Error | None = None
        self.started = clock.now
        self.finished: float | None = None
        self._clock = clock
        try:
            self._statement = _request(sql, parameters)
            checked = Options(**options)
            self._channel = channel = dial()
        except Error as error:
            self._finish(error)
            return
        if self._statement.is_done:  # An empty program.
            self._collect()
            return
        self._statement.is_streamed = False
        self._session = Session([channel.node], float(DEFAULT_TIMEOUT_S))  # Progress earns it no more time.
        self._session.options = checked
        self._session.connected(channel.node, channel.address)
        channel.on_arrival = self._take
        channel.send(self._session.start(self._statement, DEFAULT_TIMEOUT_S))
        self._watch()

    @property
    def rows(self) -> list[Any]:
        """Reading them warns if they lack a member's. A warning that is an error must not break off a node's step."""
        if self.done and not self.error:
            warn_of_missed(self._statement)
        return self._rows

    def __repr__(self) -> str:
        outcome = repr(self.error) if self.error else f"{len(self._rows)} rows" if self.done else "running"
        return f"<Pending since {self.started:g}: {outcome}>"

    def _take(self, fact: Fact) -> None:
        self._session.take(fact)
        while self._session.outbox:
            self._channel.send(self._session.outbox.popleft())
        if self._statement.is_done:
            self._collect()

    def _watch(self) -> None:
        if self.done:
            return
        deadline = self.started + DEFAULT_TIMEOUT_S
        if self._channel.is_broken or self._clock.now >= deadline:
            self._statement.lose(
                f"{self._channel.node} crashed" if self._channel.is_broken else self._session.silence()
            )
            self._collect()
        else:
            self._clock.at(min(self._clock.now + _CRASH_NOTICED_S, deadline), self._watch)

    def _collect(self) -> None:
        self._channel.close()
        statement = self._statement
        try:
            if isinstance(statement, Program):
                self._rows += [list(outcome.rows) for outcome in statement.take_outcomes()]
            while statement.batches:
                self._rows += statement.take_batch()
        except Error as error:
            self._finish(error)
        else:
            self._finish(statement.error)

    def _finish(self, error: Error | None) -> None:
        self.done, self.error, self.finished = True, error, self._clock.now


def _request(sql: str | Sequence[Part], parameters: Parameters) -> Statement:
    if isinstance(sql, str):
        return Statement(sql, (parameters,))
    if parameters:
        raise ProgrammingError("a program's parameters go with its statements, as (sql, parameters)")
    return Program(sql)
