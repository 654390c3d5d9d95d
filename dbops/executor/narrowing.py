"""A table without the columns that a write has no use for, so that they need not be read, copied or logged."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import apsw

from dbops.model.schema import Table, quote
from dbops.syntax import mirrors
from dbops.syntax.statement import parse

_MAX_DROPPED = 200  # SQLite parses the table again for each.


def has_expressions(table: Table) -> bool:
    """Whether storing one of its rows runs any of the user's SQL, defaults aside."""
    return "check" in parse(table.sql).mentions or any(column.generated for column in table.columns)


@lru_cache(maxsize=64)
def narrowed(table: Table, needed: frozenset[int]) -> tuple[Table, Sequence[int]]:
    """With the constraints of the columns that stay, and the places that those had. It has no indexes."""
    places = dict.fromkeys(range(len(table.columns)))
    unneeded = [] if has_expressions(table) else sorted(places.keys() - needed - {*table.key, *table.partition})
    with mirrors.database([table.sql]) as connection:
        for at in unneeded[:_MAX_DROPPED]:
            with suppress(apsw.SQLError):  # A constraint of the table names it, or it is the last.
                connection.execute(f"ALTER TABLE {quote(table.name)} DROP COLUMN {quote(table.columns[at].name)}")
                del places[at]
        sql = connection.execute("SELECT sql FROM sqlite_master WHERE name = ?", (table.name,)).get
    return projected(table, list(places))._replace(sql=sql), list(places)


def projected(table: Table, kept: Sequence[int]) -> Table:
    """With only the columns at these places, which must include its keys, and no indexes. Its SQL stays as it is."""
    key, partition = (tuple(map(kept.index, each)) for each in (table.key, table.partition))
    columns = tuple([table.columns[at] for at in kept])
    return table._replace(columns=columns, key=key, partition=partition, indexes=(), lookups=())
