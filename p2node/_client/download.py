"""Statements whose results may be of any size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from p2node._client.statement import SqlRow, Statement


class Relayed(Statement, ABC):
    """Its rows are passed on as they come. The node sends only a few more batches meanwhile."""

    missed: tuple[str, ...] = ()  # The members that did not answer for a LOCAL table.

    def has_news(self) -> bool:
        return self.is_done or self.has_moved

    async def pass_on(self) -> None:
        self.has_moved = False
        if self.names is not None:
            names, self.names = self.names, None
            self.start(names)
        while self.batches:
            await self.take(self.take_batch())

    @abstractmethod
    def start(self, names: Sequence[Any]) -> None:
        """Called before the first rows, and again if those so far are void."""

    @abstractmethod
    async def take(self, rows: Sequence[SqlRow]) -> None: ...


class Download(Relayed):
    """A query in a transaction. The timeout bounds each wait for progress rather than the whole."""

    options = (("download", True),)
    is_patient = True

    def __init__(self, sql: str, start: Callable[[], None], take: Callable[[Sequence[SqlRow]], None]) -> None:
        super().__init__(sql, ((),))
        self._start, self._take = start, take

    def start(self, names: Sequence[Any]) -> None:
        self._start()

    async def take(self, rows: Sequence[SqlRow]) -> None:
        self._take(rows)
