"""A gateway's side of the counters of generated keys (counters.olg): what it knows of each, and asking them."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from dbops.model import positions
from dbops.model.catalog import CATALOG, OWN_ROWS, Group, read_catalog
from dbops.model.needs import Attempt, Fetch, Read, Steps, TakeKeys
from dbops.model.packing import unpack
from dbops.model.schema import LOCAL, Schema, Table
from dbops.storage.layout import HIDDEN, column_name, shape_of
from dbops.storage.scans import Scan, table_name
from dbops.syntax.rowids import has_autoincrement
from elements.registry import function

Counter: TypeAlias = tuple[int, int]  # A table's id, and the epoch of its sequence.
News: TypeAlias = tuple[Group, Counter, int, float]  # Which counter is to hear of which key, and after how long.
Tops: TypeAlias = Mapping[Counter, tuple[Table, int]]
Runs: TypeAlias = dict[Counter, tuple[Table, int, int]]  # The keys after the first number, up to the second.

END = 2**63 - 2**40  # No counter goes on from here, which leaves room for the requests that are under way.
_MAX_KNOWN = 4096  # What is forgotten is found out again.
_TELL_EVERY_S = 0.5


def counter_of(table: Table) -> Counter:
    return table.id, table.sequence[0]


@function
def f_isObsolete(catalog: bytes, counter: Counter) -> bool:
    schema, (table_id, epoch) = read_catalog(catalog).schema, counter
    table = schema.by_id.get(table_id)
    return table.sequence[0] > epoch if table else table_id < schema.next_table_id


@dataclass
class _Known:
    group: Group
    last: int = 0  # The counter is at least here, or is about to be told so.
    spare: tuple[int, int] | None = None  # The keys after the first, up to the second, were taken and never stored.
    is_surveyed: bool = False  # `last` is above what the table held when this node first generated a key for it.
    tell_at: float = 0
    firm: int = 0  # With AUTOINCREMENT: the counter will never be below this, whatever fails or is given back.

    @property
    def floor(self) -> int:
        return self.spare[0] if self.spare and self.spare[1] == self.last else self.last

    def reach(self, key: int) -> bool:
        """The table has held this key. Returns whether that is news."""
        if is_news := min(key, END) > self.floor:
            self.last, self.spare = max(self.last, min(key, END)), None
        return is_news

    def give_back(self, floor: int, top: int) -> None:
        if self.floor == top:
            self.spare = floor, self.last


class Counters(OrderedDict[Counter, _Known]):
    """A node's."""

    def known(self, counter: Counter, group: Group) -> _Known:
        if counter not in self:
            self[counter] = _Known(group)
            if len(self) > _MAX_KNOWN:
                self.popitem(last=False)
        return self[counter]

    def stored(self, counter: Counter, group: Group, top: int, now: float) -> Iterator[News]:
        """Keys up to this one are committed. A load of explicit keys makes few requests."""
        known = self.known(counter, group)
        if known.reach(top):
            delay_s = max(known.tell_at - now, 0)
            if not delay_s:
                known.tell_at = now + _TELL_EVERY_S
            yield known.group, counter, known.last, delay_s


class _Skips(OrderedDict[tuple[Any, ...], Runs]):
    """By attempt: the keys that counters skipped to reach its explicit ones. The next may have to give them back."""


def _group_for(table: Table) -> Group:
    return OWN_ROWS if table.placement == LOCAL else CATALOG


