"""The rows that a write's probes have asked for. All that are lacking are locked and fetched together."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from dbops.executor import reads, searches
from dbops.model.needs import EXCLUSIVE, SHARED, Attempt, Fetch, Read, Restart, Sink, Steps
from dbops.model.packing import pack, unpack
from dbops.model.schema import Table
from dbops.planner import probes
from dbops.planner.probes import Probe
from dbops.planner.reach import Place
from dbops.storage.changes import Row
from dbops.storage.seen import Seen
from dbops.syntax.ambient import as_text
from dbops.txn.edits import lock_keys_of

_MAX_SIFTED = 10_000  # Values in the condition of one scan.
_MAX_VALUES = 50_000  # That one probe asks for, besides those of the request. Beyond that, it takes the whole table.
_MAX_SCANS = 8  # Of one table for one probe.
_MAX_ROUNDS = 64  # After so many, it takes whole tables: a long chain would cost a round for each link.


class Demands:
    def __init__(
        self, take: Callable[[Table, Sequence[Row]], None], written: Collection[int], set_count: int = 0
    ) -> None:
        """`take` is given each row once. `written`: the ids of the tables whose rows may be changed."""
        self._take, self._written, self._most_values = take, written, _MAX_VALUES + set_count
        self.lacking: dict[Probe, dict[bytes, Sequence[Any]]] = {}
        self.complete: set[int] = set()  # The ids of the tables that it has all of.
        self._met: dict[Probe, set[bytes]] = {}
        self._keys: set[bytes] = set()  # The lock keys that were looked up, and some that came with a row.
        self._rows = Seen()
        self._rounds = 0
        self.visited: set[int] = set()  # The ids of the tables whose fragments it has asked.

    def has(self, wanted: Sequence[Probe], values: Sequence[Any]) -> bool:
        """Whether the rows of all these probes are present. Any that are not are lacking from now on."""
        has_all = True
        for probe in wanted:
            if probe.access.table.id not in self.complete:
                mark = pack([values[number - 1] for number in probe.numbers])
                if mark not in self._met.get(probe, ()):
                    lacking, has_all = self.lacking.setdefault(probe, {}), False
                    if len(lacking) <= self._most_values:
                        lacking[mark] = values
        return has_all

    def fetch(self, attempt: Attempt) -> Steps[None]:
        lacking, self.lacking, self._rounds = self.lacking, {}, self._rounds + 1
        wanted: list[Read] = []
        now = as_text(attempt.now)
        for probe in sorted(lacking, key=lambda each: bool(each.numbers or each.access.reaches)):
            self._met.setdefault(probe, set()).update(lacking[probe])
            if probe.table.id not in self.complete:
                value_sets = [
                    [*[*values, *[None] * probe.width][: probe.width], now] for values in lacking[probe].values()
                ]
                if own := (yield from self._reads(attempt, probe, value_sets)):
                    wanted += own
                    self.visited.add(probe.table.id)
        if wanted:
            yield Fetch(wanted, is_last=False)

    def _reads(self, attempt: Attempt, probe: Probe, value_sets: Sequence[Sequence[Any]]) -> Steps[list[Read]]:
        access, table = probe.access, probe.table
        mode = EXCLUSIVE if table.id in self._written and not probe.is_shared else SHARED
        sink = partial(self._sift, table)
        if self._rounds <= _MAX_ROUNDS and len(self._met[probe]) <= self._most_values:
            if (places := (yield from _locate(attempt, probe, value_sets))) is not None:
                rows, count = (
                    probes.whole_table(table).access,
                    sum(len(each.prefixes or ()) for each in places.values()),
                )
                return (
                    yield from searches.sized(
                        count, lambda: reads.lookups(attempt, rows, self._unseen(table, places), sink, mode)
                    )
                )
            if (narrowed := _scans(attempt, probe, value_sets, sink, mode)) is not None:
                return narrowed
        self.complete.add(table.id)
        return reads.scans(attempt, probes.whole_table(access.table).access, (), sink, mode)

    def _unseen(self, table: Table, places: dict[Any, Place]) -> dict[Any, Place]:
        """A hidden key is unique only in its fragment, so it is never taken as seen."""
        if not table.key:
            return places
        found = {}
        for group, place in places.items():
            if prefixes := {key: prefix for key, prefix in (place.prefixes or {}).items() if key not in self._keys}:
                found[group] = place._replace(prefixes=prefixes)
                self._keys.update(prefixes)
        return found

    def _sift(self, table: Table, batch: bytes) -> None:
        rows = unpack(batch)
        marks = lock_keys_of(table, rows) if table.key else [pack((table.id, row)) for row in rows]
        unseen = self._rows.add(marks)
        new = {mark: row for mark, row in zip(marks, rows, strict=True) if mark in unseen}
        self._keys.update(new if len(self._keys) < _MAX_VALUES else ())
        if new:
            self._take(table, list(new.values()))


def _locate(attempt: Attempt, probe: Probe, value_sets: Sequence[Sequence[Any]]) -> Steps[dict[Any, Place] | None]:
    """The places of its rows, if they are to be looked up rather than scanned."""
    table, index = probe.table, probe.index
    if not index:
        return (yield from searches.locate(attempt, probe.access, value_sets))
    places = table.places(index)
    rows = [
        [dict(zip(places, values, strict=False)).get(at) for at in range(len(table.columns) + 1)]
        for values in value_sets
    ]
    holders = yield from searches.holders(attempt, table, index._replace(draft=""), rows)
    if holders and index.draft:
        yield Restart("stale")  # It waits to see whether there will be such an index.
    return (yield from searches.sized(len(holders), partial(searches.located, attempt.catalog, table, holders)))


def _scans(
    attempt: Attempt, probe: Probe, value_sets: Sequence[Sequence[Any]], sink: Sink, mode: int
) -> list[Read] | None:
    """None if no filter is worth it."""
    access = probe.access
    is_exact = access.reaches and not any(sieve.is_loose for sieve in probe.sieves)
    if probe.sieves and not (is_exact and len(value_sets) == 1):
        choices = [
            ({pack(values[each.number - 1]): values[each.number - 1] for values in value_sets}, each)
            for each in probe.sieves
        ]
        values, sieve = max(choices, key=lambda choice: len(choice[0]))
        if len(values) > _MAX_SIFTED:
            return None
        return reads.scans(attempt, probes.sifted(probe.table, sieve, len(values)), [list(values.values())], sink, mode)
    if access.reaches and len(value_sets) <= _MAX_SCANS:
        return [read for values in value_sets for read in reads.scans(attempt, access, [values], sink, mode)]
    return None
