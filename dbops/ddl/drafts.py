"""Runs the phases of builds.olg."""

from dataclasses import replace
from typing import Any

from dbops.cluster.commits import define
from dbops.ddl import index_builds
from dbops.ddl.index_runs import Run
from dbops.model.needs import Attempt, Refresh, Steps
from dbops.model.requests import request
from dbops.syntax.definitions import without_indexes
from elements.registry import function
from elements.values import Fact

_PART = "part of a change of the schema: "
_DISCARDING = "removing what was left unfinished"
_DOING = {
    "fill": "entering rows in a new index",
    "verify": "checking a new index for duplicates",
    "discard": _DISCARDING,
}


@request("db::advance", lambda phase, *_: _PART + _DOING.get(phase, "recording it"))
def _advance(attempt: Attempt, phase: str, draft: str, definition: Fact) -> Steps[Any]:
    match phase:
        case "declare":
            return index_builds.declare(attempt, draft, *definition.fields)
        case "fill":
            return index_builds.fill(attempt, draft)
        case "verify":
            return index_builds.verify(attempt, draft)
        case "publish":
            return index_builds.publish(attempt, draft)
    return _drop(attempt, draft, is_on_its_way=False)


@request("db::enter", _PART + _DOING["fill"])
def _enter(attempt: Attempt, draft: str, number: int, *run: Any) -> Steps[int]:
    yield from index_builds.enter(attempt, draft, Run(*run))
    return number


@request("db::dropDraft", _PART + _DISCARDING)
def _drop(attempt: Attempt, draft: str, is_on_its_way: bool) -> Steps[None]:
    """A new version makes the catalog refuse one that is still on its way."""
    yield Refresh()
    old = attempt.catalog.schema
    new = without_indexes(old, lambda index: index.draft == draft)
    tables = tuple([table for table in new.tables if table.name != draft])
    if tables != old.tables or is_on_its_way:
        yield from define(attempt, replace(new, tables=tables))


@function
def f_withoutDoubt(kind: str, message: str) -> tuple[str, str]:
    kind = "Unavailable" if kind == "OutcomeUnknown" else kind
    return kind, message.replace("; the statement may have taken effect", "")