class Ledger:
    """An attempt's dealings with the counters."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.tops: Tops = {}  # The largest keys that it has written. Never changed in place, since marks keep it.
        self._taken: Runs = {}  # Its latest run of keys.
        self._skipped: Runs = {}
        self._is_secured = False  # It is about to commit what it has written.
        if attempt.setback == "collision":  # So the attempt before it has certainly not committed.
            self._skipped = attempt.shared(_Skips).pop((*attempt.txn[:3], attempt.txn[3] - 1), {})
        self.surveyed: set[Counter] = set()  # Of the private ones.

    @classmethod
    def of(cls, attempt: Attempt) -> "Ledger":
        attempt.ledger = attempt.ledger or cls(attempt)
        ledger: Ledger = attempt.ledger
        return ledger

    def _known(self, table: Table) -> _Known:
        return self._attempt.shared(Counters).known(counter_of(table), _group_for(table))

    def is_private(self, table: Table) -> bool:
        """Whether its transaction has made the table or set its sequence. Then nobody else counts there."""
        shared = self._attempt.committed.schema.by_id.get(table.id)
        return shared is None or shared.sequence != table.sequence

    def floor(self, table: Table) -> int:
        """The next key is above this, and is the very next unless another gateway has taken some."""
        own = max(self.tops.get(counter_of(table), (table, 0))[1], table.sequence[1])
        return min(own if self.is_private(table) else max(own, self._known(table).floor), END)

    def survey(self, table: Table, *, again: bool = False) -> Steps[None]:
        """Finds the largest stored key, which the counter may never have heard of. That is only a hint, so no lock."""
        if self._known(table).is_surveyed and not again:
            return
        place, largest = table.key[0] if table.key else HIDDEN, list[Any]()
        scan = Scan([shape_of(table, [place])], f"SELECT max({column_name(place)}) FROM {table_name(0)}")

        def take(batch: bytes) -> None:
            largest.extend(key for (key,) in unpack(batch) if key)

        groups = positions.groups_of(self._attempt.catalog, table)
        yield Fetch([Read(group, (), scan, take, is_small=True) for group in groups], is_last=False)
        if table.placement == LOCAL and not table.key and not largest:  # So that rowids differ from node to node.
            largest.append(self._attempt.random.getrandbits(30) << 32)
        known = self._known(table)
        known.reach(max(largest, default=0))
        known.is_surveyed = True

    def take(self, table: Table, floor: int, count: int) -> Steps[int]:
        """Returns the key before them. With no count, it only asks."""
        known, floor = self._known(table), max(floor, self.floor(table))
        spare = known.spare if known.floor < known.last else None
        if count:
            known.spare = None
        answer: int = yield TakeKeys(known.group, counter_of(table), floor, count, spare if count else None)
        known.last = max(known.last, answer + count)
        if not count:
            return max(floor, known.floor)
        if spare and known.last == spare[1] > answer + count:
            known.last = answer + count
        self.hold(table, answer, answer + count)
        return answer

    def sequences(self) -> Steps[list[tuple[str, int]]]:
        """The rows of sqlite_sequence."""
        rows = []
        for table in filter(has_autoincrement, self._attempt.catalog.schema.published):
            if not self.is_private(table):
                yield from self.survey(table)
                yield from self.take(table, 0, 0)
            if (last := self.floor(table)) or (table.sequence[0] and not table.sequence[1]):
                rows.append((table.name, last))
        return rows

    def hold(self, table: Table, floor: int, top: int) -> None:
        _, start, end = self._taken.get(counter := counter_of(table), (table, floor, floor))
        self._taken[counter] = table, start if end == floor else floor, top

    def give_back(self, table: Table, floor: int, top: int) -> None:
        """They will never be stored. The counter hears of that with this node's next request."""
        _, start, end = self._taken.pop(counter := counter_of(table), (table, floor, top))
        if start < floor and end == top:
            self._taken[counter] = table, start, floor
        self._known(table).give_back(floor, top)

    def note(self, table: Table, key: int) -> None:
        """It has written this key."""
        if key > self.tops.get(counter := counter_of(table), (table, 0))[1]:
            self.tops, self._is_secured = {**self.tops, counter: (table, key)}, False

    def roll_back(self, tops: Tops) -> None:
        """To a mark. The id of a table that was made since may be given to another."""
        self.tops, self.surveyed = tops, set()

    def _lasting_tops(self) -> Iterator[tuple[Table, int]]:
        """Of the tables with AUTOINCREMENT that it has not dropped or given another counter since."""
        for counter, (_, top) in self.tops.items():
            table = self._attempt.catalog.schema.by_id.get(counter[0])
            if table and counter_of(table) == counter and has_autoincrement(table):
                yield table, min(top, END)

    def secure(self) -> Steps[None]:
        """Before a commit. No counter of a table with AUTOINCREMENT will hand out a key that it has written."""
        for table, top in self._lasting_tops():
            own = [run[2] for runs in (self._taken, self._skipped) if (run := runs.get(counter_of(table)))]
            if not self.is_private(table) and top > max(self._known(table).firm, table.sequence[1], *own):
                yield from self._skip_to(table, top)
        if self._skipped:
            skips = self._attempt.shared(_Skips)
            skips[self._attempt.txn] = self._skipped
            if len(skips) > _MAX_KNOWN:
                skips.popitem(last=False)
        self._is_secured = True

    def _skip_to(self, table: Table, key: int) -> Steps[None]:
        known = self._known(table)
        last: int = yield TakeKeys(known.group, counter_of(table), 0, 0, None, key)
        if last < key:
            self._skipped[counter_of(table)] = table, known.floor if known.last == last else last, key
        known.last = max(known.last, last, key)

    def with_sequences(self, schema: Schema) -> Schema:
        """For a commit. A private table has no counter yet, so the schema says where that is to start."""
        for table, top in self._lasting_tops():
            if self.is_private(table) and top > table.sequence[1]:
                schema = schema.with_table(table._replace(sequence=(table.sequence[0], top)))
        return schema

    def _end_skips(self) -> Runs:
        skipped, self._skipped = self._skipped, {}
        if skipped:
            self._attempt.shared(_Skips).pop(self._attempt.txn, None)
        return skipped

    def aborted(self) -> None:
        for table, floor, top in [*self._end_skips().values(), *self._taken.values()]:
            self._known(table).give_back(floor, top)

    def committed(self, has_rows: bool) -> Iterator[News]:
        """Even a commit without rows uses up what it took, as an ignored row does with AUTOINCREMENT."""
        if self._is_secured:
            self._end_skips()
            for table, top in self._lasting_tops():
                known = self._known(table)
                known.reach(top)
                known.firm = max(known.firm, top)
        self._is_secured = False
        now, tops, self.tops, self._taken = self._attempt.clock(), self.tops, {}, {}
        for counter, (table, top) in tops.items() if has_rows else ():
            yield from self._attempt.shared(Counters).stored(counter, _group_for(table), top, now)
