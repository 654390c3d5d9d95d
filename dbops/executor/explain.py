"""EXPLAIN, and EXPLAIN ANALYZE, which runs a query and drops its rows."""

from collections.abc import Sequence
from typing import Any

from dbops.executor import copying, selects
from dbops.executor.driver import Driver, Tally
from dbops.executor.plan_trees import Line, accessed, lines
from dbops.executor.write_plans import WritePlan
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Done, Rows, Steps, diverted
from dbops.planner.analysis import Statement
from dbops.planner.itineraries import Itinerary, itinerary_for
from dbops.planner.plans import Plan, plan_for, values_of
from dbops.syntax.text import Bindings


def run(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    values, target = values_of(attempt, statement, bindings), statement.target
    plan = yield from copying.choose(attempt, statement, bindings) if target else plan_for(attempt, statement, values)
    itinerary = yield from _itinerary(attempt, statement, plan, values)
    if plan:
        tree = list(lines(attempt.catalog, statement, plan, values, itinerary))
    else:
        assert target
        place = "at the leaders" if statement.derived(WritePlan).runs_at_data else "on this node"
        first = Line(f"{place}, run the {statement.kind} and commit its changes to {target.name}")
        tree = [first, *accessed(attempt.catalog, statement, values, itinerary)]
    yield Columns(["plan"])
    yield Rows([(line.text,) for line in tree])
    return Done()


def analyze(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    if statement.target:
        raise SqlError("EXPLAIN ANALYZE of a write is not supported; analyze its SELECT", "NotSupportedError")
    drivers: list[Driver] = []
    counts: list[int] = []
    query = selects.run(attempt, statement, bindings, drivers.append)
    done = yield from diverted(query, lambda rows: counts.append(len(rows)))
    (driver,) = drivers
    tallies = {section: driver.tally(section) for section in driver.plan.sections}
    _, messages, size_bytes, _ = map(sum, zip(driver.gathered, *tallies.values(), strict=True))
    values = values_of(attempt, statement, bindings)
    itinerary = yield from _itinerary(attempt, statement, driver.plan, values)
    first, *others = lines(attempt.catalog, statement, driver.plan, values, itinerary)
    total = _row(first.text, Tally(sum(counts), messages, size_bytes, attempt.clock() - attempt.started))
    yield Columns(["plan", "rows", "messages", "bytes", "seconds"])
    yield Rows([total, *(_row(line.text, tallies[line.section] if line.section else None) for line in others)])
    return done


def _itinerary(attempt: Attempt, statement: Statement, plan: Plan | None, values: Sequence[Any]) -> Steps[Itinerary]:
    if plan and not plan.gathers:
        return Itinerary(())
    return (yield from itinerary_for(attempt, statement, values))


def _row(text: str, tally: Tally | None) -> tuple[Any, ...]:
    return (text, *tally[:3], round(tally.seconds, 4)) if tally else (text, None, None, None, None)
