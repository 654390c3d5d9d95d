"""A gateway's side of the counters of generated keys (counters.olg): what it knows of each, and asking them."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from dbops.model import positions
from dbops.model.catalog import CATALOG, OWN_ROWS, Group, read_catalog
from dbops.model.needs import Attempt, Fetch, Read, Steps, TakeKeys
from dbops.model.packing import unpack
from dbops.model.schema import LOCAL, Table
from dbops.storage.layout import HIDDEN, column_name, shape_of
from dbops.storage.scans import Scan, table_name
from dbops.syntax.rowids import has_autoincrement
from elements.registry import function

Counter: TypeAlias = tuple[int, int]  # A table's id, and the epoch of its sequence.
News: TypeAlias = tuple[Group, Counter, int, float]  # Which counter is to hear of which key, and after how long.
Tops: TypeAlias = Mapping[Counter, tuple[Table, int]]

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

    @property
    def floor(self) -> int:
        return self.spare[0] if self.spare and self.spare[1] == self.last else self.last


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
        if (key := min(top, END)) > known.floor:
            known.last, known.spare = max(known.last, key), None
            delay_s = max(known.tell_at - now, 0)
            if not delay_s:
                known.tell_at = now + _TELL_EVERY_S
            yield known.group, counter, known.last, delay_s


def _group_for(table: Table) -> Group:
    return OWN_ROWS if table.placement == LOCAL else CATALOG


class Ledger:
    """An attempt's dealings with the counters."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.tops: Tops = {}  # The largest keys that it has written. Never changed in place, since marks keep it.
        self._taken: dict[Counter, tuple[Table, int, int]] = {}  # Its latest run of keys.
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
        if (key := min(max(largest, default=0), END)) > known.floor:
            known.last, known.spare = max(known.last, key), None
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
        known = self._known(table)
        if known.floor == top:
            known.spare = floor, known.last

    def note(self, table: Table, key: int) -> None:
        """It has written this key."""
        if key > self.tops.get(counter := counter_of(table), (table, 0))[1]:
            self.tops = {**self.tops, counter: (table, key)}

    def roll_back(self, tops: Tops) -> None:
        """To a mark. The id of a table that was made since may be given to another."""
        self.tops, self.surveyed = tops, set()

    def aborted(self) -> None:
        for table, floor, top in list(self._taken.values()):
            self.give_back(table, floor, top)

    def committed(self, has_rows: bool) -> Iterator[News]:
        """Even a commit without rows uses up what it took, as an ignored row does with AUTOINCREMENT."""
        now, tops, self.tops, self._taken = self._attempt.clock(), self.tops, {}, {}
        for counter, (table, top) in tops.items() if has_rows else ():
            yield from self._attempt.shared(Counters).stored(counter, _group_for(table), top, now)
