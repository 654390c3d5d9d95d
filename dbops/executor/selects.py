"""Running a query, by the cheapest plan that is sure to give one SQLite's answer."""

from collections.abc import Sequence
from typing import Any

from dbops.executor import direct, endings, inputs, reads
from dbops.executor.scratch import Scratch, blueprint_for
from dbops.executor.staged import Job
from dbops.executor.tallies import Tallies, Tally
from dbops.model.needs import Attempt, Done, Steps
from dbops.planner import accesses
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.plans import Plan, plan_for, values_of
from dbops.planner.relations import inputs_of
from dbops.storage.spool import Spool
from dbops.syntax.text import Bindings


def choose(attempt: Attempt, statement: Statement, values: Sequence[Any]) -> Steps[Plan | str]:
    """Or the reason to gather the rows instead."""
    if attempt.options.strategy == "central":
        return "the strategy is central"
    if attempt.written and any(reads.is_written(attempt, table) for table in statement.tables):
        return "its transaction has changed them"
    if attempt.options.strategy in ("auto", "lookup") and (yield from accesses.are_few(attempt, statement, values)):
        return "they are few, or at hand"
    return (yield from plan_for(attempt, statement, values))


def run(attempt: Attempt, statement: Statement, bindings: Bindings, tallies: Tallies | None = None) -> Steps[Done]:
    values, attempt.is_query = values_of(attempt, statement, bindings), not (attempt.written or statement.target)
    plan = yield from choose(attempt, statement, values)
    if isinstance(plan, Plan) and not plan.is_direct:
        job = Job(attempt, plan, values, counted := tallies or Tallies())
        if (yield from job.pin(is_last=True)):
            return (yield from _staged(attempt, statement, plan, job, values, counted))
        yield from job.end()
        plan = yield from choose(attempt, statement, values)  # A table has grown or shrunk.
        if isinstance(plan, Plan) and not plan.is_direct:
            job = Job(attempt, plan, values, counted)
            yield from job.pin(is_last=True)
            return (yield from _staged(attempt, statement, plan, job, values, counted))
    if isinstance(plan, Plan):
        return (yield from _direct(attempt, statement, plan, values, tallies))
    with Scratch.borrow(attempt, statement.derived(blueprint_for)) as scratch:
        fetched = yield from inputs.fill(attempt, statement, [bindings], scratch)
        if tallies:
            tallies.plan, tallies.gathered = plan, Tally(*scratch.loaded, attempt.clock() - attempt.started)
        yield from scratch.stream(statement.sql, bindings, statement.result_names)
    return Done(missed=fetched.missed)


def _direct(
    attempt: Attempt, statement: Statement, plan: Plan, values: Sequence[Any], tallies: Tallies | None
) -> Steps[Done]:
    spools, counted = [Spool() for _ in plan.stages], tallies or Tallies()
    yield from direct.run(attempt, plan, values, spools, counted)
    by_stage = dict(zip(plan.stages, spools, strict=True))
    if tallies:
        tallies.plan = plan
        tallies.stages = {
            stage: Tally.of(spool, attempt.clock() - attempt.started) for stage, spool in by_stage.items()
        }
    yield from endings.stream(attempt, plan, values, by_stage, statement.derived(names_of))
    return Done(missed=counted.missed)


def _staged(
    attempt: Attempt, statement: Statement, plan: Plan, job: Job, values: Sequence[Any], tallies: Tallies
) -> Steps[Done]:
    tallies.plan, stages = plan, inputs_of(plan.ending)
    yield from job.run()
    spools = yield from job.collect(stages)
    yield from job.end()
    yield from endings.stream(
        attempt, plan, values, dict(zip(stages, spools, strict=True)), statement.derived(names_of)
    )
    return Done(missed=tallies.missed)


def names_of(statement: Statement) -> list[str]:
    """Of its result's columns, found without running it."""
    if statement.target:
        return [output.label for output in statement.derived(bind).outputs]
    return statement.result_names
