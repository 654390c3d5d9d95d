"""Tables that are filled before they appear. A draft has a reserved name until then, and is dropped if it lapses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dbops.sql import ddl, writes
from dbops.sql.analysis import analyse, with_refresh
from dbops.sql.errors import SqlError
from dbops.sql.needs import Attempt, Define, Done, Nested, Options, Refresh, Steps
from dbops.sql.schema import Schema
from dbops.storage.packing import unpack

PREFIX = "_p2_draft_"


def run_part(attempt: Attempt, name: str, fields: Sequence[Any]) -> Steps[Done]:
    if name == "fill":
        sql, packed, options = fields
        attempt.options = Options(*options)
        yield from with_refresh(lambda: analyse(attempt, sql))
        return (yield from writes.run(attempt, sql, [unpack(packed)], False))
    yield Refresh()
    old = attempt.catalog.schema
    new = ddl.checked(lambda: _CHANGES[name](old, attempt, *fields))
    if new is not old:
        yield Define(new)
    return Done()


def filled(draft: str, steps: Steps[None]) -> Steps[None]:
    """The steps, and if they fail, the end of the draft."""
    try:
        yield from steps
    except SqlError as error:
        yield Nested(("discard", [draft]))
        kind = "Unavailable" if error.kind == "OutcomeUnknown" else error.kind
        raise SqlError(str(error).replace("; the statement may have taken effect", ""), kind) from None


def _create(schema: Schema, attempt: Attempt, draft: str, sql: str) -> Schema:
    if schema.table(draft):
        return schema
    *others, table = ddl.create_table(schema, sql).tables
    table = ddl.renamed(table, draft)._replace(lapses_at=attempt.now + attempt.timeout_s)
    return replace(schema, tables=(*others, table), next_table_id=table.id + 1)


def _publish(schema: Schema, attempt: Attempt, draft: str, name: str, sql: str) -> Schema:
    if (table := schema.table(draft)) is None:
        raise SqlError(f"the new table {name} lapsed before it was full; nothing changed", "Unavailable")
    ddl.create_table(schema, sql)  # Its name may have been taken meanwhile.
    table = ddl.renamed(table, name)._replace(lapses_at=None)
    return replace(schema, tables=tuple([table if each.id == table.id else each for each in schema.tables]))


def _discard(schema: Schema, attempt: Attempt, draft: str | None) -> Schema:
    """That draft, and any that have lapsed."""
    kept = [each for each in schema.tables if each.name != draft and not 0 < (each.lapses_at or 0) < attempt.now]
    return schema if len(kept) == len(schema.tables) else replace(schema, tables=tuple(kept))


_CHANGES: dict[str, Callable[..., Schema]] = {"create": _create, "publish": _publish, "discard": _discard}
