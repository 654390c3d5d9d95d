"""A write to a view, which its INSTEAD OF triggers carry out, is analysed as if the view were a table."""

import re
from dataclasses import replace
from functools import lru_cache

from dbops.model.errors import SqlError
from dbops.model.schema import Schema, Table, View, quote
from dbops.planner.analysis import Analyst, Statement
from dbops.syntax.definitions import describe
from dbops.syntax.statement import Parsed

_IS_VIEW = re.compile(r"cannot modify (.*) because it is a view|table (.*) may not be modified", re.DOTALL)


def analysed(analyst: Analyst, schema: Schema, sql: Parsed | str) -> Statement:
    try:
        return analyst.analyse(schema, sql)
    except SqlError as error:
        view = (match := _IS_VIEW.fullmatch(str(error))) and schema.view(match[1] or match[2])
        if not view:
            raise
    if not view.triggers:
        raise SqlError(f"cannot modify {view.name} because it is a view", "OperationalError")
    return analyst.analyse(
        _with_table(schema, stand_in(analyst, schema, view, 0)._replace(triggers=view.triggers)), sql
    )


def stand_in(analyst: Analyst, schema: Schema, view: View, table_id: int) -> Table:
    return _table(table_id, view.name, *analyst.analyse(schema, f"SELECT * FROM {quote(view.name)}").result_names)


@lru_cache(maxsize=256)
def _table(table_id: int, name: str, *columns: str) -> Table:
    return describe(table_id, name, f"CREATE TABLE {quote(name)} ({', '.join(map(quote, columns))})")


@lru_cache(maxsize=64)
def _with_table(schema: Schema, table: Table) -> Schema:
    views = tuple([view for view in schema.views if view.name != table.name])
    return replace(schema, tables=(*schema.tables, table), views=views)
