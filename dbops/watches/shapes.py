"""Which way a watch runs: what it needs of each table, and whether a result can follow from their changes alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbops.model.errors import SqlError
from dbops.model.needs import Columns, Done, Rows, Steps
from dbops.model.schema import LOCAL, Table
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.binder import bind
from dbops.planner.expressions import (
    Expression,
    Nest,
    Unplannable,
    Variable,
    as_variable,
    calls_in,
    collation_of,
    joined,
    ordered,
    subqueries_in,
    substitute,
    variables_in,
    written,
)
from dbops.planner.reach import Reach
from dbops.planner.rewrites import filters_of
from dbops.planner.tree import Select, Source
from dbops.storage.layout import HIDDEN, column_name, shape_of
from dbops.storage.scans import Scan, table_name
from dbops.syntax.text import Query
from dbops.watches.feeds import Feed

AGGREGATES = ("count", "sum", "total", "avg", "min", "max")


class Use(NamedTuple):
    """A table of which a standing query keeps some rows and columns."""

    table: Table
    columns: Sequence[int]
    variables: Sequence[Variable]
    reach: Reach | None
    query: Query

    def feed(self, values: Sequence[Any]) -> Feed:
        tested = (
            [at for each, at in self.reach.source.places.items() if each in variables_in(*self.reach.conditions)]
            if self.reach
            else []
        )
        shape = shape_of(self.table, list(dict.fromkeys([*(self.table.key or [HIDDEN]), *self.columns, *tested])))
        collations = [self.table.columns[at].collation for at in self.table.key] or ["BINARY"]
        return Feed(Scan([shape], self.query.sql, [self.query.values(values)]), collations)


@dataclass
class Shape:
    obstacle: str  # Why it must be run again after each change. Empty if it need not.
    select: Select | None = None  # With its views and subqueries of FROM opened up.
    uses: list[Use] = field(default_factory=list)
    conditions: list[Expression] = field(default_factory=list)  # Those that the fragments do not test.


def shape_of_watch(statement: Statement) -> Shape:
    if statement.kind != "SELECT":
        raise SqlError("only a SELECT can be watched")
    bound = statement.derived(bind)
    select = _flattened(bound.query) if isinstance(bound.query, Select) and not bound.obstacle else None
    obstacle = bound.obstacle or _obstacle(statement, select)
    if obstacle or select is None:
        # A silent member's rows must stay, so it keeps its own copy to run the query on.
        has_local = any(table.placement == LOCAL for table in statement.tables)
        needs_more = statement.system_tables or statement.reads_schema or "indexed" in statement.mentions
        copied = statement.derived(accesses) if has_local and not needs_more else []
        return Shape(obstacle, uses=[_use(each.table, each.columns, (), None) for each in copied])
    filters = {source: filters_of(select, source) for source in select.sources}
    conditions = [each for each in select.where if not any(each in own for own in filters.values())]
    needed, uses = variables_in(*conditions, *select.after_where), []
    for source, own in filters.items():
        assert source.table
        variables = ordered(needed & source.own)
        uses.append(_use(source.table, [source.places[each] for each in variables], variables, Reach(source, own)))
    return Shape("", select, uses, conditions)


def _use(table: Table, columns: Sequence[int], variables: Sequence[Variable], reach: Reach | None) -> Use:
    sql = f"SELECT {', '.join(map(column_name, [*(table.key or [HIDDEN]), *columns]))} FROM {table_name(0)}"
    if reach and reach.conditions:
        names: dict[Any, str] = {each: column_name(at) for each, at in reach.source.places.items()}
        sql += f" WHERE {written(joined('AND', reach.conditions), names.__getitem__)}"
    return Use(table, columns, variables, reach, Query.of(sql))


def _flattened(select: Select) -> Select | None:
    """As one inner join of tables, if it is that."""
    sources: list[Source] = []
    where, columns = list(select.where), dict[Variable, Any]()
    for source in select.sources:
        inner = _flattened(source.query) if isinstance(source.query, Select) and source.query.is_plain else None
        if source.join != "INNER" or source.on or not (source.table or inner):
            return None
        sources += inner.sources if inner else [source]
        if inner:
            where += inner.where
            columns |= {
                name: _in_place(item, name, select) for name, item in zip(source.variables, inner.items, strict=True)
            }
    if any(columns.get(variable, True) is None for variable in variables_in(*where, *select.after_where)):
        return None

    def opened(expressions: Sequence[Expression]) -> list[Expression]:
        return [substitute(each, columns.get) for each in expressions]

    order = [term._replace(expression=opened([term.expression])[0]) for term in select.order]
    return Select(
        *(sources, list(dict.fromkeys(opened(where))), opened(select.items), select.outputs, select.names),
        *(select.is_distinct, opened(select.group), opened(select.having), order, select.limit),
    )


def _in_place(item: Expression, name: Variable, outer: Select) -> Any:
    """What can stand for a subquery's column. An expression has no collation of its own, where the column had one."""
    if variable := as_variable(item):
        return variable
    others = variables_in(*outer.where, *outer.after_where, item)
    return Nest(item) if all(each.collation == "BINARY" for each in others | {name}) else None


def _obstacle(statement: Statement, select: Select | None) -> str:
    if statement.reads_clock:
        return "the clock"
    if select is None or not select.sources:
        return "an outer join, a set operation, or a subquery in FROM that is more than a join"
    if subqueries_in(*select.where, *select.after_where) or select.has_window:
        return "a subquery or a window"
    calls = [call for call in calls_in(*select.after_where) if call.is_aggregate]
    if other := next((call.name for call in calls if call.name not in AGGREGATES), None):
        return f"{other}()"
    if select.is_grouped and _has_bare_column(select, any(call.name in ("min", "max") for call in calls)):
        return "a column that is neither grouped nor aggregated"
    if select.is_distinct and select.limit and any(term.expression not in select.items for term in select.order):
        return "DISTINCT with an order by other values"
    try:
        for each in [*select.items, *select.group, *(term.expression for term in select.order)]:
            collation_of(each)
        for call in calls:
            collation_of(call.arguments)
    except Unplannable as error:
        return str(error)
    return ""


def _has_bare_column(select: Select, has_extreme: bool) -> bool:
    """Any of a group's rows can stand for it, unless min or max makes SQLite take the row with that value."""
    terms = [term for term in select.group if as_variable(term) or not has_extreme]
    others = [each for each in select.after_where if each not in select.group]
    return not variables_in(*others, enters_aggregates=False) <= variables_in(*terms)


def explain(statement: Statement) -> Steps[Done]:
    """EXPLAIN WATCH."""
    lines = [(line,) for line in explained(statement.derived(shape_of_watch))]
    yield Columns(["plan"])
    yield Rows(lines)
    return Done()


def explained(shape: Shape) -> Iterator[str]:
    if shape.select is None:
        place = "on its own copy of the rows" if shape.uses else "by its plan"
        yield f"run again after each change, {place}, because of {shape.obstacle}"
        return
    select = shape.select
    yield "follow the changes, on the node that the ring picks"
    yield from ["  keep all rows in order, and show those within the LIMIT"] * bool(select.limit)
    yield from ["  count each distinct row"] * select.is_distinct
    yield from ["  keep each group's aggregates"] * select.is_grouped
    yield from ["  match each changed row against the other tables' rows"] * (len(shape.uses) > 1)
    for use in shape.uses:
        yield f"  filter and project the changes of {use.table.name} at the data"
