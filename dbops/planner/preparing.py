"""An attempt's way to an analysed statement: with its client's rights, and on a catalog that is new enough."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Refresh, Shared, Steps
from dbops.model.schema import LOCAL, Schema
from dbops.planner.analysis import Analyst, Statement
from dbops.planner.function_checks import require_functions, uneven
from dbops.planner.permits import Permit, Permits
from dbops.planner.view_writes import analysed
from dbops.syntax.literals import template_of
from dbops.syntax.pragmas import OF_SCHEMA
from dbops.syntax.statement import Parsed
from dbops.syntax.text import Bindings, read

_Result = TypeVar("_Result")

# The faults that a newer schema may mend.
_UNKNOWN_NAME = re.compile(
    r"permission denied|no such (table|column|index)|cannot join using|table .* has (no column named|\d+ columns but)"
    r"|cannot modify|ON CONFLICT clause does not match|\S+ (ORDER|GROUP) BY term out of range"
)


def analyse(attempt: Attempt, sql: Parsed | str) -> Statement:
    """For a query, a PRAGMA, an INSERT, an UPDATE or a DELETE. Raises SQLite's own errors, and refusals."""
    if attempt.client:
        return permit_of(attempt.client, attempt.catalog.schema, attempt.shared).analyse(sql)
    analyst: Analyst = attempt.shared(Analyst)
    statement = analysed(analyst, attempt.catalog.schema, sql)
    if not attempt.is_trusted:
        statement.refuse_private_tables()
    return statement


def prepare(attempt: Attempt, sql: Parsed | str) -> Steps[Statement]:
    """As `analyse`, on a catalog that is new enough."""
    if is_uneven := bool(uneven(attempt.catalog)):
        yield from require_functions(attempt, [read(sql).sql])  # This node may be one that lacks them.
    statement = yield from with_refresh(lambda: analyse(attempt, sql))
    if is_uneven:
        is_local = any(table.placement == LOCAL for table in statement.tables)
        yield from require_functions(attempt, statement.texts, is_local=is_local)
    pragma = statement.parsed.pragma
    if pragma.name in OF_SCHEMA if pragma else statement.reads_schema or statement.reads_pragma:
        attempt.has_read_schema |= bool((yield Refresh()))  # No fragment would tell it that its schema is old.
        return analyse(attempt, sql)
    return statement


def prepare_shared(
    attempt: Attempt, parsed: Parsed, parameter_sets: Sequence[Bindings]
) -> Steps[tuple[Statement, Sequence[Bindings]]]:
    """As `prepare`, with its literals made parameters, so that statements which differ only in those share plans."""
    if len(parameter_sets) == 1 and not parameter_sets[0] and (template := template_of(attempt.catalog.schema, parsed)):
        with suppress(SqlError):  # The error must be about the user's own words.
            return (yield from prepare(attempt, template.sql)), [template.values]
    return (yield from prepare(attempt, parsed)), parameter_sets


def visible_schema(attempt: Attempt) -> Schema:
    """A restricted client sees only what it was granted."""
    schema = attempt.catalog.schema
    return permit_of(attempt.client, schema, attempt.shared).own_schema if attempt.client else schema


def permit_of(client: str, schema: Schema, shared: Shared) -> Permit:
    return shared(Permits).of(client, schema, shared(Analyst))


def with_refresh(resolve: Callable[[], _Result]) -> Steps[_Result]:
    """This node's catalog may be behind, so a name is unknown only if the newest one lacks it too."""
    try:
        return resolve()
    except SqlError as error:
        if not _UNKNOWN_NAME.match(str(error)):
            raise
    yield Refresh()
    return resolve()
