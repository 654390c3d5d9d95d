"""The parts of statements that fill a table or an index before it appears. Until then it is a draft, and can lapse."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dbops.ddl import changes as ddl
from dbops.ddl import index_builds as building
from dbops.executor import writes
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Define, Options, Refresh, Steps
from dbops.model.packing import unpack
from dbops.model.schema import Schema
from dbops.planner.analysis import analyse, with_refresh
from dbops.syntax.definitions import without_indexes
from dbops.syntax.statement import parse


def run_part(attempt: Attempt, name: str, fields: Sequence[Any]) -> Steps[Any]:
    if name in _STEPS:
        return (yield from _STEPS[name](attempt, *fields))
    yield Refresh()
    old = attempt.catalog.schema
    new = ddl.checked(lambda: _CHANGES[name](old, attempt, *fields))
    if new is not old:
        yield Define(new)
    return None


def _fill(attempt: Attempt, sql: str, packed: bytes, options: Sequence[Any]) -> Steps[None]:
    attempt.options = Options(*options)
    yield from with_refresh(lambda: analyse(attempt, sql))
    yield from writes.run(attempt, sql, [unpack(packed)], False)


def _create(schema: Schema, attempt: Attempt, draft: str, sql: str) -> Schema:
    if schema.table(draft):
        return schema
    *others, table = ddl.create_table(schema, parse(sql)).tables
    table = ddl.renamed(table, draft)._replace(lapses_at=attempt.now + attempt.timeout_s)
    return replace(schema, tables=(*others, table), next_table_id=table.id + 1)


def _publish(schema: Schema, attempt: Attempt, draft: str, name: str, sql: str) -> Schema:
    if (table := schema.table(draft)) is None:
        raise SqlError(f"the new table {name} lapsed before it was full; nothing changed", "Unavailable")
    ddl.create_table(schema, parse(sql))  # Its name may have been taken meanwhile.
    table = ddl.renamed(table, name)._replace(lapses_at=None)
    return replace(schema, tables=tuple([table if each.id == table.id else each for each in schema.tables]))


def _discard(schema: Schema, attempt: Attempt, draft: str | None) -> Schema:
    """That draft, and any that have lapsed."""
    kept = [
        each
        for each in schema.tables
        if each.lapses_at is None or (each.name != draft and not 0 < (each.lapses_at or 0) < attempt.now)
    ]
    schema = schema if len(kept) == len(schema.tables) else replace(schema, tables=tuple(kept))
    return without_indexes(
        schema, lambda each: bool(each.draft) and (each.draft == draft or each.lapses_at < attempt.now)
    )


def _forestall(schema: Schema, attempt: Attempt, draft: str) -> Schema:
    """Always a new version, so that the catalog refuses the draft if that is still on its way there."""
    return replace(_discard(schema, attempt, draft))


_STEPS: dict[str, Callable[..., Steps[Any]]] = {
    "fill": _fill,
    "declare": ddl.declare,
    "enter": building.enter,
    "verify": building.verify,
}
_CHANGES: dict[str, Callable[..., Schema]] = {
    "create": _create,
    "publish": _publish,
    "discard": _discard,
    "forestall": _forestall,
    "publishIndex": building.published,
}
