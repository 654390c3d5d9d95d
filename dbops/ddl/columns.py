"""What ADD COLUMN means for the rows that a table has, as SQLite finds it on a table with one."""

from functools import lru_cache
from typing import Any, NamedTuple

import apsw

from dbops.model.schema import Table, quote
from dbops.syntax import mirrors
from dbops.syntax.schema_clock import refuse_clock
from dbops.syntax.statement import Parsed, parse


class Addition(NamedTuple):
    default: Any = None  # What the rows hold in the new column, unless it is generated.
    objection: str = ""  # SQLite's error if there is any row.
    has_expression: bool = False  # It must be worked out for each row.


@lru_cache(maxsize=4)
def addition(table: Table, alter: Parsed, foreign_keys: bool) -> Addition:
    words = alter.words
    at = 6 if words[3].key == "." else 4
    added = parse(alter.sql[words[at + (words[at].key == "column")].start : words[-1].end])
    refuse_clock(parse(f"CREATE TABLE t ({added.sql}\n)").words)
    is_generated, name = added.has("as ("), quote(table.name)
    has_expression = is_generated or added.has("check")
    outside = [word.key for word in parse(table.sql).words if not word.depth]
    columns, first = ", ".join(f"{quote(each.name)} ANY" for each in table.columns), quote(table.columns[0].name)
    create = f"CREATE TABLE {name} ({columns}){' STRICT' * ('strict' in outside[outside.index(')') :])}"
    with mirrors.database([create, f"INSERT INTO {name} DEFAULT VALUES"]) as connection:
        connection.pragma("ignore_check_constraints", True)
        connection.pragma("foreign_keys", foreign_keys)
        try:
            connection.execute(f"ALTER TABLE {name} ADD COLUMN {added.sql}")
        except apsw.Error as error:
            is_for_any_row = not is_generated or str(error).lower().startswith("cannot add")
            return Addition(None, str(error) * is_for_any_row, has_expression)
        if is_generated:
            return Addition(has_expression=True)
        connection.pragma("foreign_keys", False)
        connection.execute(f"UPDATE {name} SET {first} = 0")  # Only this gives TRUE the column's affinity.
        return Addition(connection.execute(f"SELECT * FROM {name}").fetchall()[0][-1], "", has_expression)
