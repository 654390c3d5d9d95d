"""One cut of a standing query, as a statement: read what has changed, and add the result's change to its journal."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from dbops.executor import selects
from dbops.model.brief import LINEAR, budget_for
from dbops.model.catalog import Group
from dbops.model.errors import SqlError, as_sql_error
from dbops.model.needs import SHARED, Attempt, Fetch, Inspect, Lock, Read, Restart, Steps, Survey, Work, diverted
from dbops.model.packing import pack, unpack
from dbops.model.requests import request
from dbops.model.schema import LOCAL
from dbops.planner.analysis import Statement
from dbops.planner.plans import values_of
from dbops.planner.preparing import analyse, prepare
from dbops.storage.scans import Scan, stoppable
from dbops.storage.spool import Spool
from dbops.syntax.statement import parse
from dbops.syntax.text import Bindings
from dbops.watches.bags import changes_in, difference
from dbops.watches.feeds import Feed
from dbops.watches.journals import SMALL_BYTES, AllJournals
from dbops.watches.mirrors import Follower, Mirror
from dbops.watches.parents import narrowing
from dbops.watches.shapes import Shape, shape_of_watch
from dbops.watches.standing import Running, StandingQuery, f_queryKey
from dbops.watches.taps import Changes, Header
from elements.state.sqlite import ERRORS
from elements.values import ID, Fact, Row

_MAX_CANDIDATES = 50
_NO_ROWS = Scan([], "SELECT 1 WHERE 0")


@request("db::cut", "a cut of the watch {1[0]}")
def cut(attempt: Attempt, key: ID, spec: Row) -> Steps[Row | None]:
    """Returns the Spec of the standing query that it feeds from, if any."""
    text, packed, _ = spec
    if (word := parse(text).verb) not in ("SELECT", "WITH", "VALUES"):
        raise SqlError(f"only a SELECT can be watched{f', not {word:.40}' * bool(word)}")
    statement = yield from prepare(attempt, text)
    return (yield from _Cut(attempt, key, spec, statement, unpack(packed)[0]).run())


def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except ERRORS as error:
        raise as_sql_error(error) from None


def _is_cheap_for_each_row(statement: Statement) -> bool:
    """A join may meet any number of rows, of any size."""
    return len(statement.derived(shape_of_watch).uses) < 2 and min(map(budget_for, statement.texts)) == LINEAR


def _work(size_bytes: int, call: Callable[[], Any]) -> Steps[Any]:
    return (yield Work(lambda: _guarded(call))) if size_bytes > SMALL_BYTES // 8 else _guarded(call)


class _Cut:
    def __init__(self, attempt: Attempt, key: ID, spec: Row, statement: Statement, bindings: Bindings) -> None:
        self.attempt, self.key, self.statement, self.bindings = attempt, key, statement, bindings
        self.shape, self.values = statement.derived(shape_of_watch), values_of(attempt, statement, bindings)
        self.journal, running = attempt.shared(AllJournals)[Fact("db::result", (key,))], attempt.shared(Running)
        if key not in running or running[key].journal is not self.journal:  # An earlier one may have failed to end.
            running[key] = StandingQuery(spec, self.journal)
        self.standing = running[key]
        self._headers: dict[Any, Header] = {}  # By source: a fragment, or a member's address.
        self._images, self._silent, attempt.is_query = Spool(), list[str](), True

    def run(self) -> Steps[Row | None]:
        statement, standing, shape, values = self.statement, self.standing, self.shape, self.values
        tables = tuple([table.id for table in statement.tables])
        heading = tuple(statement.derived(selects.names_of)), tables
        basis = statement.texts, [use.feed(values) for use in shape.uses] or self.attempt.catalog.schema.version
        if basis != standing.basis:
            parent = (yield from self._find_parent()) if shape.select and standing.basis is None else None
            standing.restart(tables, basis, bool(shape.select))
            if parent:
                standing.parent, shape, standing.picks = parent
            if shape.uses:
                standing.mirror = _guarded(
                    lambda: Follower(statement, shape, values) if shape.select else Mirror(statement, shape)
                )
        if standing.arrived or not standing.parent:
            self.journal.append((yield from self._from_parent() if standing.parent else self._from_tables()))
            self.journal.heading = heading
        return standing.parent

    def _find_parent(self) -> Steps[tuple[Row, Shape, list[int]] | None]:
        if any(use.table.placement == LOCAL for use in self.shape.uses):
            return None
        running = yield Inspect("_p2_parents")
        ours, wanted = (self.shape, self.values), sorted(use.table.id for use in self.shape.uses)
        for spec in islice((spec for spec, tables in running if sorted(tables) == wanted), _MAX_CANDIDATES):
            try:
                other = analyse(self.attempt, spec[0])
                theirs = other.derived(shape_of_watch), values_of(self.attempt, other, unpack(spec[1])[0])
            except SqlError:
                continue
            if not set(other.texts[1:]) <= set(self.statement.texts):  # It would miss a change of that one's views.
                continue
            # One that moves runs twice for a while. Of equal queries the lower key feeds, so none feeds itself.
            if narrowing(*theirs, *ours) and (f_queryKey(spec) or 0) >= self.key:
                continue
            if found := narrowing(*ours, *theirs):
                return spec, *found
        return None

    def _from_parent(self) -> Steps[Spool]:
        arrived, self.standing.arrived = self.standing.arrived, []
        follower, picks = self.standing.mirror, self.standing.picks
        assert isinstance(follower, Follower)

        def apply() -> Spool:
            changes = changes_in(arrived)
            while some := list(islice(changes, 2000)):
                rows = [(diff, [values[at] for at in picks]) for diff, row in some for values in [unpack(row)]]
                for sign in 1, -1:
                    follower.take(sign, [row for diff, row in rows for _ in range(diff * sign)])
            return follower.settle(())

        is_long = not self.statement.derived(_is_cheap_for_each_row)
        return _work(sum(each.size_bytes for each in arrived) + SMALL_BYTES * is_long, apply)

    def _from_tables(self) -> Steps[Spool]:
        standing, journal = self.standing, self.journal
        yield from self._read()
        kept = {*self._headers, *self._silent}
        gone = [source for source in standing.places if source not in kept]
        is_reset = any(each.is_reset for each in self._headers.values())
        has_changed = bool(gone) or is_reset or any(each.has_changed for each in self._headers.values())
        is_new, changes = standing.is_new, Spool()
        is_long = is_new or is_reset or bool(gone) or not self.statement.derived(_is_cheap_for_each_row)
        size_bytes = self._images.size_bytes + SMALL_BYTES * is_long
        if isinstance(standing.mirror, Follower):
            old = journal.content() if is_new else ()
            if has_changed or is_new:
                changes = yield from _work(size_bytes, lambda: self._apply(gone).settle(old))
        elif has_changed or is_new or standing.due_at > standing.ran_at or self.statement.system_tables:
            changes = yield from self._run_again(gone)
        for source in gone:
            del standing.places[source]
        standing.places |= {source: header.place for source, header in self._headers.items()}
        standing.is_new, standing.was_reset, journal.missed = False, is_reset, tuple(self._silent)
        return changes

    def _take(self, batch: bytes) -> None:
        source, feed, payload = unpack(batch)
        if feed is None:
            self._headers[source] = Header(*payload)
        else:
            self._images.add(batch)

    def _read(self) -> Steps[None]:
        attempt, standing, shape = self.attempt, self.standing, self.shape
        feeds: dict[Group | None, list[Feed | None]] = {}  # None stands for the members' own rows.
        tables: dict[Group | None, set[int]] = {}
        for number, table in enumerate([use.table for use in shape.uses] or self.statement.tables):
            use = shape.uses[number] if shape.uses else None
            reached = (
                use.reach.places(attempt.catalog, [self.values])
                if use and use.reach
                else attempt.catalog.fragments_of(table)
            )
            for group in [None] if table.placement == LOCAL else reached:
                tables.setdefault(group, set()).add(table.id)
                if use:
                    feeds.setdefault(group, [None] * len(shape.uses))[number] = standing.basis[1][number]

        def scan(group: Group | None) -> Changes:
            places = [
                place
                for source, place in standing.places.items()
                if source == group or (group is None and isinstance(source, str))
            ]
            is_exact = group is not None and not standing.was_reset
            return Changes(self.key.to_bytes(20), feeds.get(group, ()), places, sorted(tables[group]), is_exact)

        groups = [group for group in tables if group is not None]
        locks = {group: [Lock(table.to_bytes(4), SHARED) for table in sorted(tables[group])] for group in groups}
        if attempt.setback in ("stuck", "doubt"):
            for group in groups:  # A read of one fragment waits without holding a lock.
                yield Fetch([Read(group, locks[group], _NO_ROWS, self._take, is_small=True)], is_last=True)
            yield Restart("waited")  # Or the wait would count as a sign that this node is overloaded.
        if None in tables:
            self._silent = yield Survey(scan(None), self._take)
        if groups:
            yield Fetch([Read(group, locks[group], scan(group), self._take) for group in groups], is_last=True)

    def _apply(self, gone: Sequence[Any]) -> Any:
        mirror = self.standing.mirror
        for source in [*gone, *(source for source, header in self._headers.items() if header.is_reset)]:
            mirror.forget(source)
        for source, feed, images in map(unpack, self._images.batches()):
            if self.attempt.is_cancelled:
                raise SqlError("interrupted", "OperationalError")
            mirror.put(feed, source, unpack(images))
        return mirror

    def _run_again(self, gone: Sequence[Any]) -> Steps[Spool]:
        attempt, mirror, result, old = self.attempt, self.standing.mirror, Spool(), self.journal.content()

        def add(rows: Sequence[Any]) -> None:
            result.add(pack([(1, pack(row)) for row in rows]))

        def compare() -> Spool:
            if mirror:
                self._apply(gone)
                with stoppable(mirror.database, lambda: attempt.is_cancelled):
                    rows = mirror.rows(self.bindings, attempt.now, seed)
                    while some := list(islice(rows, 2000)):
                        add(some)
            return difference(old, result)

        seed = attempt.random.getrandbits(62)
        if not mirror:
            done = yield from diverted(selects.run(attempt, self.statement, self.bindings), add)
            if done.missed:  # With no copy of a silent member's rows, the whole result stays as it was.
                self._silent, self.standing.due_at = list(done.missed), attempt.clock()
                if not self.standing.is_new:
                    return Spool()
        size_bytes = SMALL_BYTES if mirror else sum(each.size_bytes for each in [*old, result])
        changes: Spool = yield from _work(size_bytes, compare)
        self.standing.ran_at = attempt.started
        return changes
