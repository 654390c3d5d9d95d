"""Keeps a statement from going by a view's old definition.

A change of a view fences the fragments of the tables under it (cluster/commits.py). But a view may have no table, or
the statement's conditions may rule out all those fragments. Then the catalog is asked instead.
"""

from collections.abc import Set
from typing import Any, TypeVar

from dbops.model.catalog import Catalog, Group
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Columns, Fetch, Need, PinCut, Refresh, Restart, Rows, Steps, intercepted
from dbops.model.schema import LOCAL
from dbops.planner.analysis import Statement
from dbops.syntax.parts import involved

_Result = TypeVar("_Result")


def confirmed(attempt: Attempt, statement: Statement, steps: Steps[_Result]) -> Steps[_Result]:
    """The same steps, which give no result until the statement's views are known to be current."""
    if not statement.views or attempt.snapshot or (attempt.options.reads == "stale" and not statement.target):
        return steps
    if statement.system_tables or any(table.placement == LOCAL for table in statement.schema.tables):
        return steps  # Those must serve a node that is cut off.
    return _confirming(attempt, statement, steps)


def _confirming(attempt: Attempt, statement: Statement, steps: Steps[_Result]) -> Steps[_Result]:
    visited, unconfirmed = set[Group](), list(statement.views)

    def confirm() -> Steps[None]:
        are_fenced = all(_is_fenced(attempt.catalog, view, visited) for view in unconfirmed)
        unconfirmed.clear()
        if not are_fenced:
            yield from _ask_catalog(attempt)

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


def _ask_catalog(attempt: Attempt) -> Steps[None]:
    planned_on, version = attempt.catalog, attempt.committed.schema.version
    if not (yield Refresh()):
        raise SqlError("the catalog has no leader within reach, so a view may have changed", "Unavailable")
    if attempt.committed.schema.version != version:
        yield Restart("stale")
    attempt.catalog, attempt.has_read_schema = planned_on, True
