"""A query in a transaction whose result may be of any size."""

from collections.abc import Callable, Sequence

from p2node._client.statement import SqlRow, Statement


class Download(Statement):
    """Its rows are passed on as they come, and the timeout bounds each wait for progress rather than the whole."""

    options = (("download", True),)
    is_patient = True

    def __init__(self, sql: str, start: Callable[[], None], take: Callable[[Sequence[SqlRow]], None]) -> None:
        """`start` is called before the first rows, and again if those so far are void."""
        super().__init__(sql, ((),))
        self._start, self._take = start, take
        self.missed: tuple[str, ...] = ()  # The members that did not answer for a LOCAL table.

    def has_news(self) -> bool:
        return self.is_done or self.has_moved

    def pass_on(self) -> None:
        self.has_moved = False
        if self.names is not None:
            self.names = None
            self._start()
        while self.batches:
            self._take(self.take_batch())
