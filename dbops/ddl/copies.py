"""An empty SQLite with the part of a schema that a statement can touch, so that the rest costs nothing."""

from dataclasses import replace
from typing import Self

import apsw

from dbops.model.errors import SqlError
from dbops.model.schema import Schema, Table, View, fold
from dbops.model.system_tables import COLUMNS
from dbops.syntax import mirrors
from dbops.syntax.listing import declare
from dbops.syntax.statement import Parsed, parse
from elements.state.sqlite import prepare

# Views may name _node, and SQLite checks every view at an ALTER TABLE. The constraint's name marks it for removal.
NODE_COLUMN = "_node TEXT CONSTRAINT p2_node NULL"


class EmptyCopy:
    def __init__(self, schema: Schema, parsed: Parsed, altered: Table | None = None) -> None:
        """`altered` is renamed, or has a column renamed or dropped. SQLite then rewrites or checks much else."""
        names = set(parsed.mentions)
        if altered:
            for sql in [*(view.sql for view in schema.views), *schema.triggers]:
                names.update(parse(sql).mentions)
            names.update(fold(table.name) for table in schema.declared if _may_refer(table, altered))
        self._schema = schema
        self.tables = [table for table in schema.declared if _is_named(table, names, table.indexes)]
        self._views = [view for view in schema.views if _is_named(view, names, ())]
        own = Schema(tables=tuple(self.tables), views=tuple(self._views))
        system = [sql for name, sql in zip(COLUMNS, mirrors.SYSTEM_TABLES, strict=True) if name in names]
        tables = [sql for table in self.tables for sql in mirrors.exact(table, names_node=False)]
        self.connection = apsw.Connection(":memory:")
        for sql in *system, *tables, *(view.sql for view in self._views), *own.triggers:
            declare(self.connection, sql)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def execute(self, sql: str) -> None:
        before = self._reserved_objects()
        self.connection.execute(prepare(self.connection, sql).sql)
        if self._reserved_objects() != before:
            raise SqlError("names that start with p2_ or _p2_ are reserved")
        if self.connection.execute("SELECT 1 FROM sqlite_temp_master").fetchall():
            raise SqlError("TEMP tables, views and triggers are not supported", "NotSupportedError")

    def _reserved_objects(self) -> list[tuple[str, ...]]:
        objects = self.connection.execute("SELECT name, tbl_name, sql FROM sqlite_master")
        return [row for row in objects if any(fold(name).startswith(("p2_", "_p2_")) for name in row[:2])]

    def new_table(self) -> tuple[str, str] | None:
        """The name and text of the table that the schema does not have under that name."""
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_sequence'"
        found = [row for row in self.connection.execute(query) if row[0] not in COLUMNS]
        return next(((name, sql) for name, sql in found if not self._schema.table(name)), None)

    def read_back(self, schema: Schema) -> Schema:
        """Drop what is gone, and take all the texts from the copy, since a rename rewrites other objects."""
        texts: dict[str, dict[str, str]] = {"table": {}, "view": {}}
        attached: dict[tuple[str, str], tuple[tuple[str, str], ...]] = {}
        query = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL ORDER BY rowid"
        for kind, name, owner, sql in self.connection.execute(query):
            if kind in texts:
                texts[kind][name] = sql.replace(f", {NODE_COLUMN}", "")
            else:
                attached[kind, fold(owner)] = *attached.get((kind, fold(owner)), ()), (name, sql)
        copied_ids, copied_views = {table.id for table in self.tables}, {view.name for view in self._views}
        tables, views = [], []
        for table in schema.declared:
            if table.id not in copied_ids:
                tables.append(table)
            elif sql := texts["table"].get(table.name):
                indexes, triggers = (attached.get((kind, fold(table.name)), ()) for kind in ("index", "trigger"))
                new = table._replace(sql=sql, indexes=indexes, triggers=triggers)
                tables.append(table if new == table else new)
        for view in [*schema.views, *(View(name, "") for name in texts["view"] if not schema.view(name))]:
            if sql := texts["view"].get(view.name):
                views.append(view._replace(sql=sql, triggers=attached.get(("trigger", fold(view.name)), ())))
            elif view.name not in copied_views:
                views.append(view)
        return replace(schema, tables=(*tables, *(table for table in schema.tables if table.owner)), views=tuple(views))


def _is_named(owner: Table | View, names: set[str], indexes: tuple[tuple[str, str], ...]) -> bool:
    return fold(owner.name) in names or any(fold(name) in names for name, _ in indexes + owner.triggers)


def _may_refer(table: Table, parent: Table) -> bool:
    sql, name = fold(table.sql), fold(parent.name)
    return "references" in sql and (name in sql or not name.isidentifier())
