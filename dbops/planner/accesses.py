"""For a statement that runs on the node that was asked: which rows and columns of each table it must fetch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dbops.model.schema import Table, all_equal
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.expressions import joined, variables_in, written
from dbops.planner.paths import Search, search_for
from dbops.planner.reach import Reach
from dbops.planner.rewrites import filters_of
from dbops.planner.tops import Top, tops_for
from dbops.storage.layout import HIDDEN, Shape, column_name, shape_of
from dbops.storage.scans import table_name
from dbops.syntax import mirrors, rowids
from dbops.syntax.text import Query


@dataclass(eq=False)
class Access:
    """One table's part in a statement. It may fetch more rows than the statement needs, but never fewer."""

    table: Table
    columns: Sequence[int]  # Positions among its visible columns, or HIDDEN.
    reaches: list[Reach] = field(default_factory=list)  # One for each use. Empty if those are not known.
    search: Search | None = None
    tops: Sequence[Top] = ()  # Of those uses that need only first rows.
    has_rowids: bool = False  # In scratch, its rows must have their true rowids. `columns` has what that takes.

    def query_for(self, value_sets: Sequence[Sequence[Any]]) -> Query:
        return self.filtered if len(value_sets) == 1 or not self.filtered.numbers else self.unfiltered

    @cached_property
    def shape(self) -> Shape:
        tested = [
            at
            for reach in self.reaches
            for each, at in reach.source.places.items()
            if each in variables_in(*reach.conditions)
        ]
        return shape_of(self.table, list(dict.fromkeys([*self.columns, *tested, *(self.table.key or [HIDDEN])])))

    @cached_property
    def names(self) -> list[str]:
        visible = mirrors.visible_columns(self.table, names_node=True)
        return [visible[at].name for at in self.columns if at != HIDDEN]

    @cached_property
    def insert(self) -> str:
        if self.has_rowids:
            return rowids.insert_with_rowid(self.table, self.columns)
        return mirrors.insert_into(self.table.name, self.names)

    @cached_property
    def unfiltered(self) -> Query:
        return Query(f"SELECT {', '.join(map(column_name, self.columns))} FROM {table_name(0)}")

    @cached_property
    def filtered(self) -> Query:
        if not self.reaches or not all(reach.conditions for reach in self.reaches):
            return self.unfiltered
        names: dict[Any, str] = {
            each: column_name(at) for reach in self.reaches for each, at in reach.source.places.items()
        }
        condition = joined("OR", [joined("AND", reach.conditions) for reach in self.reaches])
        return Query.of(f"{self.unfiltered.sql} WHERE {written(condition, names.__getitem__)}")

    def by_prefix(self, length: int) -> str:
        return f"{self.unfiltered.sql} WHERE {self.key_condition(length)}"

    def key_condition(self, length: int) -> str:
        return all_equal([column_name(at) for at in (self.table.key or [HIDDEN])[:length]])

    @cached_property
    def first_rows(self) -> list[Top]:
        """Empty unless they cover every use."""
        own = [[top for top in self.tops if top.reach.source is reach.source] for reach in self.reaches]
        return [top for each in own for top in each] if all(own) else []

    @cached_property
    def is_keyed(self) -> bool:
        """Starts of keys, all of one length, cover every use."""
        return (
            bool(self.reaches)
            and all(reach.is_keyed for reach in self.reaches)
            and len({reach.key_length for reach in self.reaches}) == 1
        )

    @property
    def is_point(self) -> bool:
        return self.is_keyed and self.reaches[0].is_point


def whole_rows(table: Table) -> Access:
    """Rows as they are stored."""
    return Access(table, [*range(len(table.columns)), *([] if table.key else [HIDDEN])])


def accesses(statement: Statement) -> list[Access]:
    """One for each table that the statement reads."""
    if not statement.tables:
        return []
    uses = [(select, source) for select in statement.derived(bind).selects for source in select.sources if source.table]
    found = []
    for table in statement.tables:
        columns = sorted(statement.reads[table.name]) or [table.key[0] if table.key else 0]
        access = whole_rows(table) if table is statement.target else Access(table, columns)
        if table is not statement.target and _uses_rowid(statement, table):
            access = Access(table, list(dict.fromkeys([*columns, *(table.key or [HIDDEN])])), has_rowids=True)
        if table is not statement.target or statement.kind != "INSERT":
            access.reaches = [
                Reach(source, filters_of(select, source)) for select, source in uses if source.table is table
            ]
        if len(access.reaches) == 1:
            access.search = search_for(access.reaches[0])
        access.tops = tops_for(statement, access.reaches)
        found.append(access)
    return found


def _uses_rowid(statement: Statement, table: Table) -> bool:
    """Only of a query does the binder read every expression."""
    selects = statement.derived(bind).selects
    if statement.target or not selects:
        return rowids.may_name_rowid(table, statement.mentions)
    return any(source.uses_rowid for select in selects for source in select.sources if source.table is table)
