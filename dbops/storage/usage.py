"""How large each group is, and how much it is used. The balancer decides by this."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import apsw

from dbops.model.catalog import Group
from dbops.model.schema import NEVER, Schema
from dbops.storage import layout

WINDOW_S = 5.0
_SAMPLES = 64


class _Rate:
    """Counts for each second, over the last one to two windows. Unlike a decaying average, it comes back to zero."""

    def __init__(self) -> None:
        self._window, self._earlier, self._current = 0, 0, 0

    def add(self, count: int, now: float) -> None:
        if (window := int(now // WINDOW_S)) != self._window:
            self._earlier = self._current if window == self._window + 1 else 0
            self._window, self._current = window, 0
        self._current += count

    def at(self, now: float) -> float:
        self.add(0, now)
        return (self._earlier + self._current) / (WINDOW_S + now % WINDOW_S)


@dataclass
class GroupUsage:
    counts: dict[int, int] | None = None  # Of rows, by table id. Taken when first asked for, and kept up from then on.
    tap: Any = None  # A watches.taps.Tap, while a standing query reads its changes.
    reads: _Rate = field(default_factory=_Rate)
    writes: _Rate = field(default_factory=_Rate)
    rows_written: _Rate = field(default_factory=_Rate)
    places_read: deque[tuple[float, bytes]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))

    @property
    def rows(self) -> int | None:
        return None if self.counts is None else sum(self.counts.values())

    def count(self, table_id: int, more: int | None) -> None:
        """None: the table has been emptied."""
        if self.counts is not None:
            self.counts[table_id] = 0 if more is None else self.counts.get(table_id, 0) + more

    def median_read(self, now: float) -> bytes | None:
        """A position that divides the latest reads about evenly, if there is one."""
        places = sorted(place for then, place in self.places_read if now - then < 4 * WINDOW_S)
        middle = places[len(places) // 2] if len(places) >= _SAMPLES // 4 else None
        return middle if middle and places.index(middle) >= len(places) // 4 else None


class Usage(dict[Group, GroupUsage]):
    # The ids of private tables. A job's records pass quickly, and moving borders for them would only undo its chunks.
    weightless: frozenset[int] = frozenset()
    _final: frozenset[int] = frozenset()  # The tables that have a weight, and are not the entries of a draft.

    def __missing__(self, group: Group) -> GroupUsage:
        return self.setdefault(group, GroupUsage())

    def follow(self, schema: Schema, connection: apsw.Connection) -> None:
        """Counting reads a whole fragment, so a new schema keeps the counts that it does not put in doubt.

        Those of a new index are in doubt, since its build and the writes beside it may both have made an entry.
        """
        self.weightless = frozenset([table.id for table in schema.tables if table.lapses_at == NEVER])
        drafts = {index.entries for table in schema.tables for index in table.lookups if index.draft}
        weighed = schema.by_id.keys() - self.weightless
        earlier, self._final = self._final, frozenset(weighed - drafts)
        new = self._final - earlier
        for group, used in self.items():
            if used.counts is None:
                continue
            if used.counts.keys() - weighed or (new and new & layout.tables_of(connection, group).keys()):
                used.counts = None

    def rows(self, group: Group, connection: apsw.Connection) -> int:
        """Exact only on a replica that has applied all its log, since a copy and the log after it overlap."""
        usage = self[group]
        if usage.counts is None:
            counts = layout.count_rows(connection, group)
            usage.counts = {table_id: count for table_id, count in counts.items() if table_id not in self.weightless}
        return sum(usage.counts.values())
