"""One watch's request, and the change that it is putting together."""

from collections.abc import Sequence
from numbers import Real
from operator import index
from typing import TypeAlias

import msgpack

from p2node._client.parameters import Parameters
from p2node._client.statement import SqlRow, Statement
from p2node._errors import ProgrammingError, Warning

Change: TypeAlias = list[tuple[int, SqlRow]]

_LONGEST_PERIOD_S = 1e8  # Nodes refuse much more.
_MOST_MESSAGES = 1000


class Subscription(Statement):
    """A read that belongs to no transaction, is answered by its first change, and is done only when it fails."""

    has_begun = False
    missed: tuple[str, ...] = ()

    def __init__(self, sql: str, parameters: Parameters, initial: bool, every: float | None) -> None:
        if every is not None and (isinstance(every, bool) or not isinstance(every, Real) or not every > 0):
            raise ProgrammingError(f"every must be a positive number of seconds, not {every!r:.80}")
        super().__init__(sql, (parameters,))
        self.may_write, self.is_streamed = False, True  # The node refuses to watch a write.
        self.initial = bool(initial)
        self.every_s = None if every is None else float(min(every, _LONGEST_PERIOD_S))
        self.unread: Change = []
        self.messages: list[tuple[type[Warning], Warning]] = []
        self._diffs: dict[bytes, int] = {}  # By packed row, since Python takes 1 and 1.0 for the same.

    def is_answered(self) -> bool:
        return self.has_begun or self.is_done

    def has_news(self) -> bool:
        return self.is_done or bool(self.unread)

    def reset(self) -> None:
        super().reset()
        self.has_begun, self.unread, self._diffs = False, [], {}

    def add(self, names: Sequence[str], packed: bytes, is_last: bool, missed: Sequence[str]) -> None:
        diffs = self._diffs
        for diff, row in msgpack.unpackb(packed, use_list=False):
            if total := diffs.pop(row, 0) + index(diff):
                diffs[row] = total
        if is_last:
            change = self._as_change(diffs)
            self._note_missed(tuple(missed))
            self.unread += sorted(change, key=lambda each: each[0] > 0)
            self.names, self.has_begun, self._diffs = tuple(names), True, {}

    def _as_change(self, diffs: dict[bytes, int]) -> Change:
        return [(diff, tuple(msgpack.unpackb(row, use_list=False))) for row, diff in diffs.items()]

    def _note_missed(self, missed: tuple[str, ...]) -> None:
        fallen = [node for node in missed if node not in self.missed]
        texts = [f"{node} does not answer, so its rows are old or missing" for node in fallen]
        self.messages += [(Warning, Warning(text)) for text in texts]
        self.unwarned = tuple(dict.fromkeys([*self.unwarned, *texts]))
        del self.messages[:-_MOST_MESSAGES]
        self.missed = missed
