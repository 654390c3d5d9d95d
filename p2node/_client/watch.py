"""Continuous queries, as their caller sees them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from p2node._client.partial import warn_of_missed
from p2node._client.statement import SqlRow
from p2node._client.subscription import Change, Subscription
from p2node._errors import Closed, ProgrammingError

if TYPE_CHECKING:
    from p2node._client.connection import BaseConnection, Connection  # noqa: F401

_Connection = TypeVar("_Connection", bound="BaseConnection")


class BaseWatch(Generic[_Connection]):
    """All of a watch that never waits."""

    def __init__(self, connection: _Connection, subscription: Subscription) -> None:
        self.connection, self._subscription = connection, subscription
        self.description = tuple((name, None, None, None, None, None, None) for name in subscription.names or ())
        self.messages = subscription.messages
        self._rest: deque[tuple[int, SqlRow]] = deque()  # Of the change that is being iterated.
        self._is_closed = False
        if subscription.error and not subscription.has_begun:
            raise subscription.error
        connection._session.liveness.alive_at = connection._now()

    @property
    def missed(self) -> list[str]:
        """The members of a LOCAL table that are silent now."""
        return list(self._subscription.missed)

    def close(self) -> None:
        self._is_closed = True
        self._rest.clear()
        if not self._subscription.is_done:
            self.connection._abandon(self._subscription)

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise Closed("the watch is closed")
        self.connection._check_open()

    def _wait_s(self, timeout: float | None) -> float:
        self._check_open()
        if timeout is not None and (not isinstance(timeout, Real) or math.isnan(timeout)):
            raise ProgrammingError(f"timeout must be a number of seconds or None, not {timeout!r:.80}")
        return math.inf if timeout is None else max(float(timeout), 0)

    def _has_news(self) -> bool:
        return bool(self._rest) or self._subscription.has_news()

    def _waits(self, timeout_s: float) -> Iterator[tuple[Callable[[], bool], float]]:
        """What a poll must wait for, and at most how long, until it can return. In between, it checks on the node."""
        db, subscription = self.connection, self._subscription
        deadline, liveness = db._now() + timeout_s, db._session.liveness
        yield self._has_news, 0
        while not subscription.is_done:
            warn_of_missed(subscription)
            db._session.ping_if_due(now := db._now())
            db._send_outbox()
            if self._has_news():
                return
            if liveness.is_lost(now):
                db._disconnect(db._session.silence())
            elif liveness.is_in_doubt:
                yield lambda: self._has_news() or not liveness.is_in_doubt, liveness.next_look(now) - now
            elif now < deadline:
                yield self._has_news, min(liveness.next_look(now), deadline) - now
            else:
                return

    def _take(self) -> Change:
        self._check_open()
        warn_of_missed(self._subscription)
        if self._rest:
            rest, self._rest = list(self._rest), deque()
            return rest
        return self.connection._session.next_change(self._subscription)


class Watch(BaseWatch["Connection"]):
    """A query's changes, each a list of (diff, row), where diff is how many more times the result has the row."""

    def poll(self, timeout: float | None = None) -> Change:
        """The next whole change, with what leaves the result first. Empty if none comes within `timeout` seconds."""
        wait_s = self._wait_s(timeout)
        longest_s = self.connection._channel.longest_wait_s if wait_s == math.inf else wait_s
        for is_ready, step_s in self._waits(longest_s):
            self.connection._await_news(is_ready, step_s)
        if longest_s < wait_s and not self._has_news():
            raise TimeoutError(f"no change came within {longest_s:g} simulated seconds")
        change = self._take()
        self.connection._flush()
        return change

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, SqlRow]:
        if self._is_closed:
            raise StopIteration
        if not self._rest:
            self._rest.extend(self.poll())
        return self._rest.popleft()
