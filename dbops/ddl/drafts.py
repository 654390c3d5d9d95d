"""Runs the phases of builds.olg. Each kind of draft is a module with `declare`, `fill`, `verify` and `publish`."""

from dataclasses import replace
from typing import Any

from dbops.ddl import index_builds, table_copies
from dbops.model.needs import Attempt, Define, Refresh, Steps
from dbops.model.requests import request
from dbops.model.schema import Index, Table
from dbops.syntax.definitions import without_indexes
from elements.registry import function
from elements.values import Fact, Value

_KINDS = {index_builds.NEW_INDEX: index_builds, table_copies.NEW_TABLE: table_copies}
_PART = "part of a change of the schema: "
_DISCARDING = "removing what was left unfinished"


def _summary(phase: str, _: str, definition: Fact, __: Value) -> str:
    return _PART + str({"discard": _DISCARDING, **_KINDS[definition.name].DOING}.get(phase, "recording it"))


@request("db::advance", _summary)
def _advance(attempt: Attempt, phase: str, draft: str, definition: Fact, progress: Value) -> Steps[Any]:
    if phase == "discard":
        return _drop(attempt, draft, is_on_its_way=False)
    run = getattr(_KINDS[definition.name], phase)
    steps: Steps[Any] = run(attempt, draft, *definition.fields, *[progress] * (phase == "fill"))
    return steps


@request("db::dropDraft", _PART + _DISCARDING)
def _drop(attempt: Attempt, draft: str | None, is_on_its_way: bool) -> Steps[None]:
    """That draft, and any that have lapsed. A new version makes the catalog refuse one that is still on its way."""

    def is_gone(name: str, each: Table | Index) -> bool:
        return bool(each.lapses_at and (name == draft or each.lapses_at < attempt.now))

    yield Refresh()
    old = attempt.catalog.schema
    new = without_indexes(old, lambda index: is_gone(index.draft, index))
    tables = tuple([table for table in new.tables if not is_gone(table.name, table)])
    if tables != old.tables or is_on_its_way:
        yield Define(replace(new, tables=tables))


@function
def f_withoutDoubt(kind: str, message: str) -> tuple[str, str]:
    kind = "Unavailable" if kind == "OutcomeUnknown" else kind
    return kind, message.replace("; the statement may have taken effect", "")
