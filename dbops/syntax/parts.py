"""The part of a schema that a statement involves. Whatever is made from it costs the same in a schema of any size."""

from collections.abc import Iterable
from functools import lru_cache

from dbops.model.schema import Schema, Table, View, fold
from dbops.syntax.statement import parse


def involved(schema: Schema, names: Iterable[str]) -> Schema:
    """The tables and views with these names, and what those views name. Equal parts are usually one object."""
    tables: dict[int, Table] = {}
    views: dict[str, View] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if table := schema.table(name):
            tables[table.id] = table
        elif (view := schema.view(name)) and view.name not in views:
            views[view.name] = view
            pending += parse(view.sql).mentions
    return _part(tuple([tables[each] for each in sorted(tables)]), tuple([views[each] for each in sorted(views)]))


@lru_cache(maxsize=2048)
def _part(tables: tuple[Table, ...], views: tuple[View, ...]) -> Schema:
    return Schema(tables=tables, views=views)


def table_of_index(schema: Schema, name: str) -> str:
    """Its name. Where SQLite would take this name for an index, it is that of a table already."""
    if (name := fold(name)).startswith("sqlite_autoindex_"):
        return name.removeprefix("sqlite_autoindex_").rpartition("_")[0]
    return _tables_by_index(schema).get(name, name)


@lru_cache(maxsize=4)
def _tables_by_index(schema: Schema) -> dict[str, str]:
    return {fold(name): table.name for table in schema.declared for name, _ in table.indexes}
