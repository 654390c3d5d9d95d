"""The gateway's way through a plan of several stages: pin one consistent cut, then run the stages in waves."""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from dbops.executor import direct
from dbops.executor.executions import MAX_KEPT_BYTES, Executions, Pin
from dbops.executor.insertions import Insertion
from dbops.executor.tallies import Tallies, Tally
from dbops.executor.tasks import EVERY_SITE, Assignment, Feed, Report, Route, Site, Task
from dbops.model.catalog import Group
from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.needs import Attempt, Dismiss, Enlist, Fetch, Found, Lock, Perform, Read, Steps, Survey, Suspects
from dbops.model.packing import pack, unpack
from dbops.model.schema import REPLICATED, Table, alone
from dbops.planner import statistics
from dbops.planner.plans import Plan, borrowable
from dbops.planner.relations import COPY, FAN_IN, FRAGMENTS, GATEWAY, HASHED, MEMBERS, RELAYS, ROUTE, Stage
from dbops.storage.scans import Input, pack_request
from dbops.storage.spool import Spool

_MAX_REMEMBERED = 256


class _Delivered(OrderedDict[bytes, frozenset[str]]):
    """Which nodes should still have which rows of a REPLICATED table."""


class Job:
    def __init__(self, attempt: Attempt, plan: Plan, values: Sequence[Any], tallies: Tallies) -> None:
        self._attempt, self._plan, self._values, self._tallies = attempt, plan, values, tallies
        self.number = attempt.next_job()
        self.found: dict[Group, Found] = {}
        self._needed = {
            stage: direct.groups_of(attempt.catalog, stage, values)
            for stage in plan.stages
            if stage.home.kind == FRAGMENTS
        }
        self._sites: dict[Stage, list[tuple[str, Site]]] = {}
        self._feeds: dict[Stage, Feed] = {}
        self._counts: dict[Stage, dict[tuple[str, int], int]] = {}  # Of parcels, by address and site.
        self._enlisted: set[str] = set()
        self._relays = {attempt.address}

    def pin(self, *, is_last: bool, more: dict[Group, list[Lock]] | None = None) -> Steps[bool]:
        """Returns whether the plan's statistics still hold."""
        locks = dict(more or {})
        for groups in self._needed.values():
            for group, needed in groups.items():
                locks[group] = [*locks.get(group, ()), *direct.locks_for(needed)]
        if locks:
            scan = pack_request(Pin(self.number))
            self.found = yield Fetch(
                [Read(group, each, scan, lambda _: None) for group, each in locks.items()], is_last
            )
        yield from self._enlist([each.address for each in self.found.values()])
        return not statistics.notice(self._plan.samples, self.found)

    def _enlist(self, addresses: Sequence[str]) -> Steps[None]:
        if new := [address for address in dict.fromkeys(addresses) if address not in self._enlisted]:
            self._enlisted.update(new)
            yield Enlist(self.number, new)

    def run(self, last: tuple[Stage, Insertion] | None = None) -> Steps[None]:
        """`last` is a stage whose rows are to be inserted where they go."""
        plan, attempt = self._plan, self._attempt
        borrowed = self._borrow()
        for stage in plan.stages:
            self._sites[stage] = self._sites_of(stage, borrowed)
        yield from self._enlist([attempt.address, *(address for sites in self._sites.values() for address, _ in sites)])
        delivered: _Delivered = attempt.shared(_Delivered)
        holders = {stage: self._reuse(stage, delivered) for stage in plan.stages}
        while ready := [s for s in plan.stages if s not in self._counts and set(plan.inputs[s]) <= self._counts.keys()]:
            insertion = {last[0]: last[1]} if last else {}
            if members := [stage for stage in ready if stage.home.kind == MEMBERS]:
                yield from self._ask_members(members[0], insertion.get(members[0]))
                continue
            started = attempt.clock()
            work = [self._work(stage, self._task(stage, insertion.get(stage)), plan.inputs[stage]) for stage in ready]
            for stage, reports in zip(ready, (yield from self._perform(work)), strict=True):
                self._record(stage, reports, started)
        for stage, addresses in holders.items():
            size = self._tallies.stages[stage].size_bytes / max(len(addresses), 1)
            if (digest := self._feeds[stage].digest) and size <= MAX_KEPT_BYTES / 2:
                delivered[digest] = addresses
        while len(delivered) > _MAX_REMEMBERED:
            delivered.popitem(last=False)

    def collect(self, stages: Sequence[Stage]) -> Steps[list[Spool]]:
        """What these stages sent to this node."""
        here = [(self._attempt.address, Site(0, None, 0))]
        task = Task(0, None, [self._feeds[each] for each in stages])
        yield from self._perform([self._work(here, task, stages)])
        share = self._attempt.shared(Executions)[self._attempt.job(self.number)]
        return [share.spool(self._plan.slots[stage]).only(self._feeds[stage].origins) for stage in stages]

    def assemble(self, stage: Stage, insertion: Insertion) -> Steps[list[Group]]:
        """Has each leader make a change of what it received. Returns the groups that have one."""
        sites = [each for each in self._receivers(stage) if self._counts[stage].get((each[0], each[1].index))]
        task = Task(0, None, [self._feeds[stage]], insertion=insertion)
        yield from self._perform([self._work(sites, task, [stage])])
        return [site.group for _, site in sites if site.group is not None]

    def end(self) -> Steps[None]:
        yield Dismiss(self.number)

    def _perform(self, work: Sequence[tuple[int, bytes, list[Assignment]]]) -> Steps[list[list[Report]]]:
        """A node that has not reported must never pass for one that had no rows."""
        answers = (yield Perform(self.number, work)) or [[] for _ in work]
        if [len(reports) for reports in answers] != [len(assignments) for _, _, assignments in work]:
            raise SqlError("a stage ended before all its nodes had reported", "InternalError")
        return [[Report(*report) for report in reports] for reports in answers]

    def _borrow(self) -> list[str]:
        """One node for each site of the symbolic home. Those that are known to be up come first."""
        attempt = self._attempt
        size = max((stage.to.size for stage in self._plan.stages if stage.to.kind == HASHED), default=0)
        if not size:
            return []
        suspects = {address for address, at in attempt.shared(Suspects).items() if attempt.started < at + 60}
        others = [
            each for each in borrowable(attempt.catalog, [s.table for s in self._plan.samples]) if each not in suspects
        ]
        attempt.random.shuffle(others)
        known = [each.address for each in self.found.values()]
        addresses = list(dict.fromkeys([*known, *filter(None, others)])) or [attempt.address]
        return [addresses[index % len(addresses)] for index in range(size)]

    def _sites_of(self, stage: Stage, borrowed: list[str]) -> list[tuple[str, Site]]:
        home = stage.home
        if home.table:
            return self._fragment_sites(home.table, list(self._needed[stage]))
        if home.kind == RELAYS:
            (below,) = [each for each in self._plan.inputs[stage] if each.to == home]
            addresses = [self._relay(address) for address, _ in self._sites[below][::FAN_IN]]
        else:
            addresses = borrowed if home.kind == HASHED else [] if home.kind == MEMBERS else [self._attempt.address]
        return [(address, Site(index, None, index)) for index, address in enumerate(addresses)]

    def _relay(self, sender: str) -> str:
        """No node combines rows twice, as long as there is one that has not yet."""
        nodes = [sender, *(each.address for each in reversed(self.found.values()))]
        address = next((each for each in nodes if each not in self._relays), sender)
        self._relays.add(address)
        return address

    def _fragment_sites(self, table: Table, groups: Sequence[Group]) -> list[tuple[str, Site]]:
        indexes: dict[Group, int] = {group: at for at, group in enumerate(self._attempt.catalog.fragments_of(table))}
        return [(self.found[group].address, Site(indexes[group], group, at)) for at, group in enumerate(groups)]

    def _receivers(self, stage: Stage) -> list[tuple[str, Site]]:
        if stage.to == GATEWAY or stage.to.kind == MEMBERS:
            return [(self._attempt.address, Site(0, None, 0))]
        users = [each for each in self._plan.stages if stage in self._plan.inputs[each]]
        if not users and stage.to.table:
            return self._fragment_sites(stage.to.table, self._attempt.catalog.fragments_of(stage.to.table))
        return [site for user in users for site in self._sites[user]]

    def _route(self, stage: Stage) -> Route:
        slot, receivers = self._plan.slots[stage], self._receivers(stage)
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
        slot, table = self._plan.slots[stage], stage.home.table
        self._feeds[stage] = Feed(slot, is_routed=stage.how != COPY)
        is_copy = stage.how == COPY and stage.to.kind in (FRAGMENTS, HASHED) and not self._plan.inputs[stage]
        if not (table and table.placement == REPLICATED and is_copy):
            return frozenset()
        (group,) = self._needed[stage]
        scan = direct.scan_of(self._plan, stage, self._values)
        digest = blake2b(pack((group, self.found[group].version, scan)), digest_size=16).digest()
        wanted, holders = (
            frozenset(address for address, _ in self._receivers(stage)),
            delivered.pop(digest, frozenset()),
        )
        self._feeds[stage] = Feed(slot, False, digest=digest, is_kept=wanted <= holders)
        if wanted <= holders:
            self._counts[stage], self._tallies.stages[stage] = {}, Tally(0, 0, 0, 0)
        return wanted | holders

    def _task(self, stage: Stage, insertion: Insertion | None, carried: Sequence[Input] = ()) -> Task:
        feeds = [] if carried else [self._feeds[each] for each in self._plan.inputs[stage]]
        scan = direct.scan_of(self._plan, stage, self._values, carried)
        snapshot = self.number if stage.home.kind == MEMBERS else self._attempt.snapshot or self.number
        return Task(self._plan.slots[stage], scan, feeds, self._route(stage), snapshot, insertion)

    def _work(
        self, where: Stage | Sequence[tuple[str, Site]], task: Task, inputs: Sequence[Stage]
    ) -> tuple[int, bytes, list[Assignment]]:
        by_node: dict[str, list[Site]] = {}
        for address, site in self._sites[where] if isinstance(where, Stage) else where:
            by_node.setdefault(address, []).append(site)
        assignments = []
        for address, sites in by_node.items():
            expected = [
                (self._plan.slots[stage], index, count)
                for stage in inputs
                for index in ([EVERY_SITE] if stage.how == COPY else [site.index for site in sites])
                if (count := self._counts[stage].get((address, index)))
            ]
            assignments.append(Assignment(address, sites, expected))
        return task.number, pack_request(task), assignments

    def _record(self, stage: Stage, reports: Sequence[Report], started: float) -> None:
        totals = [sum(column) for column in zip(*(report.parcels for report in reports), strict=True)]
        self._counts[stage] = {
            (address, EVERY_SITE if stage.how == COPY else index): count
            for index, (address, count) in enumerate(zip(self._route(stage).addresses, totals, strict=False))
            if address
        }
        rows, messages, size_bytes = (sum(report[at] for report in reports) for at in (1, 2, 3))  # type: ignore[misc]
        self._tallies.stages[stage] = Tally(rows, messages, size_bytes, self._attempt.clock() - started)

    def _ask_members(self, stage: Stage, insertion: Insertion | None) -> Steps[None]:
        """Its inputs come here first, and go down the broadcast tree with it."""
        plan, started = self._plan, self._attempt.clock()
        spools = (yield from self.collect(plan.inputs[stage])) if plan.inputs[stage] else []
        if sum(spool.size_bytes for spool in spools) > MAX_ROW_BYTES:
            limit = f"the limit of {MAX_ROW_BYTES >> 20} MiB; use the strategy rehash or central"
            raise SqlError(f"the rows to send to every member are over {limit}", "OperationalError")
        batches = {
            plan.slots[each]: list(spool.batches()) for each, spool in zip(plan.inputs[stage], spools, strict=True)
        }
        carried = [each._replace(carried=batches[each.slot]) for each in plan.texts[stage].inputs]
        if stage.to == GATEWAY:
            spool = self._attempt.shared(Executions)[self._attempt.job(self.number)].spool(plan.slots[stage])
            request = direct.survey(plan, stage, self._values, spool, carried)
            yield from direct.ask_members(self._attempt, stage, self._values, request, self._tallies)
            self._counts[stage], self._tallies.stages[stage] = {}, Tally.of(spool, self._attempt.clock() - started)
            return
        reports: list[Report] = []
        task = self._task(stage, insertion, carried)
        request = Survey(task, lambda batch: reports.append(Report(*unpack(batch))))
        yield from direct.ask_members(self._attempt, stage, self._values, request, self._tallies)
        self._feeds[stage] = self._feeds[stage]._replace(origins=sorted(report.origin for report in reports))
        self._record(stage, reports, started)
