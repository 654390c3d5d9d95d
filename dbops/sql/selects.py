"""Running a query, by the cheapest plan that is sure to give one SQLite's answer."""

import math
import sqlite3
from collections.abc import Sequence
from typing import Any

from dbops.sql import inputs
from dbops.sql.analysis import Statement
from dbops.sql.errors import as_sql_error
from dbops.sql.needs import Attempt, Done, Fetch, Sink, Steps, Survey
from dbops.sql.pushdown import Access, Query, calculator
from dbops.sql.reductions import First, Partial, Whole, reduction
from dbops.sql.schema import LOCAL, Schema
from dbops.sql.scratch import Blueprint, Scratch, blueprint_for
from dbops.sql.spool import Spool
from dbops.sql.text import Bindings
from dbops.storage.packing import pack, unpack
from dbops.storage.scans import Stage

_NO_TABLES = Schema()


def choose(attempt: Attempt, statement: Statement) -> Steps[Whole | First | Partial | None]:
    """None stands for the gather plan."""
    yield from inputs.plan(attempt, statement)
    return statement.derived(reduction)


def run(attempt: Attempt, statement: Statement, bindings: Bindings, *, by_tree: bool = True) -> Steps[Done]:
    """`by_tree`: the partial aggregates of a LOCAL table are combined on their way here."""
    values = statement.parameters.values(bindings)
    plan = yield from choose(attempt, statement)
    if isinstance(plan, Whole):
        with Spool() as spool:
            missed = yield from _ask(attempt, plan.access, plan.query, values, spool.add, by_key=plan.by_key)
            yield from spool.stream(plan.names)
    elif isinstance(plan, First):
        with Scratch.borrow(attempt, statement.derived(blueprint_for)) as scratch:
            sink = scratch.sink(plan.access.insert)
            if plan.direction and plan.access.table.placement != LOCAL:
                missed = yield from _ask_in_order(attempt, plan, plan.direction, values, sink)
            else:
                missed = yield from _ask(attempt, plan.access, plan.query, values, sink)
            yield from scratch.stream(statement.sql, bindings)
    elif isinstance(plan, Partial):
        merge = pack(Stage([plan.create], plan.insert, plan.merge.sql, plan.merge.values(values))) if by_tree else None
        with Scratch.borrow(attempt, Blueprint(_NO_TABLES, (plan.create,))) as scratch:
            missed = yield from _ask(attempt, plan.access, plan.query, values, scratch.sink(plan.insert), merge=merge)
            yield from scratch.stream(plan.final.sql, plan.final.values(values), plan.names)
    else:
        return (yield from gather(attempt, statement, bindings))
    return Done(missed=missed)


def gather(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    """The plan that is always right: bring the rows here, and run the statement as it was written."""
    with Scratch.borrow(attempt, statement.derived(blueprint_for)) as scratch:
        fetched = yield from inputs.fill(attempt, statement, [bindings], scratch)
        yield from scratch.stream(statement.sql, bindings)
    return Done(missed=fetched.missed)


def _ask_in_order(
    attempt: Attempt, plan: First, direction: int, values: Sequence[Any], sink: Sink
) -> Steps[Sequence[str]]:
    """One fragment, then two, then four, until there are enough rows."""
    try:
        ((missing,),) = calculator().execute(plan.size.sql, plan.size.values(values)).fetchall()
    except (sqlite3.Error, OverflowError) as error:
        raise as_sql_error(error) from None
    if not isinstance(missing, int) or missing < 0:
        missing = math.inf

    def counting(batch: bytes) -> None:
        nonlocal missing
        missing -= len(unpack(batch))
        sink(batch)

    reads = inputs.scan_reads(attempt.catalog, plan.access, plan.query, [values], counting)
    order = {group: direction * place for place, group in enumerate(attempt.catalog.fragments_of(plan.access.table))}
    reads.sort(key=lambda read: order[int(read.group)])
    step = 1
    while len(reads) > step and 0 < missing < math.inf:
        yield Fetch(reads[:step], is_last=False)
        reads, step = reads[step:], 2 * step
    yield Fetch(reads if missing > 0 else [], is_last=True)
    return ()


def _ask(
    attempt: Attempt,
    access: Access,
    query: Query,
    values: Sequence[Any],
    sink: Sink,
    *,
    by_key: str | None = None,
    merge: bytes | None = None,
) -> Steps[Sequence[str]]:
    """Run the query wherever the table has rows for it. Returns the members that did not answer."""
    if access.table.placement == LOCAL:
        missed: Sequence[str] = yield Survey(
            inputs.packed_scan(access, query, values, is_one_batch=merge is not None), sink, merge
        )
        return missed
    if by_key and (found := inputs.keys_named(access, [values])) is not None:
        reads = inputs.lookups(attempt.catalog, access, by_key, found, sink)
    else:
        reads = inputs.scan_reads(attempt.catalog, access, query, [values], sink)
    yield Fetch(reads, is_last=True)
    return ()
