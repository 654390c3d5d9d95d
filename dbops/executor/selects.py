"""Running a query: its plan's sections, and then its ending, on the gateway and at the client's pace."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from dbops.executor import inputs, views
from dbops.executor.driver import Driver, Tally
from dbops.executor.scratch import Blueprint, Scratch, blueprint_for
from dbops.model.brief import budget_for
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Dismiss, Done, Rows, Steps, Work
from dbops.model.packing import unpack
from dbops.model.positions import sort_key
from dbops.model.schema import Schema
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.expressions import as_variable
from dbops.planner.itineraries import plain
from dbops.planner.plans import Gather, Plan, plan_for, values_of
from dbops.planner.relations import Section
from dbops.storage.batches import BATCH_BYTES, Batcher
from dbops.storage.spool import Spool
from dbops.syntax.text import Bindings

_Result = TypeVar("_Result")

_NO_TABLES = Schema()
_GROWTH = 4  # Of the first rows that it takes, each time that they were too few.


class _Unsendable(SqlError):
    """Text that is not UTF-8 had to travel, before any of the result had."""


def run(
    attempt: Attempt, statement: Statement, bindings: Bindings, observe: Callable[[Driver], None] | None = None
) -> Steps[Done]:
    values, attempt.is_query = values_of(attempt, statement, bindings), not (attempt.written or statement.target)
    try:
        return (yield from views.confirmed(attempt, statement, _run(attempt, statement, bindings, values, observe)))
    except _Unsendable:  # No stored row has such text, so only those travel now.
        plan = Plan(Gather("it computes text that is not UTF-8", itinerary=plain(statement)))
        steps = _follow(attempt, statement, bindings, values, Driver(attempt, plan, values), observe)
        done = yield from views.confirmed(attempt, statement, steps)
        assert done
        return done


def _run(
    attempt: Attempt,
    statement: Statement,
    bindings: Bindings,
    values: Sequence[Any],
    observe: Callable[[Driver], None] | None,
) -> Steps[Done]:
    stretch = 1
    try:
        while not (done := (yield from _try(attempt, statement, bindings, values, stretch, observe))):
            stretch *= _GROWTH
    except inputs.Overrun:
        done = yield from _try(attempt, statement, bindings, values, None, observe)
    assert done
    return done


def _try(
    attempt: Attempt,
    statement: Statement,
    bindings: Bindings,
    values: Sequence[Any],
    stretch: int | None,
    observe: Callable[[Driver], None] | None,
) -> Steps[Done | None]:
    """None if the first rows of the table that drives its order were too few."""
    is_last = not statement.target  # The query of an INSERT keeps its locks.
    for may_plan_again in True, False:
        plan = yield from plan_for(attempt, statement, values, stretch)
        driver = Driver(attempt, plan, values)
        if (yield from driver.pin(is_last=is_last)) or not may_plan_again:
            break
        yield Dismiss(driver.number)  # A table has grown or shrunk.
    return (yield from _follow(attempt, statement, bindings, values, driver, observe))


def _follow(
    attempt: Attempt,
    statement: Statement,
    bindings: Bindings,
    values: Sequence[Any],
    driver: Driver,
    observe: Callable[[Driver], None] | None,
) -> Steps[Done | None]:
    plan = driver.plan
    spools = yield from _fetching(driver.bring(is_last=not statement.target), driver.number)
    if observe:
        observe(driver)
    if section := plan.passed_on:
        names = statement.derived(names_of)
        yield from _merge(plan, section, spools[section], names) if plan.result.order else spools[section].stream(names)
    elif isinstance(plan.ending, Gather):
        with Scratch.borrow(attempt, statement.derived(blueprint_for)) as scratch:
            fetched = yield from _fetching(
                inputs.fill(attempt, statement, [bindings], scratch, itinerary=plan.ending.itinerary)
            )
            driver.gathered = Tally(*scratch.loaded, attempt.clock() - attempt.started)
            if fetched.limit and (yield from _count(scratch, statement.sql, bindings)) < fetched.limit:
                return None
            yield from scratch.stream(statement.sql, bindings, statement.result_names)
        return Done(missed=fetched.missed)
    else:
        yield from _finish(attempt, plan, values, spools, statement.derived(names_of))
    return Done(missed=list(driver.missed))


def _fetching(steps: Steps[_Result], execution: int = 0) -> Steps[_Result]:
    try:
        return (yield from steps)
    except SqlError as error:
        if not error.is_of_invalid_text:
            raise
        if execution:
            yield Dismiss(execution)
        raise _Unsendable(str(error), error.kind) from None


def _count(scratch: Scratch, sql: str, bindings: Bindings) -> Steps[int]:
    return scratch.evaluate(lambda: sum(1 for _ in scratch.connection.execute(sql, bindings)))


def names_of(statement: Statement) -> list[str]:
    """Of its result's columns, found without running it."""
    if statement.target:
        return [output.label for output in statement.derived(bind).outputs]
    return statement.result_names


def _finish(
    attempt: Attempt, plan: Plan, values: Sequence[Any], spools: dict[Section, Spool], names: Sequence[str]
) -> Steps[None]:
    text, by_slot = plan.last_text, {plan.slots[section]: spool for section, spool in spools.items()}
    setup = tuple([statement for each in text.inputs for statement in each.setup])
    with Scratch.borrow(attempt, Blueprint(_NO_TABLES, setup, budget=budget_for(text.query.sql))) as scratch:
        for each in text.inputs:
            spool = by_slot[each.slot]
            scratch.load_batches(each.insert, spool.batches(), spool.row_count, spool.size_bytes)
        yield from scratch.stream(text.query.sql, text.query.values(values), names)


def _merge(plan: Plan, section: Section, spool: Spool, names: Sequence[str]) -> Steps[None]:
    """Each site has sorted its own rows."""
    columns = [list(section.variables).index(as_variable(term.expression)) for term in plan.result.order]  # type: ignore[arg-type]
    parts = [
        partial(_sort_key, at, section.variables[at].collation, term.is_descending, term.has_nulls_first)
        for at, term in zip(columns, plan.result.order, strict=True)
    ]

    def run(origin: int) -> Iterator[Any]:
        for batch in spool.batches([origin]):
            yield from unpack(batch)

    key: Callable[[Any], bytes] = parts[0] if len(parts) == 1 else lambda row: b"".join([part(row) for part in parts])
    batcher = Batcher(row[: len(names)] for row in heapq.merge(*map(run, spool.origins), key=key))
    yield Columns(names)
    while not batcher.is_done:
        if rows := batcher.take() if spool.size_bytes < BATCH_BYTES // 16 else (yield Work(batcher.take)):
            yield Rows(rows)


def _sort_key(at: int, collation: str, is_descending: bool, has_nulls_first: bool, row: Sequence[Any]) -> bytes:
    return sort_key(row[at], collation, is_descending, has_nulls_first)
