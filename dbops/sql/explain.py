"""EXPLAIN: a statement's distributed plan, a line to a row."""

from collections.abc import Iterator, Sequence
from typing import Any

from dbops.placement.catalog import Catalog
from dbops.sql import inputs, selects
from dbops.sql.analysis import Statement
from dbops.sql.needs import Attempt, Columns, Done, Rows, Steps
from dbops.sql.pushdown import Access
from dbops.sql.reductions import First, Partial, Whole
from dbops.sql.schema import HIDDEN_KEY, LOCAL, REPLICATED
from dbops.sql.text import Bindings


def run(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Done]:
    values = statement.parameters.values(bindings)
    planned = yield from inputs.plan(attempt, statement)
    plan = (yield from selects.choose(attempt, statement)) if statement.kind == "SELECT" else None
    lines = [_finish(statement, plan)]
    for access in planned:
        lines += _reading(attempt.catalog, statement, access, plan, values)
    lines += [f"  inspect {name}" for name in statement.system_tables]
    yield Columns(["plan"])
    yield Rows([(line,) for line in lines])
    return Done()


def _finish(statement: Statement, plan: Whole | First | Partial | None) -> str:
    if statement.target:
        return f"run the {statement.kind} on this node, and commit its changes to {statement.target.name}"
    if isinstance(plan, Whole):
        return "pass on the results"
    if isinstance(plan, Partial):
        by_tree = plan.access.table.placement == LOCAL
        return f"combine partial aggregates {'up the broadcast tree' if by_tree else 'on this node'}"
    return "gather the rows and run the query on this node" if statement.reads else "run the query on this node"


def _reading(
    catalog: Catalog, statement: Statement, access: Access, plan: Whole | First | Partial | None, values: Sequence[Any]
) -> Iterator[str]:
    table = access.table
    is_target = table is statement.target
    if table.placement == LOCAL:
        place = "on this node" if is_target else "on every member"
    else:
        place = f"in {len(inputs.groups_named(catalog, access, [values]))} of {len(catalog.fragments_of(table))}"
        place += " fragments"
    found = inputs.keys_named(access, [values]) if is_target or table.placement != LOCAL else None
    if found is not None:
        yield f"  look up {len(found)} {'key' if len(found) == 1 else 'keys'} of {table.name} {place}"
    elif table.placement == REPLICATED and not plan and not is_target:
        yield f"  read {table.name} from this node's copy, unless that is out of date or too large"
    else:
        yield f"  scan {table.name} {place}"
        if access.conditions:
            yield f"    filter: {' AND '.join(access.conditions)}"
    if isinstance(plan, Partial):
        yield "    ship: one row for each group"
    elif isinstance(plan, Whole):
        yield f"    ship: {', '.join(plan.names)}"
    else:
        names = ", ".join(name for name in access.names if name != HIDDEN_KEY)
        yield f"    ship: {names}{' of the rows within the LIMIT' if plan else ''}"
        if plan and plan.direction and table.placement != LOCAL:
            yield "    stop: once the fragments so far have enough rows"
