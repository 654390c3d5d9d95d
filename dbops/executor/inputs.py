"""Gathering a statement's input on the node that was asked."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from operator import itemgetter
from typing import Any

from dbops.executor import reads, searches, walks
from dbops.executor.cached_tables import CachedTables, Visit
from dbops.executor.counters import Ledger
from dbops.executor.counts import counts_of
from dbops.executor.row_images import Fetched
from dbops.executor.scratch import Scratch
from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.needs import EXCLUSIVE, SHARED, Attempt, Fetch, Found, Inspect, Lock, Nested, Read, Sink, Steps
from dbops.model.packing import pack, unpack
from dbops.model.schema import LOCAL, REPLICATED, Table
from dbops.model.system_tables import COLUMNS
from dbops.planner.accesses import Access, accesses
from dbops.planner.analysis import Statement
from dbops.planner.itineraries import Itinerary, Lead, Stop, identity_of, itinerary_for, plain
from dbops.planner.loops import indexes_for
from dbops.planner.plans import reads_counts, values_of
from dbops.planner.statistics import Statistics
from dbops.syntax.mirrors import SEQUENCES
from dbops.syntax.text import Bindings
from elements.values import Fact

_UNINDEXED_ROWS = 200  # Loops over so few are quicker than making an index.


class Overrun(Exception):
    """An itinerary that was chosen for being short has turned out long."""


def fill(
    attempt: Attempt,
    statement: Statement,
    parameter_sets: Sequence[Bindings],
    scratch: Scratch,
    target_sink: Sink | None = None,
    itinerary: Itinerary | None = None,
) -> Steps[Fetched]:
    """Load into `scratch` all that the statement reads, with any of these parameters.

    If it reads its target, those rows go to `target_sink` instead, as they are stored, under exclusive locks. Of a
    LOCAL target, they are only this node's. A statement with a target must go on to a Commit.
    Given an `itinerary`, it may raise Overrun.
    """
    planned = statement.derived(accesses)
    is_narrowed = any(access.tops or reach.conditions for access in planned for reach in access.reaches)
    value_sets = [values_of(attempt, statement, bindings) for bindings in parameter_sets] if is_narrowed else [()]
    budget = itinerary.budget if itinerary else inf
    if itinerary is None:
        is_single = len(parameter_sets) == 1
        itinerary = (yield from itinerary_for(attempt, statement, value_sets[0])) if is_single else plain(statement)
    gathering = _Gathering(attempt, scratch, budget, reads_once=len(itinerary.stops) == 1 and not statement.target)
    for stop in itinerary.stops:
        if target_sink and stop.access.table is statement.target:
            yield from gathering.stop_at(stop, value_sets, target_sink, EXCLUSIVE)
        else:
            yield from gathering.stop_at(stop, value_sets, scratch.sink(stop.access.insert), SHARED)
    for name in statement.system_tables:
        if name == SEQUENCES:
            scratch.load(f"INSERT INTO {name} VALUES (?, ?)", (yield from Ledger.of(attempt).sequences()))
            continue
        rows = yield Nested(Fact("db::listRuns", ())) if name == "p2_jobs" else Inspect(name)
        scratch.load(f"INSERT INTO {name} VALUES ({', '.join('?' * len(COLUMNS[name]))})", rows)
    if statement.derived(reads_counts):
        counts_of(scratch.connection).show(attempt.options)
    if statement.reads_schema:
        scratch.show_schema()
    yield from gathering.finish(is_last=statement.target is None)
    attempt.shared(Statistics).notice(statement.tables, gathering.found)
    if scratch.loaded[0] > _UNINDEXED_ROWS:
        for sql in statement.derived(indexes_for):
            scratch.prepare_later(sql)
    return gathering.fetched


class _Gathering:
    """Reads wait, to go out together, until one needs the rows of another."""

    def __init__(self, attempt: Attempt, scratch: Scratch, budget: float, *, reads_once: bool) -> None:
        """`reads_once`: the statement is a query that needs only one stop."""
        self._attempt, self._scratch, self._reads_once = attempt, scratch, reads_once
        self._budget, self.fetched = budget, Fetched()
        self._reads: list[Read] = []
        self._waiting: list[Table] = []
        self._visits: list[Visit] = []
        self.found: dict[Group, Found] = {}
        self._holds_locks = False
        self._seen: dict[Table, set[Any]] = {}
        self._whole: set[Table] = set()  # One use has fetched all their rows.
        self._asked: dict[tuple[int, ...], set[bytes]] = {}  # By a lead's subject.

    def stop_at(self, stop: Stop, value_sets: Sequence[Sequence[Any]], sink: Sink, mode: int) -> Steps[None]:
        access, lead = stop.access, stop.lead
        if access.table in self._whole:
            return
        if stop.is_shared:
            places = [list(access.columns).index(at) for at in identity_of(access.table)]
            sink = partial(_give_unseen, self._seen.setdefault(access.table, set()), itemgetter(*places), sink)
        if lead:
            if lead.table in self._waiting:
                yield from self._fetch(is_last=False)
            sql, values = f"{lead.query.sql} LIMIT {stop.most_keys + 1}", lead.query.values(value_sets[0])
            found = yield from self._scratch.evaluate(lambda: self._scratch.connection.execute(sql, values).fetchall())
            if not found:
                return
            is_led = len(found) <= stop.most_keys
            if self._budget < (len(found) * stop.price if is_led else stop.cost_alone):
                raise Overrun
            if is_led:
                if stop.is_shared and not (found := self._unasked(lead, found)):
                    return
                access, value_sets = lead.given(value_sets[0], found)
        if stop.counts:
            yield from self._walk(stop, value_sets[0], sink)
        else:
            yield from self._add(access, value_sets, sink, mode)
            if stop.is_shared and not any(reach.conditions for reach in access.reaches):
                self._whole.add(access.table)

    def _unasked(self, lead: Lead, found: list[Any]) -> list[Any]:
        """Without the values whose rows another use of the table has fetched. Packed, 1 differs from 1.0."""
        asked = self._asked.setdefault(lead.subject, set())
        new = {packed: row for row in found if (packed := pack(row)) not in asked}
        asked.update(new if lead.takes_all else ())
        return list(new.values())

    def _walk(self, stop: Stop, values: Sequence[Any], sink: Sink) -> Steps[None]:
        rows: walks.Rows = {}
        for top, count in zip(stop.access.first_rows, stop.counts, strict=True):
            walk = walks.Walk(self._attempt, stop.access, top, values, count)
            rows |= yield from walk.rows(is_last=self._reads_once and len(stop.counts) == 1)
            self.found |= walk.found
            self._holds_locks |= walk.holds_locks
            if top.is_tentative and walk.is_cut:
                self.fetched.limit = top.counts(values)[0]
        yield from walks.give(stop.access, rows, sink)

    def _add(self, access: Access, value_sets: Sequence[Sequence[Any]], sink: Sink, mode: int) -> Steps[None]:
        attempt, table, is_target = self._attempt, access.table, mode == EXCLUSIVE
        self._holds_locks |= bool(access.search)
        if table.placement == LOCAL and not is_target:
            missed = yield from reads.ask(attempt, reads.survey(attempt, access, value_sets, sink))
            self.fetched.missed += [address for address in missed if address not in self.fetched.missed]
        elif (
            places := (yield from searches.locate(attempt, access, value_sets, None if is_target else sink))
        ) is not None:
            self._reads += reads.lookups(attempt, access, places, sink, mode)
            if is_target:
                self.fetched.target_keys.update(key for place in places.values() for key in place.prefixes or ())
        elif table.placement == REPLICATED and not is_target and (visit := self._visit(access)):
            self._visits.append(visit)
            self._reads.append(visit.read)
        else:
            scans = reads.scans(attempt, access, value_sets, sink, mode)
            self._reads += scans
            if is_target and access.query_for(value_sets) is access.unfiltered:
                whole = Lock(keys.lock_prefix(table), EXCLUSIVE)
                self.fetched.target_groups = {read.group for read in scans if whole in read.locks}
        self._waiting.append(table)

    def _visit(self, access: Access) -> Visit | None:
        if reads.is_written(self._attempt, access.table):
            return None
        return self._attempt.shared(CachedTables).visit(self._attempt.catalog, access, self._scratch)

    def _fetch(self, *, is_last: bool) -> Steps[None]:
        self.found |= yield Fetch(self._reads, is_last)
        for visit in self._visits:
            visit.finish(self.found[visit.read.group].version)
        self._reads, self._waiting, self._visits, self._holds_locks = [], [], [], True

    def finish(self, *, is_last: bool) -> Steps[None]:
        if self._reads or (self._holds_locks and is_last):
            yield from self._fetch(is_last=is_last)


def _give_unseen(seen: set[Any], identity: Callable[[Any], Any], sink: Sink, batch: bytes) -> None:
    if rows := [row for row in unpack(batch) if identity(row) not in seen]:
        seen.update(map(identity, rows))
        sink(pack(rows))
