"""The gateway's way through a plan's sections.

Sections that only read stored rows and send them here are ordinary reads. Any other plan is an execution: it pins one
consistent cut, and then runs each section at its own sites, once its inputs have been sent.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from dbops.executor import reads
from dbops.executor.executions import MAX_KEPT_BYTES, Executions, Pin
from dbops.executor.insertions import Insertion
from dbops.executor.tasks import EVERY_SITE, Assignment, Feed, Report, Routing, Site, Task, total
from dbops.executor.waves import f_compact
from dbops.model.catalog import Group
from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.keys import calculate
from dbops.model.needs import (
    SHARED,
    Attempt,
    Dismiss,
    Enlist,
    Fetch,
    Found,
    Lock,
    Perform,
    PinCut,
    Read,
    Steps,
    Survey,
    Suspects,
)
from dbops.model.packing import length, pack, unpack
from dbops.model.schema import REPLICATED, Table, alone
from dbops.planner import statistics
from dbops.planner.expressions import written
from dbops.planner.plans import Plan, borrowable
from dbops.planner.pruning import groups_of, members_of, order_of_visits
from dbops.planner.reach import Place, is_few, lock_keys
from dbops.planner.relations import COPY, FRAGMENTS, GATEWAY, HASHED, MEMBERS, ROUTE, Section, Stored
from dbops.storage.scans import Input, Scan
from dbops.storage.spool import Spool
from dbops.syntax.text import Query
from elements.state.sqlite import ERRORS

_MAX_REMEMBERED = 256
_NO_REPORT = Report(0, 0, 0, 0, (), nodes=0)


class _Delivered(OrderedDict[bytes, frozenset[str]]):
    """Which nodes should still have which rows of a REPLICATED table."""


class Tally(NamedTuple):
    """For EXPLAIN ANALYZE."""

    rows: int
    messages: int  # Those that carry rows.
    size_bytes: int
    seconds: float


class Driver:
    """Runs one plan, with one set of parameters: `pin`, then `bring` or `deliver`."""

    def __init__(self, attempt: Attempt, plan: Plan, values: Sequence[Any]) -> None:
        self._attempt, self.plan, self._values = attempt, plan, values
        self.number = attempt.next_execution() if plan.needs_execution else 0
        self.gathered = Tally(0, 0, 0, 0)
        self.missed: dict[str, None] = {}  # Members that did not answer for a LOCAL table.
        self._needed = {
            section: groups_of(attempt.catalog, section, values)
            for section in plan.sections
            if section.home.kind == FRAGMENTS
        }
        self._found: dict[Group, Found] = {}
        self._reported: dict[Section, Tally] = {}
        self._read: dict[Section, tuple[Spool, int | None, float]] = {}  # With its messages and seconds.
        self._sites: dict[Section, list[tuple[str, Site]]] = {}
        self._feeds: dict[Section, Feed] = {}
        self._counts: dict[Section, dict[tuple[str, int], int]] = {}  # Of batches, by address and site.

    def pin(self, *, is_last: bool, more: dict[Group, list[Lock]] | None = None) -> Steps[bool]:
        """Begins the execution, if the plan needs one. Returns whether the plan's statistics still hold."""
        if not self.number:
            return True
        locks = dict(more or {})
        for groups in self._needed.values():
            for group, needed in groups.items():
                locks[group] = [*locks.get(group, ()), *_locks_for(needed)]
        attempt = self._attempt
        is_alone = is_last and attempt.is_query and not attempt.written and attempt.options.reads != "stale"
        if is_alone and len(locks) > 1 and (cut := (yield PinCut(self.number, locks))) is not None:
            self._found = {group: Found(*found) for group, *found in cut}
            if self._found.keys() != locks.keys():
                raise SqlError("a cut was taken before all its fragments had answered", "InternalError")
        elif locks:
            pins = [Read(group, each, Pin(self.number), lambda _: None) for group, each in locks.items()]
            self._found = yield Fetch(pins, is_last)
            yield Enlist(self.number, [each.address for each in self._found.values()])
        return not statistics.notice(self.plan.samples, self._found)

    def bring(self, *, is_last: bool) -> Steps[dict[Section, Spool]]:
        """The rows that the ending needs."""
        if self.number:
            yield from self._run({})
            spools = yield from self._collect(self.plan.last_inputs)
            yield Dismiss(self.number)
            return spools
        spools, wanted = {section: Spool() for section in self.plan.sections}, []
        for section, spool in spools.items():
            if section.home.kind == MEMBERS:
                yield from self._survey(section, spool)
                continue
            scan = self.plan.scan_of(section, self._values)
            for origin, (group, needed) in enumerate(self._needed[section].items()):
                sink, is_small = partial(spool.add, origin=origin), all(is_few(place) for _, place in needed)
                position = needed[0][1].position if needed else None
                wanted.append(Read(group, _locks_for(needed), scan, sink, is_small, position=position))
        if len(wanted) > 1 and len(spools) == 1 and (direction := order_of_visits(section, self._values)):
            yield from _until_enough(section, wanted[::direction], self._values, is_last)
        elif wanted:
            statistics.notice(self.plan.samples, (yield Fetch(wanted, is_last)))
        seconds = self._attempt.clock() - self._attempt.started
        self._read |= {section: (spools[section], None, seconds) for section in self._needed}
        return spools

    def deliver(self, insertion: Insertion) -> Steps[tuple[int, Sequence[int] | None, dict[Group, int]]]:
        """For a plan that is `delivered_to` a table. The execution then holds the rows at that table's leaders.

        Returns their slot and their origins, and the site of each group that has any.
        """
        last = self.plan.sections[-1]
        yield from self._run({last: insertion})
        sites = [each for each in self._receivers(last) if self._counts[last].get((each[0], each[1].index))]
        feed = self._feeds[last]
        yield from self._perform([self._work(sites, Task(0, None, [feed]), [last])])
        return feed.slot, feed.origins, {site.group: site.index for _, site in sites}

    def tally(self, section: Section) -> Tally:
        if section in self._reported:
            return self._reported[section]
        spool, messages, seconds = self._read[section]
        return Tally(sum(map(length, spool.batches())), messages or spool.count(None), spool.size_bytes, seconds)

    def _run(self, insertion: dict[Section, Insertion]) -> Steps[None]:
        """The rows of a section that has an `insertion` are to be inserted where they go."""
        plan, attempt = self.plan, self._attempt
        borrowed = yield from self._borrow()
        for section in plan.sections:
            self._sites[section] = self._sites_of(section, borrowed)
        known = {each.address for each in self._found.values()}  # Those have their parents already.
        others = [address for sites in self._sites.values() for address, _ in sites if address not in known]
        yield Enlist(self.number, [attempt.address, *others])
        delivered: _Delivered = attempt.shared(_Delivered)
        holders = {section: self._reuse(section, delivered) for section in plan.sections}
        while ready := [
            s for s in plan.sections if s not in self._counts and set(plan.inputs[s]) <= self._counts.keys()
        ]:
            if members := [section for section in ready if section.home.kind == MEMBERS]:
                yield from self._run_at_members(members[0], insertion.get(members[0]))
                continue
            started = attempt.clock()
            work = [
                self._work(self._sites[section], self._task(section, insertion.get(section)), plan.inputs[section])
                for section in ready
            ]
            for section, report in zip(ready, (yield from self._perform(work)), strict=True):
                self._record(section, report, started)
        for section, addresses in holders.items():
            digest = self._feeds[section].digest
            if digest and self._reported[section].size_bytes / max(len(addresses), 1) <= MAX_KEPT_BYTES / 2:
                delivered[digest] = addresses
        while len(delivered) > _MAX_REMEMBERED:
            delivered.popitem(last=False)

    def _collect(self, sections: Sequence[Section]) -> Steps[dict[Section, Spool]]:
        """What these sections sent to this node."""
        here = [(self._attempt.address, Site(0, None, 0))]
        yield from self._perform([self._work(here, Task(0, None, [self._feeds[each] for each in sections]), sections)])
        return {section: self._spool(section).only(self._feeds[section].origins) for section in sections}

    def _spool(self, section: Section) -> Spool:
        return self._attempt.shared(Executions)[self._attempt.execution(self.number)].spool(self.plan.slots[section])

    def _perform(self, work: Sequence[tuple[int, bytes, list[tuple[str, Assignment]]]]) -> Steps[list[Report]]:
        """A node that has not reported must never pass for one that had no rows."""
        answers = (yield Perform(self.number, [each for each in work if each[2]])) or {}
        reports = [Report(*answers.get(number, _NO_REPORT)) for number, _, _ in work]
        if [report.nodes for report in reports] != [len(parts) for _, _, parts in work]:
            raise SqlError("a section ended before all its nodes had reported", "InternalError")
        return reports

    def _borrow(self) -> Steps[list[str]]:
        """One node for each site of the symbolic home. Those that are known to be up come first."""
        attempt = self._attempt
        size = max((section.to.size for section in self.plan.sections if section.to.kind == HASHED), default=0)
        if not size:
            return []
        suspects = yield Suspects()
        others = [
            each for each in borrowable(attempt.catalog, [s.table for s in self.plan.samples]) if each not in suspects
        ]
        attempt.random.shuffle(others)
        known = [each.address for each in self._found.values()]
        addresses = list(dict.fromkeys([*known, *filter(None, others)])) or [attempt.address]
        return [addresses[index % len(addresses)] for index in range(size)]

    def _sites_of(self, section: Section, borrowed: list[str]) -> list[tuple[str, Site]]:
        home = section.home
        if home.table:
            return self._fragment_sites(home.table, list(self._needed[section]))
        addresses = borrowed if home.kind == HASHED else [] if home.kind == MEMBERS else [self._attempt.address]
        return [(address, Site(index, None, index)) for index, address in enumerate(addresses)]

    def _fragment_sites(self, table: Table, groups: Sequence[Group]) -> list[tuple[str, Site]]:
        indexes: dict[Group, int] = {group: at for at, group in enumerate(self._attempt.catalog.fragments_of(table))}
        return [(self._found[group].address, Site(indexes[group], group, at)) for at, group in enumerate(groups)]

    def _receivers(self, section: Section) -> list[tuple[str, Site]]:
        if section.to == GATEWAY or section.to.kind == MEMBERS:
            return [(self._attempt.address, Site(0, None, 0))]
        users = [each for each in self.plan.sections if section in self.plan.inputs[each]]
        if not users and section.to.table:
            return self._fragment_sites(section.to.table, self._attempt.catalog.fragments_of(section.to.table))
        return [site for user in users for site in self._sites[user]]

    def _routing(self, section: Section) -> Routing:
        slot, receivers = self.plan.slots[section], self._receivers(section)
        if section.how == COPY:
            return Routing(slot, COPY, list(dict.fromkeys(address for address, _ in receivers)))
        by_index = {site.index: address for address, site in receivers}
        routing = Routing(slot, section.how, [by_index.get(index) for index in range(section.to.size)])
        if section.how != ROUTE:
            return routing
        routing = routing._replace(columns=[list(section.variables).index(key) for key in section.keys])
        if (table := section.to.table) is None:
            return routing._replace(collations=[key.collation for key in section.keys])
        catalog = self._attempt.catalog
        starts = [catalog.fragments[group].start or b"" for group in catalog.fragments_of(table)]
        return routing._replace(schema=alone(table), starts=starts)

    def _reuse(self, section: Section, delivered: _Delivered) -> frozenset[str]:
        """Skips a section whose receivers have its rows. They are struck off until this statement has got through."""
        slot, table = self.plan.slots[section], section.home.table
        self._feeds[section] = Feed(slot, is_routed=section.how != COPY)
        is_copy = section.how == COPY and section.to.kind in (FRAGMENTS, HASHED) and not self.plan.inputs[section]
        if not (table and table.placement == REPLICATED and is_copy) or reads.is_written(self._attempt, table):
            return frozenset()
        (group,) = self._needed[section]
        scan = self.plan.scan_of(section, self._values)
        digest = blake2b(pack((group, self._found[group].version, scan)), digest_size=16).digest()
        wanted, holders = (
            frozenset(address for address, _ in self._receivers(section)),
            delivered.pop(digest, frozenset()),
        )
        self._feeds[section] = Feed(slot, False, digest=digest, is_kept=wanted <= holders)
        if wanted <= holders:
            self._counts[section], self._reported[section] = {}, Tally(0, 0, 0, 0)
        return wanted | holders

    def _task(self, section: Section, insertion: Insertion | None, carried: Sequence[Input] = ()) -> Task:
        feeds = [] if carried else [self._feeds[each] for each in self.plan.inputs[section]]
        scan = self.plan.scan_of(section, self._values, carried)
        snapshot = self.number if section.home.kind == MEMBERS else self._attempt.snapshot or self.number
        task = Task(self.plan.slots[section], scan, feeds, self._routing(section), snapshot, insertion)
        return task._replace(merge=self._merge(section), gateway=self._attempt.address if insertion else None)

    def _merge(self, section: Section) -> Scan | None:
        text = self.plan.merges.get(section)
        return Scan((), text.query.sql, [text.query.values(self._values)], text.inputs) if text else None

    def _work(
        self, where: Sequence[tuple[str, Site]], task: Task, inputs: Sequence[Section]
    ) -> tuple[int, bytes, list[tuple[str, Assignment]]]:
        by_node: dict[str, list[Site]] = {}
        for address, site in where:
            by_node.setdefault(address, []).append(site)
        assignments = []
        for address, sites in by_node.items():
            expected = [
                (self.plan.slots[section], index, count)
                for section in inputs
                for index in ([EVERY_SITE] if section.how == COPY else [site.index for site in sites])
                if (count := self._counts[section].get((address, index)))
            ]
            assignments.append((address, Assignment(sites, expected)))
        return task.number, f_compact(task), assignments

    def _record(self, section: Section, report: Report, started: float) -> None:
        self._counts[section] = {
            (address, EVERY_SITE if section.how == COPY else index): count
            for index, (address, count) in enumerate(zip(self._routing(section).addresses, report.counts, strict=False))
            if address
        }
        self._reported[section] = Tally(*report[1:4], self._attempt.clock() - started)

    def _run_at_members(self, section: Section, insertion: Insertion | None) -> Steps[None]:
        """Its inputs come here first, and go down the broadcast tree with it."""
        plan, started = self.plan, self._attempt.clock()
        spools = (yield from self._collect(plan.inputs[section])) if plan.inputs[section] else {}
        if sum(spool.size_bytes for spool in spools.values()) > MAX_ROW_BYTES:
            limit = f"the limit of {MAX_ROW_BYTES >> 20} MiB; use the strategy rehash or central"
            raise SqlError(f"the rows to send to every member are over {limit}", "OperationalError")
        batches = {plan.slots[each]: list(spool.batches()) for each, spool in spools.items()}
        carried = [each._replace(carried=batches[each.slot]) for each in plan.texts[section].inputs]
        if section.to == GATEWAY:
            yield from self._survey(section, self._spool(section), carried)
            self._counts[section] = {}
            return
        reports: list[Report] = []
        task = self._task(section, insertion, carried)
        yield from self._ask(section, Survey(task, lambda batch: reports.append(Report(*unpack(batch)))))
        self._feeds[section] = self._feeds[section]._replace(origins=sorted(report.origin for report in reports))
        self._record(section, total(reports) if reports else _NO_REPORT, started)

    def _survey(self, section: Section, spool: Spool, carried: Sequence[Input] = ()) -> Steps[None]:
        """Brings a section's rows from the members to this node."""
        values, merge, started = self._values, self._merge(section), self._attempt.clock()
        answers = yield from self._ask(section, Survey(self.plan.scan_of(section, values, carried), spool.add, merge))
        # Rows that are merged up the tree arrive as one batch, but took a message from each member.
        self._read[section] = spool, answers if merge else None, self._attempt.clock() - started

    def _ask(self, section: Section, survey: Survey) -> Steps[int]:
        """Returns how many members answered."""
        members = members_of(section, self._values)
        silent = yield from reads.ask(self._attempt, survey._replace(members=members))
        self.missed |= dict.fromkeys(silent)
        return (1 if members and len(members) == 1 else section.home.size) - len(silent)


def _locks_for(needed: Sequence[tuple[Stored, Place]]) -> list[Lock]:
    return [Lock(key, SHARED) for part, place in needed for key in lock_keys(part.reach.table, place)]


def _until_enough(section: Section, wanted: list[Read], values: Sequence[Any], is_last: bool) -> Steps[None]:
    """One fragment, then two, then four."""
    assert section.result.limit
    size = Query.of(f"SELECT {written(section.result.limit.rows, str)}")
    try:
        ((missing,),) = calculate(size.sql, size.values(values), is_brief=True)
    except ERRORS:  # The fragments will tell, if it is more than too costly.
        missing = None
    yield from reads.until_enough(
        wanted, missing if isinstance(missing, int) and missing >= 0 else math.inf, is_last=is_last
    )
