"""Keeps a statement from going by a view's old definition.

A change of a view fences the fragments of the tables under it (cluster/commits.py). But a view may have no table
with fragments, or the statement's conditions may rule out all of them. Then the catalog is asked instead.
"""

from collections.abc import Set
from typing import Any, TypeVar

from dbops.model.catalog import Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Fetch, Need, PinCut, Refresh, Restart, Rows, Steps, intercepted
from dbops.planner.analysis import Statement
from dbops.syntax.parts import involved

_Result = TypeVar("_Result")


def confirmed(attempt: Attempt, statement: Statement, steps: Steps[_Result]) -> Steps[_Result]:
    """The same steps, which give no result until the statement's views are known to be current."""
    if not statement.views or (attempt.options.reads == "stale" and not statement.target):
        return steps
    return _confirming(attempt, statement, steps)


def _confirming(attempt: Attempt, statement: Statement, steps: Steps[_Result]) -> Steps[_Result]:
    visited, unconfirmed = set[Group](), list(statement.views)

    def confirm() -> Steps[None]:
        are_fenced = all(_is_fenced(attempt.catalog, view, visited) for view in unconfirmed)
        unconfirmed.clear()
        if not are_fenced:
            yield from ask_catalog(attempt)
            attempt.has_read_schema = True

    def meet(need: Need) -> Steps[Any]:
        if isinstance(need, Fetch):
            visited.update(read.group for read in need.reads if read.locks or need.is_last)
        elif isinstance(need, PinCut):
            visited.update(need.locks)
        elif isinstance(need, Columns | Rows):
            yield from confirm()
        return (yield need)

    result = yield from intercepted(steps, meet)
    yield from confirm()
    return result


def _is_fenced(catalog: Catalog, view: str, visited: Set[Group]) -> bool:
    tables = involved(catalog.schema, [view]).tables
    entries = [catalog.schema.by_id[index.entries] for table in tables for index in table.global_indexes]
    return any(not visited.isdisjoint(catalog.fragments_of(table)) for table in [*tables, *entries])


def ask_catalog(attempt: Attempt) -> Steps[None]:
    """The attempt goes on only if its schema is the newest."""
    planned_on, version = attempt.catalog, attempt.committed.schema.version
    if not (yield Refresh()):
        raise SqlError("the catalog has no leader within reach, so a view or a trigger may have changed", "Unavailable")
    if attempt.committed.schema.version != version:
        yield Restart("stale")
    attempt.catalog = planned_on
