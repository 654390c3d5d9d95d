"""Plans whose stages all send stored rows to the node that was asked. They need no sites: each is an ordinary read."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

from dbops.executor.reads import ask
from dbops.executor.tallies import Tallies
from dbops.model.catalog import Catalog, Group
from dbops.model.keys import calculate
from dbops.model.needs import SHARED, Attempt, Fetch, Lock, Read, Steps, Survey
from dbops.model.packing import length, pack
from dbops.model.schema import RANGE, Table
from dbops.planner import statistics
from dbops.planner.expressions import Constant, as_variable, calls_in, written
from dbops.planner.plans import Plan
from dbops.planner.reach import Place, Reach, is_few, lock_keys
from dbops.planner.relations import MEMBERS, Block, Stage, Stored, parts_in
from dbops.storage.scans import Input, Scan
from dbops.storage.spool import Spool
from dbops.syntax.text import Query
from elements.state.sqlite import ERRORS


@lru_cache(maxsize=256)
def _outline(stage: Stage) -> tuple[Table, bool, list[Stored], list[Sequence[Reach]]]:
    """Its home's table and whether that is single, its stored parts, and the reaches of each relation."""
    assert stage.home.table
    stored = [part for part in parts_in(stage.result) if isinstance(part, Stored)]
    return stage.home.table, stage.home.is_single, stored, [relation.reaches for relation in stage.result.relations]


def groups_of(catalog: Catalog, stage: Stage, values: Sequence[Any]) -> dict[Group, list[tuple[Stored, Place]]]:
    """The fragments in which the stage can have rows, in order, with what it needs there of each table."""
    table, is_single, stored, relations = _outline(stage)
    places = {part.reach: part.reach.places(catalog, [values]) for part in stored}
    every = catalog.fragments_of(table)
    groups: set[Group] = set(every if is_single else ())
    for reaches in relations:
        reached = [places[reach] for reach in reaches]
        groups.update(set(reached[0]).intersection(*reached[1:]) if reached else every)
    return {
        group: [(part, places[part.reach][group]) for part in stored if group in places[part.reach]]
        for group in (groups if len(groups) < 2 else filter(groups.__contains__, every))
    }


def members_of(stage: Stage, values: Sequence[Any]) -> set[str] | None:
    """The members on which the stage can have rows. None if that is any."""
    members: set[str] = set()
    for relation in stage.result.relations:
        named = [each for reach in relation.reaches if (each := reach.members(values)) is not None]
        if not named:
            return None
        members |= set.intersection(*named)
    return members


def ask_members(
    attempt: Attempt, stage: Stage, values: Sequence[Any], request: Survey, tallies: Tallies
) -> Steps[None]:
    members = members_of(stage, values)
    silent = yield from ask(attempt, request._replace(members=members))
    tallies.miss(silent)
    tallies.answers[stage] = (1 if members and len(members) == 1 else stage.home.size) - len(silent)


def locks_for(needed: Sequence[tuple[Stored, Place]]) -> list[Lock]:
    return [Lock(key, SHARED) for part, place in needed for key in lock_keys(part.reach.table, place)]


def scan_of(plan: Plan, stage: Stage, values: Sequence[Any], inputs: Sequence[Input] = ()) -> Scan:
    text = plan.texts[stage]
    return Scan(text.shapes, text.query.sql, [text.query.values(values)], inputs or text.inputs)


def survey(plan: Plan, stage: Stage, values: Sequence[Any], spool: Spool, inputs: Sequence[Input] = ()) -> Survey:
    merge = plan.merges.get(stage)
    merging = Scan((), merge.query.sql, [merge.query.values(values)], merge.inputs) if merge else None
    return Survey(scan_of(plan, stage, values, inputs), spool.add, merging)


def run(attempt: Attempt, plan: Plan, values: Sequence[Any], spools: Sequence[Spool], tallies: Tallies) -> Steps[None]:
    reads = []
    for stage, spool in zip(plan.stages, spools, strict=True):
        if stage.home.kind == MEMBERS:
            yield from ask_members(attempt, stage, values, survey(plan, stage, values, spool), tallies)
            continue
        scan = pack(scan_of(plan, stage, values))
        for origin, (group, needed) in enumerate(groups_of(attempt.catalog, stage, values).items()):
            is_small = all(is_few(place) for _, place in needed)
            position = needed[0][1].position if needed else None
            reads.append(
                Read(group, locks_for(needed), scan, partial(spool.add, origin=origin), is_small, None, position)
            )
    if len(reads) > 1 and len(plan.stages) == 1 and (direction := order_of_visits(plan.stages[0])):
        yield from _until_enough(plan.stages[0], reads[::direction], values)
    elif reads:
        found = yield Fetch(reads, is_last=True)
        statistics.notice(plan.samples, found)


def order_of_visits(stage: Stage) -> int | None:
    """1 or -1 if the fragments, taken in that order, give the rows within its LIMIT first."""
    block = stage.result
    if not (isinstance(block, Block) and block.limit) or block.is_distinct or block.group or stage.home.kind == MEMBERS:
        return None
    part, *others = block.relation.all_parts
    if others or not isinstance(part, Stored) or any(call.is_aggregate for call in calls_in(*block.items)):
        return None
    if not block.order:
        return 1
    if part.reach.table.placement != RANGE:
        return None
    fixed = len(list(takewhile(lambda key: any(isinstance(each, Constant) for each in key), block.relation.keys)))
    columns = [part.variables[at] for at in part.reach.table.partition]
    terms = [term for term in block.order if as_variable(term.expression) not in columns[:fixed]]
    pairs = list(zip(terms, columns[fixed:], strict=False))
    for term, column in pairs:
        is_usual = term.is_descending == terms[0].is_descending != term.has_nulls_first
        if as_variable(term.expression) is not column or not is_usual:
            return None
    return -1 if pairs and terms[0].is_descending else 1


def _until_enough(stage: Stage, reads: list[Read], values: Sequence[Any]) -> Steps[None]:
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

    reads, step = [read._replace(sink=partial(counting, read)) for read in reads], 1
    while len(reads) > step and 0 < missing < math.inf:
        yield Fetch(reads[:step], is_last=False)
        reads, step = reads[step:], 2 * step
    yield Fetch(reads if missing > 0 else [], is_last=True)
