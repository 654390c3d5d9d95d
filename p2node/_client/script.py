"""Sends a script's writes in bursts, each of which takes one round trip (dbops/gateway/scripts.py)."""

from collections import deque
from itertools import islice
from typing import Any, TypeAlias

import msgpack

from dbops.syntax.words import first_word
from p2node._client.loop import BaseConnection
from p2node._client.parameters import text_size
from p2node._client.statement import Statement
from p2node._errors import OutcomeUnknown, Unavailable

Steps: TypeAlias = deque[tuple[int, str]]  # Statements and dot commands, each with the number of its first line.

_WRITES = "INSERT", "REPLACE", "UPDATE", "DELETE"
_LEAST_STATEMENTS, _MOST_STATEMENTS, _MOST_BYTES = 16, 4096, 2**19
_LONGEST_PAUSE = 64


class Burst(Statement):
    """Its `changed` is how many of the statements have run."""

    is_scripted = True
    options = (("script", True),)

    def __init__(self, texts: list[str]) -> None:
        super().__init__(texts[0], ())
        self.packed, self.verb = msgpack.packb(texts[1:]), "WRITE"


class Bursts:
    """One script's."""

    def __init__(self, connection: BaseConnection[Any]) -> None:
        self._connection = connection
        self._size = _MOST_STATEMENTS
        self._pause = self._last_pause = 0  # How many go alone, since the node has declined the last ones.

    async def advance(self, steps: Steps) -> None:
        """Runs and removes the first of them, perhaps none. The next must run by itself. An error is the next one's."""
        self._pause, interrupts = max(self._pause - 1, 0), self._connection._interrupts
        while not self._pause and len(texts := self._next_texts(steps)) > 1:
            try:
                burst = Burst(texts)
            except UnicodeEncodeError:
                self._size = len(texts) // 2
                continue
            await self._connection._execute(burst)
            if isinstance(burst.error, OutcomeUnknown):
                together = f"the statements from line {steps[0][0]} to line {steps[len(texts) - 1][0]} went together"
                raise OutcomeUnknown(f"{burst.error}; {together}")
            if burst.error:
                raise burst.error
            for _ in range(burst.changed):
                steps.popleft()
            if steps and interrupts != self._connection._interrupts:  # It came too late for this burst.
                raise Unavailable("interrupted")
            self._pause = self._last_pause = 0 if burst.changed else min(2 * self._last_pause + 1, _LONGEST_PAUSE)
            if burst.changed < len(texts):
                self._size = max(2 * burst.changed, _LEAST_STATEMENTS)
                return
            self._size = min(max(self._size, 4 * len(texts)), _MOST_STATEMENTS)

    def _next_texts(self, steps: Steps) -> list[str]:
        texts, size_bytes = [], 0
        for _, sql in islice(steps, self._size):
            if first_word(sql)[1] not in _WRITES or (size_bytes := size_bytes + text_size(sql)) > _MOST_BYTES:
                break
            texts.append(sql)
        return texts
