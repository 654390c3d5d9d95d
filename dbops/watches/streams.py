"""One cut of a stream, as a statement: read what has changed, and add what that does to the result to its journal."""

import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from dbops.placement.catalog import Group
from dbops.planning.plans import values_of
from dbops.sql import selects, statements
from dbops.sql.analysis import Statement, analyse
from dbops.sql.errors import SqlError, as_sql_error
from dbops.sql.needs import SHARED, Attempt, Fetch, Inspect, Lock, Read, Steps, Survey, Work, diverted
from dbops.sql.schema import LOCAL
from dbops.sql.spool import Spool
from dbops.sql.text import Bindings, first_word
from dbops.storage.packing import pack, unpack
from dbops.watches import taps
from dbops.watches.bags import changes_in, netted
from dbops.watches.journals import SMALL_BYTES, AllJournals, Journal
from dbops.watches.mirrors import Follower, Mirror
from dbops.watches.parents import narrowing
from dbops.watches.registry import Running, Stream
from dbops.watches.shapes import Shape, shape_of_watch
from elements.values import ID, Fact, Row

_MAX_CANDIDATES = 50


def cut(attempt: Attempt, key: ID, spec: Row) -> Steps[Row | None]:
    """Returns the Spec of a stream that it must now subscribe to, if any."""
    text, packed, every = spec
    (bindings,), journal = unpack(packed), attempt.shared(AllJournals)[Fact("db::result", (key,))]
    if first_word(text)[0] not in ("SELECT", "WITH", "VALUES"):
        raise SqlError("only a SELECT can be watched")
    statement = yield from statements.prepare(attempt, text)
    shape, values = statement.derived(shape_of_watch), values_of(attempt, statement, bindings)
    stream, attempt.is_query = attempt.shared(Running).setdefault(key, Stream(spec)), True
    names = statement.derived(selects.names_of)
    tables = [table.id for table in statement.tables]
    if stream.names is not None and (names != stream.names or tables != stream.tables):
        raise SqlError(
            "the schema has changed, and the query no longer has the same tables and columns", "OperationalError"
        )
    basis = statement.texts, [use.feed(values) for use in shape.uses]
    if basis != stream.basis:
        if stream.parent:
            raise SqlError("the schema has changed under the query", "OperationalError")
        parent = (yield from _parent(attempt, shape, values)) if shape.select and stream.basis is None else None
        stream.restart(names, tables, basis, bool(shape.select))
        if parent:
            stream.parent, shape, stream.picks = parent
        if shape.uses:
            stream.mirror = _guarded(
                lambda: Follower(statement, shape, values) if shape.select else Mirror(statement, shape)
            )
        if parent:
            return stream.parent
    is_due = every is not None and attempt.now >= stream.ran_at + every * 0.9
    if stream.parent:
        yield from _from_parent(stream, journal)
    else:
        yield from _Cut(attempt, key, stream, journal, statement, bindings).run(is_due=is_due)
    return None


def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (sqlite3.Error, OverflowError) as error:
        raise as_sql_error(error) from None


def _parent(attempt: Attempt, shape: Shape, values: Sequence[Any]) -> Steps[tuple[Row, Shape, list[int]] | None]:
    if any(use.table.placement == LOCAL for use in shape.uses):
        return None
    running = yield Inspect("_p2_parents")
    wanted = sorted(use.table.id for use in shape.uses)
    for spec in islice((spec for spec, tables in running if sorted(tables) == wanted), _MAX_CANDIDATES):
        try:
            other = analyse(attempt, spec[0])
            found = narrowing(
                shape, values, other.derived(shape_of_watch), values_of(attempt, other, unpack(spec[1])[0])
            )
        except SqlError:
            continue
        if found:
            return spec, *found
    return None


def _work(size_bytes: int, call: Callable[[], Any]) -> Steps[Any]:
    return (yield Work(lambda: _guarded(call))) if size_bytes > SMALL_BYTES // 8 else _guarded(call)


def _followed(follower: Follower, old: Sequence[Spool]) -> Spool:
    """The changes of the result, once the mirror has those of the tables."""
    follower.settle()
    output, follower.output = follower.output, Spool()
    return netted(chain(changes_in(old, -1), changes_in([output])))


def _from_parent(stream: Stream, journal: Journal) -> Steps[None]:
    arrived, stream.arrived = stream.arrived, []
    follower = stream.mirror
    assert isinstance(follower, Follower)

    def apply() -> Spool:
        changes = changes_in(arrived)
        while some := list(islice(changes, 2000)):
            rows = [(diff, [values[at] for at in stream.picks]) for diff, row in some for values in [unpack(row)]]
            for sign in 1, -1:
                follower.take(sign, [row for diff, row in rows for _ in range(diff * sign)])
        return _followed(follower, ())

    if arrived:
        journal.append((yield from _work(sum(each.size_bytes for each in arrived), apply)))
        journal.names = stream.names


