"""Queries with their names bound. Views and common table expressions stand in the places where they are used."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from dbops.model.schema import Table
from dbops.planner.expressions import Constant, Expression, Piece, Variable, calls_in, subqueries_in, variables_in
from dbops.storage.layout import HIDDEN


class Term(NamedTuple):
    """Of ORDER BY."""

    expression: Expression
    is_descending: bool = False
    has_nulls_first: bool = True


class Limit(NamedTuple):
    rows: Expression
    offset: Expression


FIRST_ROW = Limit((Constant("1"),), (Constant("0"),))


@dataclass(eq=False)
class Source:
    """An item of FROM. With neither `table` nor `query`, its rows are made on the node that was asked."""

    alias: str
    names: list[str]  # Folded, one for each variable that `*` shows.
    variables: list[Variable]  # A table's hidden key, if the statement may name it, is the last.
    table: Table | None = None
    query: "Query | None" = None
    join: str = "INNER"  # Or LEFT, RIGHT or FULL.
    on: list[Expression] = field(default_factory=list)
    merged: set[str] = field(default_factory=set)  # Columns that USING has made one with a column to their left.
    rowid: dict[str, Piece] = field(default_factory=dict)  # By each of its names that the statement mentions.
    uses_rowid: bool = False

    @cached_property
    def places(self) -> dict[Variable, int]:
        """Of a table's variables: positions among its visible columns, or HIDDEN."""
        places = {variable: at for at, variable in enumerate(self.variables)}
        return places | {self.variables[HIDDEN]: HIDDEN} if self.has_hidden_key else places

    @property
    def has_hidden_key(self) -> bool:
        return len(self.variables) > len(self.names)

    @cached_property
    def own(self) -> frozenset[Variable]:
        return frozenset(self.variables)


@dataclass(eq=False)
class Select:
    sources: list[Source] = field(default_factory=list)
    where: list[Expression] = field(default_factory=list)  # With the ON of inner joins, unless `is_rigid`.
    items: list[Expression] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)  # One for each item.
    names: list[str] = field(default_factory=list)
    is_distinct: bool = False
    group: list[Expression] = field(default_factory=list)
    having: list[Expression] = field(default_factory=list)
    order: list[Term] = field(default_factory=list)
    limit: Limit | None = None

    @property
    def is_rigid(self) -> bool:
        """RIGHT and FULL joins keep their order, and no filter passes them."""
        return any(source.join in ("RIGHT", "FULL") for source in self.sources)

    @property
    def after_where(self) -> list[Expression]:
        return [*self.items, *self.group, *self.having, *(term.expression for term in self.order)]

    @property
    def expressions(self) -> list[Expression]:
        return [*self.where, *(condition for source in self.sources for condition in source.on), *self.after_where]

    @property
    def is_grouped(self) -> bool:
        return bool(self.group) or any(call.is_aggregate for call in calls_in(*self.after_where))

    @property
    def has_window(self) -> bool:
        return any(call.window is not None for call in calls_in(*self.after_where))

    @property
    def is_plain(self) -> bool:
        """Each row of its result comes from one combination of source rows, whatever the others are."""
        return not (self.is_grouped or self.is_distinct or self.limit or self.order or self.has_window)

    @property
    def own(self) -> frozenset[Variable]:
        return frozenset().union(*(source.own for source in self.sources))

    @property
    def free(self) -> frozenset[Variable]:
        inner = [source.query.free for source in self.sources if source.query]
        return variables_in(*self.expressions).union(*inner) - self.own


@dataclass(eq=False)
class Compound:
    arms: list[Select]
    operators: list[str]
    outputs: list[Variable]
    names: list[str]
    order: list[Term] = field(default_factory=list)  # Of the outputs.
    limit: Limit | None = None

    @property
    def free(self) -> frozenset[Variable]:
        return frozenset().union(*(arm.free for arm in self.arms))


Query: TypeAlias = Select | Compound


@dataclass(eq=False)
class Bound:
    """A statement."""

    query: Query | None = None  # Of a SELECT, or of an INSERT ... SELECT.
    target: Source | None = None  # Of an UPDATE or a DELETE.
    end: int = 0  # Where the text of that query ends, before any LIMIT.
    selects: list[Select] = field(default_factory=list)  # All of them, at any depth.
    obstacle: str = ""  # Why it has no distributed plan, though its filters can run at the data.
    variable_count: int = 0
    named: list[str] = field(default_factory=list)  # The tables and views in its own text, not those behind views.

    @property
    def outputs(self) -> list[Variable]:
        return self.query.outputs if self.query else []

    @property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(each.table for select in self.selects for each in select.sources if each.table))

    def precedes_changes(self, source: Source) -> bool:
        """Whether it is of a subquery in the WHERE of an UPDATE or DELETE, which SQLite runs before any change."""
        where = [each for select in self.selects if self.target in select.sources for each in select.where]
        return any(isinstance(each.query, Select) and source in each.query.sources for each in subqueries_in(*where))

    def variable(self, label: str, affinity: str | None, collation: str | None = None) -> Variable:
        self.variable_count += 1
        return Variable(self.variable_count, label, affinity, collation or "BINARY")
