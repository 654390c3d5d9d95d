"""EXPLAIN, EXPLAIN COLUMNS, and EXPLAIN ANALYZE, which runs a query and drops its rows."""

from collections.abc import Sequence
from typing import Any

from dbops.executor import copying, selects
from dbops.executor.driver import Driver, Tally
from dbops.executor.plan_trees import Line, accessed, lines
from dbops.executor.write_plans import WritePlan
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Done, Rows, Steps, diverted
from dbops.planner.analysis import Statement
from dbops.planner.itineraries import itinerary_for
from dbops.planner.plans import Gather, Plan, is_searched, plan_for, values_of
from dbops.planner.preparing import prepare
from dbops.syntax import pragmas
from dbops.syntax.statement import Kind, Parsed
from dbops.syntax.text import Bindings

_NAMES = {"ANALYZE": ["plan", "rows", "messages", "bytes", "seconds"], "COLUMNS": ["name", "type"]}


def run(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    values, target = values_of(attempt, statement, bindings), statement.target
    plan = (
        yield from copying.choose(attempt, statement, bindings) if target else plan_for(attempt, statement, values, 1)
    )
    if plan:
        tree = list(lines(attempt.catalog, statement, plan, values))
    else:
        assert target
        is_at_data = statement.derived(WritePlan).runs_at_data and not (
            yield from is_searched(attempt, statement, bindings)
        )
        place = "at the leaders" if is_at_data else "on this node"
        tree = [Line(f"{place}, run the {statement.kind} and commit its changes to {target.name}")]
    tree += yield from _accessed(attempt, statement, plan, values)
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
    driver = drivers[-1]
    tallies = {section: driver.tally(section) for section in driver.plan.sections}
    _, messages, size_bytes, _ = map(sum, zip(driver.gathered, *tallies.values(), strict=True))
    values = values_of(attempt, statement, bindings)
    first, *others = lines(attempt.catalog, statement, driver.plan, values)
    others += yield from _accessed(attempt, statement, driver.plan, values)
    total = _row(first.text, Tally(sum(counts), messages, size_bytes, attempt.clock() - attempt.started))
    yield Columns(_NAMES["ANALYZE"])
    yield Rows([total, *(_row(line.text, tallies[line.section] if line.section else None) for line in others)])
    return done


def columns(attempt: Attempt, subject: Parsed) -> Steps[Done]:
    """The name and the declared type of each column that it would give. It is not run, so it needs no parameters."""
    found: Sequence[tuple[str, str | None]] = ()
    if explanation := subject.explanation:
        found = [(name, None) for name in _NAMES.get(explanation.mode, ["plan"])]
    elif subject.kind in (Kind.QUERY, Kind.WRITE, Kind.PRAGMA, Kind.UNKNOWN):
        statement = yield from prepare(attempt, subject)
        found = list(zip(statement.result_names, statement.result_types, strict=True))
        if (pragma := subject.pragma) and not pragmas.is_setting(pragma):
            found = [(name, None) for name in pragmas.columns(pragma.name)]
    yield Columns(_NAMES["COLUMNS"])
    if found:
        yield Rows(found)
    return Done()


def _accessed(attempt: Attempt, statement: Statement, plan: Plan | None, values: Sequence[Any]) -> Steps[list[Line]]:
    if plan and not isinstance(plan.ending, Gather):
        return []
    chosen = plan.ending.itinerary if plan and isinstance(plan.ending, Gather) else None
    itinerary = chosen or (yield from itinerary_for(attempt, statement, values))
    return (yield from accessed(attempt, statement, values, itinerary))


def _row(text: str, tally: Tally | None) -> tuple[Any, ...]:
    return (text, *tally[:3], round(tally.seconds, 4)) if tally else (text, None, None, None, None)
