"""The gateway's way through a plan's stages.

Stages that only read stored rows and send them here are ordinary reads. Any other plan is an execution: it pins one
consistent cut, and then runs its stages in waves, each at its own sites.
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
from dbops.executor.tasks import EVERY_SITE, Assignment, Feed, Report, Route, Site, Task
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
from dbops.planner.relations import COPY, FAN_IN, FRAGMENTS, GATEWAY, HASHED, MEMBERS, RELAYS, ROUTE, Stage, Stored
from dbops.storage.scans import Input, Scan
from dbops.storage.spool import Spool
from dbops.syntax.text import Query
from elements.state.sqlite import ERRORS

_MAX_REMEMBERED = 256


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

    def __init__(self, attempt: Attempt, plan: Plan, values: Sequence[Any], _: Any = None) -> None:
        self._attempt, self.plan, self._values = attempt, plan, values
        self.number = attempt.next_execution() if plan.needs_execution else 0
        self.tallies: dict[Stage, Tally] = _.stages if _ else {}
        self.missed: dict[str, None] = {}  # Members that did not answer for a LOCAL table.
        self._needed = {
            stage: groups_of(attempt.catalog, stage, values) for stage in plan.stages if stage.home.kind == FRAGMENTS
        }
        self._found: dict[Group, Found] = {}
        self._sites: dict[Stage, list[tuple[str, Site]]] = {}
        self._feeds: dict[Stage, Feed] = {}
        self._counts: dict[Stage, dict[tuple[str, int], int]] = {}  # Of batches, by address and site.
        self._relays = {attempt.address}

    def pin(self, *, is_last: bool, more: dict[Group, list[Lock]] | None = None) -> Steps[bool]:
        """Begins the execution, if the plan needs one. Returns whether the plan's statistics still hold."""
        if not self.number:
            return True
        locks = dict(more or {})
        for groups in self._needed.values():
            for group, needed in groups.items():
                locks[group] = [*locks.get(group, ()), *_locks_for(needed)]
        if locks:
            pins = [Read(group, each, Pin(self.number), lambda _: None) for group, each in locks.items()]
            self._found = yield Fetch(pins, is_last)
            yield Enlist(self.number, [each.address for each in self._found.values()])
        return not statistics.notice(self.plan.samples, self._found)

    def bring(self) -> Steps[dict[Stage, Spool]]:
        """The rows that the ending needs."""
        if self.number:
            yield from self.run()
            spools = yield from self._collect(self.plan.last_inputs)
            yield Dismiss(self.number)
            return spools
        spools, wanted = {stage: Spool() for stage in self.plan.stages}, []
        for stage, spool in spools.items():
            if stage.home.kind == MEMBERS:
                yield from self._survey(stage, spool)
                continue
            scan = self.plan.scan_of(stage, self._values)
            for origin, (group, needed) in enumerate(self._needed[stage].items()):
                sink, is_small = partial(spool.add, origin=origin), all(is_few(place) for _, place in needed)
                position = needed[0][1].position if needed else None
                wanted.append(Read(group, _locks_for(needed), scan, sink, is_small, position=position))
        if len(wanted) > 1 and len(spools) == 1 and (direction := order_of_visits(stage)):
            yield from _until_enough(stage, wanted[::direction], self._values)
        elif wanted:
            statistics.notice(self.plan.samples, (yield Fetch(wanted, is_last=True)))
        return spools

    def deliver(self, insertion: Insertion) -> Steps[tuple[list[Group], int]]:
        """For a plan that is `delivered_to` a table. Each leader makes a change of the rows that it receives, and the
        execution holds that. Returns the groups that have one, and the number of rows.
        """
        last = self.plan.stages[-1]
        yield from self.run((last, insertion))
        return (yield from self.assemble(last, insertion)), self.tallies[last].rows

    def run(self, last: tuple[Stage, Insertion] | None = None) -> Steps[None]:
        """`last` is a stage whose rows are to be inserted where they go."""
        plan, attempt = self.plan, self._attempt
        borrowed = yield from self._borrow()
        for stage in plan.stages:
            self._sites[stage] = self._sites_of(stage, borrowed)
        yield Enlist(
            self.number, [attempt.address, *(address for sites in self._sites.values() for address, _ in sites)]
        )
        delivered: _Delivered = attempt.shared(_Delivered)
        holders = {stage: self._reuse(stage, delivered) for stage in plan.stages}
        while ready := [s for s in plan.stages if s not in self._counts and set(plan.inputs[s]) <= self._counts.keys()]:
            insertion = {last[0]: last[1]} if last else {}
            if members := [stage for stage in ready if stage.home.kind == MEMBERS]:
                yield from self._run_at_members(members[0], insertion.get(members[0]))
                continue
            started = attempt.clock()
            work = [self._work(stage, self._task(stage, insertion.get(stage)), plan.inputs[stage]) for stage in ready]
            for stage, reports in zip(ready, (yield from self._perform(work)), strict=True):
                self._record(stage, reports, started)
        for stage, addresses in holders.items():
            size = self.tallies[stage].size_bytes / max(len(addresses), 1)
            if (digest := self._feeds[stage].digest) and size <= MAX_KEPT_BYTES / 2:
                delivered[digest] = addresses
        while len(delivered) > _MAX_REMEMBERED:
            delivered.popitem(last=False)

    def _collect(self, stages: Sequence[Stage]) -> Steps[dict[Stage, Spool]]:
        """What these stages sent to this node."""
        here = [(self._attempt.address, Site(0, None, 0))]
        yield from self._perform([self._work(here, Task(0, None, [self._feeds[each] for each in stages]), stages)])
        return {stage: self._spool(stage).only(self._feeds[stage].origins) for stage in stages}

    def _spool(self, stage: Stage) -> Spool:
        return self._attempt.shared(Executions)[self._attempt.execution(self.number)].spool(self.plan.slots[stage])

    def assemble(self, stage: Stage, insertion: Insertion) -> Steps[list[Group]]:
        """Has each leader make a change of what it received. Returns the groups that have one."""
        sites = [each for each in self._receivers(stage) if self._counts[stage].get((each[0], each[1].index))]
        task = Task(0, None, [self._feeds[stage]], insertion=insertion)
        yield from self._perform([self._work(sites, task, [stage])])
        return [site.group for _, site in sites if site.group is not None]

    def _perform(self, work: Sequence[tuple[int, bytes, list[Assignment]]]) -> Steps[list[list[Report]]]:
        """A node that has not reported must never pass for one that had no rows."""
        answers = (yield Perform(self.number, work)) or [[] for _ in work]
        if [len(reports) for reports in answers] != [len(assignments) for _, _, assignments in work]:
            raise SqlError("a stage ended before all its nodes had reported", "InternalError")
        return [[Report(*report) for report in reports] for reports in answers]

    def _borrow(self) -> Steps[list[str]]:
        """One node for each site of the symbolic home. Those that are known to be up come first."""
        attempt = self._attempt
        size = max((stage.to.size for stage in self.plan.stages if stage.to.kind == HASHED), default=0)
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

    def _sites_of(self, stage: Stage, borrowed: list[str]) -> list[tuple[str, Site]]:
        home = stage.home
        if home.table:
            return self._fragment_sites(home.table, list(self._needed[stage]))
        if home.kind == RELAYS:
            (below,) = [each for each in self.plan.inputs[stage] if each.to == home]
            addresses = [self._relay(address) for address, _ in self._sites[below][::FAN_IN]]
        else:
            addresses = borrowed if home.kind == HASHED else [] if home.kind == MEMBERS else [self._attempt.address]
        return [(address, Site(index, None, index)) for index, address in enumerate(addresses)]

    def _relay(self, sender: str) -> str:
        """No node combines rows twice, as long as there is one that has not yet."""
        nodes = [sender, *(each.address for each in reversed(self._found.values()))]
        address = next((each for each in nodes if each not in self._relays), sender)
        self._relays.add(address)
        return address

    def _fragment_sites(self, table: Table, groups: Sequence[Group]) -> list[tuple[str, Site]]:
        indexes: dict[Group, int] = {group: at for at, group in enumerate(self._attempt.catalog.fragments_of(table))}
        return [(self._found[group].address, Site(indexes[group], group, at)) for at, group in enumerate(groups)]

    def _receivers(self, stage: Stage) -> list[tuple[str, Site]]:
        if stage.to == GATEWAY or stage.to.kind == MEMBERS:
            return [(self._attempt.address, Site(0, None, 0))]
        users = [each for each in self.plan.stages if stage in self.plan.inputs[each]]
        if not users and stage.to.table:
            return self._fragment_sites(stage.to.table, self._attempt.catalog.fragments_of(stage.to.table))
        return [site for user in users for site in self._sites[user]]

    def _route(self, stage: Stage) -> Route:
        slot, receivers = self.plan.slots[stage], self._receivers(stage)
        if stage.how == COPY:
            return Route(slot, COPY, list(dict.fromkeys(address for address, _ in receivers)))
        by_index = {site.index: address for address, site in receivers}
        route = Route(slot, stage.how, [by_index.get(index) for index in range(stage.to.size)])
        if stage.how != ROUTE:
            return route
        route = route._replace(columns=[list(stage.variables).index(key) for key in stage.keys])
        if (table := stage.to.table) is None:
            return route._replace(collations=[key.collation for key in stage.keys])
        catalog = self._attempt.catalog
        starts = [catalog.fragments[group].start or b"" for group in catalog.fragments_of(table)]
        return route._replace(schema=alone(table), starts=starts)

    def _reuse(self, stage: Stage, delivered: _Delivered) -> frozenset[str]:
        """Skips a stage whose receivers have its rows. They are struck off until this statement has got through."""
        slot, table = self.plan.slots[stage], stage.home.table
        self._feeds[stage] = Feed(slot, is_routed=stage.how != COPY)
        is_copy = stage.how == COPY and stage.to.kind in (FRAGMENTS, HASHED) and not self.plan.inputs[stage]
        if not (table and table.placement == REPLICATED and is_copy):
            return frozenset()
        (group,) = self._needed[stage]
        scan = self.plan.scan_of(stage, self._values)
        digest = blake2b(pack((group, self._found[group].version, scan)), digest_size=16).digest()
        wanted, holders = (
            frozenset(address for address, _ in self._receivers(stage)),
            delivered.pop(digest, frozenset()),
        )
        self._feeds[stage] = Feed(slot, False, digest=digest, is_kept=wanted <= holders)
        if wanted <= holders:
            self._counts[stage], self.tallies[stage] = {}, Tally(0, 0, 0, 0)
        return wanted | holders

    def _task(self, stage: Stage, insertion: Insertion | None, carried: Sequence[Input] = ()) -> Task:
        feeds = [] if carried else [self._feeds[each] for each in self.plan.inputs[stage]]
        scan = self.plan.scan_of(stage, self._values, carried)
        snapshot = self.number if stage.home.kind == MEMBERS else self._attempt.snapshot or self.number
        return Task(self.plan.slots[stage], scan, feeds, self._route(stage), snapshot, insertion)

    def _work(
        self, where: Stage | Sequence[tuple[str, Site]], task: Task, inputs: Sequence[Stage]
    ) -> tuple[int, bytes, list[Assignment]]:
        by_node: dict[str, list[Site]] = {}
        for address, site in self._sites[where] if isinstance(where, Stage) else where:
            by_node.setdefault(address, []).append(site)
        assignments = []
        for address, sites in by_node.items():
            expected = [
                (self.plan.slots[stage], index, count)
                for stage in inputs
                for index in ([EVERY_SITE] if stage.how == COPY else [site.index for site in sites])
                if (count := self._counts[stage].get((address, index)))
            ]
            assignments.append(Assignment(address, sites, expected))
        return task.number, pack(task), assignments

    def _record(self, stage: Stage, reports: Sequence[Report], started: float) -> None:
        totals = [sum(column) for column in zip(*(report.counts for report in reports), strict=True)]
        self._counts[stage] = {
            (address, EVERY_SITE if stage.how == COPY else index): count
            for index, (address, count) in enumerate(zip(self._route(stage).addresses, totals, strict=False))
            if address
        }
        rows, messages, size_bytes = (sum(report[at] for report in reports) for at in (1, 2, 3))  # type: ignore[misc]
        self.tallies[stage] = Tally(rows, messages, size_bytes, self._attempt.clock() - started)

    def _run_at_members(self, stage: Stage, insertion: Insertion | None) -> Steps[None]:
        """Its inputs come here first, and go down the broadcast tree with it."""
        plan, started = self.plan, self._attempt.clock()
        spools = (yield from self._collect(plan.inputs[stage])) if plan.inputs[stage] else {}
        if sum(spool.size_bytes for spool in spools.values()) > MAX_ROW_BYTES:
            limit = f"the limit of {MAX_ROW_BYTES >> 20} MiB; use the strategy rehash or central"
            raise SqlError(f"the rows to send to every member are over {limit}", "OperationalError")
        batches = {plan.slots[each]: list(spool.batches()) for each, spool in spools.items()}
        carried = [each._replace(carried=batches[each.slot]) for each in plan.texts[stage].inputs]
        if stage.to == GATEWAY:
            yield from self._survey(stage, self._spool(stage), carried)
            self._counts[stage] = {}
            return
        reports: list[Report] = []
        task = self._task(stage, insertion, carried)
        yield from self._ask(stage, Survey(task, lambda batch: reports.append(Report(*unpack(batch)))))
        self._feeds[stage] = self._feeds[stage]._replace(origins=sorted(report.origin for report in reports))
        self._record(stage, reports, started)

    def _survey(self, stage: Stage, spool: Spool, carried: Sequence[Input] = ()) -> Steps[None]:
        """Brings a stage's rows from the members to this node."""
        values, text, started = self._values, self.plan.merges.get(stage), self._attempt.clock()
        merge = text and Scan((), text.query.sql, [text.query.values(values)], text.inputs)
        answers = yield from self._ask(stage, Survey(self.plan.scan_of(stage, values, carried), spool.add, merge))
        # Rows that are merged up the tree arrive as one batch, but took a message from each member.
        messages = answers if merge else spool.count(None)
        self.tallies[stage] = Tally(
            sum(map(length, spool.batches())), messages, spool.size_bytes, self._attempt.clock() - started
        )

    def _ask(self, stage: Stage, survey: Survey) -> Steps[int]:
        """Returns how many members answered."""
        members = members_of(stage, self._values)
        silent = yield from reads.ask(self._attempt, survey._replace(members=members))
        self.missed |= dict.fromkeys(silent)
        return (1 if members and len(members) == 1 else stage.home.size) - len(silent)


def _locks_for(needed: Sequence[tuple[Stored, Place]]) -> list[Lock]:
    return [Lock(key, SHARED) for part, place in needed for key in lock_keys(part.reach.table, place)]


def _until_enough(stage: Stage, wanted: list[Read], values: Sequence[Any]) -> Steps[None]:
    """One fragment, then two, then four."""
    assert stage.result.limit
    size = Query.of(f"SELECT {written(stage.result.limit.rows, str)}")
    try:
        ((missing,),) = calculate(size.sql, size.values(values), is_brief=True)
    except ERRORS:  # The fragments will tell, if it is more than too costly.
        missing = None
    if not isinstance(missing, int) or missing < 0:
        missing = math.inf

    def counting(read: Read, batch: bytes) -> None:
        nonlocal missing
        missing -= length(batch)
        read.sink(batch)

    wanted, step = [read._replace(sink=partial(counting, read)) for read in wanted], 1
    while len(wanted) > step and 0 < missing < math.inf:
        yield Fetch(wanted[:step], is_last=False)
        wanted, step = wanted[step:], 2 * step
    yield Fetch(wanted if missing > 0 else [], is_last=True)