@dataclass
class _Cut:
    attempt: Attempt
    key: ID
    stream: Stream
    journal: Journal
    statement: Statement
    bindings: Bindings
    _headers: dict[Any, taps.Header] = field(default_factory=dict)  # By source: a fragment, or a member's address.
    _images: Spool = field(default_factory=Spool)
    _silent: list[str] = field(default_factory=list)

    def run(self, *, is_due: bool) -> Steps[None]:
        stream, journal = self.stream, self.journal
        yield from self._read()
        kept = {*self._headers, *self._silent}
        gone = [source for source in stream.places if source not in kept]
        has_changed = bool(gone) or any(each.is_reset or each.has_changed for each in self._headers.values())
        is_new, changes, missed = stream.is_new, Spool(), list(self._silent)
        size_bytes = self._images.size_bytes + SMALL_BYTES * (
            is_new or any(each.is_reset for each in self._headers.values())
        )
        if isinstance(stream.mirror, Follower):
            old = journal.content() if is_new else ()
            if has_changed or is_new:
                changes = yield from _work(size_bytes, lambda: _followed(self._apply(gone), old))
        elif has_changed or is_due or is_new or self.statement.system_tables:
            changes = yield from self._run_again(gone)
        for source in gone:
            del stream.places[source]
        stream.places |= {source: header.place for source, header in self._headers.items()}
        stream.is_new, journal.names, journal.missed = False, stream.names, tuple(missed)
        journal.append(changes)

    def _take(self, batch: bytes) -> None:
        source, feed, payload = unpack(batch)
        if feed is None:
            self._headers[source] = taps.Header(*payload)
        else:
            self._images.add(batch)

    def _read(self) -> Steps[None]:
        attempt, stream, shape = self.attempt, self.stream, self.statement.derived(shape_of_watch)
        values = values_of(attempt, self.statement, self.bindings)
        feeds: dict[Group | None, list[taps.Feed | None]] = {}  # None stands for the members' own rows.
        tables: dict[Group | None, set[int]] = {}
        for number, table in enumerate([use.table for use in shape.uses] or self.statement.tables):
            use = shape.uses[number] if shape.uses else None
            reached = (
                use.reach.places(attempt.catalog, [values])
                if use and use.reach
                else attempt.catalog.fragments_of(table)
            )
            for group in [None] if table.placement == LOCAL else reached:
                tables.setdefault(group, set()).add(table.id)
                if use:
                    feeds.setdefault(group, [None] * len(shape.uses))[number] = stream.basis[1][number]

        def scan(group: Group | None) -> bytes:
            places = [
                place
                for source, place in stream.places.items()
                if source == group or (group is None and isinstance(source, str))
            ]
            return pack(
                taps.Wanted(taps.KIND, self.key.to_bytes(20), feeds.get(group, ()), places, sorted(tables[group]))
            )

        if None in tables:
            self._silent = yield Survey(scan(None), self._take)
        groups = [group for group in tables if group is not None]
        locks = {group: [Lock(table.to_bytes(4), SHARED) for table in sorted(tables[group])] for group in groups}
        if groups:
            # Even one fragment keeps its lock until its snapshot is pinned, or that could run ahead of its tap.
            yield Fetch([Read(group, locks[group], scan(group), self._take) for group in groups], is_last=False)
            yield Fetch([], is_last=True)

    def _apply(self, gone: Sequence[Any]) -> Any:
        mirror = self.stream.mirror
        assert mirror
        for source in [*gone, *(source for source, header in self._headers.items() if header.is_reset)]:
            mirror.forget(source)
        for source, feed, images in map(unpack, self._images.batches()):
            if self.attempt.is_cancelled:
                raise SqlError("interrupted", "OperationalError")
            mirror.put(feed, source, unpack(images))
        return mirror

    def _run_again(self, gone: Sequence[Any]) -> Steps[Spool]:
        attempt, mirror, result, old = self.attempt, self.stream.mirror, Spool(), self.journal.content()

        def add(rows: Sequence[Any]) -> None:
            result.add(pack([(1, pack(row)) for row in rows]))

        def difference() -> Spool:
            if mirror:
                self._apply(gone)
                mirror.database.set_progress_handler(lambda: attempt.is_cancelled, 500_000)
                rows = mirror.rows(self.bindings, attempt.now, seed)
                while some := rows.fetchmany(2000):
                    add(some)
            return netted(chain(changes_in(old, -1), changes_in([result])))

        seed = attempt.random.getrandbits(62)
        if not mirror:
            yield from diverted(selects.run(attempt, self.statement, self.bindings), add)
        size_bytes = SMALL_BYTES if mirror else sum(each.size_bytes for each in [*old, result])
        changes: Spool = yield from _work(size_bytes, difference)
        self.stream.ran_at = attempt.now
        return changes
