"""Journals: a result, as a base and the changes since, with each reader's place in it.

In:  openReader, readOn, closeReader, journalGrew, takeUpdate (at a relay), compared, dropJournal.
Out: journalPart, readerDropped, tookUpdate, and compared once a background job has found a difference.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from dbops.model.packing import pack, unpack
from dbops.storage.batches import BATCH_BYTES
from dbops.storage.spool import Spool
from dbops.watches.bags import changes_in, difference, netted
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row, Value

MAX_BEHIND_BYTES = 16 * 2**20
SMALL_BYTES = 16 * 2**10  # So much can be added up within a step.
_ENTRY_BYTES = 500  # What an entry takes in memory besides its changes.
_NOTHING = pack([])
_TOO_SLOW = f"the watch fell behind by more than the limit of {MAX_BEHIND_BYTES >> 20} MiB"
_RESHAPED = "the schema has changed, and the query no longer has the same tables and columns"


@dataclass
class _Reader:
    wants_result: bool
    position: int | None = None  # Of the next entry to read. None before the first message.
    is_ready: bool = True
    batches: Iterator[bytes] = field(default_factory=lambda: iter(()))  # The rest of the change that it is reading,
    ahead: bytes | None = None  # after this one.
    heading: Row = ()  # These three go with that change.
    missed: Sequence[str] = ()
    mark: float | None = None
    next_mark: float | None = None

    def note(self, mark: float | None) -> None:
        if mark is not None:
            self.next_mark = max(mark, self.next_mark or mark)


@dataclass
class _Update:
    """One change, on its way into a relay's journal."""

    is_whole_result: bool = False
    arrived: Spool = field(default_factory=Spool)
    changes: Spool | None = None  # What it adds to the journal, once that is known.
    ending: Row = ()  # Its Ticket, Heading, Missed and Mark.


