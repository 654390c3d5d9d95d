"""Guesses which node leads a statement's key, from the nodes' hints (dbops/model/routes.py)."""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import Any

import msgpack

from dbops.model.caches import MAX_CACHED_CHARACTERS
from dbops.model.routes import Hint, Term, position_of

MOST_ITEMS = 4096  # Texts, spans and nodes that it has been told of. It then starts afresh.
_LONGEST_BORDER_BYTES = 1024
_FRESH_S = 1.0  # A node that nobody has heard from for longer may be frozen, and a write sent there would be in doubt.
_START, _END = itemgetter(0), itemgetter(1)


class Leaders:
    def __init__(self) -> None:
        self._keys: dict[str, tuple[int, bool, tuple[Term, ...]]] = {}  # By text: a family, and how to find a position.
        self._spans: dict[int, list[tuple[bytes, bytes, str]]] = {}  # By family, in order, without overlaps.
        self._heard_at: dict[str, float] = {}
        self._items = 0

    def learn(self, sql: str, fields: Any, now: float) -> None:
        if type(fields) is not tuple or tuple(map(type, fields)) != (str, int, bytes, bytes, bool, tuple):
            return
        leader, family, start, end, is_ordered, terms = Hint(*fields)
        if len(sql) > MAX_CACHED_CHARACTERS or max(len(start), len(end)) > _LONGEST_BORDER_BYTES or start >= end:
            return
        if self._items >= MOST_ITEMS:
            self._keys, self._spans, self._heard_at, self._items = {}, {}, {}, 0
        spans = self._spans.setdefault(family, [])
        first, after = bisect_right(spans, start, key=_END), bisect_left(spans, end, key=_START)
        self._items += (sql not in self._keys) + (first == after) + (leader not in self._heard_at)
        spans[first:after] = [(start, end, leader)]
        self._keys[sql], self._heard_at[leader] = (family, is_ordered, terms), now

    def hear_from(self, leader: str, now: float) -> None:
        if leader in self._heard_at:
            self._heard_at[leader] = now

    def forget(self, sql: str) -> None:
        self._keys.pop(sql, None)

    def guess(self, sql: str, packed: bytes, now: float) -> str | None:
        if not (key := self._keys.get(sql)):
            return None
        family, is_ordered, terms = key
        try:
            position = position_of(is_ordered, terms, msgpack.unpackb(packed)[0])
        except (LookupError, TypeError, ValueError):  # The node will say what is wrong with the parameters.
            return None
        spans = self._spans[family]
        start, end, leader = spans[bisect_right(spans, position, key=_START) - 1]
        return leader if start <= position < end and now - self._heard_at[leader] <= _FRESH_S else None
