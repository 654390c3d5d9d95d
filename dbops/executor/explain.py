"""EXPLAIN, and EXPLAIN ANALYZE, which runs a query and drops its rows."""

from typing import Any

from dbops.executor import copying, selects
from dbops.executor import plan_trees as explain
from dbops.executor.tallies import Tallies, Tally
from dbops.executor.write_plans import WritePlan
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Done, Rows, Steps, diverted
from dbops.planner.analysis import Statement
from dbops.planner.plans import Plan, values_of
from dbops.syntax.text import Bindings
from dbops.watches.shapes import explained, shape_of_watch


def run(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    if statement.target:
        plan = (yield from copying.choose(attempt, statement, bindings)) or "at the data" * statement.derived(
            WritePlan
        ).runs_at_data
    else:
        plan = yield from selects.choose(attempt, statement, values_of(attempt, statement, bindings))
    yield Columns(["plan"])
    yield Rows([(line.text,) for line in _lines(attempt, statement, bindings, plan)])
    return Done()


def analyze(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    if statement.target:
        raise SqlError("EXPLAIN ANALYZE of a write is not supported; analyze its SELECT", "NotSupportedError")
    tallies, counts = Tallies(), list[int]()
    done = yield from diverted(
        selects.run(attempt, statement, bindings, tallies), lambda rows: counts.append(len(rows))
    )
    parts = [*map(tallies.of_stage, tallies.stages), *filter(None, [tallies.gathered])]
    traffic = sum(each.messages for each in parts), sum(each.size_bytes for each in parts)
    first, *others = _lines(attempt, statement, bindings, tallies.plan)
    rows: list[tuple[Any, ...]] = [_row(first.text, Tally(sum(counts), *traffic, attempt.clock() - attempt.started))]
    rows += [_row(line.text, tallies.of_stage(line.stage) if line.stage else None) for line in others]
    yield Columns(["plan", "rows", "messages", "bytes", "seconds"])
    yield Rows(rows)
    return done


def watch(statement: Statement) -> Steps[Done]:
    lines = [(line,) for line in explained(statement.derived(shape_of_watch))]
    yield Columns(["plan"])
    yield Rows(lines)
    return Done()


def _lines(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan | str) -> list[explain.Line]:
    values = values_of(attempt, statement, bindings)
    if isinstance(plan, Plan):
        return list(explain.staged(attempt.catalog, statement, plan, values))
    return list(explain.gathering(attempt.catalog, statement, plan, values))


def _row(text: str, tally: Tally | None) -> tuple[Any, ...]:
    return (text, *tally[:3], round(tally.seconds, 4)) if tally else (text, None, None, None, None)