class Journal:
    def __init__(self) -> None:
        self.heading: Row | None = None  # The names of its columns and the ids of its tables, once it has a result.
        self.missed: Sequence[str] = ()
        self.readers: dict[Value, _Reader] = {}
        self.update = _Update()
        self._base, self._base_end = Spool(), 0
        self._entries: deque[tuple[Spool, int]] = deque()  # Each with the size of all up to it.
        self._start = self._total_bytes = self._base_total_bytes = 0
        self._compacted: tuple[Spool, int, int] | None = None
        self.is_compacting = False

    @property
    def end(self) -> int:
        return self._start + len(self._entries)

    def _since(self, position: int) -> list[Spool]:
        return [spool for spool, _ in islice(self._entries, position - self._start, None)]

    def content(self) -> list[Spool]:
        return [self._base, *self._since(self._base_end)]

    def append(self, changes: Spool) -> None:
        if changes.size_bytes:
            self._total_bytes += changes.size_bytes + _ENTRY_BYTES
            self._entries.append((changes, self._total_bytes))

    def compaction(self) -> Callable[[], None] | None:
        """The work of making a new base, if one is due."""
        if self._compacted:
            (self._base, self._base_end, self._base_total_bytes), self._compacted = self._compacted, None
            self.is_compacting = False
        grown = self._total_bytes - self._base_total_bytes
        if self.is_compacting or grown < min(self._base.size_bytes + SMALL_BYTES, MAX_BEHIND_BYTES // 2):
            return None
        content, end, total_bytes, self.is_compacting = self.content(), self.end, self._total_bytes, True

        def compact() -> None:
            self._compacted = netted(changes_in(content)), end, total_bytes

        return compact

    def trim(self) -> list[Value]:
        """Drops what nobody needs. Returns the readers that are too far behind to wait for."""
        places = {name: each.position for name, each in self.readers.items() if each.position is not None}
        behind = [
            name
            for name, place in places.items()
            if place < self.end and self._entries[-1][1] - self._entries[place - self._start][1] > MAX_BEHIND_BYTES
        ]
        for name in behind:
            del self.readers[name], places[name]
        for _ in range(min([self._base_end, *places.values()]) - self._start):
            self._entries.popleft()
            self._start += 1
        return behind

    def next_part(self, reader: _Reader) -> Row | None:
        """The record `part` of watches.olg, if the reader has room and there is news."""
        if self.heading is None or not reader.is_ready:
            return None
        is_first = reader.position is None
        if reader.ahead is None:
            now = self.end, self.heading, self.missed
            if (reader.position, reader.heading, reader.missed) == now and reader.next_mark is None:
                return None
            spools = (
                self._since(reader.position) if reader.position is not None else self.content() * reader.wants_result
            )
            if len(spools) > 1 and sum(spool.size_bytes for spool in spools) <= BATCH_BYTES:
                spools = [netted(changes_in(spools))]
            reader.batches = chain.from_iterable(spool.batches() for spool in spools)
            reader.position, reader.heading, reader.missed = now
            reader.mark, reader.next_mark = reader.next_mark, None
        batch = reader.ahead or next(reader.batches, _NOTHING)
        reader.ahead, reader.is_ready = next(reader.batches, None), False
        is_last = reader.ahead is None
        return *reader.heading, batch, is_first, is_last, reader.missed, reader.mark if is_last else None


class AllJournals(dict[Value, Journal]):
    def __missing__(self, name: Value) -> Journal:
        return self.setdefault(name, Journal())


@function
def f_changes(batch: bytes) -> list[Any]:
    return sorted([(diff, unpack(row)) for diff, row in unpack(batch)], key=lambda change: change[0] > 0)


@element
class Journals:
    def __init__(self, context: Context) -> None:
        self._context, self._address, self._journals = context, context.address, context.shared(AllJournals)

    def __call__(self, event: Fact) -> Iterator[Fact]:
        _, name, *fields = event.fields
        if event.name == "dropJournal":
            self._journals.pop(name, None)
        elif event.name == "takeUpdate":
            yield from self._take(name, *fields)
        elif event.name == "openReader":
            self._journals[name].readers.setdefault(fields[0], _Reader(bool(fields[1]))).note(fields[2])
            yield from self._send(name, [fields[0]])
        elif (journal := self._journals.get(name)) is None:
            return
        elif event.name == "journalGrew":
            yield from self._grew(name, journal)
        elif event.name == "compared":
            yield from self._finish(name, journal)
        elif event.name == "closeReader":
            journal.readers.pop(fields[0], None)
        elif reader := journal.readers.get(fields[0]):
            reader.is_ready = True
            yield from self._send(name, [fields[0]])

    def _send(self, name: Value, readers: Sequence[Value]) -> Iterator[Fact]:
        journal = self._journals[name]
        for reader in readers:
            if part := journal.next_part(journal.readers[reader]):
                yield Fact("journalPart", (self._address, name, reader, part))

    def _grew(self, name: Value, journal: Journal) -> Iterator[Fact]:
        yield from self._send(name, list(journal.readers))
        if compact := journal.compaction():
            self._context.background(lambda _: compact())
        yield from (Fact("readerDropped", (self._address, name, reader, _TOO_SLOW)) for reader in journal.trim())

    def _take(self, name: Value, ticket: Value, part: Row) -> Iterator[Fact]:
        journal, (*heading, batch, is_first, is_last, missed, mark) = self._journals[name], part
        if is_first:
            journal.update = _Update(is_whole_result=True)
        update = journal.update
        if batch != _NOTHING:
            update.arrived.add(batch)
        if not is_last:
            yield Fact("tookUpdate", (self._address, name, ticket, None))
            return
        update.ending, old = (ticket, tuple(heading), missed, mark), journal.content() if update.is_whole_result else []
        old_bytes = sum(spool.size_bytes for spool in old)

        def compare(_: object = None) -> list[Fact]:
            update.changes = difference(old, update.arrived) if old_bytes else update.arrived
            return [Fact("compared", (self._address, name))]

        if old_bytes and old_bytes + update.arrived.size_bytes > SMALL_BYTES:
            self._context.background(compare)
        else:
            compare()
            yield from self._finish(name, journal)

    def _finish(self, name: Value, journal: Journal) -> Iterator[Fact]:
        if journal.update.changes is None:  # It has started again meanwhile.
            return
        ticket, heading, missed, mark = journal.update.ending
        if heading != journal.heading:
            yield from [Fact("readerDropped", (self._address, name, reader, _RESHAPED)) for reader in journal.readers]
            journal.readers.clear()
        journal.append(journal.update.changes)
        journal.heading, journal.missed, journal.update = heading, missed, _Update()
        yield from self._grew(name, journal)
        yield Fact("tookUpdate", (self._address, name, ticket, mark))
