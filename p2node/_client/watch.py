"""Continuous queries, as their caller sees them."""

from __future__ import annotations

import math
from collections import deque
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from p2node._client.loop import BaseConnection, finish
from p2node._client.partial import warn_of_missed
from p2node._client.statement import SqlRow
from p2node._client.subscription import Change, Subscription
from p2node._errors import Closed, ProgrammingError

if TYPE_CHECKING:
    from p2node._client.connection import Connection  # noqa: F401

_Connection = TypeVar("_Connection", bound=BaseConnection[Any])


class BaseWatch(Generic[_Connection]):
    """All of a watch, under either driver."""

    def __init__(self, connection: _Connection, subscription: Subscription) -> None:
        self.connection, self._subscription = connection, subscription
        self.description = tuple((name, None, None, None, None, None, None) for name in subscription.names or ())
        self.messages = subscription.messages
        self._rest: deque[tuple[int, SqlRow]] = deque()  # Of the change that is being iterated.
        self._is_closed = False
        if subscription.error and not subscription.has_begun:
            raise subscription.error
        connection._session.liveness.alive_at = connection._channel.now()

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

    def _has_news(self) -> bool:
        return bool(self._rest) or self._subscription.has_news()

    async def _wait(self, timeout: float | None) -> None:
        """Until a poll can return. In between, it checks on the node."""
        self._check_open()
        if timeout is not None and (not isinstance(timeout, Real) or math.isnan(timeout)):
            raise ProgrammingError(f"timeout must be a number of seconds or None, not {timeout!r:.80}")
        db, subscription = self.connection, self._subscription
        is_endless = timeout is None or timeout == math.inf
        wait_s = db._channel.longest_wait_s if is_endless else max(float(timeout or 0), 0)
        deadline, liveness = db._channel.now() + wait_s, db._session.liveness
        await db._read_until(self._has_news, 0, subscription)
        while not subscription.is_done:
            warn_of_missed(subscription)
            db._session.ping_if_due(now := db._channel.now())
            db._flush()
            if self._has_news():
                return
            if liveness.is_lost(now):
                db._disconnect(db._session.silence())
            elif liveness.is_in_doubt:
                look_s = liveness.next_look(now) - now
                await db._read_until(lambda: self._has_news() or not liveness.is_in_doubt, look_s, subscription)
            elif now < deadline:
                await db._read_until(self._has_news, min(liveness.next_look(now), deadline) - now, subscription)
            elif is_endless:
                raise TimeoutError(f"no change came within {wait_s:g} simulated seconds")
            else:
                return

    def _take(self) -> Change:
        self._check_open()
        warn_of_missed(self._subscription)
        if self._rest:
            rest, self._rest = list(self._rest), deque()
            return rest
        change = self.connection._session.next_change(self._subscription)
        self.connection._flush()
        return change


class Watch(BaseWatch["Connection"]):
    """A query's changes, each a list of (diff, row), where diff is how many more times the result has the row."""

    def poll(self, timeout: float | None = None) -> Change:
        """The next whole change, with what leaves the result first. Empty if none comes within `timeout` seconds."""
        finish(self._wait(timeout))
        return self._take()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, SqlRow]:
        if self._is_closed:
            raise StopIteration
        if not self._rest:
            self._rest.extend(self.poll())
        return self._rest.popleft()
